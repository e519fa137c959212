//! Bundles: made, carried, served and damaged.

use std::{fs, thread};

use evenkeel_api::assets::{Arch, Binary};
use evenkeel_assets::{Unobserved, bundle, bundle_source};
use evenkeel_config::{Artifact, Version};

use crate::{
    fixture::{Fixture, gzip, script, sha256, tar, untar},
    server::Fault,
};

const MANIFEST: &str = "evenkeel-bundle.json";

#[test]
fn a_bundle_gives_the_set_that_went_in_and_packs_to_the_same_bytes() {
    let mut fixture = Fixture::new();
    let (path, set) = fixture.turn_to_bundle();
    assert_eq!(fixture.obtain().unwrap(), set);
    assert_eq!(fixture.server.requests().len(), 12, "all from making it");
    let again = path.with_file_name("again");
    let digest = bundle::write(&fixture.store, &set, &again, &Unobserved).unwrap();
    assert_eq!([digest; 2], [&path, &again].map(|path| sha256(&fs::read(path).unwrap())));
}

#[test]
fn a_bundle_can_be_taken_away_once_it_is_unpacked() {
    let mut fixture = Fixture::new();
    let (path, set) = fixture.turn_to_bundle();
    fixture.obtain().unwrap();
    fs::remove_file(&path).unwrap();
    assert_eq!(fixture.store.resolved(&fixture.request).as_ref(), Some(&set));
    fixture.override_with(Artifact::Kubelet, &script("own"));
    let changed = fixture.obtain().unwrap();

    fs::remove_file(fixture.path(&changed, Binary::Kubelet)).unwrap();
    assert_eq!(fixture.repair(&changed).unwrap(), changed);
    fs::remove_file(fixture.path(&changed, Binary::Etcd)).unwrap();
    assert!(fixture.repair(&changed).unwrap_err().hint().unwrap().contains("put the bundle there"));
}

#[test]
fn another_bundle_at_the_same_path_is_noticed_but_never_passes_for_a_repair() {
    let mut fixture = Fixture::new();
    let mut other = Fixture::new();
    let (path, old) = fixture.turn_to_bundle();
    fixture.obtain().unwrap();
    other.override_with(Artifact::Kubelet, &script("newer"));
    let (newer_path, new) = other.turn_to_bundle();
    fs::copy(newer_path, path).unwrap();
    assert_eq!(fixture.store.resolved(&fixture.request), None);

    fs::remove_file(fixture.path(&old, Binary::Kubelet)).unwrap();
    assert!(fixture.repair(&old).unwrap_err().to_string().starts_with("kubelet 1.36.7 is lost"));
    assert_eq!(fixture.obtain().unwrap(), new);
}

#[test]
fn a_bundle_s_url_is_waited_for() {
    let mut fixture = Fixture::new();
    let (path, set) = fixture.turn_to_bundle();
    let bytes = fs::read(path).unwrap();
    let url = format!("{}#sha256={}", fixture.server.url("late"), sha256(&bytes));
    fixture.request.source = bundle_source(&url, None).unwrap();
    thread::scope(|scope| {
        let fetch = scope.spawn(|| fixture.obtain());
        fixture.seen.await_line("is not there yet (404");
        let upload = (1..50).map(|step| Fault::HalfUploaded(step * 100));
        fixture.server.fail("late", [Fault::Status(403), Fault::HangUp].into_iter().chain(upload));
        fixture.server.put("late", bytes);
        assert_eq!(fetch.join().unwrap().unwrap(), set);
    });
    assert!(fixture.seen.retries().iter().any(|line| line.contains("wrong digest")));
    assert!(!fixture.root().join("downloads").exists());
}

#[test]
fn a_bundle_with_the_wrong_digest_is_refused() {
    let mut fixture = Fixture::new();
    let (path, _) = fixture.turn_to_bundle();
    fixture.server.put("bundle", fs::read(&path).unwrap());
    for location in [path.display().to_string(), fixture.server.url("bundle")] {
        fixture.request.source = bundle_source(&location, Some(sha256(b"another"))).unwrap();
        fixture.refused("has the wrong digest");
        assert!(!fixture.root().join("sha256").exists());
    }
    assert_eq!(fixture.server.starts("bundle").iter().filter(|start| start.is_none()).count(), 1);
}

#[test]
fn a_bundle_that_does_not_fit_says_why() {
    let mut fixture = Fixture::new();
    let (path, _) = fixture.turn_to_bundle();
    let good = fs::read(&path).unwrap();
    let edited = |from: &str, to: &str| {
        let mut members = untar(&good);
        let manifest = String::from_utf8(members[MANIFEST].clone()).unwrap();
        assert!(manifest.contains(from));
        members.insert(MANIFEST.into(), manifest.replacen(from, to, 1).into());
        tar(&Vec::from_iter(members.iter().map(|(name, content)| (name.as_str(), content.clone()))))
    };
    let other_arch = if Arch::HOST == Arch::Amd64 { "arm64" } else { "amd64" };
    for (content, words) in [
        (vec![], "is not an evenkeel bundle: it is empty"),
        (gzip(&good), "it is compressed"),
        (tar(&[("index.json", vec![])]), "it holds no evenkeel-bundle.json"),
        (good[..good.len() / 2].into(), "is damaged"),
        (edited("\"version\": 1", "\"version\": 2"), "from a newer evenkeel"),
        (edited(Arch::HOST.name(), other_arch), &format!("is for {other_arch}")),
        (edited("\"vlan\"", "\"../vlan\""), "cannot be a file's name"),
        (edited("\"bridge\"", "\"other\""), "it lists no bridge"),
        (edited("\"size\": ", "\"size\": 1"), "etcd does not match its digest"),
        (edited("{", "["), "is damaged: evenkeel-bundle.json"),
    ] {
        fs::write(&path, content).unwrap();
        assert!(fixture.refused(words).hint().is_some());
    }
    fs::write(&path, good).unwrap();
    fixture.request.kubernetes = Some(Version::new(1, 33, 4).into());
    let error = fixture.refused("holds Kubernetes 1.36.7, not 1.33.4");
    assert_eq!(error.config_path().as_deref(), Some("kubernetes.version"));
}
