//! Which nodes belong to the cluster: tokens, admission, joining and leaving.
//!
//! | question | decided in |
//! |---|---|
//! | is this join token valid? | [`tokens`] |
//! | is this node admitted, and what is it given? | [`admission`] |
//! | can this host join, as far as it can tell itself? | [`join`] |
//! | what does a joining node do next? | [`join_state`] |
//! | may this node leave, or go into maintenance? | [`departure`] |
//! | is this host a copy of another node's disk? | [`duplicate`] |

pub mod admission;
pub mod departure;
pub mod duplicate;
pub mod join;
pub mod join_state;
#[cfg(test)]
mod record_tests;
pub mod tokens;
