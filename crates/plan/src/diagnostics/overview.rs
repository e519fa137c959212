//! The whole cluster's health, from what each node and etcd say.

use std::collections::BTreeMap;

use evenkeel_api::{
    diagnosis::printable,
    etcd::EtcdMemberState,
    membership::{Maintenance, Member, Membership, Phase, Role},
    node_api::{EtcdMemberInfo, NodeInfo, Overview},
    rollout::State,
    status::{StageState, Status},
};

use super::planned_restarts;
use crate::{addons, etcd::members, node::conditions::DISKS, rollout};

/// What a node answered, or why it did not.
pub type Answer = Result<Status, String>;

/// `answers` are by node ID.
pub fn of(
    membership: &Membership,
    answers: &BTreeMap<String, Answer>,
    etcd: &Result<Vec<EtcdMemberInfo>, String>,
) -> Overview {
    let unasked = Err("it was not asked".into());
    let node = |member: &Member| node(member, answers.get(&member.id).unwrap_or(&unasked));
    let mut nodes: Vec<_> = membership.members.values().map(node).collect();
    nodes.sort_by_key(|node| (node.role != Role::Controller, node.identity.name.clone()));

    let voters: Vec<_> = etcd.iter().flatten().filter(|member| member.voter).collect();
    let unhealthy: Vec<_> = voters.iter().filter(|voter| !voter.healthy).collect();
    let mut warnings = Vec::new();
    if voters.len() == 2 {
        warnings.push("etcd has two voters: if either dies the quorum is lost; join a third controller".into());
    }
    warnings.extend(etcd.as_ref().err().map(|why| format!("etcd's members are unknown: {why}")));
    warnings.extend(unhealthy.iter().map(|voter| format!("the etcd voter {} is not healthy", voter.name)));
    warnings.extend(auxiliaries(membership));
    warnings.extend(rollout::view::warnings(membership));
    let missing = missing_voters(membership);
    warnings.extend(missing.iter().map(|(_, why)| why.clone()));
    let in_maintenance = nodes.iter().filter(|node| node.maintenance != Maintenance::Off);
    warnings.extend(in_maintenance.map(|node| format!("{} is in maintenance", node.identity.name)));

    let is_in_service = |node: &&NodeInfo| node.phase == Phase::Member && node.maintenance == Maintenance::Off;
    let lacks_a_member = missing.iter().any(|(member, _)| member.maintenance == Maintenance::Off);
    let has_halted = membership.rollout().is_some_and(|rollout| rollout.state == State::Halted);
    let is_whole = etcd.is_ok() && unhealthy.is_empty() && !lacks_a_member && !has_halted;
    let best = addons::best_view(answers.values().flatten());
    let addons = best.map(|status| status.addons.clone()).unwrap_or_default();
    let are_ready = addons::unready(&addons).is_empty();
    let healthy = is_whole && are_ready && nodes.iter().filter(is_in_service).all(|node| node.healthy);
    Overview { healthy, nodes, addons, warnings }
}

fn auxiliaries(membership: &Membership) -> Option<String> {
    let host = &members::voting_auxiliaries(membership).next()?.0.identity.name;
    Some(format!(
        "the cluster is not highly available: etcd's auxiliary members vote on {host} until enough controllers have joined"
    ))
}

/// Each etcd member that should vote and does not, with its node.
fn missing_voters(membership: &Membership) -> Vec<(&Member, String)> {
    let mut missing = Vec::new();
    for (member, component, etcd_member) in
        membership.etcd_members().filter(|(member, ..)| member.phase == Phase::Member)
    {
        let state = match &etcd_member.member_state {
            EtcdMemberState::Broken { cause, .. } => format!("is broken, as {cause}"),
            EtcdMemberState::Vacant => "waits to be added".into(),
            EtcdMemberState::Learning(_) => "is catching up".into(),
            _ => continue,
        };
        let why = etcd_member.waiting.as_ref().map(|why| format!(": {why}")).unwrap_or_default();
        missing.push((member, format!("{component} on {} {state}{why}", member.identity.name)));
    }
    missing
}

fn node(member: &Member, answer: &Answer) -> NodeInfo {
    let fault = match answer {
        Ok(status) => fault(status),
        Err(why) => Some(why.clone()),
    };
    let changing = planned_restarts::has_turn(member) || answer.as_ref().is_ok_and(|status| status.changing);
    NodeInfo {
        identity: member.identity.clone(),
        role: member.role,
        phase: member.phase,
        maintenance: member.maintenance,
        pod_subnet: member.pod_subnet,
        secondary_pod_subnet: member.secondary_pod_subnet,
        healthy: fault.is_none(),
        answers: answer.is_ok(),
        awaits_cni: answer.as_ref().is_ok_and(|status| status.awaits_cni),
        changing,
        transient: answer.as_ref().is_ok_and(|status| planned_restarts::is_transient(status, changing)),
        generation: member.rollout_progress.report.running,
        kubernetes: answer.as_ref().ok().and_then(|status| status.kubernetes.as_deref().map(printable)),
        reason: member.waiting.clone().or(fault.as_deref().map(printable)),
    }
}

/// Why the node is not healthy, if it is not.
pub fn fault(status: &Status) -> Option<String> {
    if status.awaits_cni {
        return Some("it awaits a CNI".into());
    }
    if status.healthy {
        return None;
    }
    // It explains whatever else has failed.
    if let Some(fault) = status.failure_of(DISKS) {
        return Some(fault.into());
    }
    let because =
        |what: String, reason: &Option<String>| reason.as_ref().map_or(what.clone(), |why| format!("{what}: {why}"));
    if let Some(stage) = status.stages.iter().find(|stage| stage.state != StageState::Done) {
        return Some(because(format!("the {} stage is {}", stage.name, stage.state), &stage.reason));
    }
    if let Some(component) = status.components.iter().find(|component| !component.healthy) {
        return Some(because(format!("{} is {}", component.name, component.state), &component.reason));
    }
    Some(status.verifying.clone().unwrap_or("it is not verified".into()))
}

#[cfg(test)]
mod tests {
    use evenkeel_api::etcd::{EtcdMember, Sockets};
    use evenkeel_config::Component;
    use serde_json::json;

    use super::*;
    use crate::membership::admission::tests::{member, membership_of};

    fn status(healthy: bool, awaits_cni: bool) -> Answer {
        let stage =
            json!({"name": "core", "state": if healthy { "done" } else { "working" }, "reason": "no\u{1b}[2J kubelet"});
        let status = json!({
            "healthy": healthy, "awaitsCni": awaits_cni, "role": "worker", "generation": 1, "kubernetes": "1.34.3",
            "node": {"name": "n", "address": "192.0.2.1"}, "agent": {"pid": 1, "version": "", "nodeApi": 2, "repairs": {}},
            "stages": [stage], "components": [], "etcd": [], "warnings": [], "addons": {}, "serial": 1, "renewing": false,
        });
        Ok(serde_json::from_value(status).unwrap())
    }

    fn voters(healthy: &[bool]) -> Result<Vec<EtcdMemberInfo>, String> {
        let voter = |healthy| EtcdMemberInfo { name: "e".into(), id: "1".into(), voter: true, leader: false, healthy };
        let learner = EtcdMemberInfo { voter: false, ..voter(false) };
        Ok(healthy.iter().copied().map(voter).chain([learner]).collect())
    }

    fn of_one(member: Member, answer: Answer, etcd: &Result<Vec<EtcdMemberInfo>, String>) -> Overview {
        of(&membership_of([member.clone()]), &[(member.id, answer)].into(), etcd)
    }

    #[test]
    fn an_unhealthy_node_says_why_and_counts_only_while_it_is_in_service() {
        let worker = member(2, Role::Worker, Phase::Member);
        let etcd = voters(&[true]);
        for (answer, reason) in [
            (status(false, false), "the core stage is working: no [2J kubelet"),
            (status(false, true), "it awaits a CNI"),
            (Err("no answer".into()), "no answer"),
        ] {
            let overview = of_one(worker.clone(), answer, &etcd);
            assert_eq!((overview.healthy, overview.nodes[0].reason.as_deref()), (false, Some(reason)));
        }
        for phase in [Phase::Admitted, Phase::Draining] {
            assert!(of_one(Member { phase, ..worker.clone() }, status(false, false), &etcd).healthy);
        }
        let paused = of_one(Member { maintenance: Maintenance::On, ..worker }, status(false, false), &etcd);
        assert_eq!((paused.healthy, paused.warnings), (true, vec!["n2 is in maintenance".into()]));
    }

    #[test]
    fn auxiliaries_are_a_warning_and_a_missing_voter_is_a_fault() {
        let with = |component, member_state| {
            let mut member = member(1, Role::Controller, Phase::Member);
            let at = member.profile.endpoints.node_api;
            member.etcd_members.insert(component, EtcdMember::new(Sockets { client: at, peer: at }, member_state));
            let overview = of_one(member, status(true, false), &voters(&[true; 3]));
            (overview.healthy, overview.warnings)
        };
        let (healthy, warnings) = with(Component::Auxiliary(1), EtcdMemberState::Retiring { id: "a".into() });
        assert!(healthy && warnings[0].contains("not highly available"));
        assert_eq!(with(Component::Auxiliary(1), EtcdMemberState::Retired), (true, vec![]));
        assert_eq!(
            with(Component::Etcd, EtcdMemberState::Vacant),
            (false, vec!["etcd on n1 waits to be added".into()])
        );
    }

    #[test]
    fn two_voters_are_a_warning_and_an_unhealthy_one_is_a_fault() {
        let with = |etcd| of_one(member(1, Role::Controller, Phase::Member), status(true, false), &etcd);
        let [one, two, three, unhealthy] =
            [&[true][..], &[true; 2], &[true; 3], &[true, true, false]].map(voters).map(with);
        assert!(one.healthy && one.warnings.is_empty() && three.warnings.is_empty());
        assert!(two.healthy && two.warnings[0].contains("two voters"));
        assert_eq!((unhealthy.healthy, unhealthy.warnings), (false, vec!["the etcd voter e is not healthy".into()]));
        assert!(!with(Err("no leader".into())).healthy);
    }
}
