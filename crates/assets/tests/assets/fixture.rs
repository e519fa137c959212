//! A mirror with upstream's layout, and a store to fetch it into.

use std::{
    collections::BTreeMap,
    fs,
    io::Write,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::Mutex,
    time::{Duration, Instant},
};

use evenkeel_api::assets::{AssetRequest, AssetSet, Binary, Source};
use evenkeel_assets::{Error, Event, Observer, Options, Pace, Store, Unobserved, bundle, obtain_with};
use evenkeel_config::{Artifact, Download, Sha256};
use tempfile::TempDir;

use crate::server::Server;

// Written out, so that a change in how they are derived fails a test.
pub const ETCD: &str = "github.com/etcd-io/etcd/releases/download/v3.5.33/etcd-v3.5.33-linux-ARCH.tar.gz";
const CONTAINERD: &str =
    "github.com/containerd/containerd/releases/download/v2.3.4/containerd-static-2.3.4-linux-ARCH.tar.gz";
const RUNC: &str = "github.com/opencontainers/runc/releases/download/v1.4.3/runc.ARCH";
const CNI: &str = "github.com/containernetworking/plugins/releases/download/v1.9.1/cni-plugins-linux-ARCH-v1.9.1.tgz";
const COREDNS: &str = "github.com/coredns/coredns/releases/download/v1.14.7/coredns_1.14.7_linux_ARCH.tgz";
const HELM: &str = "get.helm.sh/helm-v4.3.0-linux-ARCH.tar.gz";
pub const KUBELET: &str = "dl.k8s.io/release/v1.36.7/bin/linux/ARCH/kubelet";

/// Only bounds a test that is failing anyway.
const TIMEOUT: Duration = Duration::from_secs(60);

pub struct Fixture {
    pub server: Server,
    pub directory: TempDir,
    pub store: Store,
    /// Upstream, from the mirror, with each digest overridden.
    pub request: AssetRequest,
    pub options: Options,
    pub seen: Recorder,
}

impl Fixture {
    pub fn new() -> Self {
        Self::with(Options::default())
    }

    pub fn with(mut options: Options) -> Self {
        let retry = Duration::from_millis(2);
        options.pace = Pace { first_retry: retry, longest_retry: retry * 10, stall: TIMEOUT, ..options.pace };
        let server = Server::on_loopback();
        let directory = TempDir::new().unwrap();
        let mirror = Some(server.url("mirror").parse().unwrap());
        let request = AssetRequest { mirror, ..AssetRequest::new(Source::Upstream) };
        let store = Store::new(directory.path().join("store"));
        let mut fixture = Self { server, directory, store, request, options, seen: Recorder::new() };

        let archive = |paths: &[&str]| gzip(&tar(&Vec::from_iter(paths.iter().map(|path| (*path, script(path))))));
        fixture.publish(Artifact::Etcd, ETCD, archive(&["etcd-v3/etcd", "etcd-v3/etcdctl", "etcd-v3/etcdutl"]));
        fixture.publish(
            Artifact::Containerd,
            CONTAINERD,
            archive(&["bin/containerd", "bin/containerd-shim-runc-v2", "bin/containerd-stress", "bin/ctr"]),
        );
        fixture.publish(Artifact::Runc, RUNC, script("runc version 1.4.3"));
        fixture.publish(
            Artifact::CniPlugins,
            CNI,
            archive(&["./bridge", "./host-local", "./loopback", "./portmap", "./vlan"]),
        );
        fixture.publish(Artifact::Coredns, COREDNS, archive(&["coredns"]));
        fixture.publish(Artifact::Helm, HELM, archive(&["linux/helm"]));
        for (artifact, name) in [
            (Artifact::KubeApiserver, "kube-apiserver"),
            (Artifact::KubeControllerManager, "kube-controller-manager"),
            (Artifact::KubeScheduler, "kube-scheduler"),
            (Artifact::Kubelet, "kubelet"),
            (Artifact::KubeProxy, "kube-proxy"),
            (Artifact::Kubectl, "kubectl"),
        ] {
            fixture.publish(artifact, &KUBELET.replace("kubelet", name), script(&format!("{name} v1.36.7")));
        }
        fixture
    }

    /// The server's path for an upstream location.
    pub fn mirrored(&self, location: &str) -> String {
        format!("mirror/{}", location.replace("ARCH", self.options.arch.name()))
    }

    fn publish(&mut self, artifact: Artifact, location: &str, content: Vec<u8>) {
        self.request.binaries.insert(artifact, Download { sha256: Some(sha256(&content)), ..Download::default() });
        self.server.put(&self.mirrored(location), content);
    }

    /// Has the artifact come from a URL of its own, which is the server's `own`.
    pub fn override_with(&mut self, artifact: Artifact, content: &[u8]) {
        self.server.put("own", content);
        let url = self.server.url("own").parse().ok();
        self.request.binaries.insert(artifact, Download { url, sha256: Some(sha256(content)), version: None });
    }

    pub fn obtain(&self) -> Result<AssetSet, Error> {
        obtain_with(&self.store, &self.request, None, &self.seen, self.options)
    }

    pub fn repair(&self, set: &AssetSet) -> Result<AssetSet, Error> {
        obtain_with(&self.store, &self.request, Some(set), &self.seen, self.options)
    }

    /// Packs the mirror's binaries, and turns to an empty store and a request for that bundle.
    pub fn turn_to_bundle(&mut self) -> (PathBuf, AssetSet) {
        let path = self.directory.path().join("test.bundle");
        let set = self.obtain().unwrap();
        bundle::write(&self.store, &set, &path, &Unobserved).unwrap();
        fs::remove_dir_all(self.root()).unwrap();
        self.request.source = evenkeel_assets::bundle_source(path.to_str().unwrap(), None).unwrap();
        self.request.binaries.clear();
        (path, set)
    }

    pub fn root(&self) -> PathBuf {
        self.directory.path().join("store")
    }

    pub fn path(&self, set: &AssetSet, binary: Binary) -> PathBuf {
        self.store.path(&set.binaries[&binary], binary.name())
    }

    /// Asserts that the request is refused in these words and leaves no record.
    #[track_caller]
    pub fn refused(&self, words: &str) -> Error {
        let error = self.obtain().unwrap_err();
        assert!(error.to_string().contains(words), "expected `{words}` in: {error}\n{:?}", self.seen.retries());
        assert_eq!(self.store.resolved(&self.request), None);
        error
    }
}

/// Keeps the events, and cancels when told to or when the test has hung.
pub struct Recorder {
    pub events: Mutex<Vec<Event>>,
    deadline: Mutex<Instant>,
}

impl Recorder {
    pub fn new() -> Self {
        Self { events: Mutex::default(), deadline: Mutex::new(Instant::now() + TIMEOUT) }
    }

    pub fn cancel(&self) {
        *self.deadline.lock().unwrap() = Instant::now();
    }

    pub fn lines(&self) -> Vec<String> {
        self.events.lock().unwrap().iter().map(Event::to_string).collect()
    }

    pub fn retries(&self) -> Vec<String> {
        self.lines().into_iter().filter(|line| line.contains("trying again")).collect()
    }

    #[track_caller]
    pub fn await_line(&self, words: &str) {
        until(words, || self.lines().iter().any(|line| line.contains(words)));
    }
}

impl Observer for Recorder {
    fn event(&self, event: Event) {
        self.events.lock().unwrap().push(event);
    }

    fn cancelled(&self) -> bool {
        Instant::now() >= *self.deadline.lock().unwrap()
    }
}

#[track_caller]
pub fn until(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < TIMEOUT, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(2));
    }
}

/// A binary that prints `says`, padded so that its download can be cut.
pub fn script(says: &str) -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(1);
    let padding: String = (0..2000).map(|_| random.alphanumeric()).collect();
    format!("#!/bin/sh\necho '{says}'\n# {padding}\n").into()
}

pub fn sha256(bytes: &[u8]) -> Sha256 {
    Sha256(ring::digest::digest(&ring::digest::SHA256, bytes).as_ref().try_into().unwrap())
}

/// The paths go in as they are, even those that no honest archive has.
pub fn tar(files: &[(&str, Vec<u8>)]) -> Vec<u8> {
    let mut tar = tar::Builder::new(Vec::new());
    for (path, content) in files {
        let mut header = tar::Header::new_gnu();
        header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
        header.set_size(content.len() as u64);
        header.set_mode(0o644);
        header.set_cksum();
        tar.append(&header, &content[..]).unwrap();
    }
    tar.into_inner().unwrap()
}

pub fn untar(archive: &[u8]) -> BTreeMap<String, Vec<u8>> {
    let mut archive = tar::Archive::new(archive);
    let read = |mut entry: tar::Entry<_>| {
        let mut content = Vec::new();
        std::io::copy(&mut entry, &mut content).unwrap();
        (entry.path().unwrap().display().to_string(), content)
    };
    archive.entries().unwrap().map(Result::unwrap).map(read).collect()
}

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

/// Every file and directory below `root`, by relative path.
pub fn walk(root: &Path) -> BTreeMap<PathBuf, fs::Metadata> {
    let mut found = BTreeMap::new();
    let mut queue = vec![root.to_owned()];
    while let Some(path) = queue.pop() {
        queue.extend(fs::read_dir(&path).into_iter().flatten().map(|entry| entry.unwrap().path()));
        found.insert(path.strip_prefix(root).unwrap().into(), fs::symlink_metadata(&path).unwrap());
    }
    found
}

/// Differs after any write or change of mode.
pub fn fingerprint(root: &Path) -> BTreeMap<PathBuf, (u64, i64, i64)> {
    walk(root).into_iter().map(|(path, found)| (path, (found.ino(), found.ctime(), found.ctime_nsec()))).collect()
}
