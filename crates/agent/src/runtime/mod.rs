//! The main loop, and the reconcilers that do all background work.

pub mod background;
pub mod leader;
mod log_writer;
pub mod logging;
pub mod node_loop;
pub mod reconciler;
mod reconcilers;
pub mod registry;
pub mod stall;
mod waiting;
