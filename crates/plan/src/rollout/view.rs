//! A rollout and the generations, as the operator sees them.

use evenkeel_api::{
    assets::Binary,
    membership::{Member, Membership, Role},
    record::generations::Spec,
    rollout::{
        Backup, State,
        progress::Stage,
        view::{GenerationInfo, GenerationState, NodeProgress, NodeRolloutInfo, RolloutInfo, View},
    },
};

use super::{advance, registration};

pub fn of(membership: &Membership) -> View {
    let mut nodes: Vec<_> = membership.members.values().map(|member| node_info(member, membership)).collect();
    nodes.sort_by_key(|node| (node.role != Role::Controller, node.name.clone()));
    let rollout = membership.changes.rollout.as_ref().map(|rollout| RolloutInfo {
        id: rollout.id.clone(),
        from: rollout.from,
        to: rollout.target(),
        state: rollout.state,
        paused: rollout.is_paused && !rollout.state.has_ended(),
        phases: rollout.phases.clone(),
        phase: rollout.phase,
        backup: if let Backup::Made(place) = &rollout.backup { Some(place.clone()) } else { None },
        waiting: rollout.waiting.clone(),
        failure: rollout.failure.clone(),
    });
    View { generation: membership.generation, rollout, nodes }
}

fn node_info(member: &Member, membership: &Membership) -> NodeRolloutInfo {
    let goal = membership.goal();
    let awaits_subnet = registration::is_due(member, membership);
    let progress = &member.rollout_progress;
    let absence = advance::absence(member).map(|why| format!("it {why}"));
    let (state, reason) = match (progress.failure(goal), progress.turn.map(|turn| turn.stage)) {
        (Some(failure), _) => (NodeProgress::Failed, Some(failure.message.clone())),
        (_, Some(Stage::Draining)) => (NodeProgress::Draining, member.waiting.clone()),
        (_, Some(Stage::Registering)) => (NodeProgress::Registering, member.waiting.clone()),
        (_, Some(Stage::Changing)) => (NodeProgress::Changing, absence),
        (_, Some(Stage::Uncordoning)) => (NodeProgress::Uncordoning, member.waiting.clone()),
        _ if progress.is_at(goal) && !awaits_subnet => (NodeProgress::Done, None),
        _ if absence.is_some() => (NodeProgress::Skipped, absence),
        _ if awaits_subnet || progress.ready(goal).is_some() => (NodeProgress::Ready, None),
        _ => (NodeProgress::Fetching, None),
    };
    NodeRolloutInfo {
        name: member.identity.name.clone(),
        role: member.role,
        generation: progress.report.running,
        state,
        reason,
    }
}

/// The warnings that `status` shows about rollouts.
pub fn warnings(membership: &Membership) -> Vec<String> {
    let goal = membership.goal();
    if let Some(rollout) = membership.rollout() {
        let target = rollout.target();
        let state = if rollout.is_paused { "paused".into() } else { rollout.state.to_string() };
        return vec![format!("the rollout of generation {target} is {state}; see `evenkeel rollout status`")];
    }
    let mut warnings = Vec::new();
    for member in membership.members.values() {
        if let Some(failure) = member.rollout_progress.failure(goal) {
            let name = &member.identity.name;
            let generation = goal.generation;
            let why = &failure.message;
            warnings.push(format!(
                "{name} cannot take generation {generation}: {why}; `evenkeel rollout resume` tries again"
            ));
        }
    }
    warnings
}

/// `worked` has the generations that the cluster has settled on.
pub fn generation(membership: &Membership, worked: &[u64], number: u64, spec: &Spec) -> GenerationInfo {
    let going_on = membership.rollout().filter(|rollout| rollout.state != State::RollingBack);
    let state = match number {
        _ if number == membership.generation => GenerationState::Current,
        _ if worked.contains(&number) => GenerationState::Earlier,
        _ if going_on.is_some_and(|rollout| rollout.phases.iter().any(|phase| phase.generation == number)) => {
            GenerationState::Planned
        }
        _ => GenerationState::Abandoned,
    };
    let [api_server, kubelet, etcd] =
        [Binary::KubeApiserver, Binary::Kubelet, Binary::Etcd].map(|binary| spec.assets.as_ref()?.version_of(binary));
    GenerationInfo { number, state, made: spec.made.clone(), api_server, kubelet, etcd }
}

/// The leader's log lines for a step.
pub fn news(before: &Membership, after: &Membership) -> Vec<String> {
    let was = of(before);
    let is = of(after);
    let mut news = Vec::new();
    if let (Some(old), Some(new)) = (was.rollout, is.rollout) {
        if old.state != new.state {
            let why = match (old.failure, new.failure) {
                (None, Some(failure)) => format!(": {}", failure.message),
                _ => String::new(),
            };
            news.push(format!("the rollout of generation {} is {}{why}", new.to, new.state));
        }
        news.extend(new.waiting.filter(|why| old.waiting.as_ref() != Some(why)).map(|why| format!("rollout: {why}")));
    }
    if was.generation != is.generation {
        news.push(format!("the cluster has settled on generation {}", is.generation));
    }
    for (old, new) in was.nodes.iter().zip(&is.nodes) {
        if new.state != old.state && new.state != NodeProgress::Fetching {
            news.push(format!("rollout: {} is {}", new.name, new.state));
        }
    }
    news
}
