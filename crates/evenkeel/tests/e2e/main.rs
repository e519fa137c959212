//! End-to-end tests: the real binaries, on lab hosts. `cargo xtask test` provides what they need and runs them.
//!
//! Creating a cluster is the slow part, so related scenarios share one. Long variations are `#[ignore]`d.

#![cfg(test)]

mod addons;
mod air_gap;
mod assets;
mod availability;
mod bad_flags;
mod built_files;
mod caller;
mod certificates;
mod changes;
mod chaos;
mod charts;
mod cluster;
mod config;
mod confinement;
mod converging;
mod datastores;
mod doctor;
mod etcd_repair;
mod etcd_repair_maintenance;
mod firewalls;
mod fixtures;
mod footprint;
mod harness;
mod host_files;
mod joining;
mod key_rotation;
mod keys;
mod lab_slot;
mod leaving;
mod limits;
mod manual;
mod moving;
mod older_disks;
mod one_node;
mod overlay;
mod overview;
mod pod_network;
mod power;
mod preflight;
mod protection;
mod recovery;
mod released;
mod renewal;
mod repairs;
mod reset;
mod rolling;
mod rollouts;
mod salvage;
mod scenario;
mod several_nodes;
mod sites;
mod snapshots;
mod supervision;
mod tokens;
mod upgrades;
mod volumes;
mod wait;
mod workloads;
