//! A rollout and the generations, as the operator sees them.

use evenkeel_api::{
    assets::Binary,
    diagnosis::Diagnosis,
    membership::{Member, Membership, Role},
    record::generations::Spec,
    rollout::{
        Backup, Goal, State,
        progress::Stage,
        view::{GenerationInfo, GenerationState, NodeProgress, NodeRolloutInfo, RolloutInfo, View},
    },
};

use super::advance;

pub fn of(membership: &Membership) -> View {
    let mut nodes: Vec<_> =
        membership.members.values().map(|member| rollout_progress(member, membership.goal())).collect();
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

fn rollout_progress(member: &Member, goal: Goal) -> NodeRolloutInfo {
    let rollout_progress = &member.rollout_progress;
    let absence = advance::absence(member).map(|why| format!("it {why}"));
    let (state, reason) = match (rollout_progress.failure(goal), rollout_progress.turn.map(|turn| turn.stage)) {
        (Some(failure), _) => (NodeProgress::Failed, Some(failure.message.clone())),
        (_, Some(Stage::Draining)) => (NodeProgress::Draining, member.waiting.clone()),
        (_, Some(Stage::Changing)) => (NodeProgress::Changing, absence),
        (_, Some(Stage::Uncordoning)) => (NodeProgress::Uncordoning, member.waiting.clone()),
        _ if rollout_progress.is_at(goal) => (NodeProgress::Done, None),
        _ if absence.is_some() => (NodeProgress::Skipped, absence),
        _ if rollout_progress.ready(goal).is_some() => (NodeProgress::Ready, None),
        _ => (NodeProgress::Fetching, None),
    };
    NodeRolloutInfo {
        name: member.identity.name.clone(),
        role: member.role,
        generation: rollout_progress.report.running,
        state,
        reason,
    }
}

/// What `status` says of it.
pub fn warnings(membership: &Membership) -> Vec<String> {
    let goal = membership.goal();
    if let Some(rollout) = membership.rollout() {
        let target = rollout.target();
        let state = if rollout.is_paused { "paused".into() } else { rollout.state.to_string() };
        return vec![format!("the rollout of generation {target} is {state}; see `evenkeel rollout status`")];
    }
    let failed =
        membership.members.values().filter_map(|it| Some((&it.identity.name, it.rollout_progress.failure(goal)?)));
    let warning = |(name, why): (&String, &Diagnosis)| {
        let generation = goal.generation;
        format!("{name} cannot take generation {generation}: {}; `evenkeel rollout resume` tries again", why.message)
    };
    failed.map(warning).collect()
}

/// `worked` has the generations that the cluster has settled on.
pub fn generation(membership: &Membership, worked: &[u64], number: u64, spec: &Spec) -> GenerationInfo {
    let going_on = membership.rollout().filter(|rollout| rollout.state != State::Returning);
    let state = match number {
        _ if number == membership.generation => GenerationState::Current,
        _ if worked.contains(&number) => GenerationState::Earlier,
        _ if going_on.is_some_and(|it| it.phases.iter().any(|phase| phase.generation == number)) => {
            GenerationState::Planned
        }
        _ => GenerationState::Abandoned,
    };
    let [api_server, kubelet, etcd] =
        [Binary::KubeApiserver, Binary::Kubelet, Binary::Etcd].map(|binary| spec.assets.as_ref()?.version_of(binary));
    GenerationInfo { number, state, made: spec.made.clone(), api_server, kubelet, etcd }
}

/// What the coordinator's log says of a step.
pub fn news(before: &Membership, after: &Membership) -> Vec<String> {
    let was = of(before);
    let is = of(after);
    let mut news = Vec::new();
    if let Some((old, new)) = was.rollout.zip(is.rollout) {
        let why = new.failure.filter(|_| old.failure.is_none()).map(|it| format!(": {}", it.message));
        let state = format!("the rollout of generation {} is {}{}", new.to, new.state, why.unwrap_or_default());
        news.extend((old.state != new.state).then_some(state));
        news.extend(new.waiting.filter(|why| old.waiting.as_ref() != Some(why)).map(|why| format!("rollout: {why}")));
    }
    news.extend(
        (was.generation != is.generation).then(|| format!("the cluster has settled on generation {}", is.generation)),
    );
    let moved = is.nodes.iter().zip(&was.nodes).filter(|(new, old)| new.state != old.state);
    let told = moved.map(|(new, _)| new).filter(|node| node.state != NodeProgress::Fetching);
    news.extend(told.map(|node| format!("rollout: {} is {}", node.name, node.state)));
    news
}
