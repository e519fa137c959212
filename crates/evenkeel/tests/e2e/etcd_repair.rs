//! Three controllers under load repair their etcd with no command typed, and leave alone what a rebuild cannot cure.

use std::collections::BTreeMap;

use evenkeel_api::{etcd::Cause, status::MemberStatus};
use evenkeel_config::Component::Etcd;
use evenkeel_lab::{Init, Spec};
use evenkeel_testkit::{
    etcd_faults::{self, Alarm, DIRECTORY, PlantedValue},
    etcd_writers::Writers,
};

use self::Target::{Follower, Leader};
use crate::{
    cluster::Cluster,
    etcd_repair_maintenance::{self, QUOTA},
    fixtures::{assert_kept, start_writers},
    harness::{Node, expect},
    recovery,
    scenario::scenarios,
    wait::{Timeout, recovers},
};

#[derive(Clone, Copy)]
enum Target {
    Leader,
    Follower,
}

fn three_controllers() -> Cluster {
    let config = format!(
        "apiVersion: evenkeel/v1
kind: Cluster
etcd: {{repair: {{checkEvery: 1s}}}}
components: {{etcd: {{args: {{--quota-backend-bytes: {QUOTA}}}}}}}
"
    );
    Cluster::create(Spec { hosts: 3, init: Init::Plain, ..Spec::default() }, &config).grown_to(3, 0)
}

#[test]
fn etcd_is_repaired_under_load() {
    scenarios!(
        three_controllers(),
        |cluster| an_altered_value(cluster, Leader),
        etcd_repair_maintenance::a_full_quota_is_recovered_from,
        recovery::a_survivor_becomes_the_cluster,
    );
}

#[test]
#[ignore = "a long variation: the other faults and roles"]
fn etcd_is_repaired_in_the_other_roles() {
    scenarios!(
        three_controllers(),
        |cluster| a_garbled_database(cluster, Follower),
        |cluster| a_frozen_process(cluster, Leader),
        |cluster| a_garbled_database(cluster, Leader),
        |cluster| an_altered_value(cluster, Follower),
        |cluster| a_garbled_log(cluster, Leader),
        |cluster| a_deleted_directory(cluster, Follower),
        |cluster| a_removal_by_hand(cluster, Leader),
        |cluster| a_frozen_process(cluster, Follower),
    );
}

#[test]
#[ignore = "a long variation: more faults, and the cases that wait for their turn"]
fn etcd_gets_out_of_further_faults_and_its_alarms() {
    scenarios!(
        three_controllers(),
        etcd_repair_maintenance::members_are_defragmented_in_turn,
        |cluster| a_garbled_log(cluster, Follower),
        |cluster| a_deleted_directory(cluster, Leader),
        |cluster| a_removal_by_hand(cluster, Follower),
        a_partitioned_member_is_not_rebuilt,
        a_full_disk_is_not_rebuilt,
        a_corruption_alarm_that_blames_another_member,
        etcd_repair_maintenance::live_data_that_fills_the_quota_is_reported,
    );
}

fn a_garbled_database(cluster: &Cluster, target: Target) {
    is_rebuilt(cluster, target, Cause::Damaged, |experiment| {
        etcd_faults::garble_database(&experiment.victim.host, u64::MAX).unwrap();
    });
}

fn a_garbled_log(cluster: &Cluster, target: Target) {
    is_rebuilt(cluster, target, Cause::Damaged, |experiment| {
        etcd_faults::garble_log(&experiment.victim.host, Timeout::Long.duration()).unwrap();
    });
}

fn a_deleted_directory(cluster: &Cluster, target: Target) {
    is_rebuilt(cluster, target, Cause::Wiped, |experiment| {
        etcd_faults::delete_directory(&experiment.victim.host).unwrap()
    });
}

fn a_removal_by_hand(cluster: &Cluster, target: Target) {
    is_rebuilt(cluster, target, Cause::Removed, |experiment| {
        etcd_faults::remove_member(&experiment.victim.host, experiment.id(), Timeout::Long.duration()).unwrap();
    });
}

/// Returns the value as it was written.
fn alter_a_value(node: &Node) -> String {
    let planted = PlantedValue::plant(&node.host, Timeout::Long.duration()).unwrap();
    planted.alter().unwrap();
    planted.value()
}

fn an_altered_value(cluster: &Cluster, target: Target) {
    let mut written = String::new();
    is_rebuilt(cluster, target, Cause::Diverged, |experiment| written = alter_a_value(experiment.victim));
    for node in controllers(cluster) {
        let get = format!("{} get --print-value-only {}", node.etcdctl_of_local_member(), PlantedValue::KEY);
        assert!(node.recovers(&get) == written, "{} has the altered value", node.name());
    }
}

fn a_corruption_alarm_that_blames_another_member(cluster: &Cluster) {
    is_rebuilt(cluster, Leader, Cause::Diverged, |experiment| {
        let (name, innocent) = experiment.ids.iter().find(|(_, id)| *id != experiment.id()).unwrap();
        let innocent = u64::from_str_radix(innocent, 16).unwrap();
        let node = cluster.named(name);
        let agents = controllers(cluster).map(|node| (node, node.status().agent.pid));
        let signal_agents = |signal: &str| {
            for (node, pid) in agents {
                node.sh(&format!("kill -{signal} {pid}"));
            }
        };
        let etcdctl = node.etcdctl_of_local_member();
        let raise = etcd_faults::alarm_command(&node.host, Alarm::Corrupt, innocent).unwrap();
        alter_a_value(experiment.victim);
        // The agents could lift the alarm before it is seen to refuse a write.
        signal_agents("STOP");
        let raised = node.run(&format!("{raise}; {etcdctl} put /refused x"));
        signal_agents("CONT");
        expect(raised, 1, &["corrupt cluster"]);
    });
}

fn a_frozen_process(cluster: &Cluster, target: Target) {
    let experiment = Experiment::begin(cluster, target);
    let victim = experiment.victim;
    let pid = experiment.victim.pid(Etcd);
    victim.sh(&format!("kill -STOP {pid}"));
    victim.await_status("a new etcd", |now| now.of(Etcd).healthy && now.of(Etcd).pid != Some(pid));
    await_event(victim, "EtcdMemberHung", "restarted");
    experiment.end_with_the_same_members();
}

fn a_partitioned_member_is_not_rebuilt(cluster: &Cluster) {
    let experiment = Experiment::begin(cluster, Follower);
    experiment.victim.host.partition().unwrap();
    // The advice appears after as many failed checks as a rebuild would need.
    let member = await_member(experiment.victim, |member| member.advice.is_some());
    experiment.writers.await_more().unwrap();
    experiment.victim.host.heal().unwrap();
    assert!(member.condition.starts_with("cut off"), "{member:?}");
    experiment.end_with_the_same_members();
}

fn a_full_disk_is_not_rebuilt(cluster: &Cluster) {
    let experiment = Experiment::begin(cluster, Follower);
    let victim = experiment.victim;
    victim.sh(&format!(
        "evenkeel stop etcd
        mkdir /root/small && mount -t tmpfs -o size=256m,mode=700 small /root/small
        cp -a --sparse=always {DIRECTORY}/member /root/small/ && rm -f /root/small/member/wal/*.tmp
        mount --bind /root/small {DIRECTORY}
        ! head -c 256M /dev/zero > {DIRECTORY}/filler"
    ));
    let restarts = victim.status().of(Etcd).restarts;
    victim.run("evenkeel start etcd --timeout 1s");
    victim.await_status("more crashes than a rebuild needs", |now| now.of(Etcd).restarts > restarts + 4);
    await_member(victim, |member| member.condition == "failing: its disk is full" && member.advice.is_some());
    victim.sh(&format!(
        "evenkeel stop etcd
        umount --lazy {DIRECTORY}; rm -r {DIRECTORY}/member; cp -a /root/small/member {DIRECTORY}/
        umount --lazy /root/small"
    ));
    victim.recovers("evenkeel start etcd");
    experiment.end_with_the_same_members();
}

fn is_rebuilt(cluster: &Cluster, target: Target, cause: Cause, fault: impl FnOnce(&Experiment)) {
    let experiment = Experiment::begin(cluster, target);
    let victim = experiment.victim;
    let old = experiment.id().to_owned();
    let before = await_member(victim, |_| true);
    fault(&experiment);
    let after = await_member(victim, |member| member.rebuilds != before.rebuilds && member.condition == "healthy");
    let new = &after.rebuilds[before.rebuilds.len()..];
    assert_eq!(Vec::from_iter(new.iter().map(|rebuild| (rebuild.cause, &rebuild.member))), [(cause, &old)]);
    if cause != Cause::Wiped {
        let copy = after.set_aside.last().filter(|copy| !before.set_aside.contains(copy)).expect("a new copy");
        victim.sh(&format!("test -s {}/snap/db", copy.display()));
    }
    for (reason, words) in [("EtcdMemberRemoved", "member"), ("EtcdMemberRebuilt", "in place of")] {
        assert_eq!(await_event(victim, reason, &format!("{words} {old}")).lines().count(), 1);
    }
    assert_eq!(experiment.end(), [victim.name()]);
}

/// One fault on one member, under load.
struct Experiment<'a> {
    cluster: &'a Cluster,
    victim: &'a Node,
    /// By node.
    ids: BTreeMap<String, String>,
    writers: Writers,
}

impl<'a> Experiment<'a> {
    fn begin(cluster: &'a Cluster, target: Target) -> Self {
        let ids = await_three_voters(cluster);
        let all = controllers(cluster);
        let writers = start_writers(&all);
        let leader = cluster.etcd_leader();
        // An etcd member that is rebuilt again and again is made to wait.
        let followers = all.into_iter().filter(|node| node.name() != leader.name());
        let victim = match target {
            Leader => leader,
            Follower => followers.min_by_key(|node| await_member(node, |_| true).rebuilds.len()).unwrap(),
        };
        Self { cluster, victim, ids, writers }
    }

    fn id(&self) -> &str {
        &self.ids[&self.victim.name()]
    }

    /// Returns the nodes that have another member now.
    #[track_caller]
    fn end(self) -> Vec<String> {
        let ids = await_three_voters(self.cluster);
        self.writers.await_more().unwrap();
        assert_kept(&self.writers.stop(), &controllers(self.cluster));
        ids.into_iter().filter(|(node, id)| self.ids[node] != *id).map(|(node, _)| node).collect()
    }

    #[track_caller]
    fn end_with_the_same_members(self) {
        await_member(self.victim, |member| member.condition == "healthy");
        assert_eq!(self.end(), [""; 0]);
    }
}

pub fn controllers(cluster: &Cluster) -> [&Node; 3] {
    [1, 2, 3].map(|number| cluster.node(number))
}

/// Returns each node's member ID.
#[track_caller]
fn await_three_voters(cluster: &Cluster) -> BTreeMap<String, String> {
    recovers("three healthy voters", || {
        let members = cluster.node(1).etcd_members();
        match members.len() == 3 && members.iter().all(|member| member.voter && member.healthy) {
            true => Ok(members.into_iter().map(|member| (member.name, member.id)).collect()),
            false => Err(format!("{members:?}")),
        }
    })
}

/// Waits until `status` says something of the node's main member that `wanted` accepts.
#[track_caller]
fn await_member(node: &Node, wanted: impl Fn(&MemberStatus) -> bool) -> MemberStatus {
    recovers("a state of the etcd member", || {
        let printed = node.run("evenkeel status --local -o json").stdout;
        let parse = |mut status: serde_json::Value| serde_json::from_value(status["etcd"][0].take());
        let member = serde_json::from_str(&printed).and_then(parse).map_err(|error| format!("{error}: {printed}"))?;
        if wanted(&member) { Ok(member) } else { Err(format!("{member:?}")) }
    })
}

/// Returns one line for each such Event on the Node.
#[track_caller]
fn await_event(node: &Node, reason: &str, words: &str) -> String {
    let chosen = format!("involvedObject.kind=Node,involvedObject.name={},reason={reason}", node.name());
    node.recovers(&format!(
        "evenkeel kubectl get events --request-timeout 10s --field-selector {chosen} --no-headers \
         -o custom-columns=:message | grep -F '{words}'"
    ))
}
