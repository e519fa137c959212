//! The components that the agent supervises, and what the operator can override in each.

use std::{collections::BTreeMap, fmt, str::FromStr};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{DatastoreName, EtcdCluster, schema};

/// A supervised process. The order is the order of starting; stopping goes in reverse.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Component {
    Balancer,
    Etcd,
    /// A temporary voter of the main etcd, on the first host.
    Auxiliary(u8),
    Datastore(DatastoreName),
    Containerd,
    KubeApiserver,
    KubeControllerManager,
    KubeScheduler,
    Kubelet,
    KubeProxy,
}

impl Component {
    pub const AUXILIARIES: [Self; 2] = [Self::Auxiliary(1), Self::Auxiliary(2)];
    /// The components that every controller runs.
    pub const ALL: [Self; 8] = [
        Self::Balancer,
        Self::Etcd,
        Self::Containerd,
        Self::KubeApiserver,
        Self::KubeControllerManager,
        Self::KubeScheduler,
        Self::Kubelet,
        Self::KubeProxy,
    ];

    /// The name of its binary. Only `Display` tells one etcd member from another.
    pub fn name(self) -> &'static str {
        match self {
            Self::Balancer => "balancer",
            Self::Etcd | Self::Auxiliary(_) | Self::Datastore(_) => "etcd",
            Self::Containerd => "containerd",
            Self::KubeApiserver => "kube-apiserver",
            Self::KubeControllerManager => "kube-controller-manager",
            Self::KubeScheduler => "kube-scheduler",
            Self::Kubelet => "kubelet",
            Self::KubeProxy => "kube-proxy",
        }
    }

    /// The etcd cluster of which it is a member, if it is one.
    pub fn etcd_cluster(self) -> Option<EtcdCluster> {
        match self {
            Self::Etcd | Self::Auxiliary(_) => Some(EtcdCluster::Main),
            Self::Datastore(name) => Some(EtcdCluster::Datastore(name)),
            _ => None,
        }
    }

    pub fn is_etcd(self) -> bool {
        self.etcd_cluster().is_some()
    }
}

impl fmt::Display for Component {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auxiliary(number) => f.pad(&format!("etcd-auxiliary-{number}")),
            Self::Datastore(name) => f.pad(&format!("etcd-{name}")),
            _ => f.pad(self.name()),
        }
    }
}

impl FromStr for Component {
    type Err = String;
    fn from_str(text: &str) -> Result<Self, String> {
        Self::ALL
            .into_iter()
            .chain(Self::AUXILIARIES)
            .find(|component| component.to_string() == text)
            .or_else(|| text.strip_prefix("etcd-")?.parse().ok().map(Self::Datastore))
            .ok_or_else(|| format!("`{text}` is not a component; choose from {}", Self::ALL.map(Self::name).join(", ")))
    }
}

impl Serialize for Component {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Component {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
    }
}

pub type Components = BTreeMap<Component, Overrides>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Overrides {
    /// Command-line flags, with or without their dashes. `null` removes a default flag, and a list repeats the flag.
    pub args: BTreeMap<String, Arg>,
    /// Merged into the component's own config file. `null` removes a key.
    pub config: serde_json::Map<String, serde_json::Value>,
    /// Environment variables of the process.
    #[schemars(with = "BTreeMap<String, schema::Text>")]
    pub env: BTreeMap<String, String>,
}

/// A flag's values: the flag is passed once for each, so not at all when there are none.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Arg(pub Vec<String>);

/// The flag with two dashes, however many it was written with. Text that is not a flag is returned unchanged.
pub fn flag_name(written: &str) -> String {
    let bare = written.strip_prefix("--").or(written.strip_prefix('-')).unwrap_or(written);
    if bare.starts_with(|c: char| c.is_ascii_alphanumeric()) { format!("--{bare}") } else { written.into() }
}
