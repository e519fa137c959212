//! Joins that are refused, fail or are interrupted.

use std::{thread, time::Duration};

use evenkeel_api::node_api::TokenState;

use crate::{
    caller::NODE_FILE,
    cluster::{Cluster, TIMEOUT},
    harness::{Node, await_file, expect, finish},
    tokens::{assert_harmless, assert_refused, listed},
};

pub fn preflight_names_what_is_in_the_way(cluster: &Cluster) {
    let first = cluster.node(1);
    let token = cluster.token("--role controller");
    assert_harmless(cluster, |host| {
        host.host.write("/root/twin.yaml", "{kind: Node, name: n1}").unwrap();
        expect(host.try_join(&format!("{token} -c twin.yaml")), 1, &["n1", "name"]);

        let skewed = format!("DONT_FAKE_MONOTONIC=1 faketime -f +2h evenkeel join {TIMEOUT} {token}");
        expect(host.run(&skewed), 1, &["clock is", "ahead of"]);

        // Each direction has ports of its own, so one try shows both.
        host.block("input", "tcp dport 10250");
        host.block("input", "udp dport 8472");
        first.block("input", &format!("ip saddr {} tcp dport 2380", host.host.address()));
        let refusal = host.try_join(&token);
        [host, first].into_iter().for_each(Node::unblock);
        expect(refusal, 1, &["10.77.0.4:10250", "8472", "10.77.0.1:2380"]);
    });
}

/// All with one token, which has a single use.
pub fn a_failed_join_a_lost_learner_and_power_cuts_do_not_stop_a_join(cluster: &Cluster) {
    let token = cluster.token("--role controller");
    a_bad_kubelet_flag_is_named_and_the_join_undone(cluster, &token);
    a_learner_is_lost(cluster);
    the_joiner_loses_power_at_random_moments(cluster.node(2), &token, 1);

    assert_eq!(cluster.voters(), ["n1", "n2"]);
    assert_eq!(cluster.node(1).etcd_members().len(), 2, "the lost learner is still there");

    // Its join is still open, and would go on at its next boot.
    let lost = cluster.node(3);
    cluster.node(1).sh(&format!("evenkeel node remove n3 --yes --force {TIMEOUT}"));
    // Only now does evenkeel's leader have nothing left to write.
    assert_harmless(cluster, |host| assert_refused(host, &token, 1, "used up"));
    lost.host.power_on().unwrap();
    lost.sh("evenkeel reset --yes --keep-assets");
}

fn a_bad_kubelet_flag_is_named_and_the_join_undone(cluster: &Cluster, token: &str) {
    let first = cluster.node(1);
    let joiner = cluster.node(2);
    let before = first.status();
    joiner
        .host
        .write("/root/node.yaml", "kind: Node\ncomponents:\n  kubelet:\n    args:\n      --foo: lish\n")
        .unwrap();
    let words = ["kubelet exited", "unknown flag: --foo", "node.yaml:5", "components.kubelet.args", "`evenkeel join"];
    expect(joiner.try_join(&format!("{token} -c node.yaml")), 1, &words);

    assert_eq!((first.node_list().len(), first.etcd_members().len()), (1, 1));
    assert_eq!(first.kubectl("get nodes -o name"), "node/n1");
    let info = listed(cluster, token);
    assert_eq!((info.state, info.used), (TokenState::Valid, 0));
    assert_eq!(first.restarted_since(&before), []);
    joiner.sh(&format!("test ! -e {NODE_FILE} -a ! -e /var/lib/evenkeel/pki; ! pgrep -l 'kube|etcd|containerd'"));
}

fn a_learner_is_lost(cluster: &Cluster) {
    let lost = cluster.node(3);
    // So that it cannot be verified and promoted, however late the cut comes.
    lost.block_dns();
    let mut join = lost.start_join(&cluster.token("--role controller"));
    await_file(lost, &mut join, "/run/evenkeel/processes/etcd");
    lost.host.power_off().unwrap();
    assert_eq!(cluster.node(1).etcd_members().iter().filter(|member| !member.voter).count(), 1);
}

/// Cuts once in each part of `join`, a seeded time after that part began.
fn the_joiner_loses_power_at_random_moments(joiner: &Node, token: &str, seed: u64) {
    let mut random = fastrand::Rng::with_seed(seed);
    for (milestone, longest) in
        [(NODE_FILE, 500), ("/run/evenkeel/processes/etcd", 1000), ("/run/evenkeel/processes/kubelet", 3000)]
    {
        let mut join = joiner.start_join(token);
        await_file(joiner, &mut join, milestone);
        let delay = Duration::from_millis(random.u64(..longest));
        thread::sleep(delay);
        let ended_by_itself = join.has_ended().unwrap();
        joiner.host.power_off().unwrap();
        let join = finish(join);
        eprintln!("seed {seed}: cut {delay:?} after {milestone} appeared; `join` had status {}", join.status);
        assert!(join.status == 0 || !ended_by_itself, "seed {seed}: {join}");
        joiner.host.power_on().unwrap();
    }
    joiner.join(&format!("- <<< ' \"{token}\" '"));
}
