//! Runs the node's processes.

pub mod kube_proxy;
pub mod kube_proxy_repair;
pub mod leader_election;
pub mod probe;
pub mod reach;
pub mod supervisor;
