//! What nodes say to each other and what they store: plain types that depend on no feature.

pub mod addons;
pub mod assets;
pub mod balancer;
pub mod diagnosis;
pub mod etcd;
pub mod eviction;
pub mod inspection;
pub mod layout;
pub mod membership;
pub mod network_policy;
pub mod network_probe;
pub mod node_api;
pub mod node_object;
pub mod node_state;
pub mod record;
pub mod rollout;
pub mod status;
pub mod volumes;
