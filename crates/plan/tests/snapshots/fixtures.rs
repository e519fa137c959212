//! The configs, nodes and binaries that the snapshots share.

use std::{collections::BTreeMap, fmt::Write, io::ErrorKind, net::SocketAddr};

use evenkeel_api::{
    assets::{Arch, Asset, AssetSet, Binary},
    diagnosis::Diagnosis,
    membership::{ControlPlane, Identity},
};
use evenkeel_config::{Loaded, Origins, Problem, Version};
use similar::TextDiff;

pub const DEFAULTS: &str = "kind: Cluster";
pub const FEATURES: &str = include_str!("features.yaml");

pub fn try_load(yaml: &str) -> Result<Loaded, Vec<Problem>> {
    evenkeel_config::load("cluster.yaml", yaml.as_bytes(), &|_| Err(ErrorKind::NotFound.into()))
}

pub fn load(yaml: &str) -> Loaded {
    try_load(yaml).unwrap()
}

pub fn identity(node: u8) -> Identity {
    Identity::new(format!("n{node}"), [192, 0, 2, node])
}

pub fn socket(node: u8, port: u16) -> SocketAddr {
    SocketAddr::from((identity(node).address, port))
}

pub fn control_plane(node: u8) -> ControlPlane {
    ControlPlane { api: socket(node, 6443), etcd: socket(node, 2379), etcd_peer: socket(node, 2380) }
}

#[derive(Clone, Copy)]
pub struct Versions {
    pub kubernetes: Version,
    pub etcd: Version,
    pub containerd: Version,
}

pub const VERSIONS: Versions =
    Versions { kubernetes: Version::new(1, 34, 3), etcd: Version::new(3, 6, 5), containerd: Version::new(2, 1, 4) };

/// Each binary's digest follows from its name and version.
pub fn assets(versions: Versions) -> AssetSet {
    let mut binaries = BTreeMap::new();
    for binary in Binary::ALL {
        let version = match binary {
            Binary::Etcd | Binary::Etcdctl => versions.etcd,
            Binary::Containerd | Binary::ContainerdShimRuncV2 | Binary::Ctr => versions.containerd,
            Binary::Runc => Version::new(1, 3, 0),
            Binary::Coredns => Version::new(1, 12, 1),
            Binary::Helm => Version::new(3, 19, 0),
            _ => versions.kubernetes,
        };
        let sha256 = evenkeel_pki::sha256(format!("{} {version}", binary.name()).as_bytes());
        binaries.insert(binary, Asset { sha256, size: 1, version });
    }
    AssetSet {
        arch: Arch::Amd64,
        kubernetes: versions.kubernetes,
        binaries,
        cni_plugins: BTreeMap::new(),
        extras: Vec::new(),
        releases: BTreeMap::new(),
    }
}

/// A unified diff. Each hunk is headed by the last `## ` line before it, rather than by line numbers.
pub fn diff(base: &str, variant: &str) -> String {
    let lines: Vec<&str> = variant.lines().collect();
    let changes = TextDiff::from_lines(base, variant);
    let mut text = String::new();
    for hunk in changes.unified_diff().context_radius(1).iter_hunks() {
        let start = hunk.ops()[0].new_range().start;
        let heading = lines[..=start].iter().rev().find_map(|line| line.strip_prefix("## "));
        writeln!(text, "@@ {}", heading.unwrap_or_default()).unwrap();
        for change in hunk.iter_changes() {
            write!(text, "{}{}", change.tag(), change.value()).unwrap();
        }
    }
    if text.is_empty() {
        return "no difference\n".into();
    }
    text
}

pub fn show_problems(problems: Vec<Problem>, origins: &Origins) -> String {
    let mut text = String::new();
    for problem in problems {
        writeln!(text, "{}", problem.located(origins)).unwrap();
    }
    text
}

pub fn show_diagnosis(diagnosis: &Diagnosis) -> String {
    let mut text = format!("{}\n", diagnosis.message);
    for detail in &diagnosis.details {
        writeln!(text, "  {detail}").unwrap();
    }
    if let Some(hint) = &diagnosis.hint {
        writeln!(text, "hint: {hint}").unwrap();
    }
    text
}
