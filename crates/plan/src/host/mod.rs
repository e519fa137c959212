//! What is known of a host, and what our directories on it hold.

pub mod checks;
pub mod containerd;
pub mod containerd_restart;
pub mod directories;
pub mod facts;
pub mod mac;
pub mod platform;
pub mod resolv_conf;
pub mod selinux;
pub mod set_aside;
