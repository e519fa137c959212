//! Keeps our Kubernetes objects in place.

pub mod cluster_dns;
pub mod dns_rebalance;
pub mod events;
pub mod node_object;
pub mod objects;
pub mod routes;
