//! The node's processes: their flags and files, and when each is started or stopped.

pub mod drop_ins;
pub mod failure;
pub mod kube_proxy;
pub mod kube_proxy_repair;
pub mod leader_election;
pub mod priority;
pub mod probing;
pub mod render;
pub mod supervise;
pub mod unknown_fields;
