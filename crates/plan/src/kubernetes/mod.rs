//! The Kubernetes objects that we manage, and drains.

pub mod definitions;
pub mod drain;
pub mod identities;
pub mod json_view;
pub mod node_object;
pub mod objects;
pub mod service_cidrs;
pub mod views;
