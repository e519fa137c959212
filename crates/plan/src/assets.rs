//! Which programs a node wants, and which it has.

use std::collections::BTreeMap;

use evenkeel_config::{Artifact, Download, Sha256, Version};
use serde::{Deserialize, Serialize};
use url::Url;

/// The first file in a store. A folder that has other things and not this is someone else's.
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

/// Everything that decides which programs are fetched.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AssetRequest {
    pub source: Source,
    /// Absent: the source's default, or whatever the bundle holds.
    pub kubernetes: Option<Version>,
    pub mirror: Option<Url>,
    pub programs: BTreeMap<Artifact, Download>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Program {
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
    /// The agent. A set has it from the first upgrade of evenkeel on.
    Evenkeel,
}

impl Program {
    /// All that every set must hold.
    pub const ALL: [Self; 13] = [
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
    ];

    pub fn is_for_controllers_only(self) -> bool {
        use Program::*;
        matches!(self, Etcd | Etcdctl | Etcdutl | KubeApiserver | KubeControllerManager | KubeScheduler | Kubectl)
    }

    /// The program's file name.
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
            Self::Evenkeel => "evenkeel",
        }
    }
}

/// One file in the store.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Asset {
    pub sha256: Sha256,
    pub size: u64,
    /// What the program says of itself, or else what its source says.
    pub version: Version,
}

/// A resolved request: every program, by digest.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct AssetSet {
    pub arch: Arch,
    pub kubernetes: Version,
    pub programs: BTreeMap<Program, Asset>,
    /// By file name. At least bridge, host-local, loopback and portmap.
    pub cni_plugins: BTreeMap<String, Asset>,
}

impl AssetSet {
    pub fn version_of(&self, program: Program) -> Option<Version> {
        self.programs.get(&program).map(|asset| asset.version)
    }

    pub fn with_agent(mut self, agent: Option<&Asset>) -> Self {
        self.programs.remove(&Program::Evenkeel);
        self.programs.extend(agent.map(|agent| (Program::Evenkeel, agent.clone())));
        self
    }

    pub fn digests(&self) -> impl Iterator<Item = Sha256> {
        self.files().map(|(_, asset)| asset.sha256)
    }

    pub fn for_worker(&self) -> Self {
        let mut set = self.clone();
        set.programs.retain(|program, _| !program.is_for_controllers_only());
        set
    }

    /// Every program and plugin, with its file name.
    pub fn files(&self) -> impl Iterator<Item = (&str, &Asset)> {
        let programs = self.programs.iter().map(|(program, asset)| (program.name(), asset));
        programs.chain(self.cni_plugins.iter().map(|(name, asset)| (name.as_str(), asset)))
    }
}
