//! The leader's side: whose turn it is, and when a phase is done or has failed.
//!
//! All follows from the membership and one look at the nodes, so any controller can carry on at any point.

use std::{collections::BTreeMap, time::Duration};

use evenkeel_api::{
    assets::Binary,
    diagnosis::Diagnosis,
    etcd::EtcdMemberState,
    membership::{Maintenance, Member, Membership, Phase, Role},
    rollout::{
        Backup, Part, Rollout, State,
        progress::{Effect, Stage, Turn},
    },
    status::{CONFIRM_TIMEOUT, Status},
};
use evenkeel_config::Component;

/// A node that is silent for this long is passed over, and catches up later.
const AWAY_AFTER: Duration = Duration::from_secs(15);
/// The first node to try a change may have been silenced by it. By then it would have gone back by itself.
const LOST_AFTER: Duration = CONFIRM_TIMEOUT.saturating_add(Duration::from_secs(60));
/// etcd takes 128 writes in one transaction, and one round can end this many turns and begin as many.
const MOST_AT_ONCE: usize = 40;
pub const WAY_OUT: &str = "remove the cause on that node, with `evenkeel up -c` if it is in its Node document, and run \
    `evenkeel rollout resume`; or apply a corrected config; or go back with `evenkeel etcd restore` and the backup that `evenkeel rollout status` names";

/// What a node said just now, after the membership was read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ObservedNode {
    /// Absent: it answers.
    pub silence: Option<Duration>,
    /// Whether they are healthy, and about to stay so.
    pub etcd: bool,
    pub api: bool,
}

/// By node ID.
pub type ObservedNodes = BTreeMap<String, ObservedNode>;

/// Work that must be done before the rollout can go on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Duty {
    LayOut,
    BackUp,
    Rewrite,
}

enum Next {
    Open(Vec<(String, Turn)>),
    Do(Duty),
    Finish,
    Wait(String),
    Rest,
}

impl ObservedNode {
    pub fn of(status: &Status) -> Self {
        let are_well = |is_meant: fn(Component) -> bool| {
            status.components.iter().filter(|it| is_meant(it.name)).all(|it| it.healthy && it.reason.is_none())
        };
        Self { silence: None, etcd: are_well(Component::is_etcd), api: are_well(|it| it == Component::KubeApiserver) }
    }
}

impl Duty {
    pub fn doing(self) -> &'static str {
        match self {
            Self::LayOut => "storing the phases",
            Self::BackUp => "making a backup",
            Self::Rewrite => "rewriting the Secrets",
        }
    }
}

/// Whether a rollout can move, or a node that is behind can catch up.
pub fn has_work(membership: &Membership) -> bool {
    let goal = membership.goal();
    let is_due = |member: &Member| is_pending(member, membership) && member.rollout_progress.ready(goal).is_some();
    membership.members.values().any(|member| member.rollout_progress.turn.is_some())
        || match membership.rollout() {
            Some(rollout) => rollout.state != State::Halted && !rollout.is_paused,
            None => membership.members.values().any(is_due),
        }
}

/// The nodes of which `advance` needs a sighting.
pub fn to_look_at(membership: &Membership) -> Vec<&Member> {
    let goal = membership.goal();
    let matters =
        |it: &&Member| it.role == Role::Controller || it.rollout_progress.turn.is_some() || is_pending(it, membership);
    let there =
        membership.members.values().filter(|it| !it.rollout_progress.is_away || it.rollout_progress.turn.is_some());
    let mut all: Vec<_> = there.filter(matters).collect();
    all.sort_by_key(|it| {
        (it.role != Role::Controller, it.rollout_progress.turn.is_none(), it.rollout_progress.ready(goal).is_some())
    });
    all.truncate(membership.controllers().len() + MOST_AT_ONCE);
    all
}

/// Takes every step that needs no more than a change to the membership. `coordinator` is the leader's own ID.
pub fn advance(membership: &mut Membership, seen: &ObservedNodes, coordinator: &str) -> Option<Duty> {
    for (id, _) in seen.iter().filter(|(_, sighting)| sighting.silence >= Some(AWAY_AFTER)) {
        membership.members.entry(id.clone()).and_modify(|member| member.rollout_progress.is_away = true);
    }
    if is_irreversible(membership)
        && let Some(phase) = membership.rollout_mut().and_then(|rollout| rollout.phases.get_mut(rollout.phase))
    {
        phase.is_irreversible = true;
    }
    heed_failure(membership, seen);
    close_turns(membership);
    let mut duty = None;
    let mut waiting = None;
    match next(membership, seen, coordinator) {
        Next::Open(turns) => {
            for (id, turn) in turns {
                membership.members.entry(id).and_modify(|member| member.rollout_progress.turn = Some(turn));
            }
        }
        Next::Do(due) => duty = Some(due),
        Next::Finish => finish_phase(membership),
        Next::Wait(why) => waiting = Some(why),
        Next::Rest => {}
    }
    if let Some(rollout) = membership.changes.rollout.as_mut() {
        // What a duty's last try said stands until the duty is done.
        let earlier = rollout.waiting.take().filter(|said| duty.is_some_and(|duty| said.starts_with(duty.doing())));
        rollout.waiting = earlier.or(duty.map(|duty| duty.doing().into())).or(waiting);
    }
    duty
}

/// Records how a duty went, if the rollout with this ID is still the one. A backup gives its place.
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

fn serving_controllers(membership: &Membership) -> impl Iterator<Item = &Member> + Clone {
    membership.controllers().into_iter().filter(|member| member.phase.serves())
}

/// Whether the present phase is past its point of no return.
pub(super) fn is_irreversible(membership: &Membership) -> bool {
    let Some(phase) = membership.phase() else { return false };
    let mut moved =
        serving_controllers(membership).map(|controller| controller.rollout_progress.is_at(membership.goal()));
    phase.is_irreversible
        || match phase.one_way {
            Some(Binary::Etcd) => moved.all(|has_moved| has_moved),
            Some(_) => moved.any(|has_moved| has_moved),
            None => false,
        }
}

/// Whether the present phase cannot end without this node.
fn is_indispensable(member: &Member, membership: &Membership) -> bool {
    member.role == Role::Controller
        && member.phase.serves()
        && membership.phase().is_some_and(|phase| phase.part.needs_every_controller())
}

fn is_in_service(member: &Member) -> bool {
    member.phase == Phase::Member && member.maintenance == Maintenance::Off
}

/// Why it can take no turn now.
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

/// It has yet to reach the goal, and can.
fn is_pending(member: &Member, membership: &Membership) -> bool {
    let goal = membership.goal();
    !member.rollout_progress.is_at(goal) && member.rollout_progress.failure(goal).is_none() && absence(member).is_none()
}

fn is_proven_on(role: Role, membership: &Membership) -> bool {
    match membership.rollout().filter(|rollout| rollout.state != State::Returning) {
        Some(rollout) if role == Role::Controller => rollout.is_proven_on_controller,
        Some(rollout) => rollout.is_proven_on_worker,
        None => true,
    }
}

fn heed_failure(membership: &mut Membership, seen: &ObservedNodes) {
    let goal = membership.goal();
    if membership.phase().is_none() || membership.rollout().is_none_or(|rollout| rollout.state != State::Running) {
        return;
    }
    let failure = |member: &Member| {
        let is_first = member.rollout_progress.turn.is_some_and(|turn| turn.is_change && turn.stage == Stage::Changing)
            && !is_proven_on(member.role, membership)
            && !is_indispensable(member, membership);
        let is_lost = is_first && seen.get(&member.id).is_some_and(|sighting| sighting.silence >= Some(LOST_AFTER));
        let lost = is_lost.then(|| Diagnosis::new("it went silent while it was the first to try the change"));
        let Diagnosis { message, details, hint } = member.rollout_progress.failure(goal).cloned().or(lost)?;
        Some(Diagnosis { message: format!("{}: {message}", member.identity.name), details, hint })
    };
    let Some(failure) = membership.members.values().find_map(failure) else { return };
    if !is_irreversible(membership) {
        // A node crosses before it says so. Whether there is a way back is known once its turn has an outcome.
        let is_crossing = |member: &Member| {
            member.rollout_progress.failure(goal).is_none()
                && member.rollout_progress.turn.is_some_and(|turn| turn.one_way.is_some() && !turn.is_void(goal))
        };
        if !membership.members.values().any(is_crossing) {
            turn_back(membership, failure);
        }
        return;
    }
    if let Some(rollout) = membership.rollout_mut() {
        rollout.state = State::Halted;
        rollout.failure = Some(failure.hint(WAY_OUT));
    }
}

pub(super) fn turn_back(membership: &mut Membership, why: Diagnosis) {
    membership.changes.attempt += 1;
    if let Some(rollout) = membership.rollout_mut() {
        rollout.state = State::Returning;
        rollout.failure = Some(why);
        rollout.is_paused = false;
    }
}

fn close_turns(membership: &mut Membership) {
    let goal = membership.goal();
    let holders: Vec<_> =
        membership.members.values().filter_map(|it| Some((it.clone(), it.rollout_progress.turn?))).collect();
    for (member, turn) in holders {
        let is_through = member.rollout_progress.report.through == Some(turn.id);
        let can_be_left =
            !is_indispensable(&member, membership) && (!turn.is_change || is_proven_on(member.role, membership));
        let ended = (turn.is_drained && is_in_service(&member)).then_some(Turn { stage: Stage::Uncordoning, ..turn });
        let next = match turn.stage {
            // Maintenance and leaving drain the node themselves, and it stays cordoned.
            Stage::Uncordoning => ended,
            Stage::Draining if turn.is_void(goal) || absence(&member).is_some() => ended,
            Stage::Draining if !is_in_service(&member) => Some(Turn { stage: Stage::Changing, ..turn }),
            Stage::Changing if is_through || (member.rollout_progress.is_away && can_be_left) => ended,
            Stage::Draining | Stage::Changing => Some(turn),
        };
        let has_passed = is_through && turn.is_change && !turn.is_void(goal) && member.rollout_progress.is_at(goal);
        if let Some(rollout) =
            membership.rollout_mut().filter(|_| has_passed && member.rollout_progress.failure(goal).is_none())
        {
            rollout.is_proven_on_controller |= member.role == Role::Controller;
            rollout.is_proven_on_worker |= member.role == Role::Worker;
        }
        if let Some(member) = membership.members.get_mut(&member.id).filter(|_| next != Some(turn)) {
            member.rollout_progress.turn = next;
            member.waiting.take_if(|_| turn.stage == Stage::Draining);
        }
    }
}

fn next(membership: &Membership, seen: &ObservedNodes, coordinator: &str) -> Next {
    let goal = membership.goal();
    let rollout = membership.rollout();
    let pending: Vec<_> = membership.members.values().filter(|member| is_pending(member, membership)).collect();
    let unready = pending.iter().find(|member| member.rollout_progress.ready(goal).is_none());
    let unready = unready.map(|member| Next::Wait(format!("{} is fetching the generation", member.identity.name)));
    match rollout {
        Some(rollout) if rollout.is_paused || rollout.state == State::Halted => return Next::Rest,
        Some(rollout) if rollout.state == State::Running => {
            if let Some(next) = preparation(rollout, membership, unready) {
                return next;
            }
        }
        _ => {}
    }
    let (controllers, workers): (Vec<_>, Vec<_>) = pending.iter().partition(|it| it.role == Role::Controller);
    let has_turn = |role| membership.members.values().any(|it| it.role == role && it.rollout_progress.turn.is_some());
    let of_controllers = match has_turn(Role::Controller) {
        true => Some(Next::Rest),
        false => next_controller(controllers, membership, seen, coordinator),
    };
    match of_controllers {
        Some(Next::Open(turns)) => Next::Open(turns),
        // Outside a rollout, a controller that cannot catch up holds up no worker.
        Some(next) if rollout.is_some() => next,
        _ if !workers.is_empty() || has_turn(Role::Worker) => Next::Open(next_workers(&workers, membership, seen)),
        _ if rollout.is_some() => unfinished(membership, seen).map_or(Next::Finish, Next::Wait),
        _ => Next::Rest,
    }
}

/// What comes before the first node of a phase.
fn preparation(rollout: &Rollout, membership: &Membership, unready: Option<Next>) -> Option<Next> {
    if !rollout.is_laid_out {
        return Some(Next::Do(Duty::LayOut));
    }
    let needed = membership
        .members
        .values()
        .filter(|it| is_indispensable(it, membership) && !it.rollout_progress.is_at(membership.goal()));
    let missing = needed.filter_map(|member| Some((&member.identity.name, absence(member)?))).next();
    let missing = missing.map(|(name, why)| Next::Wait(format!("{name} {why}, and this phase needs every controller")));
    let rewrites = rollout.present().is_some_and(|phase| phase.part == Part::DropKey) && !rollout.is_rewritten;
    let duty = (rollout.backup == Backup::Due).then_some(Duty::BackUp).or(rewrites.then_some(Duty::Rewrite));
    missing.or(unready).or(duty.map(Next::Do))
}

/// A controller's sighting, with what the membership knows of its etcd members.
fn health(member: &Member, seen: &ObservedNodes) -> ObservedNode {
    let sighting = seen.get(&member.id).copied().unwrap_or_default();
    let votes = member.etcd_members.values().all(|etcd_member| {
        matches!(etcd_member.member_state, EtcdMemberState::Voting { .. } | EtcdMemberState::Retired)
    });
    ObservedNode { etcd: sighting.etcd && votes && member.phase == Phase::Member, ..sighting }
}

fn answers(member: &Member, seen: &ObservedNodes) -> bool {
    seen.get(&member.id).is_some_and(|sighting| sighting.silence.is_none())
}

/// Absent: no controller is pending.
fn next_controller(
    mut pending: Vec<&Member>,
    membership: &Membership,
    seen: &ObservedNodes,
    coordinator: &str,
) -> Option<Next> {
    // One that is down already costs nothing. The coordinator is last, so that it is there to judge the first.
    pending.sort_by_key(|member| {
        let ObservedNode { etcd, api, .. } = health(member, seen);
        (etcd, api, member.id == coordinator, std::cmp::Reverse(member.admitted_at))
    });
    let verdicts: Vec<_> = pending.into_iter().map(|member| controller_turn(member, membership, seen)).collect();
    match verdicts.iter().flatten().next() {
        Some(turn) => Some(Next::Open(vec![turn.clone()])),
        None => verdicts.into_iter().find_map(Result::err).map(Next::Wait),
    }
}

fn controller_turn(member: &Member, membership: &Membership, seen: &ObservedNodes) -> Result<(String, Turn), String> {
    let goal = membership.goal();
    let name = &member.identity.name;
    let own = health(member, seen);
    let ready = member.rollout_progress.ready(goal).filter(|_| answers(member, seen));
    let effect = ready.ok_or_else(|| format!("waiting for {name}"))?.effect;
    let Effect { restarts_etcd, restarts_api, .. } = effect.unwrap_or_default();
    // A joiner may be promoted at any moment, and one that departs may still be a voter.
    let others: Vec<_> = membership.controllers().into_iter().filter(|other| other.id != member.id).collect();
    let unsound: Vec<_> = others.iter().filter(|other| !health(other, seen).etcd).collect();
    let keeps_quorum = (others.len() - unsound.len()) * 2 > others.len() + 1;
    if let Some(other) = unsound.first().filter(|_| restarts_etcd && seen[&member.id].etcd && !keeps_quorum) {
        let other = &other.identity.name;
        return Err(format!("etcd on {name} cannot restart while that on {other} is no healthy voter"));
    }
    if restarts_api && own.api && !others.is_empty() && !others.iter().any(|other| health(other, seen).api) {
        return Err(format!("the API server on {name} cannot restart while no other is healthy"));
    }
    let is_last =
        serving_controllers(membership).all(|other| other.id == member.id || other.rollout_progress.is_at(goal));
    let one_way =
        membership.phase().and_then(|phase| phase.one_way).filter(|binary| *binary != Binary::Etcd || is_last);
    Ok((member.id.clone(), Turn { one_way, ..turn(member, effect, membership) }))
}

fn next_workers(pending: &[&Member], membership: &Membership, seen: &ObservedNodes) -> Vec<(String, Turn)> {
    let workers = || membership.members.values().filter(|member| member.role == Role::Worker);
    let batch = match membership.rollout().and_then(|rollout| rollout.options.batch) {
        _ if !is_proven_on(Role::Worker, membership) => 1,
        Some(batch) => usize::from(batch).max(1),
        None => workers().count().div_ceil(5),
    };
    let open: Vec<_> = workers().filter_map(|worker| worker.rollout_progress.turn).collect();
    let mut trials = open.iter().filter(|turn| turn.is_change).count();
    let free = pending.iter().filter(|worker| worker.rollout_progress.turn.is_none() && answers(worker, seen));
    let turns = free.filter_map(|worker| {
        let effect = worker.rollout_progress.ready(membership.goal())?.effect;
        trials += usize::from(effect.is_some());
        (effect.is_none() || trials <= batch).then(|| (worker.id.clone(), turn(worker, effect, membership)))
    });
    turns.take(MOST_AT_ONCE.saturating_sub(open.len())).collect()
}

fn turn(member: &Member, effect: Option<Effect>, membership: &Membership) -> Turn {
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
    }
}

/// Why a phase in which no node is pending is not done all the same.
fn unfinished(membership: &Membership, seen: &ObservedNodes) -> Option<String> {
    membership.phase()?;
    let is_unwell = |member: &&Member| !seen.get(&member.id).is_some_and(|sighting| sighting.etcd && sighting.api);
    let unwell = serving_controllers(membership).filter(|member| is_indispensable(member, membership)).find(is_unwell);
    let is_tried = serving_controllers(membership).any(|member| member.rollout_progress.is_at(membership.goal()));
    (unwell.map(|member| format!("waiting for etcd and the API server on {}", member.identity.name)))
        .or_else(|| (!is_tried).then(|| "no controller is in service to try the change".into()))
}

fn finish_phase(membership: &mut Membership) {
    let settled = membership.goal().generation;
    let Some(rollout) = membership.rollout_mut() else { return };
    rollout.is_proven_on_controller = false;
    rollout.is_proven_on_worker = false;
    match rollout.state {
        State::Returning => rollout.state = State::RolledBack,
        _ if rollout.phase + 1 < rollout.phases.len() => rollout.phase += 1,
        _ => rollout.state = State::Done,
    }
    membership.generation = settled;
}
