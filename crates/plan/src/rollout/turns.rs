//! Which nodes change next in a rollout, and when their turns end.
//!
//! Controllers go one at a time, and only while etcd keeps its quorum and another API server is healthy. Then one
//! worker goes alone, and the others follow in batches.

use std::cmp::Reverse;

use evenkeel_api::{
    assets::Binary,
    etcd::EtcdMemberState,
    membership::{Maintenance, Member, Membership, Phase, Role},
    rollout::progress::{Effect, Stage, Turn},
};

use super::advance::{
    ObservedNode, ObservedNodes, RolloutStep, absence, is_indispensable, is_proven_on, serving_controllers,
};

/// etcd takes 128 writes in one transaction, and one round can end this many turns and begin as many.
pub(super) const MOST_AT_ONCE: usize = 40;

/// Moves each open turn to its next stage or ends it, and records on which roles the phase has passed.
pub(super) fn update_open_turns(membership: &mut Membership) {
    let goal = membership.goal();
    let holders =
        membership.members.values().filter_map(|member| Some((member.clone(), member.rollout_progress.turn?)));
    for (member, turn) in holders.collect::<Vec<_>>() {
        let progress = &member.rollout_progress;
        let next = next_stage(&member, turn, membership);
        let has_passed = progress.report.through == Some(turn.id)
            && turn.is_change
            && !turn.is_void(goal)
            && progress.is_at(goal)
            && progress.failure(goal).is_none();
        if has_passed && let Some(rollout) = membership.rollout_mut() {
            match member.role {
                Role::Controller => rollout.is_proven_on_controller = true,
                Role::Worker => rollout.is_proven_on_worker = true,
            }
        }
        if next != Some(turn)
            && let Some(member) = membership.members.get_mut(&member.id)
        {
            member.rollout_progress.turn = next;
            if turn.stage == Stage::Draining {
                member.waiting = None;
            }
        }
    }
}

/// Absent: the turn is over.
fn next_stage(member: &Member, turn: Turn, membership: &Membership) -> Option<Turn> {
    let progress = &member.rollout_progress;
    let is_finished = progress.report.through == Some(turn.id);
    let can_be_skipped =
        !is_indispensable(member, membership) && (!turn.is_change || is_proven_on(member.role, membership));
    // A node in maintenance or on its way out is drained for that reason, and stays cordoned.
    let needs_uncordon = turn.is_drained && is_in_service(member);
    let ended = if needs_uncordon { Some(Turn { stage: Stage::Uncordoning, ..turn }) } else { None };
    match turn.stage {
        Stage::Uncordoning => ended,
        Stage::Draining if turn.is_void(membership.goal()) || absence(member).is_some() => ended,
        Stage::Draining if !is_in_service(member) && turn.registers_again => ended,
        Stage::Draining if !is_in_service(member) => Some(Turn { stage: Stage::Changing, ..turn }),
        Stage::Changing if is_finished || (progress.is_away && can_be_skipped) => ended,
        // A Node that may have been deleted is created again, whatever has become of the node or the rollout.
        Stage::Draining | Stage::Registering | Stage::Changing => Some(turn),
    }
}

/// Starts the turn of one controller, or says why none can have it. Absent: no controller is pending.
pub(super) fn next_controller(
    mut pending: Vec<&Member>,
    membership: &Membership,
    nodes: &ObservedNodes,
    leader: &str,
) -> Option<RolloutStep> {
    // Restarting one that is down already costs nothing. The leader is last, so that it is there to judge the first.
    pending.sort_by_key(|member| {
        let ObservedNode { etcd, api, .. } = health(member, nodes);
        (etcd, api, member.id == leader, Reverse(member.admitted_at))
    });
    let mut first_reason = None;
    for member in pending {
        match controller_turn(member, membership, nodes) {
            Ok(turn) => return Some(RolloutStep::StartTurns(vec![(member.id.clone(), turn)])),
            Err(reason) => first_reason = first_reason.or(Some(reason)),
        }
    }
    first_reason.map(RolloutStep::Wait)
}

fn controller_turn(member: &Member, membership: &Membership, nodes: &ObservedNodes) -> Result<Turn, String> {
    let goal = membership.goal();
    let name = &member.identity.name;
    let effect = match member.rollout_progress.ready(goal) {
        Some(ready) if answers(member, nodes) => ready.effect,
        _ => return Err(format!("waiting for {name}")),
    };
    let Effect { restarts_etcd, restarts_api, .. } = effect.unwrap_or_default();
    // A joiner may be promoted at any moment, and one that departs may still be a voter.
    let others: Vec<_> = membership.controllers().into_iter().filter(|other| other.id != member.id).collect();
    let unhealthy: Vec<_> = others.iter().filter(|other| !health(other, nodes).etcd).collect();
    let keeps_quorum = (others.len() - unhealthy.len()) * 2 > others.len() + 1;
    if restarts_etcd
        && nodes[&member.id].etcd
        && !keeps_quorum
        && let Some(other) = unhealthy.first()
    {
        let other = &other.identity.name;
        return Err(format!("etcd on {name} cannot restart while that on {other} is no healthy voter"));
    }
    let has_other_api = others.iter().any(|other| health(other, nodes).api);
    if restarts_api && health(member, nodes).api && !others.is_empty() && !has_other_api {
        return Err(format!("the API server on {name} cannot restart while no other is healthy"));
    }
    // etcd raises its cluster version only once every member is upgraded, so only the last turn is one-way.
    let is_last =
        serving_controllers(membership).all(|other| other.id == member.id || other.rollout_progress.is_at(goal));
    let one_way =
        membership.phase().and_then(|phase| phase.one_way).filter(|binary| *binary != Binary::Etcd || is_last);
    Ok(Turn { one_way, ..new_turn(member, effect, membership) })
}

/// The turns to start, with the workers' IDs. A worker on which nothing differs does not count against the batch.
pub(super) fn next_workers(pending: &[&Member], membership: &Membership, nodes: &ObservedNodes) -> Vec<(String, Turn)> {
    let workers = || membership.members.values().filter(|member| member.role == Role::Worker);
    let batch = match membership.rollout().and_then(|rollout| rollout.options.batch) {
        _ if !is_proven_on(Role::Worker, membership) => 1,
        Some(batch) => usize::from(batch).max(1),
        None => workers().count().div_ceil(5),
    };
    let open: Vec<_> = workers().filter_map(|worker| worker.rollout_progress.turn).collect();
    let mut changing = open.iter().filter(|turn| turn.is_change).count();
    let mut turns = Vec::new();
    for worker in pending.iter().filter(|worker| worker.rollout_progress.turn.is_none() && answers(worker, nodes)) {
        let Some(ready) = worker.rollout_progress.ready(membership.goal()) else { continue };
        if open.len() + turns.len() < MOST_AT_ONCE && (ready.effect.is_none() || changing < batch) {
            changing += usize::from(ready.effect.is_some());
            turns.push((worker.id.clone(), new_turn(worker, ready.effect, membership)));
        }
    }
    turns
}

pub(super) fn new_turn(member: &Member, effect: Option<Effect>, membership: &Membership) -> Turn {
    let goal = membership.goal();
    // The pods of a node that is alone have nowhere to go.
    let drains =
        membership.members.len() > 1 && membership.rollout().is_none_or(|rollout| !rollout.options.skips_drains);
    let is_drained = drains && is_in_service(member) && effect.is_some_and(|effect| effect.needs_drain);
    Turn {
        id: membership.revision,
        generation: goal.generation,
        attempt: goal.attempt,
        stage: if is_drained { Stage::Draining } else { Stage::Changing },
        is_drained,
        is_change: effect.is_some(),
        one_way: None,
        registers_again: false,
    }
}

/// What a controller has reported, where its etcd counts as healthy only if the membership has it as a voter.
fn health(member: &Member, nodes: &ObservedNodes) -> ObservedNode {
    let observed = nodes.get(&member.id).copied().unwrap_or_default();
    let votes = member.etcd_members.values().all(|etcd_member| {
        matches!(etcd_member.member_state, EtcdMemberState::Voting { .. } | EtcdMemberState::Retired)
    });
    ObservedNode { etcd: observed.etcd && votes && member.phase == Phase::Member, ..observed }
}

pub(super) fn answers(member: &Member, nodes: &ObservedNodes) -> bool {
    nodes.get(&member.id).is_some_and(|observed| observed.silence.is_none())
}

pub(super) fn is_in_service(member: &Member) -> bool {
    member.phase == Phase::Member && member.maintenance == Maintenance::Off
}
