//! Checks and maintains this node's etcd members. On the leader, adds and removes members.

pub mod data_directory;
pub mod disk_reserve;
pub mod events;
pub mod health;
pub mod maintenance;
pub mod members;
