//! Runs the node's processes.

pub mod leader_election;
pub mod probe;
pub mod reach;
pub mod supervisor;
