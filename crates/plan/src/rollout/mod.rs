//! Moves a running cluster from one generation to another.
//!
//! A rollout is a list of phases, which the manual calls phases. Each phase is a whole generation, and the cluster settles
//! on it before the next begins. So a phase that fails always has one generation to go back to.
//!
//! ```text
//! a node hears the goal -> fetches it -> reports ready -> gets a turn -> tries it -> reports how that went
//! ```

pub mod advance;
pub mod agent_upgrade;
pub mod assignment;
pub mod begin;
pub mod diff;
pub mod following;
pub mod generation;
pub mod phases;
pub mod plan_text;
pub mod proposal;
pub mod refusals;
mod reports;
mod settings;
pub mod skew;
#[cfg(test)]
mod tests;
pub mod undo;
pub mod view;

pub use self::reports::{hear, is_news};
