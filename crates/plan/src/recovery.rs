//! Bringing a cluster back from a backup, or from the one member that has survived.

pub mod epoch;
pub mod heir;
pub mod outdated;
pub mod quorum;
pub mod regression;
pub mod succession;

/// Where new data is made, in the state folder and in each member's data folder. Those may be shared with others.
pub const FOLDER: &str = "evenkeel-recovery";
