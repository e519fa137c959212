//! Local volumes keep to their size, and no command strands or deletes data without saying so.

use evenkeel_lab::Spec;
use serde_json::json;

use crate::{
    cluster::{Cluster, TIMEOUT},
    fixtures::{BUSYBOX, pod},
    harness::{Node, expect, scenarios},
    wait::Timeout,
};

const DIRECTORY: &str = "/var/lib/evenkeel-volumes";
const BACKUPS: &str = "/var/lib/evenkeel/snapshots";

/// The pods run on the worker, and the commands on the controller.
#[test]
fn local_volumes_keep_to_their_size_and_their_data_is_accounted_for() {
    let spec = Spec { hosts: 2, disk_gib: Some(6), ..Spec::default() };
    scenarios!(
        Cluster::create(spec, "").grown_to(1, 1),
        the_first_backup_is_made_at_once,
        a_pod_fills_only_its_claim_which_can_be_expanded,
        long(a_claim_that_cannot_be_held_to_its_size_waits_and_says_why),
        long(a_full_disk_takes_no_room_from_a_volume),
        long(a_plain_directory_stays_one),
        data_outlasts_a_power_cut_and_a_damaged_image_starts_no_pod,
        long(a_restore_names_what_it_strands_and_so_does_status),
        leave_and_reset_name_what_they_leave_behind,
    );
}

/// Makes a claim, and a pod of the same name on the worker.
fn claim(admin: &Node, name: &str, class: &str, size: &str) {
    admin.apply(&claim_and_user(name, class, size));
}

fn claim_and_user(name: &str, class: &str, size: &str) -> String {
    let resources = json!({"requests": {"storage": size}});
    let spec = json!({"accessModes": ["ReadWriteOnce"], "storageClassName": class, "resources": resources});
    let claim = json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": name}, "spec": spec});
    format!("{claim}\n{}", user_of(name))
}

fn user_of(name: &str) -> String {
    let mut user = pod(name, BUSYBOX, "exec sleep 100000");
    let spec = &mut user["spec"];
    spec["restartPolicy"] = "Always".into();
    spec["nodeSelector"] = json!({"kubernetes.io/hostname": "n2"});
    spec["securityContext"] = json!({"runAsUser": 1000});
    spec["volumes"] = json!([{"name": "data", "persistentVolumeClaim": {"claimName": name}}]);
    spec["containers"][0]["volumeMounts"] = json!([{"name": "data", "mountPath": "/data"}]);
    user.to_string()
}

fn in_pod(name: &str, script: &str) -> String {
    format!("evenkeel kubectl exec {name} -- sh -ec '{script}'")
}

fn write_mib(name: &str, count: u32) -> String {
    in_pod(name, &format!("busybox dd if=/dev/zero of=/data/filler bs=1M count={count} conv=fsync"))
}

/// Waits for the pod, and returns the name of its volume.
#[track_caller]
fn write_a_file(admin: &Node, name: &str) -> String {
    admin.until_within(Timeout::Long, &in_pod(name, "echo kept > /data/word; busybox sync /data/word /data"));
    admin.kubectl(&format!("get pvc {name} -o jsonpath={{.spec.volumeName}}"))
}

fn ask_for(admin: &Node, name: &str, size: &str) {
    admin
        .kubectl(&format!("patch pvc {name} -p '{}'", json!({"spec": {"resources": {"requests": {"storage": size}}}})));
}

#[track_caller]
fn await_capacity(admin: &Node, name: &str, size: &str) {
    let fields = "{.status.capacity.storage}{.status.conditions}";
    admin.until_within(
        Timeout::Long,
        &format!("evenkeel kubectl get pvc {name} -o jsonpath='{fields}' | tee /dev/stderr | grep -x {size}"),
    );
}

#[track_caller]
fn await_event(admin: &Node, object: &str, words: &str) {
    admin.until_within(
        Timeout::Long,
        &format!("evenkeel kubectl events --for {object} | tee /dev/stderr | grep '{words}'"),
    );
}

#[track_caller]
fn delete(admin: &Node, name: &str) {
    admin.kubectl(&format!("delete pod/{name} pvc/{name}"));
}

/// Waits until the host has no mount and no loop device of the volume.
#[track_caller]
fn await_released(host: &Node, volume: &str) {
    host.until_within(Timeout::Long, &format!("! grep -q {volume} /proc/mounts /sys/block/loop*/loop/backing_file"));
}

#[track_caller]
fn await_removed(admin: &Node, host: &Node, volume: &str) {
    admin.until_within(
        Timeout::Long,
        &format!("found=$(evenkeel kubectl get pv {volume} --ignore-not-found); test -z \"$found\""),
    );
    await_released(host, volume);
    assert_eq!(host.sh(&format!("find {DIRECTORY} /mnt -name '*{volume}*'")), "");
}

fn the_first_backup_is_made_at_once(cluster: &Cluster) {
    cluster.node(1).until(&format!("zstd --test {BACKUPS}/*.backup"));
}

fn a_pod_fills_only_its_claim_which_can_be_expanded(cluster: &Cluster) {
    let admin = cluster.node(1);
    claim(admin, "small", "local", "10Mi");
    let volume = write_a_file(admin, "small");
    assert_eq!(admin.sh(&in_pod("small", "busybox ls -A /data")), "word");
    assert_eq!(
        cluster.node(2).sh(&format!("cd {DIRECTORY}/{volume}; stat -c %a . ../*.img; cat data/word")),
        "700\n600\nkept"
    );
    admin.sh(&write_mib("small", 9));
    expect(admin.run(&write_mib("small", 11)), 1, &["No space left"]);

    ask_for(admin, "small", "150Mi");
    let fields = "{.status.capacity.storage} {.status.conditions[*].type}";
    let outcome = admin.until_within(
        Timeout::Long,
        &format!("evenkeel kubectl get pvc small -o jsonpath='{fields}' | grep -E '150Mi|ResizePending'"),
    );
    // That depends on the capabilities that this machine gives to root.
    if outcome.contains("FileSystemResizePending") {
        await_event(admin, "pvc/small", "stop the pods");
        admin.kubectl("delete pod small");
        admin.apply(&user_of("small"));
    }
    await_capacity(admin, "small", "150Mi");
    assert_eq!(admin.kubectl(&format!("get pv {volume} -o jsonpath={{.spec.capacity.storage}}")), "150Mi");
    assert_eq!(admin.until_within(Timeout::Long, &in_pod("small", "cat /data/word")), "kept");
    admin.sh(&write_mib("small", 140));
    expect(admin.run(&write_mib("small", 160)), 1, &["No space left"]);
    admin.sh(&write_mib("small", 1));
}

fn a_claim_that_cannot_be_held_to_its_size_waits_and_says_why(cluster: &Cluster) {
    let admin = cluster.node(1);
    let worker = cluster.node(2);
    let before = worker.sh(&format!("ls -A {DIRECTORY}; mv /dev/loop-control /dev/away"));
    claim(admin, "tiny", "local", "1Ki");
    await_event(admin, "pvc/tiny", "cannot be held to its size.*/dev/loop-control");
    assert_eq!(worker.sh(&format!("ls -A {DIRECTORY}; mv /dev/away /dev/loop-control")), before);
    let volume = write_a_file(admin, "tiny");

    claim(admin, "huge", "local", "6Gi");
    await_event(admin, "pvc/huge", "has no room");
    ask_for(admin, "tiny", "6Gi");
    await_event(admin, "pvc/tiny", "has no room");
    assert_eq!(admin.sh(&in_pod("tiny", "cat /data/word")), "kept");
    admin.kubectl("delete pod/huge pvc/huge pod/tiny pvc/tiny");
    await_removed(admin, worker, &volume);
    assert_eq!(worker.sh(&format!("ls -A {DIRECTORY}")), before);
}

fn a_full_disk_takes_no_room_from_a_volume(cluster: &Cluster) {
    let admin = cluster.node(1);
    let worker = cluster.node(2);
    worker.sh("truncate -s 64M /root/disk; mkfs.ext4 -q -m 0 /root/disk; mkdir /mnt/disk; mount /root/disk /mnt/disk");
    let class = json!({
        "apiVersion": "storage.k8s.io/v1",
        "kind": "StorageClass",
        "metadata": {"name": "other-disk", "annotations": {"evenkeel/folder": "/mnt/disk/my volumes"}},
        "provisioner": "evenkeel/local",
        "volumeBindingMode": "WaitForFirstConsumer",
    });
    admin.apply(&class.to_string());
    claim(admin, "promised", "other-disk", "20Mi");
    let volume = write_a_file(admin, "promised");
    let directory = format!("'/mnt/disk/my volumes'/{volume}");
    // Most hosts do this once a week, and it gives the image's free blocks back to the disk.
    worker.sh(&format!("fstrim {directory}"));
    worker.until_within(Timeout::Long, &format!("test $(( $(stat -c '%b * 512 - %s' {directory}.img) )) -ge 0"));
    expect(worker.run("cat /dev/zero > /mnt/disk/filler"), 1, &["No space left"]);
    admin.sh(&write_mib("promised", 19));

    admin.kubectl(&format!("patch pv {volume} -p '{}'", json!({"spec": {"persistentVolumeReclaimPolicy": "Retain"}})));
    delete(admin, "promised");
    admin.until_within(Timeout::Long, &format!("evenkeel kubectl get pv {volume} | grep Released"));
    worker.sh(&format!(
        "fsfreeze -f {directory}; cp {directory}.img copy; fsfreeze -u {directory}
        e2fsck -fn copy; rm copy; grep kept {directory}/data/word"
    ));
    admin.kubectl(&format!("patch pv {volume} -p '{}'", json!({"spec": {"persistentVolumeReclaimPolicy": "Delete"}})));
    await_removed(admin, worker, &volume);
    worker.sh("umount /mnt/disk; rm /root/disk");
}

/// Such are the volumes of a class that does not enforce sizes, and those that an earlier evenkeel has made.
fn a_plain_directory_stays_one(cluster: &Cluster) {
    let admin = cluster.node(1);
    let worker = cluster.node(2);
    let class = json!({
        "apiVersion": "storage.k8s.io/v1",
        "kind": "StorageClass",
        "metadata": {"name": "plain", "annotations": {"evenkeel/enforce-size": "false"}},
        "provisioner": "evenkeel/local",
        "volumeBindingMode": "WaitForFirstConsumer",
        "allowVolumeExpansion": true,
    });
    admin.apply(&class.to_string());
    claim(admin, "plain", "plain", "1Mi");
    let volume = write_a_file(admin, "plain");
    admin.kubectl("annotate storageclass plain evenkeel/enforce-size-");
    ask_for(admin, "plain", "2Mi");
    await_capacity(admin, "plain", "2Mi");
    admin.sh(&write_mib("plain", 20));
    assert_eq!(
        worker.sh(&format!("cd {DIRECTORY}; ls -d {volume}*; cat {volume}/data/word")),
        format!("{volume}\nkept")
    );
    delete(admin, "plain");
    await_removed(admin, worker, &volume);
}

fn data_outlasts_a_power_cut_and_a_damaged_image_starts_no_pod(cluster: &Cluster) {
    let admin = cluster.node(1);
    let worker = cluster.node(2);
    claim(admin, "damaged", "local", "10Mi");
    let volume = write_a_file(admin, "damaged");
    let image = format!("{DIRECTORY}/{volume}.img");
    admin.sh(&in_pod("small", "echo latest > /data/word; busybox sync /data/word"));
    worker.host.power_off().unwrap();
    worker.host.power_on().unwrap();
    // The host has no init that would start the agent.
    worker.sh(&format!("cp {image} whole; dd if=/dev/zero of={image} bs=4K count=1 conv=notrunc; evenkeel up"));
    assert_eq!(admin.recovers(&in_pod("small", "cat /data/word")), "latest");

    worker.recovers(&format!("evenkeel status --local | grep '{volume}.*cannot be mounted.*e2fsck {image}'"));
    await_event(admin, "pod/damaged", "FailedMount");
    assert_eq!(worker.sh(&format!("ls -A {DIRECTORY}/{volume}")), "");
    worker.sh(&format!("mv whole {image}"));
    worker.kill(worker.status().agent.pid);
    worker.sh("evenkeel up");
    assert_eq!(admin.recovers(&in_pod("damaged", "cat /data/word")), "kept");
    assert_eq!(worker.sh(&format!("for image in {DIRECTORY}/*.img; do losetup -j $image | wc -l; done")), "1\n1");
}

fn a_restore_names_what_it_strands_and_so_does_status(cluster: &Cluster) {
    let admin = cluster.node(1);
    let worker = cluster.node(2);
    let deleted = write_a_file(admin, "damaged");
    admin.sh("evenkeel etcd snapshot save backup");
    claim(admin, "newer", "local", "10Mi");
    delete(admin, "damaged");
    await_removed(admin, worker, &deleted);
    let newer = write_a_file(admin, "newer");
    assert!(!admin.recovers("evenkeel status").contains("pvc-"));

    let stranded = format!("{newer} (claim default/newer): {DIRECTORY}/{newer}/data on n2");
    let emptied = format!("{deleted}: {DIRECTORY}/{deleted}");
    let words = ["not in the backup", &stranded, "deleted since", &emptied, "not confirmed"];
    expect(admin.run("echo no | script -qec 'evenkeel etcd restore backup' /dev/null"), 2, &words);
    admin.sh(&format!("evenkeel etcd restore backup --yes {TIMEOUT}"));
    let status =
        admin.recovers("evenkeel status | tee status | grep 'no PersistentVolume refers to' > /dev/null; cat status");
    let warnings = Vec::from_iter(status.lines().filter(|line| line.contains("pvc-")));
    let [gone, stray] = warnings[..] else { panic!("{status}") };
    assert!(gone.contains(&format!("{deleted} (claim default/damaged) is gone")), "{gone}");
    assert!(stray.contains(&format!("{DIRECTORY}/{newer}.img on n2")), "{stray}");
    assert_eq!(worker.sh(&format!("cat {DIRECTORY}/{newer}/data/word")), "kept");
}

fn leave_and_reset_name_what_they_leave_behind(cluster: &Cluster) {
    let admin = cluster.node(1);
    let worker = cluster.node(2);
    let volume = write_a_file(admin, "small");
    let named = format!("{volume} (claim default/small)");
    expect(admin.run("evenkeel node remove n2"), 2, &[&named, "--yes"]);
    expect(worker.run("evenkeel reset"), 2, &[&named, "mount -o loop", "--yes"]);
    // The pod is not evicted, so the kubelet leaves its mount behind.
    expect(worker.run(&format!("evenkeel leave --yes --force {TIMEOUT}")), 0, &[&named]);
    await_released(worker, &volume);
    expect(worker.run("evenkeel reset --yes"), 0, &[&format!("{DIRECTORY}/{volume}.img")]);
    let read = format!("mount -o loop {DIRECTORY}/{volume}.img /mnt; cat /mnt/data/word; umount /mnt");
    assert_eq!(worker.sh(&read), "kept");
    admin.recovers(&format!("evenkeel status | grep '{volume}.*n2 is not in the cluster'"));

    // This time the node is reset under a running pod.
    admin.apply(&claim_and_user("last", "local", "10Mi").replace("n2", "n1"));
    let volume = write_a_file(admin, "last");
    let backups = admin.sh(&format!("ls {BACKUPS}/*"));
    expect(admin.run("evenkeel reset --yes"), 0, &[&volume, &backups.replace('\n', "\n  "), "--delete-backups"]);
    await_released(admin, &volume);
    assert_eq!(admin.sh(&format!("ls {DIRECTORY}; ls {BACKUPS}/*")), format!("{volume}.img\n{backups}"));
    expect(admin.run("evenkeel reset --delete-backups"), 2, &["are deleted", BACKUPS, "--delete-backups --yes"]);
    admin.sh(&format!("evenkeel reset --delete-backups --yes; test ! -e {BACKUPS}"));
}
