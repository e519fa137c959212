//! What the operator writes: types, defaults, validation and the JSON Schema. No I/O.

mod addon;
mod cluster;
mod component;
mod datastore;
mod etcd;
mod flannel;
pub mod graph;
mod helmignore;
mod hidden;
mod host;
mod inline;
mod ip_family;
mod keys;
mod load;
pub mod manifest;
mod node;
mod origin;
mod packed;
mod report;
mod scalars;
mod schema;
mod shape;
mod show;
mod snapshots;
mod stored;
pub mod text;
mod validate;
pub mod yaml;

pub use addon::*;
pub use cluster::*;
pub use component::*;
pub use datastore::*;
pub use etcd::*;
pub use helmignore::HelmIgnore;
pub use hidden::{PLACEHOLDER, hide};
pub use host::*;
pub use ip_family::*;
pub use keys::*;
pub use load::{Loaded, Open, Read, load, load_site, load_with_directories};
pub use node::*;
pub use origin::*;
pub use packed::*;
pub use report::{did_you_mean, suggest};
pub use scalars::*;
pub use schema::schema;
pub use show::TEMPLATE;
pub use snapshots::*;
pub use stored::StoredContent;
pub use validate::names::{is_host_name, is_label_key, is_label_value};

use serde::{Deserialize, Serialize};

/// The `apiVersion` of every document.
pub const API_VERSION: &str = "evenkeel/v1";

/// A whole configuration file, with defaults filled in and referenced files inlined.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub cluster: Cluster,
    pub nodes: Vec<Node>,
}
