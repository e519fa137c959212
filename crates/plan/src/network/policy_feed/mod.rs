//! How NetworkPolicies, and what they select by, get from the API to every node.
//!
//! A node may not list pods, so each controller keeps the few fields that matter, and serves them over the node API.

pub mod enforcement;
pub mod follower;
pub mod objects;
pub mod store;
#[cfg(test)]
mod tests;
