//! `reset` leaves the host as `up` found it, and spares whatever is not ours.

use evenkeel_lab::{Init, Spec};
use serde_json::json;

use crate::{
    cluster::Cluster,
    footprint::Footprint,
    harness::{Node, expect, finish},
    pod_network::{a_host_port_answers_the_outside, host_port_pod},
};

const RESET: &str = "evenkeel reset --yes --delete-backups";

/// What Docker, Podman and an operator leave on a host, in the very places that we use too.
fn add_neighbours(node: &Node) {
    for file in [
        "/opt/cni/bin/theirs",
        "/etc/cni/net.d/87-podman.conflist",
        "/var/lib/cni/results/podman-1-eth0",
        "/var/lib/kubelet/config.json",
        "/run/containerd/s/theirs",
        "/srv/volume/inner/data",
    ] {
        node.host.write(file, "{}").unwrap();
    }
    node.sh("iptables-nft -P FORWARD DROP; iptables-nft -A FORWARD -i docker0 -j ACCEPT
        iptables-legacy -P FORWARD DROP
        ip netns add cni-00000000-1111-2222-3333-444444444444
        mkdir /srv/volume/inner/disk; mount -t tmpfs tmpfs /srv/volume/inner/disk
        echo kept > /srv/volume/inner/disk/data
        cp /bin/bash /srv/containerd-shim-runc-v2; mkfifo /srv/never
        setsid -f /srv/containerd-shim-runc-v2 -c 'read < /srv/never' \
            -address /run/containerd/containerd.sock &> /dev/null");
    // Until then it has the name of `setsid`.
    node.until("pgrep containerd-shim");
}

/// Runs a pod with a host port, a token, a persistent volume and a sub-path of it with a mount inside.
fn run_workload(node: &Node) {
    let size = json!({"storage": "1Mi"});
    let host = json!({"key": "kubernetes.io/hostname", "operator": "Exists"});
    let volume = json!({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": "data"}, "spec": {
        "capacity": size, "accessModes": ["ReadWriteOnce"], "local": {"path": "/srv/volume"},
        "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [host]}]}},
    }});
    let claim = json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": "data"}, "spec": {
        "accessModes": ["ReadWriteOnce"], "resources": {"requests": size}, "storageClassName": "",
    }});
    let mut pod = host_port_pod();
    pod["spec"]["volumes"] = json!([{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]);
    pod["spec"]["containers"][0]["volumeMounts"] = json!([{"name": "data", "mountPath": "/data", "subPath": "inner"}]);
    node.sh("mkdir -p /srv/volume/inner");
    node.apply(&json!({"apiVersion": "v1", "kind": "List", "items": [volume, claim, pod]}).to_string());
    a_host_port_answers_the_outside(node);
}

#[test]
fn under_systemd_the_host_is_as_before_and_its_neighbours_are_untouched() {
    let mut hosts = Node::boot_all(Spec { hosts: 2, init: Init::Systemd, ..Spec::default() });
    let joiner = hosts.remove(1);
    let node = hosts.remove(0).with_busybox();
    add_neighbours(&node);
    let before = Footprint::of(&node);
    node.up("");
    let token = node.sh("evenkeel token create");
    node.until("ls /var/lib/evenkeel/snapshots/*.backup");
    run_workload(&node);
    let later = "/var/lib/kubelet/pv1 /var/log/containers/app /var/log/evenkeel/etcd-backups /var/lib/evenkeel/backups";
    node.sh(&format!("for folder in {later}; do mkdir $folder; echo kept > $folder/data; done"));
    let mounted = "/var/lib/kubelet/plugins/volume";
    node.sh(&format!("mkdir {mounted}; mount -t tmpfs tmpfs {mounted}; echo kept > {mounted}/data"));

    expect(node.run("evenkeel reset"), 2, &["--yes"]);
    expect(node.run("echo no | script -qec 'evenkeel reset' /dev/null"), 2, &["/var/lib/evenkeel", "not confirmed"]);
    assert!(node.status().healthy);
    assert_eq!(before.kinds_added_on(&node), "cgroup file legacy link mount process route rule setting unit");

    let reset = node.run("echo yes | script -qec 'evenkeel reset --delete-backups' /dev/null");
    expect(reset, 0, &["These backups are deleted", "kept the data of the volume", "pv1"]);
    assert_eq!(node.sh(&format!("cat {mounted}/data; umount {mounted}; rmdir {mounted} $(dirname {mounted})")), "kept");
    node.sh(&format!(
        "for folder in {later}; do rm $folder/data; rmdir $folder; done; rmdir /var/log/containers /var/log/evenkeel"
    ));
    before.await_on(&node);
    assert_eq!(node.sh("cat /srv/volume/inner/disk/data"), "kept");
    expect(node.run(RESET), 0, &["nothing to reset"]);
    before.await_on(&node);
    node.up("");
    // It has the address of the cluster before it, and nothing else.
    expect(joiner.try_join(&token), 1, &["another cluster"]);
}

#[test]
#[ignore = "a long variation: more kinds of mount, and a second cluster around them"]
fn mounted_volumes_are_spared_and_up_works_around_them() {
    let node = Node::boot(Init::Plain);
    let before = Footprint::of(&node);
    node.up("");
    // The bind mount is of the file system that it is on, and the one in memory would not survive unmounting.
    let bound = "/var/lib/kubelet/plugins/by hand/volume";
    let memory = "/var/lib/evenkeel/containerd/memory";
    node.sh(&format!(
        "mkdir -p /root/volume '{bound}' {memory}
        mount --bind /root/volume '{bound}'; mount -t tmpfs tmpfs {memory}
        echo kept | tee '{bound}/data' {memory}/data
        ln -s /root/volume /var/lib/kubelet/plugins/link"
    ));
    let both = format!("cat '{bound}/data' {memory}/data");

    expect(node.run(&format!("{RESET} --keep-assets")), 0, &[&format!("kept the mount at {bound}"), memory]);
    assert_eq!(node.sh(&both), "kept\nkept");
    assert_eq!(node.sh("ls /var/lib/evenkeel"), "assets\ncontainerd");
    node.up("");
    assert_eq!(node.sh(&both), "kept\nkept");

    node.sh(&format!("umount '{bound}' {memory}; rm -r /var/lib/kubelet/plugins/by*; {RESET}"));
    assert_eq!(node.sh("cat /root/volume/data"), "kept");
    // The kubelet's directory held a volume at the second `up`, so it was not ours to remove.
    node.sh("rmdir /var/lib/kubelet");
    before.await_on(&node);
}

#[test]
#[ignore = "a long variation: it needs a cluster of its own"]
fn a_killed_reset_of_a_damaged_node_in_shared_directories_is_finished_by_the_next() {
    let node = Node::boot(Init::Plain).with_busybox();
    node.sh("mkdir -p /data /fast /srv/volume/inner; mount -t tmpfs -o size=3g tmpfs /fast
        touch /data/photos /fast/snapshot.db");
    let before = Footprint::of(&node);
    let config = "kind: Node\npaths: {state: /data, etcd: /fast}";
    node.up(config);
    run_workload(&node);
    node.sh(&format!(
        "kill -9 {}; rm -r /run/evenkeel/processes
        truncate -s 0 /data/*.json /data/node/* /var/lib/evenkeel/location.json",
        node.status().agent.pid
    ));

    let killed = node.start(&format!(
        "mkfifo steps; {RESET} 2> steps & exec 3< steps; grep -q 'stopping the pods' <&3; kill -9 $!; wait $!"
    ));
    expect(finish(killed), 137, &[]);
    node.sh("rm /var/lib/evenkeel/location.json");
    expect(node.try_up(config), 1, &["a reset of this node did not finish"]);
    node.sh(RESET);
    before.await_on(&node);

    // Backups that a reset has kept are no obstacle to the next cluster.
    node.up(config);
    let backup = node.until("ls /data/snapshots/*.backup");
    node.sh("evenkeel reset --yes");
    node.up(config);
    node.sh(&format!("test -s {backup}"));

    // Nothing else leads to a moved state directory after a reset.
    node.sh("evenkeel reset --yes");
    expect(node.run(RESET), 0, &["These backups are deleted", "/data/snapshots/"]);
    before.await_on(&node);
}

#[test]
fn what_a_later_installation_has_taken_over_is_spared() {
    let node = Node::boot(Init::Plain);
    // It has claimed its directories by the time that it waits for the bundle.
    let missing = format!("--bundle http://127.0.0.1:1/bundle --bundle-sha256 {}", "0".repeat(64));
    expect(node.run(&format!("evenkeel up {missing} --timeout 1s")), 1, &[]);
    for file in ["/var/lib/kubelet/kubeadm-flags.env", "/var/lib/kubelet/pki/kubelet.key"] {
        node.host.write(file, "theirs").unwrap();
    }
    node.sh("nft add table ip kube-proxy");
    expect(node.run(RESET), 0, &["another installation has written kubeadm-flags.env"]);
    assert_eq!(node.sh("nft list tables; ls /var/lib/kubelet"), "table ip kube-proxy\nkubeadm-flags.env\npki");
    node.sh("test ! -e /var/lib/evenkeel");
}

#[test]
#[ignore = "creates a cluster for each moment"]
fn a_reset_can_be_killed_late_or_follow_a_power_cut() {
    let node = Node::boot(Init::Systemd).with_busybox();
    add_neighbours(&node);
    let before = Footprint::of(&node);
    for step in ["unmounting", "deleting files"] {
        node.up("");
        run_workload(&node);
        // The step must be announced, but the reset may end before the signal arrives.
        node.sh(&format!(
            "rm -f steps; mkfifo steps; {RESET} 2> steps & exec 3< steps; grep -q '{step}' <&3
            kill -9 $! || true; wait $! || true"
        ));
        node.sh(RESET);
        before.await_on(&node);
    }

    node.host.power_off().unwrap();
    node.host.power_on().unwrap();
    let before = Footprint::of(&node);
    node.up("");
    node.host.power_off().unwrap();
    node.host.power_on().unwrap();
    node.sh(&format!("systemctl is-system-running --wait || true; {RESET}"));
    before.await_on(&node);
}

/// n5 has left a dual-stack cluster.
pub fn nothing_of_either_family_stays(cluster: &Cluster) {
    let node = cluster.node(5);
    let forwarding = "cat /proc/sys/net/ipv6/conf/all/forwarding";
    expect(node.run("nft list tables"), 0, &["ip6 evenkeel", "ip6 kube-proxy", "inet evenkeel-guard"]);
    assert_eq!(node.sh(forwarding), "1");
    node.sh("evenkeel reset --yes");
    let left = node.sh("nft list ruleset; ip -6 route; ip -6 rule");
    for name in ["evenkeel", "kube", "CNI", "cni", "flannel", "proto 75"] {
        assert!(!left.contains(name), "{left}");
    }
    assert_eq!(node.sh(forwarding), "0");
}
