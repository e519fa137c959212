//! Provisions local volumes, and keeps them mounted.

pub mod inventory;
pub mod mounts;
pub mod provisioner;
