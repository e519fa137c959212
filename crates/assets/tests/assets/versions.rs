//! Releases that have no pin, minor versions, and the versions that a cluster keeps.

use std::fs;

use evenkeel_api::assets::{Arch, AssetRequest, AssetSet, Binary, Release};
use evenkeel_assets::{Unobserved, check_releases, releases, resolve_kubernetes};
use evenkeel_config::{Artifact, Download, Version, VersionSpec};

use crate::{
    fixture::{Fixture, gzip, script, sha256, tar},
    server::Fault,
};

const STABLE: &str = "mirror/dl.k8s.io/release/stable-1.40.txt";
/// None of them is pinned.
const FUTURE: [(Artifact, &str); 7] = [
    (Artifact::Etcd, "3.9.1"),
    (Artifact::Containerd, "2.9.1"),
    (Artifact::Runc, "1.9.1"),
    (Artifact::CniPlugins, "1.19.1"),
    (Artifact::Coredns, "1.19.1"),
    (Artifact::Helm, "4.9.1"),
    (Artifact::Crictl, "1.40.1"),
];

fn version(text: &str) -> Version {
    text.parse().unwrap()
}

fn spec(text: &str) -> VersionSpec {
    text.parse().unwrap()
}

fn naming(version: VersionSpec) -> Download {
    Download { version: Some(version), ..Download::default() }
}

fn checksum_path(fixture: &Fixture, artifact: Artifact, release: &str) -> String {
    fixture.mirrored(&releases::checksum_location(artifact, version(release), Arch::HOST))
}

/// Puts a release on the mirror, with its checksum. `build` tells it from another file of the same release.
fn publish(fixture: &Fixture, artifact: Artifact, release: &str, build: &str) {
    let mut names = Vec::from_iter(releases::binaries(artifact).iter().map(|binary| binary.name()));
    if names.is_empty() {
        names = releases::REQUIRED_CNI_PLUGINS.to_vec();
    }
    let files = Vec::from_iter(names.into_iter().map(|name| (name, script(&format!("{name} v{release} {build}")))));
    let location = releases::location(artifact, version(release), Arch::HOST);
    let content = if location.ends_with("gz") { gzip(&tar(&files)) } else { files[0].1.clone() };
    let line = format!("{}  {}\n", sha256(&content), location.rsplit('/').next().unwrap());
    fixture.server.put(&checksum_path(fixture, artifact, release), line);
    fixture.server.put(&fixture.mirrored(&location), content);
}

fn publish_kubernetes(fixture: &Fixture, release: &str) {
    for artifact in releases::ARTIFACTS.into_iter().filter(|artifact| releases::name(*artifact).starts_with("kube")) {
        publish(fixture, artifact, release, "");
    }
    fixture.server.put(STABLE, format!("v{release}\n"));
}

/// A mirror of releases from the future, and a request for the minor version of each.
fn future() -> Fixture {
    let mut fixture = Fixture::new();
    publish_kubernetes(&fixture, "1.40.2");
    fixture.request.kubernetes = Some(spec("1.40"));
    fixture.request.binaries.clear();
    for (artifact, release) in FUTURE {
        publish(&fixture, artifact, release, "");
        fixture.request.binaries.insert(artifact, naming(VersionSpec::minor_of(version(release))));
    }
    fixture
}

#[test]
fn checksums_are_looked_for_where_each_project_publishes_them() {
    let file = |artifact| {
        let location = releases::checksum_location(artifact, version("1.2.3"), Arch::Arm64);
        location.replace("/releases/download", "")
    };
    assert_eq!(
        FUTURE.map(|(artifact, _)| file(artifact)),
        [
            "github.com/etcd-io/etcd/v1.2.3/SHA256SUMS",
            "github.com/containerd/containerd/v1.2.3/containerd-static-1.2.3-linux-arm64.tar.gz.sha256sum",
            "github.com/opencontainers/runc/v1.2.3/runc.sha256sum",
            "github.com/containernetworking/plugins/v1.2.3/cni-plugins-linux-arm64-v1.2.3.tgz.sha256",
            "github.com/coredns/coredns/v1.2.3/coredns_1.2.3_linux_arm64.tgz.sha256",
            "get.helm.sh/helm-v1.2.3-linux-arm64.tar.gz.sha256sum",
            "github.com/kubernetes-sigs/cri-tools/v1.2.3/crictl-v1.2.3-linux-arm64.tar.gz.sha256",
        ]
    );
    assert_eq!(file(Artifact::Kubelet), "dl.k8s.io/release/v1.2.3/bin/linux/arm64/kubelet.sha256");
}

#[test]
fn each_minor_version_becomes_its_newest_patch_and_its_digest_is_stored() {
    let fixture = future();
    publish(&fixture, Artifact::Etcd, "3.9.4", "");
    fixture.server.fail(STABLE, [Fault::Status(503), Fault::HangUp, Fault::Cut(3)]);
    let set = fixture.obtain().unwrap();
    assert_eq!((set.kubernetes, set.version_of(Binary::Etcd)), (version("1.40.2"), Some(version("3.9.4"))));
    for (artifact, release) in &FUTURE[1..] {
        assert_eq!(set.version_of_artifact(*artifact), Some(version(release)));
    }
    assert_eq!(set.releases.len(), releases::ARTIFACTS.len());
    let kubelet = Release { version: set.kubernetes, sha256: Some(set.binaries[&Binary::Kubelet].sha256) };
    assert_eq!(set.releases[&Artifact::Kubelet], kubelet);
}

#[test]
fn a_checksum_that_is_wrong_missing_or_unreadable_stops_the_fetch() {
    let mut fixture = future();
    let path = checksum_path(&fixture, Artifact::Kubelet, "1.40.2");
    fixture.server.put(&path, sha256(b"another").to_string());
    fixture.refused("kubelet has the wrong digest");
    fixture.server.put(&path, "<html>Sign in</html>");
    fixture.refused("holds no SHA-256 digest of kubelet");
    fixture.server.put(&path, vec![b' '; 1 << 20]);
    fixture.refused("is too large");
    fixture.server.put(STABLE, "v1.41.0");
    fixture.refused("names no release of Kubernetes 1.40");

    for (wanted, words) in [("1.40.3", "1.40.3 has no published checksum"), ("1.41", "no release of Kubernetes 1.41")] {
        fixture.request.kubernetes = Some(spec(wanted));
        assert_eq!(fixture.refused(words).config_path().as_deref(), Some("kubernetes.version"));
    }
    fixture.request.kubernetes = Some(spec("1.40.2"));
    fixture.request.binaries.insert(Artifact::Runc, naming(spec("1.8")));
    assert_eq!(fixture.refused("no release of runc 1.8").config_path().as_deref(), Some("assets.programs.runc"));
}

#[test]
fn a_typo_is_refused_beforehand_and_a_server_that_fails_is_not_waited_for() {
    let mut fixture = future();
    let refused = |fixture: &Fixture| check_releases(&fixture.store, &fixture.request).map(|problem| problem.path);
    assert_eq!(refused(&fixture), None);
    fixture.request.binaries.insert(Artifact::Runc, naming(spec("1.9.11")));
    assert_eq!(refused(&fixture).as_deref(), Some("assets.programs.runc.version"));
    assert!(fixture.obtain().unwrap_err().is_no_such_release());
    fixture.server.fail(STABLE, vec![Fault::Status(503); 2]);
    assert_eq!((refused(&fixture), fixture.server.faults_left()), (None, 1));
}

#[test]
fn an_upgrade_keeps_its_crictl_if_the_mirror_lacks_the_newer_one() {
    let mut fixture = future();
    publish(&fixture, Artifact::Crictl, "1.30.0", "");
    fixture.request.binaries.insert(Artifact::Crictl, naming(spec("1.30.0")));
    let set = fixture.obtain().unwrap();
    let old = fixture.request.clone();
    publish_kubernetes(&fixture, "1.41.0");
    fixture.request.binaries.clear();
    fixture.request = AssetRequest { kubernetes: Some(spec("1.41.0")), ..fixture.request }.keeping(&old, &set);
    assert_eq!(fixture.obtain().unwrap().version_of(Binary::Crictl), Some(version("1.30.0")));
    fixture.seen.await_line("crictl 1.36.0 is left out");
}

#[test]
fn a_pin_counts_for_more_than_a_published_checksum() {
    let mut fixture = future();
    publish(&fixture, Artifact::Runc, "1.4.3", "");
    fixture.request.binaries.insert(Artifact::Runc, naming(spec("1.4.3")));
    fixture.refused("has the wrong digest");
    assert_eq!(fixture.server.starts(&checksum_path(&fixture, Artifact::Runc, "1.4.3")), []);
}

#[test]
fn a_pinned_digest_alone_names_its_own_release_and_not_the_default() {
    let mut fixture = Fixture::new();
    let (_, oldest) = releases::pins(Artifact::Helm, Arch::HOST)[0];
    fixture.request.binaries.insert(Artifact::Helm, Download { sha256: Some(oldest), ..Download::default() });
    fixture.refused("helm-v3.18.4");
}

#[test]
fn a_repair_trusts_the_stored_digest_and_not_what_is_published_now() {
    let fixture = future();
    let set = fixture.obtain().unwrap();
    publish_kubernetes(&fixture, "1.40.3");
    publish(&fixture, Artifact::Etcd, "3.9.2", "");
    let before = fixture.server.requests().len();
    fs::remove_dir_all(fixture.root()).unwrap();
    assert_eq!(fixture.repair(&set).unwrap(), set);
    assert_eq!(fixture.server.requests().len() - before, releases::ARTIFACTS.len(), "one for each download");

    publish(&fixture, Artifact::Etcd, "3.9.1", "tampered with");
    fs::remove_file(fixture.path(&set, Binary::Etcd)).unwrap();
    let error = fixture.repair(&set).unwrap_err().to_string();
    assert!(error.contains("has the wrong digest"), "{error}");
}

#[test]
fn a_changed_request_keeps_every_release_that_it_does_not_name() {
    let mut fixture = future();
    let set = fixture.obtain().unwrap();
    let old = fixture.request.clone();
    publish_kubernetes(&fixture, "1.40.3");
    publish(&fixture, Artifact::Etcd, "3.9.2", "");
    publish(&fixture, Artifact::Runc, "1.10.0", "");
    fs::remove_dir_all(fixture.root()).unwrap();

    let binaries = [(Artifact::Etcd, naming(spec("3.9"))), (Artifact::Runc, naming(spec("1.10")))].into();
    fixture.request = AssetRequest { binaries, ..old.clone() }.keeping(&old, &set).or_running(Some(set.kubernetes));
    let changed = fixture.obtain().unwrap();
    let differing = set.binaries.keys().filter(|binary| changed.binaries.get(binary) != set.binaries.get(binary));
    assert_eq!((Vec::from_iter(differing), &changed.cni_plugins), (vec![&Binary::Runc], &set.cni_plugins));
}

#[test]
fn a_build_that_is_no_known_release_is_not_looked_for_upstream() {
    let mut fixture = future();
    let of_a_distribution = Release { version: version("1.1.5"), sha256: None };
    fixture.request.binaries.remove(&Artifact::Runc);
    fixture.request.kept.insert(Artifact::Runc, of_a_distribution);
    // The mirror's file is not the pinned one.
    assert!(fixture.refused("has the wrong digest").to_string().contains("/v1.4.3/runc"));
}

#[test]
fn the_newest_patch_is_never_older_than_what_runs() {
    let mut fixture = future();
    let newest = |fixture: &Fixture, wanted| {
        resolve_kubernetes(&fixture.store, &fixture.request, spec(wanted), &Unobserved).unwrap()
    };
    assert_eq!(newest(&fixture, "1.40"), version("1.40.2"));
    assert_eq!(newest(&fixture, "1.36"), releases::UPSTREAM_KUBERNETES, "the mirror does not say, so it is the pin");
    fixture.request.kubernetes = Some(spec("1.40.5"));
    assert_eq!([newest(&fixture, "1.40"), newest(&fixture, "1.40.1")], [version("1.40.5"), version("1.40.1")]);
}

#[test]
fn a_bundle_serves_the_minor_versions_that_it_holds() {
    let mut fixture = future();
    let named = fixture.request.binaries.clone();
    let (_, set) = fixture.turn_to_bundle();
    fixture.request.binaries = named;
    let before = fixture.server.requests().len();
    assert_eq!(fixture.obtain().unwrap(), set);
    fs::remove_file(fixture.path(&set, Binary::Etcd)).unwrap();
    assert_eq!(fixture.repair(&set).unwrap(), set);
    assert_eq!(fixture.server.requests().len(), before);

    fixture.request.kubernetes = Some(spec("1.41"));
    fixture.refused("holds Kubernetes 1.40.2, not 1.41");
}

#[test]
fn crictl_is_left_out_where_the_mirror_lacks_it_unless_it_is_asked_for() {
    let mut fixture = future();
    fixture.request.binaries.remove(&Artifact::Crictl);
    assert_eq!(fixture.obtain().unwrap().version_of(Binary::Crictl), None);
    fixture.seen.await_line("crictl 1.36.0 is left out");

    fixture.request.binaries.insert(Artifact::Crictl, Download::default());
    fixture.refused("crictl-v1.36.0");
}

#[test]
fn crictl_is_stored_where_a_reader_that_does_not_know_it_passes_over_it() {
    let set = future().obtain().unwrap();
    let stored = serde_json::to_value(&set).unwrap();
    assert!(stored["programs"]["crictl"].is_null());
    assert_eq!(stored["crictl"]["version"], "1.40.1");
    assert_eq!(serde_json::from_value::<AssetSet>(stored).unwrap(), set);
}
