//! The crate as its callers use it, with small scripts for programs and a server on loopback.

#![cfg(test)]

mod archives;
mod bundles;
mod cluster;
mod downloads;
mod fixture;
mod images;
mod requests;
mod server;
mod store;
