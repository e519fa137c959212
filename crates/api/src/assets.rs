//! Which binaries a node wants, and which it has.

use std::collections::BTreeMap;

use evenkeel_config::{Artifact, Cluster, Component, Download, Sha256, Version, VersionSpec};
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
    pub kubernetes: Option<VersionSpec>,
    pub mirror: Option<Url>,
    #[serde(rename = "programs")]
    pub binaries: BTreeMap<Artifact, Download>,
    pub extras: Vec<ExtraRequest>,
    /// The releases that the cluster ran when the request was made. They take the place of evenkeel's defaults.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub kept: BTreeMap<Artifact, Release>,
}

/// One release of an upstream project.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Release {
    pub version: Version,
    /// The digest of its download. Absent: the pinned one, if there is one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sha256: Option<Sha256>,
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
        let (binaries, kept) = (BTreeMap::new(), BTreeMap::new());
        Self { source, kubernetes: None, mirror: None, binaries, extras: Vec::new(), kept }
    }

    /// Asks for exactly the `running` Kubernetes, unless the request names another.
    pub fn or_running(mut self, running: Option<Version>) -> Self {
        if let Some(running) = running
            && self.kubernetes.is_none_or(|asked| asked.matches(running))
        {
            self.kubernetes = Some(running.into());
        }
        self
    }

    /// Keeps the releases of `running`, which `old` gave, wherever this request names no others.
    pub fn keeping(mut self, old: &Self, running: &AssetSet) -> Self {
        self.kept.clear();
        // Packages and upstream do not have the same versions.
        if (self.source == Source::Packages) != (old.source == Source::Packages) {
            return self;
        }
        for artifact in ARTIFACTS {
            let replaced = old.binaries.get(&artifact).filter(|own| self.binaries.get(&artifact) != Some(own));
            // Upstream need not have a release of the version that the operator's own build reports.
            if replaced.is_some_and(|own| own.url.is_some()) {
                continue;
            }
            let Some(mut release) = running.release_of(artifact) else { continue };
            if running.arch != Arch::HOST || replaced.is_some_and(|own| own.sha256.is_some()) {
                release.sha256 = None;
            }
            self.kept.insert(artifact, release);
        }
        self
    }

    /// Whether the two differ at most in what they keep.
    pub fn asks_the_same(&self, other: &Self) -> bool {
        *self == Self { kept: self.kept.clone(), ..other.clone() }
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
    /// Older clusters and bundles lack it, and so do some sources.
    Crictl,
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
            Self::Crictl => "crictl",
            Self::Evenkeel => "evenkeel",
        }
    }
}

pub const ARTIFACTS: [Artifact; 13] = [
    Artifact::Etcd,
    Artifact::Containerd,
    Artifact::Runc,
    Artifact::CniPlugins,
    Artifact::Coredns,
    Artifact::KubeApiserver,
    Artifact::KubeControllerManager,
    Artifact::KubeScheduler,
    Artifact::Kubelet,
    Artifact::KubeProxy,
    Artifact::Kubectl,
    Artifact::Helm,
    Artifact::Crictl,
];

/// The binaries in a download, the main one first. The CNI plugins are not listed: they are whatever it holds.
pub fn binaries(artifact: Artifact) -> &'static [Binary] {
    match artifact {
        Artifact::Etcd => &[Binary::Etcd, Binary::Etcdctl],
        Artifact::Containerd => &[Binary::Containerd, Binary::ContainerdShimRuncV2, Binary::Ctr],
        Artifact::Runc => &[Binary::Runc],
        Artifact::CniPlugins => &[],
        Artifact::Coredns => &[Binary::Coredns],
        Artifact::KubeApiserver => &[Binary::KubeApiserver],
        Artifact::KubeControllerManager => &[Binary::KubeControllerManager],
        Artifact::KubeScheduler => &[Binary::KubeScheduler],
        Artifact::Kubelet => &[Binary::Kubelet],
        Artifact::KubeProxy => &[Binary::KubeProxy],
        Artifact::Kubectl => &[Binary::Kubectl],
        Artifact::Helm => &[Binary::Helm],
        Artifact::Crictl => &[Binary::Crictl],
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
    #[serde(flatten, with = "stored_binaries")]
    pub binaries: BTreeMap<Binary, Asset>,
    /// By file name. At least bridge, host-local, loopback and portmap.
    pub cni_plugins: BTreeMap<String, Asset>,
    pub extras: Vec<Extra>,
    /// The releases that evenkeel has no pin for, each with the digest that its download was checked against.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub releases: BTreeMap<Artifact, Release>,
}

/// In format 1 a reader refuses an unknown name under `programs`, and passes over an unknown key beside it.
mod stored_binaries {
    use serde::{Deserializer, Serializer};

    use super::{Asset, BTreeMap, Binary, Deserialize, Serialize};

    #[derive(Serialize, Deserialize)]
    struct Stored {
        programs: BTreeMap<Binary, Asset>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        crictl: Option<Asset>,
    }

    pub fn serialize<S: Serializer>(binaries: &BTreeMap<Binary, Asset>, serializer: S) -> Result<S::Ok, S::Error> {
        let mut programs = binaries.clone();
        let crictl = programs.remove(&Binary::Crictl);
        Stored { programs, crictl }.serialize(serializer)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<BTreeMap<Binary, Asset>, D::Error> {
        let Stored { mut programs, crictl } = Stored::deserialize(deserializer)?;
        programs.extend(crictl.map(|asset| (Binary::Crictl, asset)));
        Ok(programs)
    }
}

impl AssetSet {
    pub fn version_of(&self, binary: Binary) -> Option<Version> {
        self.binaries.get(&binary).map(|asset| asset.version)
    }

    /// By the download's last binary, which is the one least likely to be the operator's own build.
    pub fn version_of_artifact(&self, artifact: Artifact) -> Option<Version> {
        match binaries(artifact).last() {
            Some(last) => self.version_of(*last),
            None => self.cni_plugins.values().next().map(|asset| asset.version),
        }
    }

    /// The release to download for these same binaries.
    pub fn release_of(&self, artifact: Artifact) -> Option<Release> {
        let reported = || Some(Release { version: self.version_of_artifact(artifact)?, sha256: None });
        self.releases.get(&artifact).copied().or_else(reported)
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
        // A worker never downloads a release.
        set.releases.clear();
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

#[cfg(test)]
mod tests {
    use super::*;

    const DIGEST: Sha256 = Sha256([1; 32]);

    /// Its etcd is a release with no pin.
    fn running() -> AssetSet {
        let version = Version::new(1, 34, 3);
        let binaries = Binary::ALL.map(|binary| (binary, Asset { sha256: DIGEST, size: 1, version })).into();
        let releases = [(Artifact::Etcd, Release { version: Version::new(3, 5, 99), sha256: Some(DIGEST) })].into();
        let (cni_plugins, extras) = (BTreeMap::new(), Vec::new());
        AssetSet { arch: Arch::HOST, kubernetes: version, binaries, cni_plugins, extras, releases }
    }

    #[test]
    fn a_minor_version_is_satisfied_by_the_patch_that_runs() {
        let asked = |named: Option<&str>| {
            let kubernetes = named.map(|named| named.parse().unwrap());
            let request = AssetRequest { kubernetes, ..AssetRequest::new(Source::Upstream) };
            request.or_running(Some(running().kubernetes)).kubernetes.unwrap().to_string()
        };
        assert_eq!(
            [None, Some("1.34"), Some("1.34.5"), Some("1.35")].map(asked),
            ["1.34.3", "1.34.3", "1.34.5", "1.35"]
        );
    }

    #[test]
    fn a_release_is_kept_only_where_the_new_request_can_lead_to_it() {
        let plain = AssetRequest::new(Source::Upstream);
        let kept = |old: &AssetRequest, set: &AssetSet| plain.clone().keeping(old, set).kept.remove(&Artifact::Etcd);
        let with = |own: Download| AssetRequest { binaries: [(Artifact::Etcd, own)].into(), ..plain.clone() };
        let etcd = running().releases[&Artifact::Etcd];
        let by_version = Some(Release { sha256: None, ..etcd });
        assert_eq!(kept(&plain, &running()), Some(etcd));
        assert_eq!(kept(&AssetRequest::new(Source::Packages), &running()), None);

        let by_digest = Download { sha256: Some(DIGEST), ..Download::default() };
        assert_eq!(kept(&with(by_digest.clone()), &running()), by_version);
        assert_eq!(kept(&with(Download { url: "https://own.test".parse().ok(), ..by_digest }), &running()), None);
        let arch = if Arch::HOST == Arch::Amd64 { Arch::Arm64 } else { Arch::Amd64 };
        assert_eq!(kept(&plain, &AssetSet { arch, ..running() }), by_version);
    }
}
