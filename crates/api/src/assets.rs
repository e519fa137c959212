//! Which binaries a node wants, and which it has.

use std::collections::BTreeMap;

use evenkeel_config::{Artifact, Cluster, Component, Download, Sha256, Version};
use serde::{Deserialize, Serialize};
use url::Url;

/// The first file in a store. A directory that has other things and not this is someone else's.
pub const STORE_MARKER: &str = "evenkeel-store";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Arch {
    Amd64,
    Arm64,
}

impl Arch {
    pub const HOST: Self = if cfg!(target_arch = "aarch64") { Self::Arm64 } else { Self::Amd64 };

    pub fn name(self) -> &'static str {
        match self {
            Self::Amd64 => "amd64",
            Self::Arm64 => "arm64",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "lowercase")]
pub enum Source {
    Upstream,
    Packages,
    /// `location` is an absolute path, or a URL. A URL needs the digest.
    Bundle {
        location: String,
        sha256: Option<Sha256>,
    },
    /// The controllers of the cluster that the node joined.
    Cluster,
}

impl Source {
    /// Whether fetching reads the `AWS_` variables, which are stored for no other source.
    pub fn is_in_s3(&self) -> bool {
        matches!(self, Self::Bundle { location, .. } if location.starts_with(evenkeel_config::S3Url::SCHEME))
    }
}

/// Everything that decides which binaries are fetched.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AssetRequest {
    pub source: Source,
    /// `None` means the source's default, or whatever the bundle holds.
    pub kubernetes: Option<Version>,
    pub mirror: Option<Url>,
    #[serde(rename = "programs")]
    pub binaries: BTreeMap<Artifact, Download>,
    pub extras: Vec<ExtraRequest>,
}

/// What the config adds to the binaries that every cluster has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ExtraKind {
    Tool,
    Images,
    /// Only a bundle contains charts. Otherwise a chart is pulled when it is installed, so that its repository cannot
    /// hold up a node.
    Chart,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ExtraRequest {
    pub kind: ExtraKind,
    /// The file name.
    pub name: String,
    pub url: Option<Url>,
    pub sha256: Sha256,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Extra {
    pub kind: ExtraKind,
    pub name: String,
    /// The digest of the download or, for a chart, of its location and version.
    pub origin: Sha256,
    pub asset: Asset,
}

/// The file name of each chart in the store.
pub const CHART_FILE: &str = "chart.tgz";

impl AssetRequest {
    pub fn new(source: Source) -> Self {
        Self { source, kubernetes: None, mirror: None, binaries: BTreeMap::new(), extras: Vec::new() }
    }
}

impl ExtraRequest {
    pub fn all(cluster: &Cluster) -> Vec<Self> {
        let tools = cluster.tools.install.iter().filter_map(|(name, tool)| {
            Some(Self { kind: ExtraKind::Tool, name: name.clone(), url: tool.url.clone(), sha256: tool.sha256? })
        });
        let images = cluster.assets.images.iter().map(|(name, archive)| {
            let name = format!("{name}.tar");
            let url = archive.url.clone();
            Self { kind: ExtraKind::Images, name, url, sha256: archive.sha256 }
        });
        tools.chain(images).collect()
    }

    /// The config path that asks for it.
    pub fn field(&self) -> String {
        match self.kind {
            ExtraKind::Tool => format!("tools.install.{}", self.name),
            _ => format!("assets.images.{}", self.name.trim_end_matches(".tar")),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Binary {
    Etcd,
    Etcdctl,
    /// Only etcd 3.5 and later have it, and from 3.6 nothing else restores a snapshot.
    Etcdutl,
    Containerd,
    ContainerdShimRuncV2,
    Ctr,
    Runc,
    Coredns,
    KubeApiserver,
    KubeControllerManager,
    KubeScheduler,
    Kubelet,
    KubeProxy,
    Kubectl,
    Helm,
    /// The agent. A set has it from the first upgrade of evenkeel on.
    Evenkeel,
}

impl Binary {
    /// The binaries that every set must hold.
    pub const ALL: [Self; 14] = [
        Self::Etcd,
        Self::Etcdctl,
        Self::Containerd,
        Self::ContainerdShimRuncV2,
        Self::Ctr,
        Self::Runc,
        Self::Coredns,
        Self::KubeApiserver,
        Self::KubeControllerManager,
        Self::KubeScheduler,
        Self::Kubelet,
        Self::KubeProxy,
        Self::Kubectl,
        Self::Helm,
    ];

    pub fn is_for_controllers_only(self) -> bool {
        use Binary::*;
        matches!(
            self,
            Etcd | Etcdctl | Etcdutl | KubeApiserver | KubeControllerManager | KubeScheduler | Kubectl | Helm
        )
    }

    /// The binary's file name.
    pub fn name(self) -> &'static str {
        match self {
            Self::Etcd => "etcd",
            Self::Etcdctl => "etcdctl",
            Self::Etcdutl => "etcdutl",
            Self::Containerd => "containerd",
            Self::ContainerdShimRuncV2 => "containerd-shim-runc-v2",
            Self::Ctr => "ctr",
            Self::Runc => "runc",
            Self::Coredns => "coredns",
            Self::KubeApiserver => "kube-apiserver",
            Self::KubeControllerManager => "kube-controller-manager",
            Self::KubeScheduler => "kube-scheduler",
            Self::Kubelet => "kubelet",
            Self::KubeProxy => "kube-proxy",
            Self::Kubectl => "kubectl",
            Self::Helm => "helm",
            Self::Evenkeel => "evenkeel",
        }
    }
}

/// One file in the store.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Asset {
    pub sha256: Sha256,
    pub size: u64,
    /// The version that the binary reports, or else the one that its source gives.
    pub version: Version,
}

/// A resolved request: every binary, by digest.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct AssetSet {
    pub arch: Arch,
    pub kubernetes: Version,
    #[serde(rename = "programs")]
    pub binaries: BTreeMap<Binary, Asset>,
    /// By file name. At least bridge, host-local, loopback and portmap.
    pub cni_plugins: BTreeMap<String, Asset>,
    pub extras: Vec<Extra>,
}

impl AssetSet {
    pub fn version_of(&self, binary: Binary) -> Option<Version> {
        self.binaries.get(&binary).map(|asset| asset.version)
    }

    pub fn extra(&self, kind: ExtraKind, name: &str, origin: Sha256) -> Option<&Extra> {
        self.extras.iter().find(|extra| (extra.kind, extra.name.as_str(), extra.origin) == (kind, name, origin))
    }

    pub fn with_agent(mut self, agent: Option<&Asset>) -> Self {
        self.binaries.remove(&Binary::Evenkeel);
        self.binaries.extend(agent.map(|agent| (Binary::Evenkeel, agent.clone())));
        self
    }

    pub fn digests(&self) -> impl Iterator<Item = Sha256> {
        self.files().map(|(_, asset)| asset.sha256)
    }

    pub fn for_worker(&self) -> Self {
        let mut set = self.clone();
        set.binaries.retain(|binary, _| !binary.is_for_controllers_only());
        set.extras.retain(|extra| extra.kind != ExtraKind::Chart);
        set
    }

    /// Every binary, plugin and extra, with its file name.
    pub fn files(&self) -> impl Iterator<Item = (&str, &Asset)> {
        let binaries = self.binaries.iter().map(|(binary, asset)| (binary.name(), asset));
        let extras = self.extras.iter().map(|extra| (extra.name.as_str(), &extra.asset));
        binaries.chain(self.cni_plugins.iter().map(|(name, asset)| (name.as_str(), asset))).chain(extras)
    }
}

/// The balancer has none: it is a command of our own binary.
pub fn binary_of(component: Component) -> Option<Binary> {
    Some(match component {
        Component::Balancer => return None,
        Component::Etcd | Component::Auxiliary(_) | Component::Datastore(_) => Binary::Etcd,
        Component::Containerd => Binary::Containerd,
        Component::KubeApiserver => Binary::KubeApiserver,
        Component::KubeControllerManager => Binary::KubeControllerManager,
        Component::KubeScheduler => Binary::KubeScheduler,
        Component::Kubelet => Binary::Kubelet,
        Component::KubeProxy => Binary::KubeProxy,
    })
}
