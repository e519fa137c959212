//! etcd: the health of each member, changes to the members, and maintenance.

pub mod data_directory;
pub mod disk_reserve;
pub mod health;
pub mod local_members;
pub mod maintenance;
pub mod members;
