//! What keeps a workload from taking the control plane down. Only the VM can lower an OOM score, so it tests those.

use evenkeel_config::Component::{Containerd, Etcd, KubeApiserver, KubeControllerManager, KubeScheduler, Kubelet};
use evenkeel_lab::{Init, Share, Spec};
use serde_json::{Value, json};

use crate::{
    cluster::Cluster,
    fixtures::{BUSYBOX, pod},
    harness::{BUNDLE, CONFIG, Node, expect, provided, scenarios},
    wait::recovers,
};

const RESERVE: &str = "/var/lib/evenkeel/etcd/evenkeel-reserve/blocks";
const SEGMENTS: &str = "ls /var/lib/evenkeel/etcd/member/wal | grep '[.]wal$' | tail -n 1";

/// The directory of a top-level cgroup, under either version.
fn cgroup(controller: &str, name: &str) -> String {
    format!("$(ls -d /sys/fs/cgroup/{controller}/{name} /sys/fs/cgroup/{name} 2>/dev/null | head -n 1 || true)")
}

pub fn etcd_has_priority_and_gets_it_without_a_restart(node: &Node) {
    let etcd = node.pid(Etcd);
    let group = cgroup("cpu", "evenkeel-etcd");
    let has_priority = format!(
        "cd {group}; grep -qx {etcd} cgroup.procs; grep -qsxE '262144|10000' cpu.shares cpu.weight
        test \"$(ionice -p $(ls /proc/{etcd}/task) | sort -u)\" = 'realtime: prio 7'"
    );
    node.recovers(&has_priority);
    // As an earlier evenkeel has left it.
    let agent = node.status().agent.pid;
    node.sh(&format!(
        "systemctl stop evenkeel; ionice -c 0 -P {etcd}; cd {group}
        echo {etcd} >../system.slice/evenkeel.service/cgroup.procs || echo {etcd} >../cgroup.procs
        cd /; rmdir {group}; systemctl start evenkeel"
    ));
    node.recovers(&has_priority);
    let status = node.await_status("a new agent", |now| now.agent.pid != agent && now.healthy);
    assert_eq!(status.of(Etcd).pid, Some(etcd));
}

pub fn pods_are_not_offered_all_memory_and_pids(node: &Node) {
    let status: Value = node.json("evenkeel kubectl get node n1 -o jsonpath={.status}");
    let kibibytes = |of: &str| status[of]["memory"].as_str().unwrap().trim_end_matches("Ki").parse::<u64>().unwrap();
    assert!(kibibytes("capacity") - kibibytes("allocatable") > 768 << 10, "{status}");
    let number = |script: &str| node.sh(script).parse::<u64>().unwrap();
    let for_pods = number(&format!("cat {}/pids.max", cgroup("pids", "kubepods.slice")));
    assert!(for_pods + 2048 <= number("sort -n /proc/sys/kernel/{pid_max,threads-max} | head -n 1"));
}

/// The writer runs as root, and takes any room as soon as it appears.
pub fn etcd_outlasts_a_writer_that_keeps_its_disk_full(cluster: &Cluster) {
    let node = cluster.node(1);
    let mut owner = pod("owner", "images.invalid/absent", "true");
    owner["spec"]["nodeName"] = json!("n1");
    owner["spec"]["volumes"] = json!([{"name": "out", "hostPath": {"path": "/srv/out"}}]);
    node.apply_after_fault(&owner.to_string());
    node.recovers(&format!("test $(stat -c %s {RESERVE}) = {}", 384 << 20));
    node.sh("mkdir -p /srv/out; head -c 900000 /dev/zero | tr '\\0' a >large
        fallocate -l $(($(df --output=avail -m / | tail -n 1) - 50))M /srv/out/filler
        systemd-run --unit writer sh -c 'while :; do cat /dev/zero >>/srv/out/filler; done 2>/dev/null'");
    node.recovers("! head -c 1M /dev/zero >/srv/probe");

    // More than a WAL segment holds, and more than the database had blocks for.
    let etcd = node.pid(Etcd);
    let segment = node.sh(SEGMENTS);
    node.sh("for count in $(seq 75); do evenkeel kubectl create configmap large-$count --from-file large; done");
    assert_ne!(node.sh(SEGMENTS), segment);
    assert_eq!(node.pid(Etcd), etcd);

    for (count, signal) in [(1, "TERM"), (2, "KILL")] {
        let old = node.pid(Etcd);
        node.sh(&format!("kill -{signal} {old}"));
        node.await_status("etcd to return", |now| now.of(Etcd).healthy && now.of(Etcd).pid != Some(old));
        node.recovers(&format!("evenkeel kubectl delete configmap large-{count} --ignore-not-found"));
    }
    recovers("doctor to name the filler and its pod", || {
        let report = node.run("evenkeel doctor").stdout;
        let names = |line: &str| line.contains("are /srv/out/filler (") && line.contains("the pod default/owner");
        if report.lines().any(names) { Ok(()) } else { Err(report) }
    });
    node.recovers("evenkeel kubectl delete pod owner --force --ignore-not-found");
    println!("the reserve still holds {} bytes", node.sh(&format!("stat -c %s {RESERVE}")));

    node.sh("systemctl stop writer; rm -r /srv/out /srv/probe large");
    node.recovers(&format!("test $(stat -c %s {RESERVE}) = {}", 384 << 20));
    node.recovers("evenkeel kubectl delete configmap $(seq -f large-%g 75) --ignore-not-found --wait=false");
    node.await_recovery();
}

#[test]
#[ignore = "long variations: an upgrade, and other ways to fill a disk"]
fn a_node_of_the_released_binary_is_protected_after_its_upgrade() {
    let shares = vec![Share::read_only(provided("EVENKEEL_TEST_RELEASED"), "/lab/released")];
    let node = Node::boot_with(Spec { init: Init::Systemd, disk_gib: Some(6), shares, ..Spec::default() });
    scenarios!(
        node.with_busybox(),
        the_upgrade_restarts_only_what_has_changed_and_warns_of_an_old_misspelt_field,
        a_pod_that_fills_the_disk_can_be_deleted,
        etcd_restarts_without_inodes_and_puts_off_its_snapshot,
    );
}

fn the_upgrade_restarts_only_what_has_changed_and_warns_of_an_old_misspelt_field(node: &Node) {
    let config = "components:
  kubelet: {config: {systemReserverd: {memory: 1Gi}}}
  etcd: {args: {--snapshot-count: 200}}";
    node.host.write(CONFIG, config).unwrap();
    node.sh(&format!("/lab/released up --bundle {BUNDLE} -c cluster.yaml"));
    let before = node.status();
    node.sh("evenkeel upgrade --evenkeel $(command -v evenkeel)");
    node.await_recovery();
    let mut restarted = node.restarted_since(&before);
    // It exits if the API server is away for longer than its lease lasts.
    restarted.retain(|component| *component != KubeControllerManager);
    assert_eq!(restarted, [Containerd, KubeApiserver, KubeScheduler, Kubelet]);
    node.recovers(&format!("grep -x {} {}/cgroup.procs", node.pid(Etcd), cgroup("cpu", "evenkeel-etcd")));
    pods_are_not_offered_all_memory_and_pids(node);

    node.sh("sync");
    node.host.power_off().unwrap();
    node.host.power_on().unwrap();
    node.await_recovery();
    let warning = expect(node.run("evenkeel status"), 0, &["does not know the field `systemReserverd`"]);
    assert_eq!(warning.to_string().matches("does not know").count(), 1);

    node.host.write(CONFIG, config.replace("1Gi}", "1Gi}, maxPod: 9")).unwrap();
    let apply = node.run("evenkeel apply -c cluster.yaml");
    expect(apply, 1, &["`maxPod`, which comes from cluster.yaml:2, components.kubelet.config.maxPod"]);
    node.recovers("! grep maxPod /var/lib/evenkeel/config/kubelet.json");
    node.await_recovery();
}

/// The kubelet never evicts a critical pod, so only the operator can end this one.
fn a_pod_that_fills_the_disk_can_be_deleted(node: &Node) {
    let mut filler = pod("filler", BUSYBOX, "while :; do cat /dev/zero >>/out/file; done 2>/dev/null");
    filler["spec"]["priorityClassName"] = json!("system-node-critical");
    filler["spec"]["volumes"] = json!([{"name": "out", "emptyDir": {}}]);
    filler["spec"]["containers"][0]["volumeMounts"] = json!([{"name": "out", "mountPath": "/out"}]);
    node.apply_after_fault(&filler.to_string());
    node.recovers("grep 'is full: released' /var/log/evenkeel/agent.log || ! head -c 1M /dev/zero >probe");
    node.recovers("{ evenkeel doctor || true; } | grep 'is full.* are /var/lib/kubelet/pods/.*the pod default/filler'");
    node.recovers("evenkeel kubectl delete pod filler --wait=false --ignore-not-found");
    node.recovers("test $(df --output=avail -m / | tail -n 1) -gt 2000");
    node.await_recovery();
}

fn etcd_restarts_without_inodes_and_puts_off_its_snapshot(node: &Node) {
    node.recovers(&format!("test $(stat -c %s {RESERVE}) = {}", 384 << 20));
    // It may have been started on a full disk before.
    node.sh("evenkeel restart etcd");
    let old = node.pid(Etcd);
    let write = format!("{} put /test value", node.etcdctl());
    node.sh("mkdir /srv/many; systemd-run --unit writer -p WorkingDirectory=/srv/many \
        bash -c 'for ((name = 0; ; name++)); do : >$${name}; done 2>/dev/null'");
    node.recovers("test $(df --output=iavail / | tail -n 1) = 0");
    recovers("etcd to return after its snapshot has failed", || {
        node.run(&format!("for count in $(seq 50); do {write} || break; done"));
        let etcd = node.try_status()?.of(Etcd).clone();
        if etcd.healthy && etcd.pid != Some(old) { Ok(()) } else { Err(format!("{etcd:?}")) }
    });
    let new = node.pid(Etcd);
    node.sh(&format!("for count in $(seq 250); do {write}; done"));
    node.recovers("evenkeel kubectl create configmap without-inodes");
    assert_eq!(node.pid(Etcd), new);
    node.sh("systemctl stop writer; rm -r /srv/many");
    node.await_recovery();
}
