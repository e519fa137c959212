//! Runs the node's processes.

pub mod kube_proxy;
pub mod leader_election;
pub mod probe;
pub mod reach;
pub mod supervisor;
