//! The Kubernetes objects that we keep, and drains.

pub mod drain;
pub mod identities;
pub mod json_view;
pub mod node_object;
pub mod objects;
