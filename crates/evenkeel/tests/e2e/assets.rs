//! Where binaries and images come from, when the way there is bad.

#[path = "../../../assets/tests/assets/server.rs"]
mod server;

use std::{fs, io::Write, net::TcpListener};

use evenkeel_api::{
    assets::{Arch, AssetRequest, AssetSet, Binary},
    layout::{CONTAINERD_SOCKET, IMAGES},
};
use evenkeel_assets::{
    Store, Unobserved, bundle_source,
    images::oci::{Blobs, Builder},
    obtain,
    releases::{self, ARTIFACTS, REQUIRED_CNI_PLUGINS},
    sha256_of_file,
};
use evenkeel_config::{Artifact, Component, Version};
use evenkeel_lab::{Init, SWITCH, Signal};
use server::Fault;
pub use server::Server;

use crate::{
    harness::{CONFIG, Node, await_output, expect, finish, provided},
    scenario::scenarios,
    wait::{recovers, require},
};

const MIB: usize = 1 << 20;
const ASSETS: &str = "/var/lib/evenkeel/assets";
pub const STORE: &str = "/var/lib/evenkeel/assets/sha256";

#[test]
#[ignore = "a long variation: the air gap test downloads from a mirror too"]
fn up_outlasts_a_mirror_that_fails_stalls_and_cuts_off() {
    let node = Node::boot(Init::Plain);
    let server = serve(&node);
    let mirror = Mirror::fill(&server);
    let up = "evenkeel up -c cluster.yaml";

    node.host.write(CONFIG, mirror.config.replace(&mirror.own_digest, &digest(b"another"))).unwrap();
    expect(node.run(up), 1, &["wrong digest", &mirror.own_digest, "cluster.yaml:7", "assets.programs.kubelet.sha256"]);
    assert_eq!(node.sh(&format!("find {ASSETS} -name 'kubelet*'")), "");

    node.host.write(CONFIG, &mirror.config).unwrap();
    // What the refused attempt got is kept, and would meet no fault.
    node.sh(&format!("rm -rf {STORE} {ASSETS}/downloads"));
    for path in &mirror.paths {
        server.fail(path, [Fault::Status(503), Fault::Cut(MIB), Fault::HangUp]);
    }
    server.fail(OWN_KUBELET, [Fault::Cut(MIB), Fault::Status(500), Fault::Stall(MIB)]);
    let up = expect(node.run(up), 0, &[]);
    assert_eq!(server.faults_left(), 0);
    assert!(server.starts(OWN_KUBELET).ends_with(&[None, Some(MIB), Some(MIB), Some(2 * MIB)]));
    assert!(up.stderr.contains("trying again"), "{up}");
    node.sh(&format!("tail -c 20 /proc/{}/exe | grep -a 'our own build'", node.pid(Component::Kubelet)));

    let everything = node.sh("evenkeel status; evenkeel status -o json; cat /var/log/evenkeel/agent.log") + &up.stderr;
    assert!(!everything.contains("s3cret"), "{everything}");
}

#[test]
fn a_late_bundle_is_waited_for_and_the_node_keeps_its_assets() {
    let node = Node::boot(Init::Systemd);
    let server = serve(&node);
    let bundle = provided("EVENKEEL_TEST_BUNDLE");
    node.host.write(format!("{IMAGES}/early.tar"), image("early")).unwrap();
    let up = format!("evenkeel up --bundle '{}#sha256={}'", server.url("late"), sha256_of_file(&bundle).unwrap());

    let mut waiting = node.start(&up);
    await_output(&waiting, "is not there yet");
    waiting.signal(Signal::INT).unwrap();
    assert_ne!(finish(waiting).status, 0);
    // The time can run out while the agent is asking the server once more.
    recovers("a timeout that gives the reason", || {
        let timed_out = expect(node.run(&format!("{up} --timeout 2s")), 1, &[]);
        require(timed_out.stderr.contains("is not there yet"), timed_out)
    });

    // No command follows, not even after a power cut in the middle of the download.
    server.fail("late", [Fault::Stall(MIB), Fault::Silence]);
    server.put("late", fs::read(bundle).unwrap());
    node.recovers(&format!("test \"$(cat {ASSETS}/downloads/* | wc -c)\" = {MIB}"));
    node.host.power_off().unwrap();
    server.fail("late", []);
    node.host.power_on().unwrap();
    node.await_recovery();
    assert_eq!(server.starts("late").last(), Some(&Some(MIB)));

    scenarios!(node, an_image_placed_before_up_runs, images_placed_later_run);
}

fn an_image_placed_before_up_runs(node: &Node) {
    run_image(node, "early");
}

fn images_placed_later_run(node: &Node) {
    let slow = image("slow");
    node.host.write(format!("{IMAGES}/a-broken.tar"), "no archive").unwrap();
    node.host.write(format!("{IMAGES}/b-slow.tar"), &slow[..slow.len() / 2]).unwrap();
    node.host.write(format!("{IMAGES}/c-later.tar.gz"), gzip(&image("later"))).unwrap();
    node.host.write(format!("{IMAGES}/d-dense.tar.zst"), zstd::encode_all(&image("dense")[..], 1).unwrap()).unwrap();
    run_image(node, "later");
    run_image(node, "dense");
    node.until("grep a-broken.tar /var/log/evenkeel/agent.log");
    node.host.write(format!("{IMAGES}/b-slow.tar"), slow).unwrap();
    run_image(node, "slow");
    node.sh(&format!("rm {IMAGES}/a-broken.tar"));
}

pub fn damaged_binaries_come_back(node: &Node) {
    let before = node.status();
    node.sh(&format!(
        "sha256sum {STORE}/*/* >sums
        printf damage | dd of=$(echo {STORE}/*/ctr) bs=1 seek=5000 conv=notrunc
        truncate -s 0 {STORE}/*/kubectl
        rm {STORE}/*/kube-scheduler
        kill -9 {}",
        node.pid(Component::KubeScheduler)
    ));
    node.recovers(&format!("test -s {STORE}/*/kubectl && sha256sum --check --quiet sums"));
    node.await_recovery();
    assert_eq!(node.restarted_since(&before), [Component::KubeScheduler]);
}

#[test]
fn bundles_are_made_through_proxies_private_cas_and_kills() {
    let node = Node::boot(Init::Plain);
    scenarios!(
        node,
        a_killed_run_carries_on,
        a_proxy_is_used,
        https_needs_a_trusted_ca,
        a_checksum_is_not_read_after_a_redirect_to_plain_http,
        bad_usage_changes_nothing
    );
}

const BUNDLE_COMMAND: &str = "evenkeel assets bundle -c cluster.yaml --output out.bundle";

fn a_killed_run_carries_on(node: &Node) {
    let server = serve(node);
    server.put("scripts.tar", configure_scripts(node, &server.url("scripts.tar")));
    server.fail("scripts.tar", [Fault::Stall(1000)]);
    let mut first = node.start(BUNDLE_COMMAND);
    node.until("find .cache -path '*downloads*' -size 1000c | grep .");
    first.signal(Signal::KILL).unwrap();
    finish(first);
    node.sh(&format!("test ! -e out.bundle; {BUNDLE_COMMAND} | sha256sum --check"));
    assert!(server.starts("scripts.tar").contains(&Some(1000)));
    assert_eq!(node.sh("ls -A .cache"), "");
}

fn a_proxy_is_used(node: &Node) {
    let proxy = serve(node);
    let url = "http://mirror.test/scripts.tar";
    proxy.put(url, configure_scripts(node, url));
    node.sh(&format!("HTTP_PROXY={} {BUNDLE_COMMAND}", proxy.url("")));
    assert_eq!(proxy.starts(url).len(), ARTIFACTS.len());
}

fn https_needs_a_trusted_ca(node: &Node) {
    node.host.write("/root/scripts.tar", configure_scripts(node, "https://localhost:8443/scripts.tar")).unwrap();
    node.sh("new='openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256'
        $new -subj /CN=ca -keyout ca.key -out ca.crt
        $new -subj /CN=other -keyout other.key -out other.crt
        $new -subj /CN=localhost -keyout tls.key -out tls.crt -CA ca.crt -CAkey ca.key \
            -addext subjectAltName=DNS:localhost -addext basicConstraints=CA:false");
    let _server = node.start("openssl s_server -quiet -WWW -accept 127.0.0.1:8443 -cert tls.crt -key tls.key");
    let mut untrusting = node.start(&format!("SSL_CERT_FILE=other.crt {BUNDLE_COMMAND}"));
    await_output(&untrusting, "UnknownIssuer");
    untrusting.signal(Signal::KILL).unwrap();
    finish(untrusting);
    node.sh(&format!("SSL_CERT_FILE=ca.crt {BUNDLE_COMMAND}"));
}

/// It uses the certificates of [`https_needs_a_trusted_ca`].
fn a_checksum_is_not_read_after_a_redirect_to_plain_http(node: &Node) {
    let plain = serve(node);
    let path = releases::checksum_location(Artifact::Runc, Version::new(1, 99, 0), Arch::HOST);
    plain.put("checksum", digest(b"runc"));
    let answer = format!("HTTP/1.0 302 Found\r\nLocation: {}\r\nContent-Length: 0\r\n\r\n", plain.url("checksum"));
    node.sh(&format!("mkdir -p $(dirname {path})"));
    node.host.write(format!("/root/{path}"), answer).unwrap();
    let config = "assets: {mirror: 'https://localhost:8444', programs: {runc: {version: 1.99.0}}}";
    node.host.write("/root/redirected.yaml", config).unwrap();
    let _server = node.start("openssl s_server -quiet -HTTP -accept 127.0.0.1:8444 -cert tls.crt -key tls.key");
    let bundle = "SSL_CERT_FILE=ca.crt evenkeel assets bundle -c redirected.yaml --output redirected.bundle";
    expect(node.run(bundle), 1, &["runc.sha256sum", "away from HTTPS", "redirected.yaml:1"]);
    assert!(plain.requests().is_empty());
}

fn bad_usage_changes_nothing(node: &Node) {
    node.sh("rm -rf .cache out.bundle");
    let command = "evenkeel assets bundle --output out.bundle --kubernetes";
    expect(node.run(&format!("{command} 1.20")), 2, &["--kubernetes: Kubernetes 1.20 is not supported", "1.32"]);
    expect(node.run(&format!("{command} latest")), 2, &["`latest` is not a version"]);
    expect(node.run("evenkeel assets bundle -c cluster.yaml --output absent/out.bundle"), 2, &["cannot write absent/"]);
    expect(node.run("evenkeel assets bundle -c cluster.yaml --output /root"), 2, &["not a regular file"]);
    node.sh("test ! -e .cache -a ! -e out.bundle");
}

/// Writes a config that takes every binary from `url`, and returns an archive of scripts to put there.
fn configure_scripts(node: &Node, url: &str) -> Vec<u8> {
    let names = Binary::ALL.into_iter().chain([Binary::Crictl]).map(Binary::name).chain(REQUIRED_CNI_PLUGINS);
    let archive = tar(names.map(|name| (name.into(), b"#!/bin/sh\n".into())));
    let own =
        |artifact| format!("    {}: {{url: '{url}', sha256: '{}'}}\n", releases::name(artifact), digest(&archive));
    node.host.write(CONFIG, format!("assets:\n  programs:\n{}", ARTIFACTS.map(own).concat())).unwrap();
    archive
}

const OWN_KUBELET: &str = "builds/node.tar.gz";

/// The real binaries in upstream's layout, but for a kubelet of our own.
pub struct Mirror {
    pub config: String,
    paths: Vec<String>,
    own_digest: String,
}

impl Mirror {
    pub fn fill(server: &Server) -> Self {
        let real = RealBinaries::unpack();
        let kubelet = [real.binary(Binary::Kubelet), "our own build".into()].concat();
        let own = gzip(&tar([("node/bin/kubelet".into(), kubelet)]));
        let own_digest = digest(&own);
        let mut paths = Vec::new();
        server.put(OWN_KUBELET, own);
        let mut config = format!(
            "kubernetes: {{version: {}}}\n\
             assets:\n  mirror: {}\n  programs:\n    kubelet:\n      url: {}\n      sha256: '{own_digest}'\n",
            real.set.kubernetes,
            server.url("mirror").replace("//", "//user:s3cret@"),
            server.url(OWN_KUBELET),
        );
        for artifact in real.artifacts().filter(|artifact| *artifact != Artifact::Kubelet) {
            let version = releases::default_version(artifact, real.set.kubernetes);
            let path = format!("mirror/{}", releases::location(artifact, version, Arch::HOST));
            let content = real.download(artifact, &path);
            config += &format!("    {}: {{sha256: '{}'}}\n", releases::name(artifact), digest(&content));
            server.put(&path, content);
            paths.push(path);
        }
        Self { config, paths, own_digest }
    }
}

/// The binaries of the bundle under test.
pub struct RealBinaries {
    pub set: AssetSet,
    store: Store,
    _directory: tempfile::TempDir,
}

impl RealBinaries {
    pub fn unpack() -> Self {
        let directory = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let store = Store::new(directory.path().into());
        let source = bundle_source(provided("EVENKEEL_TEST_BUNDLE").to_str().unwrap(), None).unwrap();
        let set = obtain(&store, &AssetRequest::new(source), None, &Unobserved).unwrap();
        Self { set, store, _directory: directory }
    }

    /// A bundle of the source `packages` has no crictl.
    pub fn artifacts(&self) -> impl Iterator<Item = Artifact> {
        ARTIFACTS.into_iter().filter(|artifact| self.set.version_of_artifact(*artifact).is_some())
    }

    fn binary(&self, binary: Binary) -> Vec<u8> {
        fs::read(self.store.path(&self.set.binaries[&binary], binary.name())).unwrap()
    }

    /// Packed as upstream packs the file at `path`.
    pub fn download(&self, artifact: Artifact, path: &str) -> Vec<u8> {
        let plugin = |name: &str| (name.into(), fs::read(self.store.path(&self.set.cni_plugins[name], name)).unwrap());
        let binaries = releases::binaries(artifact);
        match binaries {
            [] => gzip(&tar(REQUIRED_CNI_PLUGINS.map(plugin))),
            [alone] if !path.ends_with("gz") => self.binary(*alone),
            _ => gzip(&tar(binaries.iter().map(|one| (format!("bin/{}", one.name()), self.binary(*one))))),
        }
    }
}

/// A server on the lab's switch, at any free port.
pub fn serve(node: &Node) -> Server {
    serve_at(node, 0)
}

pub fn serve_at(node: &Node, port: u16) -> Server {
    Server::start(node.lab.on_switch(|| TcpListener::bind((SWITCH, port))).unwrap().unwrap())
}

/// An archive of `images.test/NAME:1`, which prints its name.
pub fn image(name: &str) -> Vec<u8> {
    let busybox = provided("EVENKEEL_TEST_TOOLS").join("busybox");
    let image = Builder::new().binary("/busybox", &busybox).unwrap().entrypoint(&["/busybox", "echo", name]);
    let mut archive = Vec::new();
    image.write_archive(&format!("images.test/{name}:1"), &mut archive).unwrap();
    archive
}

#[track_caller]
pub fn run_image(node: &Node, name: &str) {
    node.until(&format!("{STORE}/*/ctr -a {CONTAINERD_SOCKET} -n k8s.io images ls | grep images.test/{name}:1"));
    node.kubectl(&format!("run {name} --image images.test/{name}:1 --restart Never"));
    node.until(&format!("evenkeel kubectl logs {name} | grep -x {name}"));
}

pub fn digest(bytes: &[u8]) -> String {
    Blobs::digest(bytes).replace("sha256:", "")
}

fn tar(files: impl IntoIterator<Item = (String, Vec<u8>)>) -> Vec<u8> {
    let mut tar = tar::Builder::new(Vec::new());
    for (path, content) in files {
        let mut header = tar::Header::new_gnu();
        header.set_size(content.len() as u64);
        tar.append_data(&mut header, path, &content[..]).unwrap();
    }
    tar.into_inner().unwrap()
}

/// Stored and not deflated, which saves many seconds.
fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::none());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}
