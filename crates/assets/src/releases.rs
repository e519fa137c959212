//! The upstream projects' releases: where they are, what they hold and their pinned digests.

use evenkeel_api::assets::{Arch, Binary};
use evenkeel_config::{Artifact, Sha256, Version};
use url::Url;

pub const UPSTREAM_KUBERNETES: Version = Version::new(1, 34, 10);
pub const PACKAGES_KUBERNETES: Version = Version::new(1, 34, 3);
/// The built-in pod network cannot do without these.
pub const REQUIRED_CNI_PLUGINS: [&str; 4] = ["bridge", "host-local", "loopback", "portmap"];

pub const ARTIFACTS: [Artifact; 12] = [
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
    }
}

/// [`binaries`], followed by the optional ones that only some downloads have.
pub(crate) fn possible_binaries(artifact: Artifact) -> impl Iterator<Item = Binary> {
    binaries(artifact).iter().copied().chain((artifact == Artifact::Etcd).then_some(Binary::Etcdutl))
}

/// Its key under `assets.programs`.
pub fn name(artifact: Artifact) -> &'static str {
    binaries(artifact).first().map_or("cni-plugins", |main| main.name())
}

/// The default release of a project other than Kubernetes.
fn own_version(artifact: Artifact) -> Option<Version> {
    match artifact {
        Artifact::Etcd => Some(Version::new(3, 5, 33)),
        Artifact::Containerd => Some(Version::new(2, 1, 9)),
        Artifact::Runc => Some(Version::new(1, 3, 6)),
        Artifact::CniPlugins => Some(Version::new(1, 9, 1)),
        Artifact::Coredns => Some(Version::new(1, 14, 7)),
        Artifact::Helm => Some(Version::new(3, 18, 4)),
        _ => None,
    }
}

pub(crate) fn is_kubernetes(artifact: Artifact) -> bool {
    own_version(artifact).is_none()
}

pub fn default_version(artifact: Artifact, kubernetes: Version) -> Version {
    own_version(artifact).unwrap_or(kubernetes)
}

/// `HOST/PATH` of the official download.
pub fn location(artifact: Artifact, version: Version, arch: Arch) -> String {
    let v = version;
    let arch = arch.name();
    let (project, file) = match artifact {
        Artifact::Etcd => ("etcd-io/etcd", format!("etcd-v{v}-linux-{arch}.tar.gz")),
        Artifact::Containerd => ("containerd/containerd", format!("containerd-static-{v}-linux-{arch}.tar.gz")),
        Artifact::Runc => ("opencontainers/runc", format!("runc.{arch}")),
        Artifact::CniPlugins => ("containernetworking/plugins", format!("cni-plugins-linux-{arch}-v{v}.tgz")),
        Artifact::Coredns => ("coredns/coredns", format!("coredns_{v}_linux_{arch}.tgz")),
        Artifact::Helm => return format!("get.helm.sh/helm-v{v}-linux-{arch}.tar.gz"),
        _ => return format!("dl.k8s.io/release/v{v}/bin/linux/{arch}/{}", name(artifact)),
    };
    format!("github.com/{project}/releases/download/v{v}/{file}")
}

pub(crate) fn url(location: &str, mirror: Option<&Url>) -> Option<Url> {
    let Some(mirror) = mirror else { return Url::parse(&format!("https://{location}")).ok() };
    let mut url = mirror.clone();
    url.path_segments_mut().ok()?.pop_if_empty().extend(location.split('/'));
    Some(url)
}

/// The pinned releases of a download, oldest first.
pub fn pins(artifact: Artifact, arch: Arch) -> Vec<(Version, Sha256)> {
    let pin = |line: &str| match line.split(' ').collect::<Vec<_>>()[..] {
        [download, version, built_for, sha256] if download == name(artifact) && built_for == arch.name() => {
            Some((version.parse().ok()?, sha256.parse().ok()?))
        }
        _ => None,
    };
    let mut pins: Vec<_> = include_str!("pins.txt").lines().filter_map(pin).collect();
    pins.sort();
    pins
}

pub(crate) fn pin(artifact: Artifact, version: Version, arch: Arch) -> Option<Sha256> {
    pins(artifact, arch).into_iter().find_map(|(pinned, sha256)| (pinned == version).then_some(sha256))
}
