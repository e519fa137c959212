//! NetworkPolicy: compiles policies, pods and this node's links to two nftables tables, and keeps those up to date.
//!
//! - [`tables`] has the fixed part. The `bridge` table binds each link to its pod's addresses, so that an address can
//!   stand for a pod. The `inet` table finds the chains of a connection's client and server by their addresses.
//! - A chain holds the rules of the policies that select a pod. Pods with the same policies share it.
//! - A set holds the addresses that a selector matches. Rules with the same selector share it.
//!
//! A node judges both ends of its pods' new connections, also the end on another node. That node's view may be old, and
//! it may take an address for the pod that had it before. Only the node that has the pod is sure to know better.

mod chains;
mod compiler;
pub mod explain;
mod inventory;
mod ip_blocks;
mod links;
mod model;
pub mod reference;
mod script;
mod sets;
mod shared;
mod tables;
#[cfg(test)]
mod tests;

pub use self::{
    compiler::Compiler,
    links::{Link, Owner},
    tables::{COUNTERS, TABLE, TABLES, remove},
};

/// The namespace and the label of CoreDNS's pods. They may always call the API's Service, because a CoreDNS that cannot
/// become ready would stop every drain, reboot and upgrade.
const CLUSTER_DNS: (&str, (&str, &str)) = ("kube-system", ("k8s-app", "kube-dns"));
const API_SERVICE_PORT: u16 = 443;
