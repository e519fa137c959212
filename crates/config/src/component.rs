//! The supervised programs, and what the operator can change about each.

use std::{collections::BTreeMap, fmt, str::FromStr};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::schema;

/// A supervised process. The order is the order of starting; stopping goes in reverse.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Component {
    Balancer,
    Etcd,
    Containerd,
    KubeApiserver,
    KubeControllerManager,
    KubeScheduler,
    Kubelet,
    KubeProxy,
}

impl Component {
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

    pub fn name(self) -> &'static str {
        match self {
            Self::Balancer => "balancer",
            Self::Etcd => "etcd",
            Self::Containerd => "containerd",
            Self::KubeApiserver => "kube-apiserver",
            Self::KubeControllerManager => "kube-controller-manager",
            Self::KubeScheduler => "kube-scheduler",
            Self::Kubelet => "kubelet",
            Self::KubeProxy => "kube-proxy",
        }
    }
}

impl fmt::Display for Component {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Component {
    type Err = String;
    fn from_str(text: &str) -> Result<Self, String> {
        Self::ALL
            .into_iter()
            .find(|component| component.name() == text)
            .ok_or_else(|| format!("`{text}` is not a component; choose from {}", Self::ALL.map(Self::name).join(", ")))
    }
}

pub type Components = BTreeMap<Component, Overrides>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Overrides {
    /// Flags, each with its two dashes. `null` removes one of the defaults, and a list repeats the flag.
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
