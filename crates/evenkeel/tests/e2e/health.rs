//! Disks that take no writes, stuck pods, planned restarts, and CoreDNS's replicas. n1 is a controller, n2 a worker.

use serde_json::{Value, json};

use crate::{
    cluster::{Cluster, TIMEOUT},
    fixtures::{BUSYBOX, pod},
    harness::{Node, await_output, expect},
    servers,
    wait::{recovers, require},
};

/// The kubelet only puts links there, so a fault in it harms no pod.
const LINKS: &str = "/var/log/containers";

/// Waits until `status` fails with all these words, on the worker and on the controller.
#[track_caller]
fn await_report(cluster: &Cluster, words: &[&str]) {
    for (number, command) in [(2, "evenkeel status --local"), (1, "evenkeel status")] {
        recovers(&format!("`{command}` on n{number} to say {words:?}"), || {
            let status = cluster.node(number).run(command);
            require(status.status == 1 && words.iter().all(|word| status.stdout.contains(word)), status)
        });
    }
}

/// Without one, a fault of / would reach the machine's disk.
#[track_caller]
fn assert_has_own_disk(node: &Node) {
    assert!(node.lab.spec().disk_gib.is_some(), "this scenario needs a lab with `disk_gib`");
}

fn sleeper_on_the_worker(name: &str, volume: Value) -> String {
    let mut sleeper = pod(name, BUSYBOX, "exec sleep 9999");
    sleeper["spec"]["nodeName"] = json!("n2");
    sleeper["spec"]["restartPolicy"] = json!("Always");
    sleeper["spec"]["volumes"] = json!([volume]);
    sleeper["spec"]["containers"][0]["volumeMounts"] = json!([{"name": "held", "mountPath": "/held"}]);
    sleeper.to_string()
}

pub fn a_disk_without_inodes_or_space_is_reported_until_it_has_some(cluster: &Cluster) {
    let worker = cluster.node(2);
    worker.sh(&format!("mount -t tmpfs -o size=1m,nr_inodes=50 none {LINKS}"));
    worker.run(&format!("cd {LINKS}; touch $(seq 50)"));
    let no_inodes = format!("the disk of {LINKS} has no inodes left");
    await_report(cluster, &[&no_inodes]);
    expect(worker.run("evenkeel check"), 1, &[&no_inodes]);
    expect(cluster.node(1).run("evenkeel doctor"), 1, &[&no_inodes]);
    worker.run(&format!("cd {LINKS}; rm -f $(seq 50); head -c 2M /dev/zero >large"));
    await_report(cluster, &[&format!("the disk of {LINKS} is full")]);
    worker.sh(&format!("umount --lazy {LINKS}"));
    servers::await_sound(cluster);
}

pub fn a_frozen_disk_is_reported_until_it_thaws(cluster: &Cluster) {
    let worker = cluster.node(2);
    assert_has_own_disk(worker);
    let agent = worker.status().agent.pid;
    // The trap thaws it however the script ends: a lab with a frozen disk could not be removed.
    let status = worker.sh("trap 'fsfreeze -u /' EXIT; fsfreeze -f /
        for try in $(seq 100); do
            if grep -q 'has not finished a write' <(evenkeel status --local); then break; fi
            sleep 1
        done
        evenkeel status || true");
    let names_it = |line: &str| line.contains("10.77.0.2") && line.contains("has not finished a write");
    assert!(status.lines().any(names_it), "the controller does not know: {status}");
    servers::await_sound(cluster);
    assert_eq!(worker.status().agent.pid, agent);
}

/// ext4 reacts to `abort` as to an I/O error, and only a reboot undoes that. The pod then lacks its volume.
pub fn a_read_only_disk_and_then_an_unknown_pod_are_reported(cluster: &Cluster) {
    let controller = cluster.node(1);
    let worker = cluster.node(2);
    assert_has_own_disk(worker);
    controller.kubectl("create configmap held");
    controller.apply(&sleeper_on_the_worker("unknown", json!({"name": "held", "configMap": {"name": "held"}})));
    controller.until("evenkeel kubectl wait pod unknown --for condition=Ready --timeout 10s");
    controller.kubectl("delete configmap held");

    worker.sh("sync; mount -o remount,abort /");
    await_report(cluster, &["the disk of /var/lib/evenkeel is read-only"]);
    let agent = worker.status().agent.pid;
    worker.sh("systemctl restart evenkeel");
    worker.await_status("a new agent", |now| now.agent.pid != agent);
    await_report(cluster, &["the disk of /var/lib/evenkeel is read-only"]);

    worker.host.power_off().unwrap();
    worker.host.power_on().unwrap();
    await_report(cluster, &["the pod default/unknown is stuck in Unknown", "configmap held not found"]);
    controller.kubectl("delete pod unknown");
    servers::await_sound(cluster);
}

pub fn stuck_pods_are_reported_with_their_causes_and_hold_up_no_command(cluster: &Cluster) {
    let controller = cluster.node(1);
    let worker = cluster.node(2);
    let sleeper = |name| sleeper_on_the_worker(name, json!({"name": "held", "emptyDir": {}}));
    controller.apply(&sleeper("terminating"));
    controller.apply(&sleeper("finalized"));
    controller.kubectl(r#"patch pod finalized -p '{"metadata": {"finalizers": ["example.com/hold"]}}'"#);
    controller.until("evenkeel kubectl wait pod terminating finalized --for condition=Ready --timeout 10s");
    let uid = controller.kubectl("get pod terminating -o jsonpath={.metadata.uid}");
    let file = format!("/var/lib/kubelet/pods/{uid}/volumes/kubernetes.io~empty-dir/held/file");
    worker.sh(&format!("touch {file}; chattr +i {file}"));
    controller.kubectl("delete pod terminating finalized --wait=false");
    // Both have lost their sandboxes by then, which the next fault would prevent.
    worker.until(&format!(
        "test $(ls -d /var/lib/kubelet/pods/*/volumes/*empty-dir/held | wc -l) = 1
        grep -q 'UnmountVolume.TearDown failed.*{uid}' /var/log/evenkeel/kubelet.log"
    ));
    // No new network namespace can be kept there.
    worker.sh("chattr +i /run/netns");
    controller.apply(&sleeper("starting"));

    let terminating = "the pod default/terminating is stuck in Terminating: UnmountVolume.TearDown failed";
    await_report(cluster, &[terminating, "the pod default/starting cannot get a sandbox: failed to create network"]);
    worker.sh("chattr -i /run/netns");
    expect(worker.run("evenkeel check"), 1, &[terminating]);
    expect(worker.run("evenkeel up"), 0, &["the node is not healthy", terminating]);

    worker.sh(&format!("chattr -i {file}"));
    worker.recovers("evenkeel status --local | grep 'warning: the pod default/finalized .*example.com/hold'");
    controller.kubectl(r#"patch pod finalized --type merge -p '{"metadata": {"finalizers": null}}'"#);
    controller.kubectl("delete pod starting");
    servers::await_sound(cluster);
}

pub fn coredns_is_spread_again_after_a_drain_with_no_gap(cluster: &Cluster) {
    let controller = cluster.node(1);
    let await_replicas_on = |nodes: &str| {
        controller.recovers(&format!(
            "evenkeel kubectl -n kube-system get pods -l k8s-app=kube-dns --no-headers \
                -o 'custom-columns=N:.spec.nodeName,R:..ready' | sort | xargs | tee /dev/stderr | grep -x '{nodes}'"
        ))
    };
    await_replicas_on("n1 true n2 true");
    // A try that is still noted would put the next one off.
    controller.recovers("! evenkeel kubectl -n kube-system get deployment coredns -o json | grep evenkeel/rebalance");
    controller.sh(&format!("evenkeel node maintenance on n2 {TIMEOUT}"));
    await_replicas_on("n1 true n1 true");
    let ready = controller.start(
        r#"exec evenkeel kubectl -n kube-system get deployment coredns --watch \
            -o 'jsonpath=ready={.status.readyReplicas}{"\n"}'"#,
    );
    await_output(&ready, "ready=2");
    controller.sh(&format!("evenkeel node maintenance off n2 {TIMEOUT}"));
    await_replicas_on("n1 true n2 true");
    assert!(ready.stdout().lines().all(|line| ["ready=1", "ready=2"].contains(&line)), "{}", ready.stdout());
    servers::await_sound(cluster);
}

/// It leaves its settings in place, since undoing them would be the same rollout again.
pub fn a_rollouts_restarts_are_neither_wrong_nor_down(cluster: &Cluster) {
    shows_as_planned(cluster, &[1, 2], || {
        cluster.node(1).roll_out("components: {kube-apiserver: {args: {--v: 1}}, kubelet: {args: {--v: 1}}}");
    });
}

pub fn restarts_for_renewed_certificates_are_neither_wrong_nor_down(cluster: &Cluster) {
    shows_as_planned(cluster, &[1], || _ = cluster.node(1).sh("evenkeel certs renew"));
}

/// Watches on both nodes while `cause` restarts components on those of `restarting`.
#[track_caller]
fn shows_as_planned(cluster: &Cluster, restarting: &[usize], cause: impl FnOnce()) {
    let watches = [1, 2].map(|number| cluster.node(number).start("evenkeel status --watch"));
    for watch in &watches {
        await_output(watch, "nothing is known to be wrong");
    }
    let before = watches.each_ref().map(|watch| watch.stdout().len());
    cause();
    servers::await_sound(cluster);
    for (number, (watch, before)) in (1..).zip(watches.iter().zip(before)) {
        let pages = watch.stdout().split_off(before);
        assert!(!restarting.contains(&number) || pages.contains(&format!("changing    n{number}: ")), "{pages}");
        assert!(!pages.contains("WRONG") && !pages.contains("DOWN"), "{pages}");
    }
}
