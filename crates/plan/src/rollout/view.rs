//! A rollout and the generations, as the operator sees them.

use evenkeel_config::Version;
use serde::{Deserialize, Serialize};

use super::{Backup, Goal, Stage, State, advance, legs::Leg};
use crate::{
    assets::Program,
    diagnose::Diagnosis,
    record::generations::{Made, Spec},
    roster::{Member, Role, Roster},
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct View {
    /// The newest generation that has passed on the whole cluster.
    pub generation: u64,
    /// The latest, which may have ended.
    pub rollout: Option<RolloutInfo>,
    pub nodes: Vec<NodeCourse>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct RolloutInfo {
    pub id: String,
    pub from: u64,
    pub to: u64,
    pub state: State,
    pub paused: bool,
    pub phases: Vec<Leg>,
    /// The index of the present one.
    pub phase: usize,
    pub backup: Option<String>,
    pub waiting: Option<String>,
    pub failure: Option<Diagnosis>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NodeCourse {
    pub name: String,
    pub role: Role,
    pub generation: Option<u64>,
    pub state: NodeProgress,
    pub reason: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum NodeProgress {
    Fetching,
    Ready,
    Draining,
    Changing,
    Uncordoning,
    Done,
    /// It catches up when it is back in service.
    Skipped,
    Failed,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct GenerationInfo {
    pub number: u64,
    pub state: GenerationState,
    /// Absent for one that `up` made on a cluster of one node.
    pub made: Option<Made>,
    pub api_server: Option<Version>,
    pub kubelet: Option<Version>,
    pub etcd: Option<Version>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum GenerationState {
    Current,
    /// The cluster has run it, and can return to it.
    Earlier,
    Planned,
    Abandoned,
}

crate::status::shown_in_lower_case!(NodeProgress, GenerationState);

pub fn of(roster: &Roster) -> View {
    let mut nodes: Vec<_> = roster.members.values().map(|member| course(member, roster.goal())).collect();
    nodes.sort_by_key(|node| (node.role != Role::Controller, node.name.clone()));
    let rollout = roster.changes.rollout.as_ref().map(|rollout| RolloutInfo {
        id: rollout.id.clone(),
        from: rollout.from,
        to: rollout.target(),
        state: rollout.state,
        paused: rollout.is_paused && !rollout.state.has_ended(),
        phases: rollout.legs.clone(),
        phase: rollout.leg,
        backup: if let Backup::Made(place) = &rollout.backup { Some(place.clone()) } else { None },
        waiting: rollout.waiting.clone(),
        failure: rollout.failure.clone(),
    });
    View { generation: roster.generation, rollout, nodes }
}

fn course(member: &Member, goal: Goal) -> NodeCourse {
    let (course, absence) = (&member.course, advance::absence(member).map(|why| format!("it {why}")));
    let (state, reason) = match (course.failure(goal), course.turn.map(|turn| turn.stage)) {
        (Some(failure), _) => (NodeProgress::Failed, Some(failure.message.clone())),
        (_, Some(Stage::Draining)) => (NodeProgress::Draining, member.waiting.clone()),
        (_, Some(Stage::Changing)) => (NodeProgress::Changing, absence),
        (_, Some(Stage::Uncordoning)) => (NodeProgress::Uncordoning, member.waiting.clone()),
        _ if course.is_at(goal) => (NodeProgress::Done, None),
        _ if absence.is_some() => (NodeProgress::Skipped, absence),
        _ if course.ready(goal).is_some() => (NodeProgress::Ready, None),
        _ => (NodeProgress::Fetching, None),
    };
    NodeCourse {
        name: member.identity.name.clone(),
        role: member.role,
        generation: course.report.running,
        state,
        reason,
    }
}

/// What `status` says of it.
pub fn warnings(roster: &Roster) -> Vec<String> {
    let goal = roster.goal();
    if let Some(rollout) = roster.rollout() {
        let (target, state) =
            (rollout.target(), if rollout.is_paused { "paused".into() } else { rollout.state.to_string() });
        return vec![format!("the rollout of generation {target} is {state}; see `evenkeel rollout status`")];
    }
    let failed = roster.members.values().filter_map(|it| Some((&it.identity.name, it.course.failure(goal)?)));
    let warning = |(name, why): (&String, &Diagnosis)| {
        let generation = goal.generation;
        format!("{name} cannot take generation {generation}: {}; `evenkeel rollout resume` tries again", why.message)
    };
    failed.map(warning).collect()
}

/// `worked` has the generations that the cluster has settled on.
pub fn generation(roster: &Roster, worked: &[u64], number: u64, spec: &Spec) -> GenerationInfo {
    let going_on = roster.rollout().filter(|rollout| rollout.state != State::Returning);
    let state = match number {
        _ if number == roster.generation => GenerationState::Current,
        _ if worked.contains(&number) => GenerationState::Earlier,
        _ if going_on.is_some_and(|it| it.legs.iter().any(|leg| leg.generation == number)) => GenerationState::Planned,
        _ => GenerationState::Abandoned,
    };
    let [api_server, kubelet, etcd] = [Program::KubeApiserver, Program::Kubelet, Program::Etcd]
        .map(|program| spec.assets.as_ref()?.version_of(program));
    GenerationInfo { number, state, made: spec.made.clone(), api_server, kubelet, etcd }
}

/// What the coordinator's log says of a step.
pub fn news(before: &Roster, after: &Roster) -> Vec<String> {
    let (was, is) = (of(before), of(after));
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
