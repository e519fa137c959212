//! The store under damage, umasks and company.

use std::{
    collections::BTreeMap,
    fs::{self, File, Permissions},
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
    thread,
    time::SystemTime,
};

use evenkeel_api::assets::Binary;
use evenkeel_assets::obtain_with;
use rustix::{fs::Mode, process::umask};

use crate::{
    fixture::{ETCD, Fixture, KUBELET, Recorder, fingerprint, script, until, walk},
    server::Fault,
};

fn modes(root: &Path) -> BTreeMap<PathBuf, u32> {
    walk(root).into_iter().map(|(path, found)| (path, found.mode() & 0o7777)).collect()
}

#[test]
fn a_store_that_is_right_is_not_written_to() {
    let fixture = Fixture::new();
    assert_eq!((fixture.store.latest(), fixture.root().exists()), (None, false));
    let set = fixture.obtain().unwrap();
    let before = fingerprint(&fixture.root());
    assert!(fixture.store.is_intact(&set));
    assert_eq!(fixture.store.latest(), Some((fixture.request.clone(), set.clone())));
    assert_eq!([fixture.obtain().unwrap(), fixture.repair(&set).unwrap()], [set.clone(), set]);
    assert_eq!(fingerprint(&fixture.root()), before);
}

#[test]
fn damage_is_found_and_only_its_download_is_fetched_again() {
    let fixture = Fixture::new();
    let set = fixture.obtain().unwrap();
    let path = fixture.path(&set, Binary::Etcdctl);
    let good = script("etcd-v3/etcdctl");
    let directory = path.parent().unwrap();
    let copy = fixture.directory.path().join("copy");
    fs::write(&copy, &good).unwrap();
    let damages: [&dyn Fn() -> std::io::Result<()>; 6] = [
        &|| fs::write(&path, vec![b'x'; good.len()]),
        &|| fs::write(&path, ""),
        &|| fs::remove_dir_all(directory),
        &|| fs::remove_dir_all(directory).and_then(|()| fs::write(directory, "")),
        &|| fs::remove_file(&path).and_then(|()| fs::create_dir(&path)),
        &|| fs::remove_file(&path).and_then(|()| std::os::unix::fs::symlink(&copy, &path)),
    ];
    for damage in damages {
        damage().unwrap();
        assert!(!fixture.store.is_intact(&set));
        assert_eq!(fixture.store.resolved(&fixture.request), None);
        assert_eq!(fixture.repair(&set).unwrap(), set);
        assert_eq!(fs::read(&path).unwrap(), good);
    }
    assert_eq!((fixture.server.starts(&fixture.mirrored(ETCD)).len(), fixture.server.requests().len()), (7, 18));
}

#[test]
fn drifted_modes_and_times_are_repaired_without_a_download() {
    let fixture = Fixture::new();
    let set = fixture.obtain().unwrap();
    let before = modes(&fixture.root());
    let kubelet = fixture.path(&set, Binary::Kubelet);
    let stamp = fs::metadata(&kubelet).unwrap().mtime();
    File::open(&kubelet).unwrap().set_modified(SystemTime::now()).unwrap();
    for path in before.keys() {
        fs::set_permissions(fixture.root().join(path), Permissions::from_mode(0o777)).unwrap();
    }
    assert!(fixture.store.is_intact(&set));
    assert_eq!((modes(&fixture.root()), fs::metadata(&kubelet).unwrap().mtime()), (before, stamp));
}

#[test]
fn the_umask_changes_no_mode() {
    let [open, strict] = [0o000, 0o077].map(|mask| {
        let fixture = Fixture::new();
        let before = umask(Mode::from_raw_mode(mask));
        let outcome = fixture.obtain();
        umask(before);
        outcome.unwrap();
        modes(&fixture.root())
    });
    assert_eq!(open, strict);
    assert_eq!(open[Path::new("index.json")], 0o600);
    assert!(open.iter().all(|(path, mode)| !path.starts_with("sha256") || *mode == 0o755));
}

#[test]
fn what_a_power_cut_leaves_stops_nothing() {
    let fixture = Fixture::new();
    let set = fixture.obtain().unwrap();
    let root = fixture.root();
    let kubelet = &set.binaries[&Binary::Kubelet];
    for (index, partial) in [("", vec![0; 500]), ("{\"version\": 1, \"se", vec![0; 5000]), ("[]", vec![])] {
        fs::write(root.join("index.json"), index).unwrap();
        fs::write(root.join("incoming/litter"), "").unwrap();
        fs::create_dir(root.join("downloads")).unwrap();
        fs::write(root.join(format!("downloads/kubelet-{}", kubelet.sha256)), partial).unwrap();
        assert_eq!(fixture.obtain().unwrap(), set);
        assert!(!root.join("incoming/litter").exists());
    }
}

#[test]
fn someone_else_s_directory_is_left_alone() {
    let fixture = Fixture::new();
    fs::create_dir_all(fixture.root().join("incoming/photos")).unwrap();
    fs::write(fixture.root().join("index.json"), "{\"version\": 1}").unwrap();
    let before = fingerprint(&fixture.root());
    fixture.refused("is not evenkeel's store");
    assert_eq!(fingerprint(&fixture.root()), before);
}

#[test]
fn the_index_of_a_newer_release_is_left_alone() {
    let fixture = Fixture::new();
    fixture.obtain().unwrap();
    fs::write(fixture.root().join("index.json"), "{\"version\": 2}").unwrap();
    fixture.refused("has format 2, from a newer evenkeel");
    assert_eq!(fs::read_to_string(fixture.root().join("index.json")).unwrap(), "{\"version\": 2}");
}

#[test]
fn a_second_fetch_waits_for_the_first_and_takes_over() {
    let fixture = Fixture::new();
    let second = Recorder::new();
    let kubelet = fixture.mirrored(KUBELET);
    fixture.server.fail(&kubelet, [Fault::Cut(100), Fault::Silence]);
    thread::scope(|scope| {
        scope.spawn(|| fixture.obtain().unwrap_err());
        until("the first to hang", || fixture.server.faults_left() == 0);
        let fetch = scope.spawn(|| obtain_with(&fixture.store, &fixture.request, None, &second, fixture.options));
        second.await_line("waiting for another process");
        fixture.seen.cancel();
        assert!(fixture.store.is_intact(&fetch.join().unwrap().unwrap()));
    });
    assert_eq!(fixture.server.starts(&kubelet), [None, Some(100), Some(100)]);
}
