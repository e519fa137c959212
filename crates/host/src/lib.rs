//! The machine: files, processes, mounts, links and facts. What a node should be is decided in `plan`.

pub mod binaries;
pub mod cgroups;
pub mod child;
pub mod claims;
pub mod cni;
pub mod facts;
pub mod files;
pub mod helm;
pub mod host_ports;
pub mod logs;
pub mod managed_files;
pub mod mounts;
pub mod netlink;
pub mod network;
pub mod overlay;
pub mod ping;
pub mod process;
pub mod procfs;
pub mod reset;
pub mod service;
pub mod sockets;
pub mod state;
pub mod stored_format;
pub mod tree;
pub mod volumes;
pub mod walk;
