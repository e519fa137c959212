//! What a controller stores of its own etcd members.

use std::collections::BTreeMap;

use evenkeel_config::{Component, Version};
use serde::{Deserialize, Serialize};

use super::generations::Generation;
use crate::{
    assets::{AssetSet, Binary},
    etcd::local_member::LocalMember,
};

/// The etcd members that run on a controller.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct LocalEtcd {
    #[serde(rename = "holdings")]
    pub local_members: BTreeMap<Component, LocalMember>,
    /// Present once etcd has answered, and on a controller that joined. The cluster is then never bootstrapped again.
    #[serde(rename = "founded")]
    pub bootstrapped: Option<DataVersions>,
}

impl LocalEtcd {
    pub(super) fn of_first_controller() -> Self {
        Self { local_members: [(Component::Etcd, LocalMember::bootstrap())].into(), bootstrapped: None }
    }

    /// Records that the binaries of this generation have written to the data.
    pub fn record_versions(&mut self, generation: &Generation) {
        if let Some(versions) = generation.assets.as_ref().and_then(DataVersions::of) {
            self.bootstrapped = Some(versions);
        }
    }

    pub fn local_member(&self, member: Component) -> LocalMember {
        self.local_members.get(&member).cloned().unwrap_or_default()
    }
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
