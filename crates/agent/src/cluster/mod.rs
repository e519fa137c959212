//! What a controller does for the whole cluster.

mod office;
mod routes;
mod shared;
pub mod steward;

pub use office::{Charter, Office};
