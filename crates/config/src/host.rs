//! Host files, static pods, tools, image archives and the volume recycler.

use std::{collections::BTreeMap, path::PathBuf};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use url::Url;

use crate::{Sha256, schema};

/// The tools that a cluster has among its binaries. Only crictl may be missing.
pub const BUILT_IN_TOOLS: [&str; 5] = ["kubectl", "helm", "etcdctl", "ctr", "crictl"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum NodeRole {
    Controller,
    Worker,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Host {
    /// Files to write on the host, by absolute path.
    pub files: BTreeMap<PathBuf, HostFile>,
    /// Static pods to run on the host, by name.
    pub static_pods: BTreeMap<String, StaticPod>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(transform = schema::add_content_file_key)]
pub struct HostFile {
    /// The file's content.
    #[schemars(with = "Option<schema::Text>")]
    pub content: Option<String>,
    /// The file's mode, in octal. Default: 0600.
    #[schemars(with = "Option<schema::Text>")]
    pub mode: Option<String>,
    /// Only on nodes of this role.
    pub role: Option<NodeRole>,
}

impl HostFile {
    /// `None` if `mode` is not valid.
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
    /// The directory that tools are installed in.
    #[serde(rename = "folder")]
    pub directory: PathBuf,
    /// The tools to install, by name. kubectl, helm, etcdctl, ctr and crictl come with the cluster, and need no `url`.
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
    /// The URL of the tool's binary, or of an archive that holds it.
    pub url: Option<Url>,
    /// The download's digest.
    pub sha256: Option<Sha256>,
    /// Environment variables for the tool. The caller's own values take precedence.
    #[schemars(with = "BTreeMap<String, schema::Text>")]
    pub env: BTreeMap<String, String>,
    /// Only on nodes of this role.
    pub role: Option<NodeRole>,
}

/// An archive of container images.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ImageArchive {
    /// The archive's URL. Not needed if a bundle has the archive.
    #[serde(default)]
    pub url: Option<Url>,
    /// The archive's digest.
    pub sha256: Sha256,
}

/// The pods that empty a released volume whose reclaim policy is `Recycle`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
#[schemars(transform = schema::add_recycler_file_keys)]
pub struct Recycler {
    /// A copy of evenkeel's helper image, for the built-in templates. Default: the image that each node builds.
    pub image: Option<String>,
    /// Your own template for hostPath volumes: one Pod, as YAML.
    pub host_path: Option<String>,
    /// Your own template for NFS volumes: one Pod, as YAML.
    pub nfs: Option<String>,
}
