//! End-to-end tests: the real programs, on lab hosts. `cargo xtask test` provides what they need and runs them.
//!
//! Founding a cluster is the slow part, so related scenarios share one. Long variations are `#[ignore]`d.

#![cfg(test)]

mod assets;
mod bad_flags;
mod changes;
#[allow(dead_code)]
mod cluster;
mod config;
mod converging;
mod fixtures;
mod footprint;
mod harness;
mod keys;
#[allow(dead_code)]
mod overlay;
mod pod_network;
mod power;
mod preflight;
mod repairs;
mod reset;
mod scenario;
mod supervision;
mod workloads;
