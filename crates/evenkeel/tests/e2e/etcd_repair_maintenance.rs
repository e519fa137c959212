//! etcd's space: defragmentation, and the way out of a full quota.

use evenkeel_api::layout::AGENT_LOG;
use evenkeel_config::Component::KubeApiserver;
use serde_json::Value;

use crate::{
    cluster::Cluster,
    etcd_repair::controllers,
    harness::{Node, eventually},
    writers::Writers,
};

pub const QUOTA: u64 = 48 << 20;

pub fn a_full_quota_is_recovered_from(cluster: &Cluster) {
    let node = cluster.node(1);
    let all = controllers(cluster);
    let writers = Writers::start(&all);
    fill_until_refused(node, "/history");
    node.until(
        "evenkeel kubectl get events --request-timeout 10s --field-selector reason=EtcdQuotaRecovered -o name | grep .",
    );
    writers.await_more();
    writers.stop().assert_on(&all);
    assert_eq!(node.until(&format!("{} alarm list", node.etcdctl())), "");
    all.into_iter().for_each(await_shrunk);
    cluster.await_healthy();
}

pub fn live_data_that_fills_the_quota_is_reported(cluster: &Cluster) {
    let node = cluster.node(1);
    let etcdctl = node.etcdctl_of_own_member();
    // Dropping the history and the gaps makes room for a little more, once or twice.
    eventually("the word that compaction does not help", || {
        fill_until_refused(node, "/live/$RANDOM-$number");
        let said =
            controllers(cluster).map(|node| node.run("evenkeel status --local")).map(|it| it.stdout + &it.stderr);
        said.iter().any(|said| said.contains("raise --quota-backend-bytes")).then_some(()).ok_or(said.concat())
    });
    // Objects are deleted through the API server, so it must start on a full etcd too.
    let curl = node.curl_as_admin();
    node.kill(node.pid(KubeApiserver));
    node.until(&format!("{curl} https://n1:6443/api/v1/namespaces"));
    node.until(&format!("{etcdctl} del --prefix /live/"));
    node.until(&format!("{etcdctl} put /room again"));
    cluster.await_healthy();
}

pub fn members_are_defragmented_in_turn(cluster: &Cluster) {
    let node = cluster.node(1);
    let all = controllers(cluster);
    let etcdctl = node.etcdctl();
    node.sh("head -c 500000 /dev/urandom > value");
    eventually("databases near their quota", || {
        node.run(&format!("for _ in 1 2 3 4; do {etcdctl} put /gaps < value; done"));
        Some(all.map(size))
            .filter(|sizes| sizes.iter().any(|size| *size < QUOTA / 100 * 82))
            .map_or(Ok(()), |sizes| Err(format!("{sizes:?}")))
    });
    let before = status(node);
    let leader = cluster.etcd_leader().name();
    node.sh(&format!("{etcdctl} compact --physical {}", before["header"]["revision"]));
    all.into_iter().for_each(await_shrunk);

    // All hosts share one clock, and a line of the log begins with its time.
    let span = |node: &Node| {
        let time = |words| node.until(&format!("grep '{words} etcd' {AGENT_LOG} | tail -n 1 | cut -d ' ' -f 1"));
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
        node.etcdctl_of_own_member()
    ));
}

fn await_shrunk(node: &Node) {
    eventually("a smaller database", || Some(size(node)).filter(|size| *size > QUOTA / 2).map_or(Ok(()), Err));
}

fn size(node: &Node) -> u64 {
    status(node)["dbSize"].as_u64().unwrap()
}

fn status(node: &Node) -> Value {
    node.json::<Value>(&format!("{} endpoint status -w json", node.etcdctl_of_own_member()))[0]["Status"].take()
}
