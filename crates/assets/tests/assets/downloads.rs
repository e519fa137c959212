//! Servers that work, and servers that do not.

use std::{fs, thread, time::Duration};

use evenkeel_api::assets::{Arch, Binary};
use evenkeel_assets::{Event, Options};
use evenkeel_config::{Artifact, Version};

use crate::{
    fixture::{ETCD, Fixture, KUBELET, Recorder, script, sha256, until, walk},
    server::{Fault, Server},
};

/// Fetches with these faults on the kubelet. Returns where each of its requests asked to start.
fn survive(fixture: &Fixture, faults: impl IntoIterator<Item = Fault>) -> Vec<Option<usize>> {
    let kubelet = fixture.mirrored(KUBELET);
    fixture.server.fail(&kubelet, faults);
    let set = fixture.obtain().unwrap();
    assert_eq!(fs::read(fixture.path(&set, Binary::Kubelet)).unwrap(), script("kubelet v1.36.7"));
    assert_eq!(fixture.server.faults_left(), 0);
    fixture.server.starts(&kubelet)
}

#[test]
fn upstream_comes_from_a_mirror_once() {
    let fixture = Fixture::new();
    let set = fixture.obtain().unwrap();
    assert_eq!(Vec::from_iter(set.binaries.keys().filter(|binary| !Binary::ALL.contains(binary))), [&Binary::Etcdutl]);
    assert_eq!(set.binaries.len(), Binary::ALL.len() + 1);
    assert_eq!(Vec::from_iter(set.cni_plugins.keys()), ["bridge", "host-local", "loopback", "portmap", "vlan"]);
    assert_eq!((set.kubernetes, set.binaries[&Binary::Etcd].version), (Version::new(1, 36, 7), Version::new(3, 5, 33)));
    assert_eq!(fs::read(fixture.path(&set, Binary::Ctr)).unwrap(), script("bin/ctr"));
    let size = set.binaries[&Binary::Kubelet].size;
    let finished = Event::Progress { name: "kubelet".into(), done: size, total: Some(size) };
    assert!(fixture.seen.events.lock().unwrap().contains(&finished));

    assert_eq!(fixture.obtain().unwrap(), set);
    assert_eq!(fixture.server.requests().len(), 12);
    let outside =
        walk(&fixture.root()).into_iter().filter(|(path, found)| found.is_file() && !path.starts_with("sha256"));
    assert_eq!(
        Vec::from_iter(outside.map(|(path, _)| path)),
        ["evenkeel-store", "index.json"].map(std::path::PathBuf::from)
    );
}

#[test]
fn pins_refuse_what_is_not_upstream_s() {
    let mut fixture = Fixture::new();
    fixture.request.binaries.remove(&Artifact::Kubelet);
    let error = fixture.refused("kubelet has the wrong digest");
    assert_eq!(error.config_path().as_deref(), Some("assets.mirror"));
}

#[test]
fn another_architecture_is_fetched_and_not_run() {
    let arch = if Arch::HOST == Arch::Amd64 { Arch::Arm64 } else { Arch::Amd64 };
    let mut fixture = Fixture::with(Options { arch, ..Options::default() });
    fixture.override_with(Artifact::Kubelet, b"#!/bin/sh\nexit 1\n");
    assert_eq!(fixture.obtain().unwrap().arch, arch);
    fixture.override_with(Artifact::Kubelet, evenkeel_assets::images::PAUSE_BINARY);
    fixture.refused(&format!("kubelet does not run: it is not built for {}", arch.name()));
}

#[test]
fn a_cut_download_resumes_where_it_stopped() {
    let faults = [Fault::Cut(100), Fault::Status(503), Fault::Cut(200), Fault::HangUp];
    assert_eq!(survive(&Fixture::new(), faults), [None, Some(100), Some(100), Some(300), Some(300)]);
}

#[test]
fn nothing_is_written_of_a_file_that_would_fill_the_disk() {
    let fixture = Fixture::new();
    assert_eq!(survive(&fixture, [Fault::Claim(1 << 60)]), [None, None]);
    assert!(fixture.seen.retries().iter().any(|line| line.contains("would fill the disk")));
}

#[test]
fn a_stall_is_given_up_on() {
    let mut fixture = Fixture::new();
    // Long enough that a busy machine does not pass for a stall before the first bytes.
    fixture.options.pace.stall = Duration::from_secs(2);
    assert_eq!(survive(&fixture, [Fault::Silence, Fault::Stall(100)]).last(), Some(&Some(100)));
    assert!(fixture.seen.retries().iter().filter(|line| line.contains("kubelet stalled")).count() >= 2);
}

#[test]
fn pieces_that_do_not_fit_are_fetched_again() {
    assert_eq!(survive(&Fixture::new(), [Fault::Cut(100), Fault::IgnoreRange]), [None, Some(100)]);
    assert_eq!(survive(&Fixture::new(), [Fault::Cut(100), Fault::WrongRange]), [None, Some(100), None]);
    assert_eq!(survive(&Fixture::new(), [Fault::CutGarbled(100)]), [None, Some(100), None]);
    assert_eq!(survive(&Fixture::new(), vec![Fault::CutUnframed(100); 8]).last(), Some(&Some(100)));
}

#[test]
fn retries_back_off_to_a_limit_with_jitter() {
    let fixture = Fixture::new();
    survive(&fixture, [500, 502, 503, 504, 408, 429, 500, 500].map(Fault::Status));
    let delay = |event: &Event| if let Event::Retrying { delay, .. } = event { Some(*delay) } else { None };
    let delays: Vec<_> = fixture.seen.events.lock().unwrap().iter().filter_map(delay).collect();
    assert_eq!(delays.len(), 8);
    for (delay, least) in delays.iter().zip([2, 4, 8, 16, 20, 20, 20, 20].map(Duration::from_millis)) {
        assert!((least.mul_f64(0.99)..=least.mul_f64(2.01)).contains(delay), "{delays:?}");
    }
    assert!(delays[4..].iter().any(|delay| *delay != delays[4]), "{delays:?}");
}

#[test]
fn any_mixture_of_faults_is_outlasted() {
    for seed in 0..10 {
        let fixture = Fixture::new();
        let mut random = fastrand::Rng::with_seed(seed);
        for location in [KUBELET, ETCD] {
            let fault = |_| match random.u8(..5) {
                0 => Fault::Status(500),
                1 => Fault::HangUp,
                2 => Fault::WrongRange,
                3 => Fault::CutUnframed(random.usize(..300)),
                _ => Fault::Cut(random.usize(..300)),
            };
            fixture.server.fail(&fixture.mirrored(location), (0..8).map(fault));
        }
        let set = fixture.obtain().unwrap_or_else(|error| panic!("seed {seed}: {error}"));
        assert_eq!(fs::read(fixture.path(&set, Binary::Etcd)).unwrap(), script("etcd-v3/etcd"));
    }
}

#[test]
fn a_wrong_digest_is_refused_at_once_and_nothing_of_it_is_kept() {
    let fixture = Fixture::new();
    let other = script("another");
    let kubelet = fixture.mirrored(KUBELET);
    fixture.server.put(&kubelet, other.clone());
    // Its endless retries must not hold up the refusal.
    fixture.server.fail(&fixture.mirrored(ETCD), [Fault::Silence]);
    let error = fixture.refused(&format!("its sha256 is {}", sha256(&other)));
    assert_eq!(error.config_path().as_deref(), Some("assets.programs.kubelet.sha256"));
    assert_eq!(fixture.server.starts(&kubelet), [None]);
    assert!(!walk(&fixture.root()).keys().any(|path| path.to_string_lossy().contains("kubelet")));
    assert_eq!(fixture.store.latest(), None);
}

#[test]
fn a_wrong_digest_is_refused_also_from_a_server_that_always_cuts() {
    let fixture = Fixture::new();
    fixture.server.put(&fixture.mirrored(KUBELET), script("another"));
    fixture.server.fail(&fixture.mirrored(KUBELET), vec![Fault::Cut(1500); 100]);
    fixture.refused("wrong digest");
    assert!(fixture.server.faults_left() > 0);
}

#[test]
fn a_missing_or_forbidden_binary_is_not_waited_for() {
    for (status, hint) in [(404, "check the URL"), (401, "credentials")] {
        let mut fixture = Fixture::new();
        fixture.override_with(Artifact::Kubelet, &script("own"));
        fixture.server.fail("own", [Fault::Status(status)]);
        let error = fixture.refused(&format!("/own answered {status}"));
        assert_eq!(error.config_path().as_deref(), Some("assets.programs.kubelet.url"));
        assert!(error.hint().unwrap().contains(hint));
    }
}

#[test]
fn a_cancelled_fetch_carries_on_from_where_it_was() {
    let mut fixture = Fixture::new();
    let kubelet = fixture.mirrored(KUBELET);
    fixture.server.fail(&kubelet, [Fault::Cut(100), Fault::Silence]);
    thread::scope(|scope| {
        let fetch = scope.spawn(|| fixture.obtain());
        until("the second request", || fixture.server.faults_left() == 0);
        let has_etcd = |index: String| index.contains("etcdctl");
        until("etcd", || fs::read_to_string(fixture.root().join("index.json")).is_ok_and(has_etcd));
        fixture.seen.cancel();
        assert!(fetch.join().unwrap().unwrap_err().is_cancelled());
    });
    assert_eq!(fixture.store.resolved(&fixture.request), None);
    fixture.seen = Recorder::new();
    assert_eq!(survive(&fixture, []), [None, Some(100), Some(100)]);
    assert_eq!(fixture.server.starts(&fixture.mirrored(ETCD)), [None]);
}

#[test]
fn a_changed_override_fetches_only_itself() {
    let mut fixture = Fixture::new();
    let before = fixture.obtain().unwrap();
    fixture.override_with(Artifact::Kubelet, &script("Kubernetes v1.33.4-custom"));
    let mut after = fixture.obtain().unwrap();
    assert_eq!(fixture.server.requests().len(), 13);
    let kubelet = after.binaries.insert(Binary::Kubelet, before.binaries[&Binary::Kubelet].clone()).unwrap();
    after.releases.insert(Artifact::Kubelet, before.releases[&Artifact::Kubelet]);
    assert_eq!((kubelet.version, after), (Version::new(1, 33, 4), before));
}

#[test]
fn credentials_reach_their_own_server_and_nothing_else() {
    let mut fixture = Fixture::new();
    let elsewhere = Server::on_loopback();
    fixture.override_with(Artifact::Kubelet, &script("own"));
    let url = fixture.server.url("own?token=s3cret").replace("//", "//user:s3cret@");
    fixture.request.binaries.get_mut(&Artifact::Kubelet).unwrap().url = url.parse().ok();
    elsewhere.put("moved", script("another"));
    fixture.server.fail("own", [Fault::HangUp, Fault::Status(500), Fault::Redirect(elsewhere.url("moved?key=s3cret"))]);
    let error = fixture.refused("wrong digest");
    assert!(!format!("{error:?}{:?}", fixture.seen.lines()).contains("s3cret"));

    let own = fixture.server.requests().into_iter().find(|request| request.path == "own").unwrap().head;
    assert!(own.contains("token=s3cret") && own.contains("authorization: Basic dXNlcjpzM2NyZXQ="), "{own}");
    let moved = elsewhere.requests().remove(0).head;
    assert!(!moved.contains("token") && !moved.contains("authorization"), "{moved}");
}
