//! The node's own state, files, binaries and images, and its verification.

mod address;
pub mod assets;
pub mod collect;
pub mod containerd_restart;
pub mod containerd_socket;
pub mod disks;
pub mod fetch;
pub mod files;
pub mod heartbeat;
pub mod housekeeping;
pub mod images;
pub mod local;
pub mod memory_reservation;
pub mod repairs;
pub mod runtime_files;
pub mod selinux;
pub mod stop_pods;
pub mod stored;
pub mod stuck_pods;
pub mod verify;
