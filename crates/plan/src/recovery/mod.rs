//! Bringing a cluster back from a backup, or from the one member that has survived.

pub mod backups;
pub mod epoch;
pub mod handover;
pub mod lost_quorum;
pub mod outdated;
pub mod quorum;
pub mod regression;
pub mod restore_plan;
pub mod restore_target;
pub mod safeguards;
