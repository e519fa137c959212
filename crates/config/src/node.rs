//! The `Node` document.

use std::{collections::BTreeMap, net::IpAddr, path::PathBuf};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Components, Host, NodeRole, schema};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Node {
    /// Absent: the host name, in lower case.
    pub name: Option<String>,
    /// What a site makes of the host. Absent: a worker, or the controller of a site that names none.
    pub role: Option<NodeRole>,
    /// Where `site deploy` reaches the host, as `ssh` takes it. Absent: its address, or else its name.
    pub ssh: Option<String>,
    /// Absent: the first address of `interface`, or else of the default route's interface.
    pub address: Option<IpAddr>,
    pub interface: Option<String>,
    /// The interface that carries the pods' traffic to other nodes. Absent: the one with the node's address.
    #[serde(rename = "overlayInterface")]
    pub overlay_interface: Option<String>,
    #[schemars(with = "BTreeMap<String, schema::Text>")]
    pub labels: BTreeMap<String, String>,
    pub taints: Vec<Taint>,
    /// Applied over the cluster's, for this node alone.
    pub components: Components,
    /// Added to the cluster's, for this node alone.
    pub host: Host,
    pub paths: Paths,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Taint {
    pub key: String,
    #[serde(default)]
    #[schemars(with = "Option<schema::Text>")]
    pub value: Option<String>,
    pub effect: TaintEffect,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum TaintEffect {
    NoSchedule,
    PreferNoSchedule,
    NoExecute,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Paths {
    /// Absent: /var/lib/evenkeel.
    pub state: Option<PathBuf>,
    /// etcd's data directory. Absent: `etcd` in the state directory.
    pub etcd: Option<PathBuf>,
}
