//! Releases that evenkeel has no pin for, from a mirror that has their checksums.

use evenkeel_api::assets::{Arch, AssetSet, Binary};
use evenkeel_assets::releases;
use evenkeel_config::{Artifact, Version, VersionSpec};
use evenkeel_lab::Init;
use evenkeel_plan::node::end_of_life;
use serde_json::{Value, json};

use crate::{
    assets::{RealBinaries, STORE, Server, digest, serve},
    harness::{CONFIG, Node, STATE, expect},
    scenario::{Fixture, scenarios},
};

/// The real binaries on a mirror, under release numbers that have no pin.
pub struct Unpinned {
    pub kubernetes: Version,
    /// The config's `assets`, which name the minor version of each of the other programs.
    pub assets: Value,
    /// The digest of each download of Kubernetes.
    digests: Vec<(Artifact, String)>,
}

impl Unpinned {
    pub fn publish(server: &Server) -> Self {
        let real = RealBinaries::unpack();
        let kubernetes = Version { patch: 90, ..real.set.kubernetes };
        let mut assets = json!({"mirror": server.url("mirror")});
        let mut digests = Vec::new();
        for artifact in real.artifacts() {
            let name = releases::name(artifact);
            let is_kubernetes = name.starts_with("kube");
            let minor = VersionSpec::minor_of(real.set.version_of_artifact(artifact).unwrap());
            let after_pins = releases::newest_pin(artifact, minor, Arch::HOST).map_or(0, |pin| pin.patch + 1);
            let version = if is_kubernetes { kubernetes } else { Version { patch: after_pins, ..minor.lowest() } };
            let path = download_path(artifact, version);
            let content = real.download(artifact, &path);
            let sha256 = digest(&content);
            server.put(&checksum_path(artifact, version), format!("{sha256}  {}\n", path.rsplit('/').next().unwrap()));
            server.put(&path, content);
            if is_kubernetes {
                digests.push((artifact, sha256));
            } else {
                assets["programs"][name] = json!({"version": minor});
            }
        }
        let unpinned = Self { kubernetes, assets, digests };
        unpinned.announce(server, kubernetes);
        unpinned
    }

    pub fn minor(&self) -> VersionSpec {
        VersionSpec::minor_of(self.kubernetes)
    }

    /// Makes this the newest patch of Kubernetes, with the checksums of the same binaries.
    fn announce(&self, server: &Server, version: Version) {
        for (artifact, sha256) in &self.digests {
            server.put(&checksum_path(*artifact, version), sha256.clone());
        }
        server.put(&format!("mirror/{}", releases::stable_location(self.minor())), format!("v{version}"));
    }
}

fn download_path(artifact: Artifact, version: Version) -> String {
    format!("mirror/{}", releases::location(artifact, version, Arch::HOST))
}

fn checksum_path(artifact: Artifact, version: Version) -> String {
    format!("mirror/{}", releases::checksum_location(artifact, version, Arch::HOST))
}

struct Mirrored {
    server: Server,
    mirror: Unpinned,
    node: Node,
}

impl Fixture for Mirrored {
    fn print_evidence(&self) {
        let paths = Vec::from_iter(self.server.requests().into_iter().rev().take(20).map(|request| request.path));
        eprintln!("the mirror's last requests, newest first: {paths:#?}");
        self.node.print_evidence();
    }
}

#[test]
fn a_cluster_runs_releases_that_have_no_pin() {
    let node = Node::boot(Init::Plain);
    let server = serve(&node);
    let mirror = Unpinned::publish(&server);
    let config = format!("kubernetes:\n  version: {}\nassets: {}\n", mirror.minor(), mirror.assets);
    node.host.write(CONFIG, config).unwrap();
    scenarios!(
        Mirrored { server, mirror, node },
        a_mistyped_release_changes_nothing,
        a_wrong_checksum_is_refused,
        a_minor_version_is_resolved_and_its_digests_are_stored,
        status_warns_of_versions_past_their_end_of_life,
        only_an_upgrade_takes_a_newer_patch,
        a_repair_uses_the_stored_digest,
        |mirrored| crate::upgrades::steps_come_from_a_mirror(&mirrored.server, &mirrored.node),
    );
}

fn a_mistyped_release_changes_nothing(Mirrored { mirror, node, .. }: &Mirrored) {
    let typo = Version { patch: 999, ..mirror.kubernetes };
    node.sh(&format!("sed '2s/: .*/: {typo}/' cluster.yaml > typo.yaml"));
    expect(node.run("evenkeel up -c typo.yaml"), 2, &[&format!("{typo} has no published checksum"), "typo.yaml:2"]);
    node.sh(&format!("test ! -e {STATE}"));
}

fn a_wrong_checksum_is_refused(Mirrored { server, mirror, node }: &Mirrored) {
    server.put(&checksum_path(Artifact::Kubelet, mirror.kubernetes), digest(b"another"));
    let refusal = node.run("evenkeel assets fetch -c cluster.yaml");
    mirror.announce(server, mirror.kubernetes);
    expect(refusal, 1, &["kubelet has the wrong digest", &digest(b"another"), "cluster.yaml:3"]);
    assert_eq!(node.sh(&format!("find {STATE}/assets -name 'kubelet*'")), "");
}

#[track_caller]
fn stored_assets(node: &Node) -> AssetSet {
    let stored: Value = serde_json::from_str(&node.sh(&format!("cat {STATE}/node/node.json"))).unwrap();
    serde_json::from_value(stored["desired"]["assets"].clone()).unwrap()
}

fn a_minor_version_is_resolved_and_its_digests_are_stored(Mirrored { mirror, node, .. }: &Mirrored) {
    expect(node.run("evenkeel up -c cluster.yaml"), 0, &[&format!("Kubernetes {} runs", mirror.kubernetes)]);
    let stored = stored_assets(node);
    for (artifact, sha256) in &mirror.digests {
        assert_eq!(stored.releases[artifact].sha256, sha256.parse().ok(), "{artifact:?}");
    }
    for artifact in [Artifact::Etcd, Artifact::Containerd, Artifact::Runc, Artifact::Helm] {
        assert!(stored.releases[&artifact].sha256.is_some(), "{artifact:?}");
    }
}

fn status_warns_of_versions_past_their_end_of_life(Mirrored { mirror, node, .. }: &Mirrored) {
    let due = end_of_life::warnings(&stored_assets(node), evenkeel_agent::unix_time());
    let status = node.until("evenkeel status");
    let shown = status.lines().filter_map(|line| line.strip_prefix("warning: "));
    assert_eq!(Vec::from_iter(shown.filter(|warning| warning.contains("end of life"))), due, "{status}");
    if mirror.kubernetes.minor == 34 {
        assert!(status.contains("warning: Kubernetes 1.34 reached its end of life in 2026-10"), "{status}");
    }
}

fn only_an_upgrade_takes_a_newer_patch(Mirrored { server, mirror, node }: &Mirrored) {
    let newer = Version { patch: mirror.kubernetes.patch + 1, ..mirror.kubernetes };
    mirror.announce(server, newer);
    let asked = server.requests().len();
    expect(node.run("evenkeel apply -c cluster.yaml"), 0, &["Nothing differs"]);
    // Another mirror is another request for binaries, and must lead to the same ones.
    node.sh("sed 's|/mirror|/moved|' cluster.yaml > moved.yaml");
    let plan: Value = serde_json::from_str(&node.sh("evenkeel diff -c moved.yaml -o json")).unwrap();
    assert_eq!((&plan["programs"], server.requests().len()), (&json!([]), asked), "{plan:#}");
    assert_ne!(plan["config"], json!([]));

    expect(node.run(&format!("evenkeel upgrade --kubernetes {}.999", mirror.minor())), 2, &["no published checksum"]);
    let upgrade = format!("evenkeel upgrade --kubernetes {} --dry-run", mirror.minor());
    server.put(&checksum_path(Artifact::Kubectl, newer), digest(b"kubectl"));
    server.put(&download_path(Artifact::Kubectl, newer), "another file");
    expect(node.run(&upgrade), 1, &[&format!("v{newer}/"), "kubectl has the wrong digest"]);
    mirror.announce(server, newer);
    assert_ne!(node.sh(&upgrade), "", "there is no plan");
    assert_eq!(stored_assets(node).kubernetes, mirror.kubernetes);
}

fn a_repair_uses_the_stored_digest(Mirrored { server, mirror, node }: &Mirrored) {
    let kubectl = stored_assets(node).binaries[&Binary::Kubectl].sha256;
    server.put(&checksum_path(Artifact::Kubectl, mirror.kubernetes), digest(b"another"));
    let asked = server.requests().len();
    node.sh(&format!("rm {STORE}/{kubectl}/kubectl"));
    node.recovers(&format!("sha256sum {STORE}/{kubectl}/kubectl | grep '^{kubectl}'"));
    let mut paths = Vec::from_iter(server.requests().into_iter().skip(asked).map(|request| request.path));
    paths.dedup();
    assert_eq!(paths, [download_path(Artifact::Kubectl, mirror.kubernetes)]);
}
