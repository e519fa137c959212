//! The upstream projects' releases: where they are, what they hold and their pinned digests.

pub use evenkeel_api::assets::{ARTIFACTS, binaries};
use evenkeel_api::assets::{Arch, Binary};
use evenkeel_config::{Artifact, Sha256, Version, VersionSpec};
use url::Url;

pub const UPSTREAM_KUBERNETES: Version = Version::new(1, 36, 7);
pub const PACKAGES_KUBERNETES: Version = Version::new(1, 34, 3);
/// The built-in pod network cannot do without these.
pub const REQUIRED_CNI_PLUGINS: [&str; 4] = ["bridge", "host-local", "loopback", "portmap"];

/// [`binaries`], followed by the optional ones that only some downloads have.
pub(crate) fn possible_binaries(artifact: Artifact) -> impl Iterator<Item = Binary> {
    binaries(artifact).iter().copied().chain((artifact == Artifact::Etcd).then_some(Binary::Etcdutl))
}

/// Its key under `assets.programs`.
pub fn name(artifact: Artifact) -> &'static str {
    binaries(artifact).first().map_or("cni-plugins", |main| main.name())
}

pub(crate) fn is_kubernetes(artifact: Artifact) -> bool {
    use Artifact::*;
    matches!(artifact, KubeApiserver | KubeControllerManager | KubeScheduler | Kubelet | KubeProxy | Kubectl)
}

/// The release that a new cluster of that Kubernetes gets.
pub fn default_version(artifact: Artifact, kubernetes: Version) -> Version {
    match artifact {
        Artifact::Etcd => Version::new(3, 5, 33),
        Artifact::Containerd => Version::new(2, 3, 4),
        Artifact::Runc => Version::new(1, 4, 3),
        Artifact::CniPlugins => Version::new(1, 9, 1),
        Artifact::Coredns => Version::new(1, 14, 7),
        Artifact::Helm => Version::new(4, 3, 0),
        // It is released for each minor version of Kubernetes, and works with the neighbouring ones.
        Artifact::Crictl => {
            let pinned = pins(artifact, Arch::HOST).into_iter().map(|(version, _)| version);
            pinned.min_by_key(|version| version.minor.abs_diff(kubernetes.minor)).unwrap_or(kubernetes)
        }
        _ => kubernetes,
    }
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
        Artifact::Crictl => ("kubernetes-sigs/cri-tools", format!("crictl-v{v}-linux-{arch}.tar.gz")),
        Artifact::Helm => return format!("get.helm.sh/helm-v{v}-linux-{arch}.tar.gz"),
        _ => return format!("dl.k8s.io/release/v{v}/bin/linux/{arch}/{}", name(artifact)),
    };
    format!("github.com/{project}/releases/download/v{v}/{file}")
}

/// `HOST/PATH` of the checksum that the project publishes beside that download.
pub fn checksum_location(artifact: Artifact, version: Version, arch: Arch) -> String {
    let download = location(artifact, version, arch);
    let (directory, _) = download.rsplit_once('/').unwrap_or_default();
    match artifact {
        Artifact::Etcd => format!("{directory}/SHA256SUMS"),
        Artifact::Runc => format!("{directory}/runc.sha256sum"),
        Artifact::Containerd | Artifact::Helm => format!("{download}.sha256sum"),
        _ => format!("{download}.sha256"),
    }
}

/// `HOST/PATH` of the file in which Kubernetes names the newest patch of that minor version.
pub fn stable_location(VersionSpec { major, minor, .. }: VersionSpec) -> String {
    format!("dl.k8s.io/release/stable-{major}.{minor}.txt")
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

pub fn newest_pin(artifact: Artifact, wanted: VersionSpec, arch: Arch) -> Option<Version> {
    pins(artifact, arch).into_iter().map(|(version, _)| version).rfind(|version| wanted.matches(*version))
}

pub(crate) fn pin(artifact: Artifact, version: Version, arch: Arch) -> Option<Sha256> {
    pins(artifact, arch).into_iter().find_map(|(pinned, sha256)| (pinned == version).then_some(sha256))
}
