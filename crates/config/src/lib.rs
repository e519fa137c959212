//! What the operator writes: types, defaults, validation and the JSON Schema. No I/O.

mod cluster;
mod component;
mod node;
mod origin;
mod scalars;

pub use cluster::*;
pub use component::*;
pub use node::*;
pub use origin::*;
pub use scalars::*;

use serde::{Deserialize, Serialize};

/// A whole configuration file, with defaults filled in and referenced files inlined.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub cluster: Cluster,
    pub nodes: Vec<Node>,
}
