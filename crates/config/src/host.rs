//! What is put on the hosts beside Kubernetes, and the volume recycler.

use std::{collections::BTreeMap, path::PathBuf};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use url::Url;

use crate::{Sha256, schema};

/// The tools that every cluster has among its binaries.
pub const BUILT_IN_TOOLS: [&str; 4] = ["kubectl", "helm", "etcdctl", "ctr"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum NodeRole {
    Controller,
    Worker,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Host {
    /// By their absolute paths.
    pub files: BTreeMap<PathBuf, HostFile>,
    pub static_pods: BTreeMap<String, StaticPod>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(transform = schema::add_content_file_key)]
pub struct HostFile {
    #[schemars(with = "Option<schema::Text>")]
    pub content: Option<String>,
    /// In octal. Absent: 0600.
    #[schemars(with = "Option<schema::Text>")]
    pub mode: Option<String>,
    /// Only on nodes of this role.
    pub role: Option<NodeRole>,
}

impl HostFile {
    /// Absent if what is written is no mode.
    pub fn permissions(&self) -> Option<u32> {
        let text = self.mode.as_deref().unwrap_or("600");
        u32::from_str_radix(text.trim_start_matches("0o"), 8).ok().filter(|mode| *mode <= 0o777)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(transform = schema::add_manifest_file_key)]
pub struct StaticPod {
    /// One Pod, as YAML.
    pub manifest: Option<String>,
    /// Only on nodes of this role.
    pub role: Option<NodeRole>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Tools {
    #[serde(rename = "folder")]
    pub directory: PathBuf,
    /// kubectl, helm, etcdctl and ctr need no download.
    pub install: BTreeMap<String, Tool>,
}

impl Default for Tools {
    fn default() -> Self {
        Self { directory: "/usr/local/bin".into(), install: BTreeMap::new() }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Tool {
    /// The binary itself, or an archive that holds it.
    pub url: Option<Url>,
    pub sha256: Option<Sha256>,
    /// Set for the tool, unless its caller has set them.
    #[schemars(with = "BTreeMap<String, schema::Text>")]
    pub env: BTreeMap<String, String>,
    /// Only on nodes of this role.
    pub role: Option<NodeRole>,
}

/// An archive of container images.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ImageArchive {
    /// It can be left out where a bundle has the archive.
    #[serde(default)]
    pub url: Option<Url>,
    pub sha256: Sha256,
}

/// The pods that empty a released volume whose reclaim policy is `Recycle`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
#[schemars(transform = schema::add_recycler_file_keys)]
pub struct Recycler {
    /// A copy of evenkeel's helper image, for our templates. Absent: the one that each node builds.
    pub image: Option<String>,
    /// Your own template for hostPath volumes: one Pod, as YAML.
    pub host_path: Option<String>,
    /// The same for NFS volumes.
    pub nfs: Option<String>,
}
