//! The built-in images, taken apart. The end-to-end tests run them.

use std::{
    collections::BTreeMap,
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
    path::Path,
    process::{Command, Stdio},
};

use evenkeel_api::assets::{AssetSet, Binary};
use evenkeel_assets::images::{self, BuiltIn, Image, oci::Blobs};
use evenkeel_config::Artifact;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use crate::fixture::{Fixture, fingerprint, untar, until};

/// Any binary with libraries stands in for CoreDNS and for evenkeel.
fn with_binaries() -> (Fixture, AssetSet) {
    let mut fixture = Fixture::new();
    fixture.override_with(Artifact::Coredns, &fs::read("/bin/bash").unwrap());
    let set = fixture.obtain().unwrap();
    (fixture, set)
}

fn build((fixture, set): &(Fixture, AssetSet), evenkeel: &str) -> BuiltIn {
    images::built_in(&fixture.store, set, Path::new(evenkeel)).unwrap()
}

/// Follows the digests from the index down. Returns the image's settings and files.
fn open(image: &Image) -> (Value, BTreeMap<String, Vec<u8>>) {
    let members = untar(&fs::read(&image.archive).unwrap());
    let json = |bytes: &[u8]| serde_json::from_slice::<Value>(bytes).unwrap();
    let blob = |descriptor: &Value| {
        let bytes = &members[&format!("blobs/{}", descriptor["digest"].as_str().unwrap().replace(':', "/"))];
        assert_eq!((&descriptor["digest"], &descriptor["size"]), (&json!(Blobs::digest(bytes)), &json!(bytes.len())));
        bytes
    };
    let entry = &json(&members["index.json"])["manifests"][0];
    assert_eq!(entry["annotations"]["io.containerd.image.name"], image.name);
    let manifest = json(blob(entry));
    let config = json(blob(&manifest["config"]));
    assert_eq!(config["rootfs"]["diff_ids"], json!([manifest["layers"][0]["digest"]]));
    (config["config"].clone(), untar(blob(&manifest["layers"][0])))
}

#[test]
fn each_image_holds_its_binary_and_what_that_needs() {
    let node = with_binaries();
    let built = build(&node, "/bin/sh");
    let (settings, files) = open(&built.pause);
    assert_eq!((built.pause.name.as_str(), &settings["User"]), (images::PAUSE, &json!("65535:65535")));
    assert_eq!(Vec::from_iter(files), [("pause".into(), images::PAUSE_BINARY.into())]);

    let (settings, files) = open(&built.helper);
    assert_eq!(settings["Entrypoint"], json!(["/evenkeel", "helper"]));
    assert_eq!(files["evenkeel"], fs::read("/bin/sh").unwrap());
    assert!(files.contains_key("lib/libc.so.6") && files.keys().any(|path| path.contains("/ld-linux")));
    assert_eq!(open(&built.coredns).0["Entrypoint"], json!(["/coredns"]));
}

#[test]
fn the_same_binaries_give_the_same_images_and_others_another_name() {
    let one = with_binaries();
    let other = with_binaries();
    let first = build(&one, "/bin/sh");
    let second = build(&other, "/bin/sh");
    for (first, second) in
        [(&first.pause, second.pause), (&first.helper, second.helper), (&first.coredns, second.coredns)]
    {
        assert_eq!(first.name, second.name);
        assert!(fs::read(&first.archive).unwrap() == fs::read(second.archive).unwrap());
    }
    let changed = build(&one, "/bin/cat");
    assert_ne!(changed.helper.name, first.helper.name);
    assert_eq!(changed.coredns, first.coredns);
}

#[test]
fn a_repeat_writes_nothing_unless_an_archive_is_damaged() {
    let node = with_binaries();
    let built = build(&node, "/bin/sh");
    let before = fingerprint(&node.0.root());
    let good = fs::read(&built.helper.archive).unwrap();
    assert_eq!(build(&node, "/bin/sh"), built);
    assert_eq!(fingerprint(&node.0.root()), before);
    fs::write(&built.helper.archive, vec![0; good.len()]).unwrap();
    assert_eq!(build(&node, "/bin/sh"), built);
    assert!(fs::read(&built.helper.archive).unwrap() == good);
}

#[test]
fn the_running_binary_can_be_the_helper() {
    let node = with_binaries();
    let by_name = build(&node, std::env::current_exe().unwrap().to_str().unwrap());
    assert_eq!(build(&node, "/proc/self/exe"), by_name);
}

#[test]
fn a_worker_names_coredns_after_the_binary_alone() {
    let (fixture, set) = with_binaries();
    let coredns = &set.binaries[&Binary::Coredns];
    let name = format!("localhost/evenkeel/coredns:{}-{}", coredns.version, &coredns.sha256.to_string()[..12]);
    let worker = (fixture, set.for_worker());
    let built = build(&worker, "/bin/sh");
    assert_eq!(built.coredns.name, name);
    assert!(open(&built.coredns).1.contains_key("lib/libc.so.6"));
}

#[test]
fn a_script_cannot_be_coredns() {
    let fixture = Fixture::new();
    let error = images::built_in(&fixture.store, &fixture.obtain().unwrap(), Path::new("/bin/sh")).unwrap_err();
    assert!(error.to_string().ends_with("coredns: it is not an ELF binary"), "{error}");
    assert_eq!(error.config_path().as_deref(), Some("assets.programs.coredns"));
}

#[test]
fn pause_reaps_children_and_ends_well_on_a_signal() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("pause");
    // Copied by another process, so that no fork of this one can hold it open for writing.
    fs::write(path.with_extension("new"), images::PAUSE_BINARY).unwrap();
    assert!(Command::new("cp").args([&path.with_extension("new"), &path]).status().unwrap().success());
    fs::set_permissions(&path, Permissions::from_mode(0o755)).unwrap();
    for signal in [Signal::TERM, Signal::INT] {
        // The child that it inherits lives until its input is closed.
        let script = "exec 3<&0; cat <&3 & exec \"$0\"";
        let mut pause = Command::new("sh").args(["-c", script]).arg(&path).stdin(Stdio::piped()).spawn().unwrap();
        let pid = Pid::from_child(&pause);
        let read = |file: &str| fs::read_to_string(format!("/proc/{0}/task/{0}/{file}", pid.as_raw_nonzero())).unwrap();
        until("pause to wait", || read("stat").contains("(pause) S"));
        assert_ne!(read("children"), "");
        drop(pause.stdin.take());
        until("the child to be reaped", || read("children").is_empty());
        kill_process(pid, signal).unwrap();
        assert_eq!(pause.wait().unwrap().code(), Some(0));
    }
}
