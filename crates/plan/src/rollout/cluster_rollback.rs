//! Rolling back the whole cluster, when a node fails in a rollout or the operator aborts it.
//!
//! A rollback makes the last settled generation the goal again, and nodes return to it in turns. A phase that has
//! passed its point of no return halts instead. [`super::node_rollback`] has what each node does.

use std::time::Duration;

use evenkeel_api::{
    assets::Binary,
    diagnosis::Diagnosis,
    membership::{Member, Membership},
    node_api::{Code, Refusal},
    rollout::{Part, State, progress::Stage},
    status::CONFIRM_TIMEOUT,
};

use super::advance::{ObservedNodes, is_indispensable, is_proven_on, serving_controllers};

/// The change may have cut off the first node that tries it. After this long, it would have rolled back by itself.
const LOST_AFTER: Duration = CONFIRM_TIMEOUT.saturating_add(Duration::from_secs(60));
const HALTED_HINT: &str = "remove the cause on that node, with `evenkeel up -c` if it is in its Node document, and run \
    `evenkeel rollout resume`; or apply a corrected config; or go back with `evenkeel etcd restore` and the backup \
    that `evenkeel rollout status` names";

/// Rolls a running rollout back, or halts it, if a node has failed in it.
pub(super) fn handle_failure(membership: &mut Membership, nodes: &ObservedNodes) {
    if membership.phase().is_none() || membership.rollout().is_none_or(|rollout| rollout.state != State::Running) {
        return;
    }
    let Some(failure) = membership.members.values().find_map(|member| failure_of(member, membership, nodes)) else {
        return;
    };
    if is_irreversible(membership) {
        halt(membership, failure);
    } else if !awaits_one_way_turn(membership) {
        roll_back(membership, failure);
    }
}

/// Rolls back at the operator's request, unless the phase is at or past its point of no return.
pub(super) fn abort(membership: &mut Membership) -> Result<(), Refusal> {
    let refuse = |tense| Code::Conflict.because(format!("this phase {tense} its point of no return")).hint(HALTED_HINT);
    if is_irreversible(membership) {
        return Err(refuse("has passed"));
    }
    let mut turns = membership.members.values().filter_map(|member| member.rollout_progress.turn);
    if turns.any(|turn| turn.one_way.is_some()) {
        return Err(refuse("is passing"));
    }
    roll_back(membership, Diagnosis::new("the operator aborted it"));
    Ok(())
}

/// Whether the present phase is past its point of no return.
pub(super) fn is_irreversible(membership: &Membership) -> bool {
    let Some(phase) = membership.phase() else { return false };
    let has_moved = |controller: &Member| controller.rollout_progress.is_at(membership.goal());
    // A controller manager with one pod range does not start once a Node has two subnets.
    phase.is_irreversible
        || phase.part == Part::PodSubnets
        || match phase.one_way {
            Some(Binary::Etcd) => serving_controllers(membership).all(has_moved),
            Some(_) => serving_controllers(membership).any(has_moved),
            None => false,
        }
}

/// The failure that the node has reported, or its long silence as the first of its role to try the change.
fn failure_of(member: &Member, membership: &Membership, nodes: &ObservedNodes) -> Option<Diagnosis> {
    let progress = &member.rollout_progress;
    let is_first = progress.turn.is_some_and(|turn| turn.is_change && turn.stage == Stage::Changing)
        && !is_proven_on(member.role, membership)
        && !is_indispensable(member, membership);
    let is_lost = nodes.get(&member.id).is_some_and(|observed| observed.silence >= Some(LOST_AFTER));
    let failure = match progress.failure(membership.goal()) {
        Some(reported) => reported.clone(),
        None if is_first && is_lost => Diagnosis::new("it went silent while it was the first to try the change"),
        None => return None,
    };
    Some(Diagnosis { message: format!("{}: {}", member.identity.name, failure.message), ..failure })
}

/// A node passes the point of no return before it can report that. So only the outcome of its turn tells whether a
/// rollback is still safe.
fn awaits_one_way_turn(membership: &Membership) -> bool {
    let goal = membership.goal();
    membership.members.values().map(|member| &member.rollout_progress).any(|progress| {
        progress.failure(goal).is_none()
            && progress.turn.is_some_and(|turn| turn.one_way.is_some() && !turn.is_void(goal))
    })
}

fn roll_back(membership: &mut Membership, why: Diagnosis) {
    membership.changes.attempt += 1;
    if let Some(rollout) = membership.rollout_mut() {
        rollout.state = State::RollingBack;
        rollout.failure = Some(why);
        rollout.is_paused = false;
    }
}

fn halt(membership: &mut Membership, why: Diagnosis) {
    if let Some(rollout) = membership.rollout_mut() {
        rollout.state = State::Halted;
        rollout.failure = Some(why.hint(HALTED_HINT));
    }
}
