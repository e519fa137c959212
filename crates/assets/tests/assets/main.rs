//! The crate as its callers use it, with small scripts for binaries and a server on loopback.

#![cfg(test)]

mod archives;
mod bundles;
mod cluster;
mod downloads;
mod fixture;
mod fuzz;
mod images;
mod mutate;
mod requests;
mod server;
mod store;
mod versions;
