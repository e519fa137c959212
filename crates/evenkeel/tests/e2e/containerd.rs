//! What other software expects of a node's containerd: its socket, its namespaces, drop-ins and further runtimes.

use evenkeel_config::Component::Containerd;
use evenkeel_plan::host::containerd::{DROP_INS, USUAL_SOCKET};
use serde_json::json;

use crate::{
    fixtures::{BUSYBOX, pod},
    harness::{Node, STATE},
};

/// A command that succeeds if our containerd answers there. Another has no namespace for Kubernetes.
fn is_ours(socket: &str) -> String {
    format!("{STATE}/bin/ctr --connect-timeout 2s -a {socket} namespaces ls -q | grep -x k8s.io")
}

/// As NVIDIA's toolkit does. Returns once the next process is healthy.
#[track_caller]
fn send_sighup(node: &Node) {
    let old = node.await_status("containerd", |status| status.of(Containerd).healthy).of(Containerd).pid;
    // The agent may have noticed a new file first.
    node.run(&format!("kill -HUP {}", old.unwrap()));
    node.await_status("another containerd", |status| status.of(Containerd).healthy && status.of(Containerd).pid != old);
}

pub fn a_pod_finds_the_usual_socket_and_may_dump_core(node: &Node) {
    node.until(&is_ours(USUAL_SOCKET));
    let mut client = pod("client", BUSYBOX, "test -S /file.sock -a -S /directory/containerd.sock && exec sleep 7777");
    client["spec"]["volumes"] = json!([
        {"name": "file", "hostPath": {"path": USUAL_SOCKET, "type": "Socket"}},
        {"name": "directory", "hostPath": {"path": "/run/containerd", "type": "Directory"}},
    ]);
    client["spec"]["containers"][0]["volumeMounts"] =
        json!([{"name": "file", "mountPath": "/file.sock"}, {"name": "directory", "mountPath": "/directory"}]);
    node.apply_after_fault(&client.to_string());
    let pid = node.recovers("pgrep -fx 'sleep 7777'");
    let in_directory = format!("/proc/{pid}/root/directory/containerd.sock");
    node.sh(&is_ours(&format!("/proc/{pid}/root/file.sock")));
    node.sh(&is_ours(&in_directory));

    let namespace = node.sh(&format!("ip netns identify {pid}"));
    assert!(namespace.starts_with("cni-"), "{namespace}");
    node.sh(&format!("test -e /run/netns/{namespace}"));

    let core_limit = |pid: &str| node.sh(&format!("awk '/^Max core/ {{print $5}}' /proc/{pid}/limits"));
    let highest = node.sh("ulimit -Hc");
    assert_ne!(highest, "0", "this machine lets no process dump core");
    assert_eq!(core_limit(&pid), highest);
    let status = node.status();
    assert_eq!(core_limit(&status.agent.pid.to_string()), "0");
    for component in status.components.iter().filter(|component| component.name != Containerd) {
        assert_eq!(core_limit(&component.pid.unwrap().to_string()), "0", "{}", component.name);
    }

    send_sighup(node);
    node.until(&is_ours(&in_directory));
    node.kubectl("delete pod client --wait=false");
}

pub fn another_containerd_keeps_the_usual_socket(node: &Node) {
    let disabled = ["grpc.v1.cri", "cri.v1.runtime", "cri.v1.images", "internal.v1.opt", "nri.v1.nri"];
    let disabled = json!(disabled.map(|plugin| format!("io.containerd.{plugin}")));
    let config = format!("version = 3\nroot = '/srv/other'\nstate = '/run/other'\ndisabled_plugins = {disabled}\n");
    node.host.write("/root/other.toml", config).unwrap();
    let binary = node.sh(&format!("readlink /proc/{}/exe", node.pid(Containerd)));
    let other = node.start(&format!("exec {binary} --config other.toml"));
    let ctr = format!("{STATE}/bin/ctr --connect-timeout 2s -a {USUAL_SOCKET}");
    node.until(&format!("test \"$({ctr} namespaces ls -q || echo down)\" = ''"));
    node.sh(&format!("{ctr} namespaces create theirs"));

    send_sighup(node);
    node.until("grep 'is left to another containerd' /var/log/evenkeel/agent.log");
    assert_eq!(node.sh(&format!("{ctr} namespaces ls -q")), "theirs", "{}", other.stderr());

    // It is killed, and so leaves its socket behind.
    drop(other);
    node.until(&is_ours(USUAL_SOCKET));
    node.sh(&format!("rm -rf /srv/other /run/other {USUAL_SOCKET}.ttrpc"));
}

/// The keys that NVIDIA's toolkit sets when it finds no config to follow.
const NVIDIA: &str = r#"version = 2
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.nvidia]
runtime_type = "io.containerd.runc.v2"
runtime_engine = ""
runtime_root = ""
options.BinaryName = "/srv/nvidia"
"#;

/// It is valid TOML with known keys, so only containerd can tell.
const BROKEN: &str = r#"version = 3
plugins."io.containerd.cri.v1.runtime".containerd.default_runtime_name = "absent"
"#;

pub fn drop_ins_and_runtimes_take_effect_and_a_broken_one_is_named(node: &Node) {
    let web = "pgrep -ox httpd";
    let web_before = node.until(web);
    let runtimes = [("nvidia", "/srv/nvidia"), ("crun", "/usr/local/bin/crun")];
    for (name, path) in runtimes {
        let wrapper = format!("#!/bin/sh\necho \"$@\" >> /root/{name}.calls\nexec {STATE}/bin/runc \"$@\"\n");
        node.host.write(path, wrapper).unwrap();
        node.host.set_mode(path, 0o755).unwrap();
    }
    for (name, content) in [("20-broken.toml", BROKEN), ("99-nvidia.toml", NVIDIA)] {
        node.host.write(format!("{DROP_INS}/{name}"), content).unwrap();
    }
    let files = format!("find /etc/containerd -type f -printf '%p %C@\\n' | sort; ls {DROP_INS}");
    let files_before = node.sh(&files);
    send_sighup(node);

    let status = node.recovers(
        "text=$(evenkeel status --local 2>&1); echo \"$text\"
        grep -q '20-broken.toml is left out, because' <<< \"$text\"; ! grep -q 'for now' <<< \"$text\"",
    );
    assert!(status.contains("\"absent\""), "{status}");
    assert!(!status.contains("99-nvidia") && !status.contains("does not know"), "{status}");

    for (name, _) in runtimes {
        node.until(&format!("evenkeel kubectl get runtimeclass {name}"));
        let mut pod = pod(name, BUSYBOX, "echo ran");
        pod["spec"]["runtimeClassName"] = name.into();
        node.apply(&pod.to_string());
    }
    for (name, _) in runtimes {
        assert_eq!(node.await_success(name), "ran");
        node.sh(&format!("grep ' create ' {name}.calls"));
        let selector = node.kubectl(&format!("get pod {name} -o jsonpath={{.spec.nodeSelector}}"));
        assert_eq!(selector, json!({format!("evenkeel/runtime-{name}"): "true"}).to_string());
    }
    assert_eq!(node.kubectl("get runtimeclass runsc --ignore-not-found"), "");
    assert_eq!((node.sh(&files), node.sh(web)), (files_before, web_before));

    node.kubectl("delete pod nvidia crun");
    node.sh(&format!("rm -r {DROP_INS} /usr/local/bin/crun"));
    node.until(
        "evenkeel check; labels=$(evenkeel kubectl get nodes --show-labels); ! grep evenkeel/runtime- <<< \"$labels\"",
    );
}
