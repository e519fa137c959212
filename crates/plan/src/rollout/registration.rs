//! Gives each node of a cluster that has become dual-stack its second pod subnet, in a turn of its own.
//!
//! ```text
//! draining -> registering: the leader replaces its Node -> changing: the node takes the subnet -> uncordoning
//! ```
//!
//! That a node is due follows from its entry and not from the rollout. So one that was off, or that a restore has left
//! with one subnet, catches up in the same way.

use evenkeel_api::{
    diagnosis::Diagnosis,
    membership::{Member, Membership, Role},
    node_state::NodeState,
    rollout::{
        Part,
        progress::{Effect, Failure, Stage, Turn},
    },
};
use evenkeel_config::{Cluster, Component};
use ipnet::IpNet;
use serde_json::Value;

use super::{
    advance::{ObservedNodes, RolloutStep, absence, is_proven_on, serving_controllers},
    turns,
};
use crate::{membership::admission, network::ranges::Ranges};

/// Whether the node runs a dual-stack goal with one subnet, and no other change is under way.
pub(super) fn is_due(member: &Member, membership: &Membership) -> bool {
    let progress = &member.rollout_progress;
    progress.report.is_dual_stack
        && member.secondary_pod_subnet.is_none()
        && progress.is_at(membership.goal())
        && (membership.rollout().is_none() || membership.phase().is_some_and(|phase| phase.part == Part::PodSubnets))
}

/// Why the nodes that are due must wait.
pub(super) fn why_held_up(membership: &Membership) -> Option<String> {
    if !membership.members.values().any(|member| is_due(member, membership)) {
        return None;
    }
    // A controller manager with one pod range does not start once a Node has two subnets.
    let behind = serving_controllers(membership).find(|member| !member.rollout_progress.report.is_dual_stack)?;
    Some(format!("{} has only one IP family yet, and every controller needs both", behind.identity.name))
}

/// The nodes whose turn can begin, controllers first.
pub(super) fn pending(membership: &Membership) -> Vec<&Member> {
    let goal = membership.goal();
    // With no rollout to halt, this keeps a failure from spreading.
    let has_failed =
        |member: &Member| member.rollout_progress.is_at(goal) && member.rollout_progress.failure(goal).is_some();
    if membership.members.values().any(has_failed) || why_held_up(membership).is_some() {
        return Vec::new();
    }
    let can_begin = |member: &&Member| {
        is_due(member, membership)
            && member.rollout_progress.turn.is_none()
            && turns::is_in_service(member)
            && absence(member).is_none()
    };
    let mut pending: Vec<_> = membership.members.values().filter(can_begin).collect();
    pending.sort_by_key(|member| member.role != Role::Controller);
    pending
}

/// Absent: no node is pending. Two drains at once could each count on the other's replicas, so only `--batch` allows
/// that.
pub(super) fn next_step(membership: &Membership, nodes: &ObservedNodes) -> Option<RolloutStep> {
    let pending = pending(membership);
    let first = pending.first()?;
    let open: Vec<_> = membership.members.values().filter(|member| member.rollout_progress.turn.is_some()).collect();
    let has_controller = pending.iter().chain(&open).any(|member| member.role == Role::Controller);
    let batch = match membership.rollout().and_then(|rollout| rollout.options.batch) {
        Some(batch) if !has_controller && is_proven_on(Role::Worker, membership) => {
            usize::from(batch).clamp(1, turns::MOST_AT_ONCE)
        }
        _ => 1,
    };
    let answering = pending.iter().filter(|member| turns::answers(member, nodes));
    let chosen = answering.take(batch.saturating_sub(open.len()));
    let started: Vec<_> = chosen.map(|member| (member.id.clone(), new_turn(member, membership))).collect();
    if started.is_empty() && open.is_empty() {
        return Some(RolloutStep::Wait(format!("waiting for {}", first.identity.name)));
    }
    Some(RolloutStep::StartTurns(started))
}

fn new_turn(member: &Member, membership: &Membership) -> Turn {
    let turn = turns::new_turn(member, Some(Effect { needs_drain: true, ..Effect::default() }), membership);
    let stage = if turn.is_drained { Stage::Draining } else { Stage::Registering };
    Turn { stage, registers_again: true, ..turn }
}

/// Whether the node's turn is one to register it again, and is at this stage.
fn is_at_stage(member: &Member, stage: Stage) -> bool {
    member.rollout_progress.turn.is_some_and(|turn| turn.registers_again && turn.stage == stage)
}

/// A node that is to be maintained or removed is drained in full, even in such a turn.
pub fn is_drained_for_subnet(member: &Member) -> bool {
    is_at_stage(member, Stage::Draining) && turns::is_in_service(member)
}

/// Whether the pods that have stayed on the node are now replaced. That must not spread a failure.
pub fn replaces_pods(member: &Member) -> bool {
    is_at_stage(member, Stage::Uncordoning)
        && member.secondary_pod_subnet.is_some()
        && member.rollout_progress.report.failure.is_none()
}

/// Stores the member's Node and gives it its second subnet, if it is still as it was read. `taken` are the subnets of
/// all Node objects.
pub fn save(
    membership: &mut Membership,
    as_read: &Member,
    node: Option<Value>,
    cluster: &Cluster,
    taken: &[IpNet],
) -> Result<(), Diagnosis> {
    if membership.members.get(&as_read.id) != Some(as_read) {
        return Ok(());
    }
    let subnet = match as_read.secondary_pod_subnet {
        Some(subnet) => subnet,
        None => {
            let range = Ranges::of(&cluster.network).ok().and_then(|ranges| ranges.pods.get(1).copied());
            let range = range.ok_or_else(|| Diagnosis::new("the leader's config has only one pod range"))?;
            admission::free_subnet(membership, taken.iter().copied(), range)?
        }
    };
    if let Some(member) = membership.members.get_mut(&as_read.id) {
        member.secondary_pod_subnet = Some(subnet);
        member.rollout_progress.saved_node = node.map(Box::new);
    }
    Ok(())
}

/// Why a component must not start now. A kubelet that finds no Node makes one with no taints and no cordon.
pub fn obstacle(node: &NodeState, component: Component) -> Option<&'static str> {
    let is_registering = node.cluster.membership_view.as_ref()?.me.rollout_progress.is_registering();
    (is_registering && component == Component::Kubelet).then_some("waiting for its Node to be registered again")
}

/// The turn in which the node has yet to show that it works with its new Node.
pub fn turn_to_verify(node: &NodeState) -> Option<Turn> {
    let view = node.cluster.membership_view.as_ref()?;
    let turn = view.me.rollout_progress.turn.filter(|_| is_at_stage(&view.me, Stage::Changing))?;
    let has_failed = node.generations.following.failure.as_ref().is_some_and(|failure| failure.counts(view.goal));
    if has_failed || view.me.rollout_progress.report.through == Some(turn.id) { None } else { Some(turn) }
}

/// `is_verified` says that the node works with all that it has stored.
pub fn has_passed(node: &NodeState, is_verified: bool) -> bool {
    is_verified && node.secondary_pod_subnet.is_some()
}

/// Ends that turn as failed. There is nothing to roll back to, so the node goes on trying.
pub fn fail(node: &mut NodeState, diagnosis: Diagnosis) {
    if let Some(goal) = node.cluster.goal() {
        node.generations.following.failure =
            Some(Failure { generation: goal.generation, attempt: goal.attempt, diagnosis });
    }
}
