//! What a controller does for the whole cluster.

mod office;
mod shared;

pub use office::{Charter, Office};
