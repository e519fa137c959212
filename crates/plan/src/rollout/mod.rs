//! Moves a running cluster from one generation to another.
//!
//! A rollout is a list of phases. Each phase is a whole generation, and the cluster settles on it before the next
//! begins. So a phase that fails always has one generation to roll back to.
//!
//! ```text
//! a node learns the goal -> fetches it -> reports ready -> gets a turn -> runs it -> reports the outcome
//! ```
//!
//! | who | decides | in |
//! |---|---|---|
//! | the command | the next generation, and what differs | [`proposal`], [`diff`], [`undo`], [`generation`] |
//! | the command | the releases that an upgrade goes through, and the APIs that it removes | [`steps`], [`removed_apis`] |
//! | the command and each node | which changes are refused | [`refusals`], [`skew`] |
//! | the command and each node | which address ranges a running cluster can gain | [`ranges`] |
//! | a controller | the phases, and what each node is given | [`begin`], [`phases`], [`assignment`] |
//! | the leader | whose turn it is, and when a phase is done | [`advance`], `turns` |
//! | the leader | **whether the cluster rolls back** or halts | [`cluster_rollback`] |
//! | the leader and a node | when a Node is registered again for a second pod subnet | [`registration`] |
//! | a node | what it fetches, runs and reports | [`following`], [`agent_upgrade`] |
//! | a node | **whether it rolls back** | [`node_rollback`] |

pub mod advance;
pub mod agent_upgrade;
pub mod assignment;
pub mod begin;
pub mod cluster_rollback;
pub mod diff;
mod equivalence;
pub mod following;
pub mod generation;
pub mod node_rollback;
pub mod phases;
pub mod plan_text;
pub mod proposal;
pub mod ranges;
pub mod refusals;
pub mod registration;
pub mod removed_apis;
mod reports;
mod settings;
pub mod skew;
pub mod steps;
#[cfg(test)]
mod tests;
mod turns;
pub mod undo;
pub mod view;

pub use self::reports::{is_news, record_report};
