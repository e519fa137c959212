//! `etcd restore`, `etcd recover`, and the nodes that follow a new epoch.

use evenkeel_config::Component;
use evenkeel_lab::{Init, Spec};
use rustix::process::Signal;
use serde_json::Value;

use crate::{
    cluster::{Cluster, TIMEOUT},
    content,
    fixtures::{assert_kept, start_writers},
    harness::{BUNDLE, Node, await_file, expect, finish},
    scenario::scenarios,
    snapshots,
    wait::{recovers, require},
};

const ETCD: &str = "/var/lib/evenkeel/etcd";
const BACKUP: &str = "/root/cluster.backup";
const HANDOVER: &str = "/var/lib/evenkeel/node/handover.unverified";

#[test]
fn a_cluster_comes_back_from_its_backup() {
    let cluster = Cluster::create(Spec { hosts: 2, ..Spec::default() }, "");
    let node = cluster.node(1);
    node.deploy_web();
    node.kubectl("create secret generic kept --from-literal key=value");
    node.sh(&format!("evenkeel token create > token; evenkeel etcd snapshot save {BACKUP}"));
    scenarios!(
        cluster,
        |cluster| snapshots::backups_are_made_on_a_schedule_and_kept_in_s3_encrypted(cluster.node(1)),
        |cluster| snapshots::a_backup_that_fails_displaces_none(cluster.node(1)),
        |cluster| snapshots::a_bundle_comes_from_s3(cluster.node(1)),
        a_damaged_backup_and_a_needless_recovery_are_refused,
        the_only_member_is_left_alone_until_it_is_restored,
        |cluster| content::a_backup_holds_large_content(cluster, BACKUP),
        a_blank_host_takes_over,
        content::the_restored_host_has_the_content_until_it_is_reset,
    );
}

fn a_damaged_backup_and_a_needless_recovery_are_refused(cluster: &Cluster) {
    let node = cluster.node(1);
    let blank = cluster.node(2);
    let before = node.status();
    let mut bytes = node.host.read(BACKUP).unwrap();
    let middle = bytes.len() / 2;
    bytes[middle] ^= 1;
    for (host, damaged) in [(node, &bytes[..]), (blank, &bytes[..middle])] {
        host.host.write("/root/damaged", damaged).unwrap();
        let entries = host.sh("ls -A /var/lib/evenkeel");
        expect(host.run("evenkeel etcd restore damaged --yes"), 2, &["damaged"]);
        assert_eq!(host.sh("ls -A /var/lib/evenkeel"), entries);
    }
    expect(node.run(&format!("evenkeel etcd restore {BACKUP}")), 2, &["--yes"]);
    expect(node.run("evenkeel etcd recover --yes"), 1, &["has a quorum"]);
    assert_eq!((node.status().agent.pid, node.restarted_since(&before)), (before.agent.pid, Vec::new()));
    assert_eq!(node.sh(&format!("ls -A {ETCD} -I evenkeel-reserve")), "member");
}

fn the_only_member_is_left_alone_until_it_is_restored(cluster: &Cluster) {
    let node = cluster.node(1);
    let (_s3, restore) = snapshots::save_to_s3(node);
    node.kubectl("create configmap too-late");
    let old_id = etcd_cluster_id(node);
    let before = node.status();
    node.sh("evenkeel stop etcd");
    let garbled = garble(node);
    await_advice(node, "evenkeel etcd restore");
    expect(node.run("evenkeel etcd recover --yes"), 1, &["no data that a recovery could use", "etcd restore"]);
    assert_eq!(database_sum(node, "member"), garbled);

    let words = ["Every change since then is lost", "token becomes void", "set aside"];
    expect(node.run(&format!("{restore} --yes {TIMEOUT}")), 0, &words);
    assert_eq!(database_sum(node, "set-aside/*"), garbled);
    assert_ne!(etcd_cluster_id(node), old_id);
    let restarted = node.restarted_since(&before);
    assert!(
        [Component::KubeApiserver, Component::Kubelet].iter().all(|component| restarted.contains(component)),
        "{restarted:?}"
    );
    expect(node.run("evenkeel kubectl get configmap too-late"), 1, &["NotFound"]);
    has_what_was_backed_up(node);
    // CoreDNS has run on, with a watch from a revision that the backup had not reached.
    node.kubectl("expose deployment web --name fresh --port 80 --target-port 8080");
    node.recovers("evenkeel kubectl exec deploy/web -- busybox timeout 5 wget -qO- http://fresh");
}

fn a_blank_host_takes_over(cluster: &Cluster) {
    let old = cluster.node(1);
    let new = cluster.node(2);
    new.host.write(BACKUP, old.host.read(BACKUP).unwrap()).unwrap();
    old.host.power_off().unwrap();
    let restore = format!("evenkeel etcd restore {BACKUP} --yes --bundle {BUNDLE} {TIMEOUT}");
    expect(new.run(&restore), 0, &["takes the place of: n1"]);
    has_what_was_backed_up(new);
    assert_eq!(new.kubectl("get nodes -o name"), "node/n2");
    assert_eq!(cluster.voters(), ["n2"]);
    cluster.await_healthy();

    // It is a whole cluster by itself, and knows nothing of the new host.
    old.host.power_on().unwrap();
    old.run("evenkeel up --timeout 1s");
    await_removal_notice(old);
}

/// For three healthy controllers, which it leaves so.
pub fn a_survivor_becomes_the_cluster(cluster: &Cluster) {
    let all @ [survivor, second, third] = [1, 2, 3].map(|number| cluster.node(number));
    let old_id = etcd_cluster_id(survivor);
    let writers = start_writers(&[survivor, second]);
    // From here on no write is acknowledged without the survivor, which must then have all the earlier ones too.
    third.sh("evenkeel stop etcd");
    writers.await_more().unwrap();
    second.sh("evenkeel stop etcd");
    let acknowledged = writers.stop();
    let garbled = [second, third].map(garble);
    await_advice(second, "evenkeel etcd recover");
    expect(second.run("evenkeel etcd recover --yes"), 1, &["no data that a recovery could use"]);
    assert_eq!([second, third].map(|node| database_sum(node, "member")), garbled);

    expect(survivor.run(&format!("evenkeel etcd recover --yes {TIMEOUT}")), 0, &["keeps every write", "n2"]);
    await_voters(survivor, 3);
    for node in all.iter() {
        node.await_recovery();
    }
    assert_kept(&acknowledged, &all);
    assert_ne!(etcd_cluster_id(third), old_id);
    assert_eq!([second, third].map(|node| database_sum(node, "set-aside/*")), garbled);
}

#[track_caller]
fn has_what_was_backed_up(node: &Node) {
    assert_eq!(node.sh("evenkeel kubectl get secret kept -o jsonpath={.data.key} | base64 -d"), "value");
    assert_eq!(node.await_json::<Vec<Value>>("evenkeel token list -o json"), Vec::<Value>::new());
    node.await_web();
}

/// Overwrites the database of a member that `evenkeel stop` has stopped, and lets it start. Returns [`database_sum`].
#[track_caller]
fn garble(node: &Node) -> String {
    node.sh(&format!("dd if=/dev/urandom of={ETCD}/member/snap/db bs=64K count=8 conv=notrunc"));
    let sum = database_sum(node, "member");
    expect(node.run("evenkeel start etcd --timeout 2s"), 1, &[]);
    sum
}

#[track_caller]
fn database_sum(node: &Node, directory: &str) -> String {
    node.sh(&format!("sha256sum < $(ls -d {ETCD}/{directory}/snap/db | tail -n 1)"))
}

#[track_caller]
fn await_voters(node: &Node, count: usize) {
    recovers("the others to be added again", || {
        let members = node.etcd_members();
        let voters = members.iter().filter(|member| member.voter && member.healthy).count();
        if (voters, members.len()) == (count, count) { Ok(()) } else { Err(format!("{members:?}")) }
    });
}

#[track_caller]
fn await_advice(node: &Node, words: &str) {
    node.recovers(&format!("(evenkeel status --local 2>&1 || true) | tee /dev/stderr | grep -F '{words}'"));
}

/// A controller that the new epoch has no place for says so, stops its etcd, and keeps the data.
#[track_caller]
fn await_removal_notice(node: &Node) {
    await_advice(node, "has been removed");
    node.recovers("! grep -qsa 'data-dir=/var/lib/evenkeel/etc[d]' /proc/[0-9]*/cmdline");
    node.sh(&format!("test -e {ETCD}/member/snap/db"));
}

#[track_caller]
fn etcd_cluster_id(node: &Node) -> u64 {
    let status: Value = node.await_json(&format!("{} endpoint status -w json", node.etcdctl()));
    status[0]["Status"]["header"]["cluster_id"].as_u64().unwrap()
}

#[test]
#[ignore = "a long variation: a restore that is killed, and then has the power cut"]
fn a_restore_that_is_cut_short_can_be_run_again() {
    let node = Node::boot(Init::Systemd).with_busybox();
    node.up("");
    node.deploy_web();
    node.kubectl("create secret generic kept --from-literal key=value");
    node.sh(&format!("evenkeel etcd snapshot save {BACKUP}"));
    let restore = format!("evenkeel etcd restore {BACKUP} --yes {TIMEOUT}");
    let new_data = format!("{ETCD}/{}/new/member/wal", evenkeel_api::layout::RECOVERY);

    let before = node.status();
    let mut running = node.start(&restore);
    await_file(&node, &mut running, &new_data);
    running.signal(Signal::KILL).unwrap();
    finish(running);
    node.recovers("! grep -qs 'data-dir=ne[w]' /proc/[0-9]*/cmdline");
    if !node.host.path(HANDOVER).exists() && node.try_status().is_ok() {
        assert_eq!(node.restarted_since(&before), []);
    }

    let mut running = node.start(&restore);
    await_file(&node, &mut running, HANDOVER);
    node.host.power_off().unwrap();
    finish(running);
    node.host.power_on().unwrap();
    node.await_recovery();
    node.sh(&restore);
    has_what_was_backed_up(&node);
    assert_eq!(node.sh(&format!("ls -A {ETCD} -I evenkeel-reserve")), "member\nset-aside");
}

#[test]
#[ignore = "a long variation: five hosts"]
fn old_controllers_with_a_quorum_and_a_worker_follow_a_restore_on_another_host() {
    let cluster = Cluster::create(Spec { hosts: 5, ..Spec::default() }, "");
    let [maker, second, late, worker, restore_target] = [1, 2, 3, 4, 5].map(|number| cluster.node(number));
    second.join(&cluster.token("--role controller"));
    worker.join(&cluster.token(""));
    maker.sh(&format!("evenkeel etcd snapshot save {BACKUP}"));
    late.join(&cluster.token("--role controller"));
    maker.kubectl("create configmap too-late");
    restore_target.host.write(BACKUP, maker.host.read(BACKUP).unwrap()).unwrap();
    let old_id = etcd_cluster_id(second);
    maker.host.power_off().unwrap();

    // The two that are left keep their quorum, and nobody knows the new host's address.
    let others = [second, late].map(|node| node.host.address().to_string()).join(", ");
    restore_target.block("input", &format!("ip saddr {{ {others} }}"));
    worker.block("input", &format!("ip saddr {{ {others} }}"));
    let running = restore_target.start(&format!("evenkeel etcd restore {BACKUP} --yes --bundle {BUNDLE} {TIMEOUT}"));
    let new_address = restore_target.host.address();
    worker.recovers(&format!("grep -F {new_address}: /var/lib/evenkeel/config/balancer.json"));
    second.recovers("evenkeel kubectl create configmap in-the-old-epoch --dry-run=server");
    for node in [restore_target, worker] {
        node.unblock();
    }
    expect(finish(running), 0, &["takes the place of: n1"]);

    await_voters(restore_target, 2);
    await_removal_notice(late);
    second.sh(&format!("test -e {ETCD}/set-aside/*/snap/db"));
    for node in [second, worker] {
        node.await_recovery();
    }
    assert_ne!(etcd_cluster_id(second), old_id);
    expect(second.run("evenkeel kubectl get configmap too-late"), 1, &["NotFound"]);
    // Its deletion is sent while the API server of the old epoch is the only one that is ready.
    restore_target.recovers("evenkeel kubectl wait node/n1 --for delete --timeout 10s");
    assert_eq!(restore_target.kubectl("get nodes -o name"), "node/n2\nnode/n4\nnode/n5");
}

#[test]
#[ignore = "a long variation: a datastore"]
fn a_datastore_that_alone_has_lost_its_quorum_is_recovered_and_restored() {
    let config =
        "{apiVersion: evenkeel/v1, kind: Cluster, etcd: {datastores: {extra: {clientPort: 2479, peerPort: 2480}}}}";
    let cluster = Cluster::create(Spec { hosts: 2, ..Spec::default() }, config);
    let [survivor, other] = [1, 2].map(|number| cluster.node(number));
    other.join(&cluster.token("--role controller"));
    other.await_recovery();
    let ask = |node: &Node, words: &str| {
        let pki = "/var/lib/evenkeel/pki/datastore-extra";
        let login = format!("--cacert {pki}-ca.crt --cert {pki}-agent.crt --key {pki}-agent.key");
        let endpoint = format!("--endpoints https://{}:2479", node.host.address());
        node.recovers(&format!("/var/lib/evenkeel/assets/sha256/*/etcdctl {endpoint} {login} {words}"))
    };
    ask(survivor, "put key early");
    survivor.sh(&format!("evenkeel etcd snapshot save {BACKUP}"));
    ask(survivor, "put key late");
    other.sh("evenkeel stop etcd-extra; rm -r /var/lib/evenkeel/etcd-extra/member");
    other.run("evenkeel start etcd-extra --timeout 2s");
    let before = survivor.status();
    let main_id = etcd_cluster_id(survivor);
    expect(survivor.run(&format!("evenkeel etcd recover --yes {TIMEOUT}")), 0, &["etcd-extra keeps every write"]);
    assert_eq!(survivor.restarted_since(&before), ["etcd-extra".parse().unwrap()]);
    assert_eq!((ask(other, "get key --print-value-only").as_str(), etcd_cluster_id(other)), ("late", main_id));

    survivor.sh(&format!("evenkeel etcd restore {BACKUP} --yes {TIMEOUT}"));
    recovers("the other controller to follow", || {
        let value = ask(other, "get key --print-value-only");
        require(value == "early", value)
    });
    other.await_recovery();
}
