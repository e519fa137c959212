//! Snapshots of what is rendered for a node, and of what the operator is told.
//!
//! After an intended change, run the tests with `INSTA_UPDATE=always` and read the diff.
#![cfg(test)]

mod changes;
mod containerd;
mod errors;
mod fixtures;
mod health;
mod helm;
mod network;
mod objects;
mod render;
