//! What a binary's own URL may lead to.

use std::{fs, time::Duration};

use evenkeel_api::assets::Binary;
use evenkeel_config::{Artifact, Download};

use crate::fixture::{Fixture, gzip, script, sha256, tar, walk};

#[test]
fn a_binary_is_found_however_it_is_packed() {
    let binary = script("the one");
    let archive = tar(&[
        ("./._kubelet", b"\0\x05\x16\x07".into()),
        ("etc/init.d/kubelet", script("an init script")),
        ("usr/share/completions/kubelet", script("a completion script")),
        ("docs/kubelet", b"text".into()),
        ("./kubernetes/node/bin/kubelet", binary.clone()),
    ]);
    let in_two_members = [gzip(&archive[..1000]), gzip(&archive[1000..])].concat();
    let zstd = zstd::encode_all(&archive[..], 1).unwrap();
    for packed in [binary.clone(), gzip(&binary), gzip(&archive), zstd, in_two_members, archive] {
        let mut fixture = Fixture::new();
        fixture.override_with(Artifact::Kubelet, &packed);
        let set = fixture.obtain().unwrap();
        assert_eq!(fs::read(fixture.path(&set, Binary::Kubelet)).unwrap(), binary);
    }
}

#[test]
fn what_is_no_working_binary_is_refused_with_the_reason() {
    let mut fixture = Fixture::new();
    let whole = gzip(&tar(&[("kubelet", script("one"))]));
    for (content, words) in [
        (vec![], "it is empty"),
        (b"\n<!DOCTYPE html>".into(), "it is a web page"),
        (b"PK\x03\x04".into(), "it is a zip archive"),
        (b"\xfd7zXZ\0".into(), "compressed with xz"),
        (gzip(&whole), "compressed twice"),
        (whole[..whole.len() / 2].into(), "cannot be unpacked"),
        (tar(&[("kubelet", script("one"))])[..1500].into(), "cannot be unpacked"),
        (tar(&[("kubectl", script("one"))]), "holds no binary named kubelet"),
        (tar(&[("a/kubelet", script("one")), ("b/kubelet", script("two"))]), "two different binaries"),
        (
            b"#!/bin/sh\necho no libfoo >&2; exit 127".into(),
            "`kubelet --version` ended with exit status: 127: no libfoo",
        ),
        (b"#!/bin/sh\r\necho\r\n".into(), "Windows line ending"),
        (b"\xef\xbb\xbf#!/bin/sh\n".into(), "byte order mark"),
        (b"\x7fELF".into(), "kubelet does not run"),
    ] {
        fixture.override_with(Artifact::Kubelet, &content);
        assert_eq!(fixture.refused(words).config_path().as_deref(), Some("assets.programs.kubelet.url"));
    }
}

#[test]
fn a_binary_that_hangs_is_refused() {
    let mut fixture = Fixture::new();
    fixture.obtain().unwrap();
    fixture.options.pace.version = Duration::from_millis(100);
    fixture.override_with(Artifact::Kubelet, b"#!/bin/sh\nexec sleep 600\n");
    fixture.refused("`kubelet --version` did not end");
}

#[test]
fn no_path_of_an_archive_is_written_to() {
    let mut fixture = Fixture::new();
    let absolute = format!("{}/portmap", fixture.directory.path().display());
    let paths = ["../bridge", "../../host-local", "../../../loopback", &absolute, "..", "a b", ".hidden"];
    fixture.override_with(Artifact::CniPlugins, &tar(&paths.map(|path| (path, script("plugin")))));
    let set = fixture.obtain().unwrap();
    assert_eq!(Vec::from_iter(set.cni_plugins.keys()), ["bridge", "host-local", "loopback", "portmap"]);
    let stored = |path: &std::path::Path| path.starts_with("store/sha256") && path.iter().count() == 4;
    let files = walk(fixture.directory.path()).into_iter().filter(|(path, found)| found.is_file() && !stored(path));
    assert_eq!(
        Vec::from_iter(files.map(|(path, _)| path)),
        ["store/evenkeel-store", "store/index.json"].map(std::path::PathBuf::from)
    );

    fixture.override_with(Artifact::CniPlugins, &tar(&[("bridge", script("")), ("loopback", script(""))]));
    fixture.refused("holds no binary named host-local or portmap");
}

#[test]
fn a_lone_etcd_from_a_file_leaves_etcdctl_to_the_source() {
    let mut fixture = Fixture::new();
    let (_, bundled) = fixture.turn_to_bundle();
    let path = fixture.directory.path().join("my etcd");
    let etcd = script("etcd Version: 3.6.1");
    fs::write(&path, &etcd).unwrap();
    let own = Download { url: url::Url::from_file_path(&path).ok(), sha256: Some(sha256(&etcd)), version: None };
    fixture.request.binaries.insert(Artifact::Etcd, own);
    let set = fixture.obtain().unwrap();
    assert_eq!(set.binaries[&Binary::Etcd].version.to_string(), "3.6.1");
    assert_eq!(set.binaries[&Binary::Etcdctl], bundled.binaries[&Binary::Etcdctl]);
    assert_eq!(fs::read(path).unwrap(), etcd, "the operator's file stays");
}
