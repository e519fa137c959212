//! Rendering and every decision. No I/O: what is known comes in as arguments, and what to do comes out as values.

pub mod addons;
pub mod certificates;
pub mod components;
pub mod diagnostics;
pub mod etcd;
pub mod host;
pub mod kubernetes;
pub mod membership;
pub mod network;
pub mod node;
pub mod recovery;
pub mod rollout;
pub mod site;
pub mod storage;
