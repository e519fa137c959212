//! The `Node` document.

use std::{collections::BTreeMap, net::IpAddr, path::PathBuf};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Components, Host, NodeRole, schema};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Node {
    /// The node's name. Default: the host name, in lower case.
    pub name: Option<String>,
    /// The host's role in a site. Default: worker; if the site names no controller, the first such host by name becomes
    /// one.
    pub role: Option<NodeRole>,
    /// The destination that `site deploy` passes to `ssh`. Default: the node's address, or else its name.
    pub ssh: Option<String>,
    /// The node's address, of the cluster's primary family. Default: the first address of `interface`, or else of the
    /// default route's interface.
    pub address: Option<IpAddr>,
    /// The node's address of the other family, in a dual-stack cluster. Default: one on the same interface as `address`.
    #[serde(rename = "secondaryAddress", skip_serializing_if = "Option::is_none")]
    pub secondary_address: Option<IpAddr>,
    /// The network interface to take the node's address from.
    pub interface: Option<String>,
    /// The interface that carries pod traffic to other nodes. Default: the one with the node's address.
    #[serde(rename = "overlayInterface")]
    pub overlay_interface: Option<String>,
    /// Labels for the Kubernetes Node.
    #[schemars(with = "BTreeMap<String, schema::Text>")]
    pub labels: BTreeMap<String, String>,
    /// Taints for the Kubernetes Node.
    pub taints: Vec<Taint>,
    /// Overrides the Cluster document's `components` on this node.
    pub components: Components,
    /// Adds to the Cluster document's `host` on this node.
    pub host: Host,
    /// Where the node keeps its data.
    pub paths: Paths,
}

impl Node {
    /// The addresses that the document gives.
    pub fn addresses(&self) -> Vec<IpAddr> {
        self.address.into_iter().chain(self.secondary_address).collect()
    }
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
    /// The state directory. Default: /var/lib/evenkeel.
    pub state: Option<PathBuf>,
    /// etcd's data directory. Default: `etcd` in the state directory.
    pub etcd: Option<PathBuf>,
}
