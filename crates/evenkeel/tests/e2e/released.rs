//! A cluster that the released evenkeel has made is taken to the present one, and all that its users hold still works.

use evenkeel_lab::{Init, Share, Spec};
use serde_json::json;

use crate::{
    cluster::Cluster,
    fixtures::{BUSYBOX, assert_kept, pod, start_writers},
    harness::{BUNDLE, CONFIG, Node, expect, provided},
    older_disks,
    rolling::finish_rollout,
    scenario::scenarios,
    upgrades::OLDER_BUNDLE,
    wait::{Timeout, recovers, require},
};

const RELEASED: &str = "/lab/released-evenkeel";
const PRESENT: &str = "/usr/local/bin/evenkeel";
/// It comes before [`PRESENT`] on the search path.
const INSTALLED: &str = "/usr/local/sbin/evenkeel";

pub const RELEASED_CONFIG: &str = r#"
name: released
api: {extraNames: [api.example.com]}
components:
  kube-apiserver:
    args: {--enable-admission-plugins: AlwaysAdmit}
  kubelet:
    config: {maxPods: 100}
etcd:
  snapshots: {folder: /srv}
host:
  files:
    /etc/example/motd: {content: "kept\n"}
addons:
  settings:
    manifests: |
      {apiVersion: v1, kind: ConfigMap, metadata: {name: from-an-add-on}}
"#;

/// Controllers, a worker with a volume, and a spare host. n1 has a kubeconfig and a token.
pub fn create(mut spec: Spec, bundle: &str) -> Cluster {
    let members = usize::from(spec.hosts) - 1;
    spec.shares.push(Share::read_only(provided("EVENKEEL_TEST_RELEASED"), RELEASED));
    let cluster = Cluster::boot(spec);
    for number in 1..=members {
        cluster.node(number).sh(&format!("ln -s {RELEASED} {INSTALLED}"));
    }
    cluster.node(1).host.write(CONFIG, RELEASED_CONFIG).unwrap();
    cluster.node(1).sh(&format!("evenkeel up --bundle {bundle} -c cluster.yaml"));
    let cluster = cluster.grown_to(members - 1, 1);
    cluster.await_healthy();

    let admin = cluster.node(1);
    let claim = json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "64Mi"}}});
    let claim =
        json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": "data"}, "spec": claim});
    admin.apply(&claim.to_string());
    start_with_the_volume(&cluster, "writer", "echo released > /data/note; echo written; exec sleep 3600");
    admin.until("evenkeel kubectl logs writer | grep written");
    let mut large = pod("large", BUSYBOX, "exec sleep 3600");
    large["spec"]["nodeName"] = worker(&cluster).name().into();
    large["spec"]["containers"][0]["resources"] =
        json!({"requests": {"memory": format!("{}Mi", memory_for_pods(&cluster) - 300)}});
    admin.apply(&large.to_string());
    admin.kubectl("wait pod large --for condition=Ready --timeout 2m");
    admin.kubectl("create secret generic kept --from-literal key=value");
    admin.sh("evenkeel kubeconfig > released.kubeconfig; evenkeel token create --ttl 2h > released.token");
    cluster
}

#[track_caller]
pub fn save_backup(cluster: &Cluster) {
    cluster.node(1).sh("evenkeel etcd snapshot save released.backup");
}

fn three_controllers(bundle: &str) -> Cluster {
    let shares = vec![Share::read_only(provided("EVENKEEL_TEST_BUNDLE_1_33"), OLDER_BUNDLE)];
    let cluster = create(Spec { hosts: 5, init: Init::Systemd, shares, ..Spec::default() }, bundle);
    save_backup(&cluster);
    cluster
}

fn worker(cluster: &Cluster) -> &Node {
    cluster.node(usize::from(cluster.outside().lab.spec().hosts) - 1)
}

/// On the worker, in MiB.
#[track_caller]
fn memory_for_pods(cluster: &Cluster) -> u64 {
    let name = worker(cluster).name();
    let allocatable = cluster.node(1).kubectl(&format!("get node {name} -o jsonpath={{.status.allocatable.memory}}"));
    evenkeel_plan::storage::size::bytes(&allocatable.into()).unwrap() >> 20
}

#[track_caller]
fn start_with_the_volume(cluster: &Cluster, name: &str, script: &str) {
    let mut pod = pod(name, BUSYBOX, script);
    pod["spec"]["nodeSelector"] = json!({"kubernetes.io/hostname": worker(cluster).name()});
    pod["spec"]["volumes"] = json!([{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]);
    pod["spec"]["containers"][0]["volumeMounts"] = json!([{"name": "data", "mountPath": "/data"}]);
    cluster.node(1).apply(&pod.to_string());
}

#[test]
#[ignore = "a long variation: three controllers, where `adding_ranges` has one"]
fn a_released_cluster_is_upgraded_and_outlasts_hosts_from_the_past() {
    scenarios!(
        three_controllers(BUNDLE),
        evenkeel_is_upgraded_under_load,
        memory_is_reserved_only_once_the_pods_fit,
        the_config_the_kubeconfig_and_the_volume_still_work,
        |cluster| older_disks::a_cloned_controller_stays_out(cluster, cluster.node(2)),
        long(older_disks::no_secret_is_written_with_a_retired_key),
        the_token_still_works,
        the_backup_still_works,
    );
}

#[test]
#[ignore = "a long variation: it begins on Debian 12's binaries, and Kubernetes is upgraded too"]
fn a_released_cluster_with_older_binaries_is_upgraded_and_outlasts_hosts_from_the_past() {
    scenarios!(
        three_controllers(OLDER_BUNDLE),
        evenkeel_is_upgraded_under_load,
        memory_is_reserved_only_once_the_pods_fit,
        the_config_the_kubeconfig_and_the_volume_still_work,
        older_disks::no_api_server_of_a_version_that_was_left_behind_serves,
        |cluster| older_disks::a_revision_that_went_back_begins_an_epoch(cluster, 2),
    );
}

pub fn evenkeel_is_upgraded_under_load(cluster: &Cluster) {
    let admin = cluster.node(1);
    let controllers = cluster.controllers();
    let members = cluster.members();
    let agent_is = |node: &Node, binary| format!("cmp {binary} /proc/{}/exe", node.status().agent.pid);
    for node in members.iter() {
        node.sh(&agent_is(node, RELEASED));
    }
    let writers = start_writers(&controllers);
    expect(finish_rollout(admin.start(&format!("evenkeel upgrade --evenkeel {PRESENT}"))), 0, &[]);
    writers.await_more().unwrap();
    assert_kept(&writers.stop(), &controllers);

    // The operator replaces the command on each host only afterwards.
    cluster.await_one_generation();
    for node in members {
        node.sh(&agent_is(node, PRESENT));
        node.recovers("evenkeel check; evenkeel status");
        node.sh(&format!("rm {INSTALLED}; grep -q CERTIFICATE /run/evenkeel/ca-certificates.crt"));
    }
    cluster.await_healthy();
    assert_eq!(admin.kubectl("get pod writer -o jsonpath='{.status.phase} {..restartCount}'"), "Running 0");
}

pub fn memory_is_reserved_only_once_the_pods_fit(cluster: &Cluster) {
    let admin = cluster.node(1);
    worker(cluster).recovers("evenkeel status --local 2>&1 | grep 'no memory is reserved'");
    assert_eq!(admin.kubectl("get pod large -o jsonpath='{.status.phase} {..restartCount}'"), "Running 0");
    let before = memory_for_pods(cluster);
    admin.kubectl("delete pod large");
    recovers("the reservation", || require(memory_for_pods(cluster) + 256 <= before, "there is none"));
    for node in cluster.members() {
        node.recovers("grep -q '\"memory\": \"' /var/lib/evenkeel/config/kubelet.json");
        node.await_recovery();
    }
}

pub fn the_config_the_kubeconfig_and_the_volume_still_work(cluster: &Cluster) {
    let admin = cluster.node(1);
    let before = cluster.processes();
    let generation = cluster.await_one_generation();
    admin.sh("evenkeel config validate -c cluster.yaml; evenkeel apply -c cluster.yaml; evenkeel up -c cluster.yaml");
    assert_eq!((cluster.await_one_generation(), before.restarts()), (generation, [].into()));
    assert_eq!(worker(cluster).sh("cat /etc/example/motd"), "kept");
    admin.kubectl("get configmap from-an-add-on");

    let read = "--kubeconfig released.kubeconfig get secret kept -o jsonpath={.data.key}";
    assert_eq!(admin.kubectl(read), "dmFsdWU=");
    start_with_the_volume(cluster, "reader", "echo present >> /data/note; cat /data/note");
    assert_eq!(admin.await_success("reader"), "released\npresent");
    admin.kubectl("delete pod reader");

    // The class has gained expansion, and the volume stays the plain directory that it was made as.
    let larger = json!({"spec": {"resources": {"requests": {"storage": "128Mi"}}}});
    admin.until_within(Timeout::Long, &format!("evenkeel kubectl patch pvc data -p '{larger}'"));
    admin.until_within(
        Timeout::Long,
        "evenkeel kubectl get pvc data -o jsonpath={.status.capacity.storage} | grep -x 128Mi",
    );
    worker(cluster).sh("cd /var/lib/evenkeel-volumes; test -s pvc-*/data/note; ! ls *.img");
}

pub fn the_token_still_works(cluster: &Cluster) {
    let newcomer = cluster.outside();
    newcomer.join(&cluster.node(1).sh("cat released.token"));
    newcomer.host.power_off().unwrap();
}

pub fn the_backup_still_works(cluster: &Cluster) {
    let admin = cluster.node(1);
    admin.kubectl("delete secret kept");

    admin.sh("evenkeel etcd restore released.backup --yes");
    cluster.await_one_generation();
    cluster.await_healthy();
    assert_eq!(admin.kubectl("get secret kept -o jsonpath={.data.key}"), "dmFsdWU=");
    let controllers = 1..cluster.outside().lab.spec().hosts - 1;
    assert_eq!(cluster.voters(), Vec::from_iter(controllers.map(|number| format!("n{number}"))));
}
