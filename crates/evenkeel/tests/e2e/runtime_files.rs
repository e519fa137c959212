//! Damage to the files of containerd, the kubelet and the CNI plugins, on the worker of a cluster with [`servers`].

use evenkeel_config::Component::{Containerd, Kubelet};
use serde_json::{Value, json};

use crate::{
    cluster::Cluster,
    fixtures::{BUSYBOX, busybox, pod},
    harness::{Node, expect},
    network_repairs::repairs,
    rolling::finish_rollout,
    servers,
    wait::{recovers, require},
};

const ROOT: &str = "/var/lib/evenkeel/containerd";
const DATABASE: &str = "/var/lib/evenkeel/containerd/io.containerd.metadata.v1.bolt/meta.db";
const SNAPSHOTTER: &str = "/var/lib/evenkeel/containerd/io.containerd.snapshotter.v1.overlayfs";
const CONTENT: &str = "/var/lib/evenkeel/containerd/io.containerd.content.v1.content";
const LEASES: &str = "/run/evenkeel/containerd/ipam/evenkeel";
const CTR: &str = "/var/lib/evenkeel/bin/ctr -a /run/evenkeel/containerd/containerd.sock -n k8s.io";
/// It has no registry and no archive.
const BY_HAND: &str = "lab.test/by-hand:1";
const KEEPER: &str = "pgrep -fx 'sleep 4242'";

pub fn a_power_cut_that_damages_the_runtimes_files_is_repaired(cluster: &Cluster) {
    let (admin, worker) = (cluster.node(1), cluster.node(2));
    worker.sh("sync");
    start_keeper(cluster);
    // What a power cut does to whatever was not synced, done to all files alike. Nobody may notice before the cut.
    let status = worker.status();
    worker.sh(&format!(
        "kill -STOP {} {} {}
        truncate -s 0 /var/lib/cni/results/* /var/lib/kubelet/*_state /var/lib/kubelet/pods/*/etc-hosts
        truncate -s 9 {ROOT}/io.containerd.grpc.v1.cri/containers/*/status {ROOT}/io.containerd.grpc.v1.introspection/uuid
        truncate -c -s 9 /var/lib/kubelet/device-plugins/kubelet_internal_checkpoint
        truncate -s 2 {SNAPSHOTTER}/snapshots/*/fs/message
        for file in {SNAPSHOTTER}/snapshots/*/fs/pause; do cp -a --attributes-only $file empty; mv empty $file; done
        truncate -s 9 $(grep -l '\"/coredns\"' $(find {CONTENT}/blobs -type f -size -8))
        sync",
        status.agent.pid,
        status.of(Containerd).pid.unwrap(),
        status.of(Kubelet).pid.unwrap(),
    ));
    worker.host.power_off().unwrap();
    worker.host.power_on().unwrap();

    worker.recovers(KEEPER);
    assert_keeper_is_whole(cluster);
    servers::await_sound(cluster);
    assert!(repairs(worker, "runtime") >= 3 && repairs(worker, "checkpoint") >= 3);
    worker.sh("grep 'short or missing blobs' /var/log/evenkeel/agent.log
        find /var/lib/kubelet/evenkeel-set-aside -name cpu_manager_state | grep .
        test -z \"$(find /var/lib/cni/results -type f -empty)\"");
    expect(
        admin.run("evenkeel kubectl drain n2 --ignore-daemonsets --delete-emptydir-data --force --timeout 4m"),
        0,
        &[],
    );
    admin.kubectl("uncordon n2");
    servers::await_sound(cluster);
}

pub fn a_damaged_database_of_containerd_is_rebuilt(cluster: &Cluster) {
    start_keeper(cluster);
    is_rebuilt_after(cluster, &overwrite(DATABASE));
    cluster.node(2).sh(&format!("find {ROOT}/evenkeel-set-aside -name meta.db | grep ."));
    remove_keeper(cluster);
}

pub fn a_store_is_rebuilt_after_any_damage_to_its_databases(cluster: &Cluster) {
    let while_stopped = |damage: &str| format!("evenkeel stop containerd; {damage}; evenkeel start containerd");
    start_keeper(cluster);
    for damage in [
        while_stopped(&overwrite(DATABASE)),
        while_stopped(&format!("truncate -s 0 {DATABASE}")),
        while_stopped(&format!("truncate -s 12288 {SNAPSHOTTER}/metadata.db")),
        overwrite(&format!("{SNAPSHOTTER}/metadata.db")),
        format!("rm -rf {SNAPSHOTTER}/snapshots/*"),
    ] {
        is_rebuilt_after(cluster, &damage);
    }
    remove_keeper(cluster);
}

pub fn lost_leases_and_damaged_results_are_repaired_while_pods_run(cluster: &Cluster) {
    let worker = cluster.node(2);
    start_keeper(cluster);
    let address = cluster.node(1).kubectl("get pod keeper -o jsonpath={.status.podIP}");
    let lease = worker.sh(&format!("cat {LEASES}/{address}; rm {LEASES}/{address}"));
    assert_eq!(worker.until(&format!("cat {LEASES}/{address}")), lease);

    let theirs = format!("/var/lib/cni/results/podman-{}-eth0", "f".repeat(64));
    let ours = format!("/var/lib/cni/results/*-{}-*", lease.lines().next().unwrap());
    worker.sh(&format!("sha256sum {ours} > results.sums; truncate -s 0 {ours} {theirs}"));
    worker.until("sha256sum --check results.sums");
    worker.sh(&format!("rm {ours}"));
    worker.until("sha256sum --check results.sums");
    worker.sh(&format!("rm {theirs}"));
    remove_keeper(cluster);
}

pub fn the_cpu_managers_policy_can_be_changed_and_changed_back(cluster: &Cluster) {
    let (admin, worker) = (cluster.node(1), cluster.node(2));
    let mut guaranteed = on_the_worker(pod("guaranteed", BUSYBOX, "exec sleep 4343"));
    guaranteed["spec"]["containers"][0]["resources"] = json!({"limits": {"cpu": "1", "memory": "32Mi"}});
    admin.apply_after_fault(&guaranteed.to_string());
    let pid = worker.recovers("pgrep -fx 'sleep 4343'");
    let cpus = format!("awk '/Cpus_allowed_list/ {{print $2}}' /proc/{pid}/status");
    let all = worker.sh(&cpus);
    assert!(all.contains(['-', ',']), "this takes two CPUs");

    apply_to_kubelets(admin, "cpuManagerPolicy: static");
    worker.until(&format!("{cpus} | grep -Ex '[0-9]+'"));
    expect(finish_rollout(admin.start("evenkeel rollout undo --yes")), 0, &[]);
    worker.until(&format!("test $({cpus}) = {all}"));
    admin.kubectl("delete pod guaranteed");
    servers::await_sound(cluster);
}

pub fn a_checkpoint_that_the_kubelet_refuses_is_set_aside(cluster: &Cluster) {
    let (admin, worker) = (cluster.node(1), cluster.node(2));
    admin.sh("evenkeel config show > before.yaml");
    let checkpoint = |name: &str| worker.sh(&format!("cat /var/lib/kubelet/{name}_manager_state"));
    let memory = "memoryManagerPolicy: Static, reservedMemory: [{numaNode: 0, limits: {memory: 100Mi}}]";
    let strict = "cpuManagerPolicy: static, cpuManagerPolicyOptions: {strict-cpu-reservation: 'true'}";
    apply_to_kubelets(admin, &format!("{memory}, {strict}, reservedSystemCPUs: '0'"));
    assert!(checkpoint("memory").contains(r#""policyName":"Static""#));
    let first = checkpoint("cpu");
    apply_to_kubelets(admin, &format!("{strict}, reservedSystemCPUs: '1'"));
    assert!(checkpoint("memory").contains(r#""policyName":"None""#));
    assert_ne!(checkpoint("cpu"), first);

    // As on a host that boots with other CPUs: the checkpoint is whole, and has CPUs that the kubelet cannot give out.
    worker.sh("evenkeel stop kubelet");
    worker.host.write("/var/lib/kubelet/cpu_manager_state", &first).unwrap();
    worker.sh("evenkeel start kubelet");
    worker.await_recovery();
    assert_ne!(checkpoint("cpu"), first);

    let second = checkpoint("cpu");
    expect(finish_rollout(admin.start("evenkeel apply -c before.yaml --yes")), 0, &[]);
    assert_ne!(checkpoint("cpu"), second);
    servers::await_sound(cluster);
}

#[track_caller]
fn apply_to_kubelets(admin: &Node, config: &str) {
    admin.host.write("/root/kubelets.yaml", format!("components: {{kubelet: {{config: {{{config}}}}}}}\n")).unwrap();
    expect(finish_rollout(admin.start("evenkeel apply -c kubelets.yaml --yes")), 0, &[]);
}

/// All but its meta pages.
fn overwrite(database: &str) -> String {
    format!(
        "dd if=/dev/urandom of={database} bs=4096 seek=2 count=$(($(stat -c %s {database}) / 4096 - 2)) conv=notrunc"
    )
}

#[track_caller]
fn is_rebuilt_after(cluster: &Cluster, damage: &str) {
    let worker = cluster.node(2);
    let before = repairs(worker, "runtime");
    let old = worker.sh(KEEPER);
    let old_namespace = worker.sh(&format!("ip netns identify {old}"));
    worker.sh(damage);
    recovers("the repair to be counted", || require(repairs(worker, "runtime") > before, damage));
    worker.sh(&format!("test ! -e /proc/{old}/root/message -a ! -e /run/netns/{old_namespace}"));
    assert_eq!(worker.recovers(KEEPER).lines().count(), 1);
    assert_keeper_is_whole(cluster);
    // A rule that is left for a host port would come before that of the new pod.
    servers::await_sound(cluster);
    worker.until(&format!(
        "tasks=$({CTR} tasks ls -q)
        test $(grep -c ' /run/evenkeel/containerd/.*/rootfs ' /proc/mounts) = $(wc -w <<< $tasks)
        for id in $(grep -hoE '^[0-9a-f]{{64}}' {LEASES}/*); do grep -q $id <<< $tasks; done"
    ));
}

/// Starts a pod from [`BY_HAND`], and writes to its volume.
#[track_caller]
fn start_keeper(cluster: &Cluster) {
    let (admin, worker) = (cluster.node(1), cluster.node(2));
    let mut archive = Vec::new();
    busybox().bytes("/message", "whole", 0o644).write_archive(BY_HAND, &mut archive).unwrap();
    worker.host.write("/root/by-hand.tar", archive).unwrap();
    worker.sh(&format!("{CTR} images import by-hand.tar; rm by-hand.tar"));
    let mut keeper = on_the_worker(pod("keeper", BY_HAND, "exec sleep 4242"));
    keeper["spec"]["restartPolicy"] = json!("Always");
    keeper["spec"]["volumes"] = json!([{"name": "data", "emptyDir": {}}]);
    keeper["spec"]["containers"][0]["volumeMounts"] = json!([{"name": "data", "mountPath": "/data"}]);
    admin.apply_after_fault(&keeper.to_string());
    admin.recovers("evenkeel kubectl exec keeper -- sh -c 'echo kept > /data/file'");
    worker.until(&format!("grep -q {BY_HAND} {CONTENT}/evenkeel/images.json"));
}

#[track_caller]
fn assert_keeper_is_whole(cluster: &Cluster) {
    assert_eq!(cluster.node(1).recovers("evenkeel kubectl exec keeper -- cat /message /data/file"), "wholekept");
}

#[track_caller]
fn remove_keeper(cluster: &Cluster) {
    cluster.node(1).kubectl("delete pod keeper");
    servers::await_sound(cluster);
}

fn on_the_worker(mut pod: Value) -> Value {
    pod["spec"]["nodeName"] = json!("n2");
    pod
}
