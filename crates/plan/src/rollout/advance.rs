//! The leader's side of a rollout: its next step, and when a phase is done.
//!
//! Every step follows from the membership and the nodes' present status, so any controller can carry on at any point.
//! `turns` chooses the nodes, and [`cluster_rollback`] decides what a failure leads to.

use std::{collections::BTreeMap, time::Duration};

use evenkeel_api::{
    assets::Binary,
    membership::{Maintenance, Member, Membership, Phase, Role},
    rollout::{Backup, Part, Rollout, State, progress::Turn},
    status::Status,
};
use evenkeel_config::Component;

use super::{cluster_rollback, registration, skew, turns};

/// A node that is silent for this long is skipped, and catches up later.
const AWAY_AFTER: Duration = Duration::from_secs(15);

/// A node's status, as it answered after the membership was read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ObservedNode {
    /// For how long it has not answered. Absent: it answers.
    pub silence: Option<Duration>,
    /// Whether its etcd members, and its API server, are healthy and have no restart ahead.
    pub etcd: bool,
    pub api: bool,
}

impl ObservedNode {
    pub fn of(status: &Status) -> Self {
        let are_healthy = |is_meant: fn(Component) -> bool| {
            let mut meant = status.components.iter().filter(|component| is_meant(component.name));
            meant.all(|component| component.healthy && component.reason.is_none())
        };
        let etcd = are_healthy(Component::is_etcd);
        let api = are_healthy(|component| component == Component::KubeApiserver);
        Self { silence: None, etcd, api }
    }
}

/// By node ID.
pub type ObservedNodes = BTreeMap<String, ObservedNode>;

/// Work that must be done before the rollout can go on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Duty {
    /// Store the generation of each phase.
    LayOut,
    BackUp,
    /// Rewrite every Secret with the new key.
    Rewrite,
}

impl Duty {
    fn doing(self) -> &'static str {
        match self {
            Self::LayOut => "storing the phases",
            Self::BackUp => "making a backup",
            Self::Rewrite => "rewriting the Secrets",
        }
    }
}

pub(super) enum RolloutStep {
    /// With the nodes' IDs.
    StartTurns(Vec<(String, Turn)>),
    Do(Duty),
    FinishPhase,
    Wait(String),
    Idle,
}

/// Whether a rollout can move, or a node that is behind can catch up.
pub fn has_work(membership: &Membership) -> bool {
    let goal = membership.goal();
    let is_due = |member: &Member| is_pending(member, membership) && member.rollout_progress.ready(goal).is_some();
    membership.members.values().any(|member| member.rollout_progress.turn.is_some())
        || match membership.rollout() {
            Some(rollout) => rollout.state != State::Halted && !rollout.is_paused,
            None => membership.members.values().any(is_due) || !registration::pending(membership).is_empty(),
        }
}

/// The nodes whose status [`advance`] needs.
pub fn nodes_to_observe(membership: &Membership) -> Vec<&Member> {
    let goal = membership.goal();
    let matters = |member: &&Member| {
        let progress = &member.rollout_progress;
        progress.turn.is_some()
            || (!progress.is_away && (member.role == Role::Controller || is_pending(member, membership)))
            || (absence(member).is_none() && registration::is_due(member, membership))
    };
    let mut all: Vec<_> = membership.members.values().filter(matters).collect();
    all.sort_by_key(|member| {
        let progress = &member.rollout_progress;
        (member.role != Role::Controller, progress.turn.is_none(), progress.ready(goal).is_some())
    });
    all.truncate(membership.controllers().len() + turns::MOST_AT_ONCE);
    all
}

/// Takes every step that needs only a change to the membership, and returns the duty that is due.
///
/// `leader` is the ID of the controller that calls this, and `running` is the duty that it has already started.
pub fn advance(
    membership: &mut Membership,
    nodes: &ObservedNodes,
    leader: &str,
    running: Option<Duty>,
) -> Option<Duty> {
    for (id, observed) in nodes {
        if observed.silence >= Some(AWAY_AFTER)
            && let Some(member) = membership.members.get_mut(id)
        {
            member.rollout_progress.is_away = true;
        }
    }
    if cluster_rollback::is_irreversible(membership)
        && let Some(phase) = membership.rollout_mut().and_then(|rollout| rollout.phases.get_mut(rollout.phase))
    {
        phase.is_irreversible = true;
    }
    cluster_rollback::handle_failure(membership, nodes);
    turns::update_open_turns(membership);
    let mut due = None;
    let mut waiting = None;
    match next_step(membership, nodes, leader) {
        RolloutStep::StartTurns(turns) => {
            for (id, turn) in turns {
                membership.members.entry(id).and_modify(|member| member.rollout_progress.turn = Some(turn));
            }
        }
        RolloutStep::Do(duty) => {
            due = Some(duty);
            waiting = Some(duty.doing().into());
        }
        RolloutStep::FinishPhase => finish_phase(membership),
        RolloutStep::Wait(why) => waiting = Some(why),
        RolloutStep::Idle => {}
    }
    if let Some(rollout) = &mut membership.changes.rollout {
        // While a duty is retried, the error of its last attempt stays on show.
        let keeps_reason = due.is_some() && due == running && rollout.waiting.is_some();
        if !keeps_reason {
            rollout.waiting = waiting;
        }
    }
    due
}

/// Records how a duty went, if the rollout with this ID is still under way. `Ok` holds a backup's location.
pub fn report_duty(membership: &mut Membership, id: &str, duty: Duty, outcome: Result<String, String>) {
    let Some(rollout) = membership.rollout_mut().filter(|rollout| rollout.id == id) else { return };
    rollout.waiting = outcome.as_ref().err().map(|why| format!("{}: {why}", duty.doing()));
    match (duty, outcome) {
        (Duty::LayOut, Ok(_)) => rollout.is_laid_out = true,
        (Duty::BackUp, Ok(place)) => rollout.backup = Backup::Made(place),
        (Duty::Rewrite, Ok(_)) => rollout.is_rewritten = true,
        (_, Err(_)) => {}
    }
}

pub(super) fn serving_controllers(membership: &Membership) -> impl Iterator<Item = &Member> {
    membership.controllers().into_iter().filter(|member| member.phase.serves())
}

/// Whether the present phase cannot end without this node.
pub(super) fn is_indispensable(member: &Member, membership: &Membership) -> bool {
    member.role == Role::Controller
        && member.phase.serves()
        && membership.phase().is_some_and(|phase| phase.part.needs_every_controller())
}

/// Why the node can take no turn now.
pub(super) fn absence(member: &Member) -> Option<&'static str> {
    match member.phase {
        _ if member.rollout_progress.is_away => Some("is offline"),
        _ if member.maintenance != Maintenance::Off => Some("is in maintenance"),
        Phase::Member => None,
        // Its API server and its etcd member are still in use.
        Phase::Draining if member.role == Role::Controller => None,
        phase if phase.is_joining() => Some("is joining"),
        _ => Some("is leaving"),
    }
}

/// Whether the node has yet to reach the goal, and can.
fn is_pending(member: &Member, membership: &Membership) -> bool {
    let goal = membership.goal();
    !member.rollout_progress.is_at(goal) && member.rollout_progress.failure(goal).is_none() && absence(member).is_none()
}

/// Whether a node of this role has passed verification with the goal, so that others can follow with less care.
pub(super) fn is_proven_on(role: Role, membership: &Membership) -> bool {
    match membership.rollout().filter(|rollout| rollout.state != State::RollingBack) {
        Some(rollout) if role == Role::Controller => rollout.is_proven_on_controller,
        Some(rollout) => rollout.is_proven_on_worker,
        None => true,
    }
}

fn next_step(membership: &Membership, nodes: &ObservedNodes, leader: &str) -> RolloutStep {
    let rollout = membership.rollout();
    let pending: Vec<_> = membership.members.values().filter(|member| is_pending(member, membership)).collect();
    if let Some(rollout) = rollout {
        if rollout.is_paused || rollout.state == State::Halted {
            return RolloutStep::Idle;
        }
        if rollout.state == State::Running
            && let Some(step) = preparation(rollout, membership, &pending)
        {
            return step;
        }
    }
    if pending.iter().all(|member| member.rollout_progress.ready(membership.goal()).is_none())
        && let Some(step) = registration::next_step(membership, nodes)
    {
        return step;
    }
    let (controllers, workers): (Vec<_>, Vec<_>) = pending.iter().partition(|member| member.role == Role::Controller);
    let has_turn =
        |role| membership.members.values().any(|member| member.role == role && member.rollout_progress.turn.is_some());
    let of_controllers = if has_turn(Role::Controller) {
        Some(RolloutStep::Idle)
    } else {
        turns::next_controller(controllers, membership, nodes, leader)
    };
    // Outside a rollout, a controller that cannot catch up holds up no worker.
    if let Some(step) = of_controllers
        && (rollout.is_some() || matches!(step, RolloutStep::StartTurns(_)))
    {
        step
    } else if !workers.is_empty() || has_turn(Role::Worker) {
        RolloutStep::StartTurns(turns::next_workers(&workers, membership, nodes))
    } else if rollout.is_some() {
        why_unfinished(membership, nodes).map_or(RolloutStep::FinishPhase, RolloutStep::Wait)
    } else {
        RolloutStep::Idle
    }
}

/// What must happen before a node may change in this phase.
fn preparation(rollout: &Rollout, membership: &Membership, pending: &[&Member]) -> Option<RolloutStep> {
    if !rollout.is_laid_out {
        return Some(RolloutStep::Do(Duty::LayOut));
    }
    let goal = membership.goal();
    for member in membership.members.values() {
        if is_indispensable(member, membership)
            && !member.rollout_progress.is_at(goal)
            && let Some(why) = absence(member)
        {
            let name = &member.identity.name;
            return Some(RolloutStep::Wait(format!("{name} {why}, and this phase needs every controller")));
        }
    }
    if let Some(member) = pending.iter().find(|member| member.rollout_progress.ready(goal).is_none()) {
        Some(RolloutStep::Wait(format!("{} is fetching the generation", member.identity.name)))
    } else if rollout.backup == Backup::Due {
        Some(RolloutStep::Do(Duty::BackUp))
    } else if rollout.present().is_some_and(|phase| phase.part == Part::DropKey) && !rollout.is_rewritten {
        Some(RolloutStep::Do(Duty::Rewrite))
    } else {
        None
    }
}

/// Why a phase is not done, although no node is pending.
fn why_unfinished(membership: &Membership, nodes: &ObservedNodes) -> Option<String> {
    // A rollback has no phase, and waits for nothing more.
    membership.phase()?;
    for member in serving_controllers(membership).filter(|member| is_indispensable(member, membership)) {
        if !nodes.get(&member.id).is_some_and(|observed| observed.etcd && observed.api) {
            return Some(format!("waiting for etcd and the API server on {}", member.identity.name));
        }
    }
    if let Some(why) = kubelet_too_old_for_next_phase(membership).or_else(|| registration::why_held_up(membership)) {
        return Some(why);
    }
    let is_tried = serving_controllers(membership).any(|member| member.rollout_progress.is_at(membership.goal()));
    if is_tried { None } else { Some("no controller is in service to try the change".into()) }
}

/// A node that is skipped in step after step falls too far behind. The present phase waits for it, because in the next
/// one it could not catch up before the API servers have changed.
fn kubelet_too_old_for_next_phase(membership: &Membership) -> Option<String> {
    let rollout = membership.rollout()?;
    let api = *rollout.phases.get(rollout.phase + 1)?.versions.get(&Binary::KubeApiserver)?;
    let refusal = skew::kubelets_left_behind(api, skew::kubelets(membership)).next()?;
    Some(format!("{}; {}", refusal.message, refusal.hint?))
}

fn finish_phase(membership: &mut Membership) {
    let settled = membership.goal().generation;
    let Some(rollout) = membership.rollout_mut() else { return };
    rollout.is_proven_on_controller = false;
    rollout.is_proven_on_worker = false;
    match rollout.state {
        State::RollingBack => rollout.state = State::RolledBack,
        _ if rollout.phase + 1 < rollout.phases.len() => {
            rollout.phase += 1;
            // A restore should not have to go back further than one step.
            if rollout.phases[rollout.phase].step != rollout.phases[rollout.phase - 1].step {
                rollout.backup = Backup::Due;
            }
        }
        _ => rollout.state = State::Done,
    }
    membership.generation = settled;
}
