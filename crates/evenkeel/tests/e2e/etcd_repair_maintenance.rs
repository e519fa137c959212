//! etcd's space: defragmentation, and the way out of a full quota.

use evenkeel_api::layout::AGENT_LOG;
use evenkeel_config::Component::KubeApiserver;
use serde_json::Value;

use crate::{
    cluster::Cluster,
    etcd_repair::controllers,
    fixtures::{assert_kept, start_writers},
    harness::Node,
    wait::{recovers, require},
};

pub const QUOTA: u64 = 48 << 20;

pub fn a_full_quota_is_recovered_from(cluster: &Cluster) {
    let node = cluster.node(1);
    let all = controllers(cluster);
    let writers = start_writers(&all);
    fill_until_refused(node, "/history");
    node.recovers(
        "evenkeel kubectl get events --request-timeout 10s --field-selector reason=EtcdQuotaRecovered -o name | grep .",
    );
    writers.await_more().unwrap();
    assert_kept(&writers.stop(), &all);
    assert_eq!(node.recovers(&format!("{} alarm list", node.etcdctl())), "");
    all.into_iter().for_each(await_shrunk);
    cluster.await_healthy();
}

pub fn live_data_that_fills_the_quota_is_reported(cluster: &Cluster) {
    let node = cluster.node(1);
    let etcdctl = node.etcdctl_of_local_member();
    // Dropping the history and the gaps makes room for a little more, once or twice.
    recovers("`status` to say that compaction does not help", || {
        fill_until_refused(node, "/live/$RANDOM-$number");
        let said = controllers(cluster)
            .map(|node| node.run("evenkeel status --local"))
            .map(|status| status.stdout + &status.stderr);
        require(said.iter().any(|said| said.contains("raise --quota-backend-bytes")), said.concat())
    });
    // Objects are deleted through the API server, so it must start on a full etcd too.
    let curl = node.curl_as_admin();
    node.kill(node.pid(KubeApiserver));
    node.recovers(&format!("{curl} https://n1:6443/api/v1/namespaces"));
    node.recovers(&format!("{etcdctl} del --prefix /live/"));
    node.recovers(&format!("{etcdctl} put /room again"));
    cluster.await_healthy();
}

pub fn members_are_defragmented_in_turn(cluster: &Cluster) {
    let node = cluster.node(1);
    let all = controllers(cluster);
    let etcdctl = node.etcdctl();
    node.sh("head -c 500000 /dev/urandom > value");
    recovers("databases near their quota", || {
        node.run(&format!("for _ in 1 2 3 4; do {etcdctl} put /gaps < value; done"));
        let sizes = all.map(size);
        require(sizes.iter().all(|size| *size >= QUOTA / 100 * 82), format!("{sizes:?}"))
    });
    let before = status(node);
    let leader = cluster.etcd_leader().name();
    node.sh(&format!("{etcdctl} compact --physical {}", before["header"]["revision"]));
    all.into_iter().for_each(await_shrunk);

    // All hosts share one clock, and a line of the log begins with its time.
    let span = |node: &Node| {
        let time = |words| node.recovers(&format!("grep '{words} etcd' {AGENT_LOG} | tail -n 1 | cut -d ' ' -f 1"));
        (time("defragmenting"), time("defragmented"), node.name())
    };
    let mut spans = all.map(span);
    spans.sort();
    assert!(spans.windows(2).all(|pair| pair[0].1 < pair[1].0), "they overlap: {spans:?}");
    let has_held_an_election = status(node)["raftTerm"] != before["raftTerm"];
    assert!(spans[2].2 == leader || has_held_an_election, "{leader} leads, and was not the last: {spans:?}");
}

#[track_caller]
fn fill_until_refused(node: &Node, key: &str) {
    node.sh(&format!(
        "head -c 1000000 /dev/urandom > value
        for number in $(seq 300); do
            answer=$({} put {key} < value 2>&1) || [[ $answer != *'space exceeded'* ]] || exit 0
        done
        echo \"$answer\"; exit 1",
        node.etcdctl_of_local_member()
    ));
}

fn await_shrunk(node: &Node) {
    recovers("a smaller database", || {
        let bytes = size(node);
        require(bytes <= QUOTA / 2, bytes)
    });
}

fn size(node: &Node) -> u64 {
    status(node)["dbSize"].as_u64().unwrap()
}

fn status(node: &Node) -> Value {
    node.await_json::<Value>(&format!("{} endpoint status -w json", node.etcdctl_of_local_member()))[0]["Status"].take()
}
