//! Logins at a token server, the host's `certs.d`, and `crictl`.

use std::{
    collections::BTreeMap,
    io::{self, BufRead, BufReader, Write},
    net::{TcpListener, TcpStream},
    sync::{Arc, Mutex},
    thread,
    time::Duration,
};

use base64::{Engine, prelude::BASE64_STANDARD};
use evenkeel_assets::images::oci::{Blobs, MANIFEST_TYPE};
use evenkeel_lab::SWITCH;
use evenkeel_plan::host::containerd::REGISTRY_HOSTS;
use serde_json::{Value, json};

use crate::{
    assets::digest,
    fixtures::{busybox, pod},
    harness::{Node, STATE},
};

const PASSWORD: &str = "t0ken-pass";
const OPERATORS_CRICTL_CONFIG: &str = "runtime-endpoint: unix:///run/another-runtime.sock";

pub fn tokens_mirrors_and_certs_d_work_and_crictl_needs_no_flags(node: &Node) {
    let login = format!("Basic {}", BASE64_STANDARD.encode(format!("puller:{PASSWORD}")));
    let private = Registry::serve(node, "private", Some(login.clone()));
    let peer = Registry::serve(node, "shared", None);
    // As Spegel does.
    let hosts = format!("[host.'http://{}']\ncapabilities = ['pull', 'resolve']\n", peer.address);
    let hosts_file = format!("{REGISTRY_HOSTS}/_default/hosts.toml");
    node.host.write(&hosts_file, &hosts).unwrap();
    node.host.write("/etc/crictl.yaml", OPERATORS_CRICTL_CONFIG).unwrap();
    let crictl = crictl_tool(node);
    let config = json!({
        "registries": {
            &private.address: {"plainHttp": true, "username": "puller", "password": PASSWORD},
            "mirrored.test": {"mirrors": [format!("http://{}", private.address)]},
        },
        "tools": {"install": {"crictl": crictl}},
    });
    node.up(&config.to_string());

    let images = [
        ("by-token", format!("{}/private:1", private.address)),
        ("by-mirror", "mirrored.test/private:1".into()),
        ("by-certs-d", "unlisted.test/shared:1".into()),
        ("by-both", "mirrored.test/shared:1".into()),
    ];
    let pods = images.each_ref().map(|(name, image)| pod(name, image, "echo ran"));
    node.apply(&json!({"apiVersion": "v1", "kind": "List", "items": pods}).to_string());
    for (name, _) in images {
        assert_eq!(node.await_success(name), "ran");
    }
    node.kubectl("delete pod by-token by-mirror by-certs-d by-both --wait=false");
    assert!(private.authorizations().contains(&"Bearer granted".to_owned()));
    assert_eq!(peer.authorizations(), Vec::<String>::new(), "a login has reached another host");

    let secrets = format!("-e {PASSWORD} -e {}", login.trim_start_matches("Basic "));
    let exposed = node.run(&format!(
        "grep -rlF {secrets} /var/log/evenkeel {STATE}/config/containerd.toml || true
        find {STATE}/config/registries -type f ! -perm 600"
    ));
    assert_eq!(exposed.stdout, "");
    assert!(!node.sh("ps -eo args").contains(PASSWORD));

    node.until("/usr/local/bin/crictl ps | grep coredns");
    assert_eq!(node.host.read_to_string("/etc/crictl.yaml").unwrap(), OPERATORS_CRICTL_CONFIG);
    assert_eq!(node.host.read_to_string(&hosts_file).unwrap(), hosts);
    node.sh(&format!("rm -r /etc/crictl.yaml {REGISTRY_HOSTS}; /usr/local/bin/crictl ps | grep coredns"));
}

/// The tool's entry in the config. No package has crictl, so with such a bundle a script takes its place. That reads the
/// same two variables, and lists the containers behind them.
fn crictl_tool(node: &Node) -> Value {
    if node.run(&format!("test -e {STATE}/bin/crictl")).status == 0 {
        return json!({});
    }
    // Written past the test runner, which hides what a passing test prints.
    writeln!(io::stderr(), "the bundle has no crictl, so a script STANDS IN for it").unwrap();
    let script = format!(
        r#"#!/bin/sh -eu
[ "$*" != --version ] || exit 0
[ "$*" = ps ]
[ "$IMAGE_SERVICE_ENDPOINT" = "$CONTAINER_RUNTIME_ENDPOINT" ]
exec {STATE}/bin/ctr -a "${{CONTAINER_RUNTIME_ENDPOINT#unix://}}" -n k8s.io containers ls
"#
    );
    node.host.write("/root/crictl-stand-in", &script).unwrap();
    json!({"url": "file:///root/crictl-stand-in", "sha256": digest(script.as_bytes())})
}

/// A registry on the lab's switch with one image, `REPOSITORY:1`. It stops when it is dropped.
struct Registry {
    address: String,
    /// What its token server wants. With one, the registry itself takes nothing but that server's token.
    login: Option<String>,
    files: BTreeMap<String, Vec<u8>>,
    authorizations: Mutex<Vec<String>>,
}

impl Registry {
    fn serve(node: &Node, repository: &str, login: Option<String>) -> Arc<Self> {
        let listener = node.lab.on_switch(|| TcpListener::bind((SWITCH, 0))).unwrap().unwrap();
        let Blobs { layer, config, manifest } = busybox().env("REPOSITORY", repository).blobs().unwrap();
        let mut files = BTreeMap::from([(format!("/v2/{repository}/manifests/1"), manifest.clone())]);
        for (kind, content) in [("manifests", manifest), ("blobs", config), ("blobs", layer)] {
            files.insert(format!("/v2/{repository}/{kind}/{}", Blobs::digest(&content)), content);
        }
        let address = listener.local_addr().unwrap().to_string();
        let registry = Arc::new(Self { address, login, files, authorizations: Mutex::default() });
        let weak = Arc::downgrade(&registry);
        // It polls, because a listener in a lab's network could not be woken from here.
        listener.set_nonblocking(true).unwrap();
        thread::spawn(move || {
            while let Some(registry) = weak.upgrade() {
                match listener.accept() {
                    Ok((stream, _)) => drop(thread::spawn(move || registry.answer(&stream))),
                    Err(_) => {
                        drop(registry);
                        thread::sleep(Duration::from_millis(5));
                    }
                }
            }
        });
        registry
    }

    fn authorizations(&self) -> Vec<String> {
        self.authorizations.lock().unwrap().clone()
    }

    fn answer(&self, mut stream: &TcpStream) -> io::Result<()> {
        let lines = BufReader::new(stream).lines().map_while(Result::ok);
        let head = Vec::from_iter(lines.take_while(|line| !line.is_empty()));
        let Some(request) = head.first() else { return Ok(()) };
        let path = request.split([' ', '?']).nth(1).unwrap_or_default();
        let authorization = head.iter().find_map(|line| line.strip_prefix("Authorization: "));
        self.authorizations.lock().unwrap().extend(authorization.map(String::from));

        let may_pull = self.login.is_none() || authorization == Some("Bearer granted");
        let (status, header, body): (_, _, &[u8]) = match self.files.get(path) {
            _ if path == "/token" && authorization == self.login.as_deref() => {
                (200, "Content-Type: application/json".into(), br#"{"token": "granted"}"#)
            }
            _ if !may_pull => {
                (401, format!("WWW-Authenticate: Bearer realm=\"http://{}/token\",service=\"lab\"", self.address), b"")
            }
            Some(content) => {
                let digest = Blobs::digest(content);
                (200, format!("Content-Type: {MANIFEST_TYPE}\r\nDocker-Content-Digest: {digest}"), content)
            }
            None => (404, "Content-Type: text/plain".into(), b""),
        };
        write!(
            stream,
            "HTTP/1.1 {status} X\r\n{header}\r\nContent-Length: {}\r\nConnection: close\r\n\r\n",
            body.len()
        )?;
        if request.starts_with("HEAD ") { Ok(()) } else { stream.write_all(body) }
    }
}
