//! The node API's requests and answers about rollouts.

use std::collections::{BTreeMap, BTreeSet};

use evenkeel_config::{Config, Node, Origins, Version};
use evenkeel_pki::CertificateAuthority;
use serde::{Deserialize, Serialize};

use super::{Keys, RolloutOptions, Step};
use crate::{
    assets::{AssetRequest, AssetSet},
    record::generations::Spec,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct AssignmentRequest {
    pub generation: u64,
    /// The generation whose Node document the caller has.
    pub since: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Assignment {
    pub generation: u64,
    pub config: Config,
    /// Which of the config's Node documents is the caller's. Absent: it keeps the one that it has.
    pub document: Option<usize>,
    pub origins: Origins,
    pub request: AssetRequest,
    pub assets: AssetSet,
    /// The binaries that it will run when the whole rollout is done.
    pub further: AssetSet,
    /// The binaries of the steps on the way there.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub steps: Vec<AssetSet>,
    pub keys: Option<Keys>,
    pub trust: BTreeMap<CertificateAuthority, String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct RolloutRequest {
    /// Random. A request that is repeated with the same ID starts nothing.
    pub id: String,
    /// The generation that the change was worked out against.
    pub from: u64,
    /// Absent: the key that encrypts Secrets is rotated.
    pub target: Option<Box<Target>>,
    #[serde(rename = "manner")]
    pub options: RolloutOptions,
    /// The command, for the list of generations.
    pub command: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Target {
    pub config: Config,
    pub origins: Origins,
    pub request: AssetRequest,
    pub assets: AssetSet,
    /// The nodes whose documents it replaces, by name.
    pub given: BTreeSet<String>,
    /// The documents that those nodes run until then.
    #[serde(default)]
    pub replaced: Vec<Node>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub steps: Vec<Step>,
}

impl Target {
    /// The generation that it makes of `base`, if that gets this number.
    pub fn after(&self, base: &Spec, number: u64) -> Spec {
        let Self { config, origins, request, assets, given, replaced, steps } = self.clone();
        let given = base.given.clone().into_iter().chain(given.into_iter().map(|name| (name, number))).collect();
        let keys = base.keys.clone();
        Spec { config, origins, request, assets: Some(assets), given, replaced, steps, keys, made: base.made.clone() }
    }
}

/// By each controller's name: what its API server has been asked for since its start, or why it cannot say.
pub type RequestedApis = BTreeMap<String, Result<BTreeSet<DeprecatedApi>, String>>;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct DeprecatedApi {
    pub api_version: String,
    pub resource: String,
    /// The first release of Kubernetes that does not serve it.
    pub removed_in: Version,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum RolloutCommand {
    Pause,
    Resume,
    Abort,
}
