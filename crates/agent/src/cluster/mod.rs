//! What a controller does for the whole cluster.

pub mod addons;
mod archive;
mod asking;
mod office;
pub mod record_check;
pub mod regression;
mod routes;
mod shared;
pub mod steward;

pub use asking::post_to_node;
use asking::{ASKED_AT_ONCE, ask_node};
pub use office::{Charter, Office};
pub use routes::Body;
