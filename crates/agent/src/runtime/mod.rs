//! The main loop, and the reconcilers that do all background work.

pub mod leader;
pub mod logging;
pub mod node_loop;
pub mod reconciler;
mod registry;
mod waiting;
