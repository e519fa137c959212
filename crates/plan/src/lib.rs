//! Rendering and every decision. No I/O: what is known comes in as arguments, and what to do comes out as values.

pub mod assets;
pub mod balancer;
pub mod balancing;
pub mod claims;
pub mod diagnose;
pub mod etcd_data;
pub mod folders;
pub mod identity;
pub mod layout;
pub mod network;
pub mod node_api;
pub mod node_object;
pub mod node_state;
pub mod objects;
pub mod platform;
pub mod preflight;
pub mod ranges;
pub mod record;
pub mod render;
pub mod reset;
pub mod roster;
pub mod stages;
pub mod status;
pub mod supervise;
pub mod tokens;
