//! Which nodes belong to the cluster: tokens, admission, joining and leaving.

pub mod admission;
pub mod departure;
pub mod duplicate;
pub mod join;
pub mod join_state;
#[cfg(test)]
mod record_tests;
pub mod tokens;
