//! What a controller stores of its own etcd members.

use std::collections::BTreeMap;

use evenkeel_config::{Component, Version};
use serde::{Deserialize, Serialize};

use crate::{
    assets::{AssetSet, Binary},
    etcd::local_member::LocalMember,
};

impl LocalEtcd {
    pub fn local_member(&self, member: Component) -> LocalMember {
        self.local_members.get(&member).cloned().unwrap_or_default()
    }
}

/// The etcd members that run on a controller.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct LocalEtcd {
    /// The etcd members that it keeps.
    #[serde(rename = "holdings")]
    pub local_members: BTreeMap<Component, LocalMember>,
    /// Present once etcd has answered, and on a controller that joined. The cluster is then never bootstrapped again.
    #[serde(rename = "founded")]
    pub bootstrapped: Option<DataVersions>,
}

/// The versions that wrote the cluster's data. Another minor version may change it in ways that cannot be undone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DataVersions {
    pub etcd: Version,
    pub kubernetes: Version,
}

impl DataVersions {
    pub fn of(assets: &AssetSet) -> Option<Self> {
        let kubernetes = assets.version_of(Binary::KubeApiserver).unwrap_or(assets.kubernetes);
        Some(Self { etcd: assets.version_of(Binary::Etcd)?, kubernetes })
    }

    pub fn same_minors(self, other: Self) -> bool {
        self.etcd.same_minor(other.etcd) && self.kubernetes.same_minor(other.kubernetes)
    }
}
