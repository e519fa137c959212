//! A node's side: which generation it fetches, when it tries that, and what it reports.

use std::collections::{BTreeMap, BTreeSet};

use evenkeel_api::{
    assets::{AssetSet, Binary, Source},
    diagnosis::Diagnosis,
    membership::Role,
    node_state::{
        NodeState,
        cluster_view::JoinState,
        generations::{Generation, Proposal, Rejection, UnconfirmedChange},
        local_etcd::DataVersions,
    },
    rollout::{
        messages::{Assignment, AssignmentRequest},
        progress::{Effect, Failure, Ready, RolloutReport, Stage, Turn},
    },
    status::Progress,
};
use evenkeel_config::{Cluster, Config, Node, Sha256};
use evenkeel_pki::CertificateAuthority;

use super::{assignment::Documents, diff, generation, refusals};
use crate::components::render::preview::Side;

/// The goal, as this node would run it.
#[derive(Clone, Debug, PartialEq)]
pub struct Candidate {
    pub generation: Generation,
    /// The binaries to have in the store before it counts as ready.
    pub binaries: Vec<AssetSet>,
    pub trust: BTreeMap<CertificateAuthority, String>,
    /// Absent: nothing differs.
    pub effect: Option<Effect>,
}

/// Whether `up` with this file asks more of a controller than a change to itself that it can take back by itself.
pub fn needs_rollout(node: &NodeState, file: &Config, source: Option<Source>) -> bool {
    let now = &node.generations.desired;
    let is_anothers = |document: &&Node| document.name.iter().any(|it| *it != node.identity.name);
    let asked = file.cluster.kubernetes.version.filter(|it| Some(*it) != now.config.cluster.kubernetes.version);
    let own_binaries = |config: &Config| {
        Vec::from_iter(config.cluster.assets.binaries.iter().map(|(name, download)| (*name, download.sha256)))
    };
    let proposal = Proposal { config: file.clone(), document: None, origins: Default::default(), source };
    let next = generation::next_generation(node, proposal);
    let is_upgrade = asked.zip(now.assets.as_ref()).is_some_and(|(asked, running)| asked != running.kubernetes)
        || own_binaries(&next.config) != own_binaries(&now.config)
        || next.request.extras != now.request.extras;
    let is_shared = (&next.config.cluster, &next.request) != (&now.config.cluster, &now.request)
        || file.nodes.iter().filter(is_anothers).any(|document| !now.config.nodes.contains(document));
    node.serves() && node.generations.last_good.is_some() && (is_upgrade || (is_shared && !node.cluster.is_alone()))
}

/// The generation that it lacks, if it lacks one.
pub fn missing_generation(node: &NodeState) -> Option<AssignmentRequest> {
    let goal = node.cluster.goal()?;
    let base = node.generations.following.before.as_ref().or(node.generations.last_good.as_ref())?;
    let follows = goal.is_rolling || node.generations.desired.is_followed || !node.cluster.is_alone();
    let has_failed = node.generations.following.failure.as_ref().is_some_and(|failure| failure.counts(goal));
    let lacks = goal.generation > 0 && node.generations.running() != Some(goal.generation);
    (node.cluster.join_state == JoinState::Member && follows && lacks && !has_failed)
        .then_some(AssignmentRequest { generation: goal.generation, since: base.number })
}

/// The way back needs no controller's word, and brings the node's own document back too.
pub fn rollback_target(node: &NodeState) -> Option<&Generation> {
    node.generations
        .following
        .before
        .as_ref()
        .filter(|before| missing_generation(node).is_some_and(|ask| ask.generation == before.number))
}

/// `assignment` is absent for the way back.
pub fn candidate(node: &NodeState, assignment: Option<&Assignment>) -> Result<Candidate, Diagnosis> {
    let now = node.generations.last_good.as_ref().unwrap_or(&node.generations.desired);
    let generation = match assignment {
        Some(assignment) => generation_of(node, assignment),
        None => rollback_target(node).unwrap_or(now).clone(),
    };
    let refuse = |problems: Vec<evenkeel_config::Problem>| Diagnosis {
        details: problems.into_iter().map(|problem| problem.located(&generation.origins).to_string()).collect(),
        ..Diagnosis::new("the config does not fit this node")
    };
    let old = Side::of(now);
    let new = Side::of(&generation);
    let mut problems = refusals::on_node(old, new, &node.identity, node.role);
    problems.extend(refusals::refuse_interface(node, old, new).filter(|_| assignment.is_some()));
    if !problems.is_empty() {
        return Err(refuse(problems));
    }
    let restarts = diff::restarted(old, new, &node.identity, node.role).map_err(refuse)?;
    let kubelet = |generation: &Generation| generation.assets.as_ref()?.version_of(Binary::Kubelet);
    let effect = Effect {
        restarts_etcd: restarts.iter().any(|component| component.is_etcd()),
        restarts_api: restarts.contains(&evenkeel_config::Component::KubeApiserver) || now.keys != generation.keys,
        needs_drain: kubelet(now).zip(kubelet(&generation)).is_some_and(|(was, is)| !was.same_minor(is)),
    };
    let trust = assignment.map_or_else(|| node.trust.clone(), |assignment| assignment.trust.clone());
    // A worker's config names no CA.
    let has_new_trust = node.role == Role::Worker && trust != node.trust;
    Ok(Candidate {
        effect: (!runs_alike(now, &generation) || has_new_trust).then_some(effect),
        binaries: generation.assets.iter().chain(assignment.map(|it| &it.further)).cloned().collect(),
        trust,
        generation,
    })
}

fn generation_of(node: &NodeState, assignment: &Assignment) -> Generation {
    let Assignment { generation: number, config, document, origins, request, assets, keys, .. } = assignment.clone();
    let base = node
        .generations
        .following
        .before
        .as_ref()
        .or(node.generations.last_good.as_ref())
        .unwrap_or(&node.generations.desired);
    let mut documents = Documents { config, origins };
    // Among other nodes' documents, its own is known by its name.
    let document = document.or_else(|| {
        let own = Node { name: Some(node.identity.name.clone()), ..base.node().cloned().unwrap_or_default() };
        let is_needed = base.node().is_some() || !documents.config.nodes.is_empty();
        is_needed.then(|| documents.push(own, &base.origins, base.document))
    });
    let Documents { config, origins } = documents;
    let assets = Some(assets);
    Generation {
        number,
        config,
        document,
        origins,
        request,
        assets,
        keys,
        is_followed: true,
        ..node.generations.desired.clone()
    }
}

/// The turn in which it is to try the goal now.
pub fn turn_to_take(node: &NodeState) -> Option<Turn> {
    let membership_view = node.cluster.membership_view.as_ref()?;
    let ask = missing_generation(node)?;
    let turn = membership_view
        .me
        .rollout_progress
        .turn
        .filter(|turn| turn.stage == Stage::Changing && !turn.is_void(membership_view.goal))?;
    let is_trying = node
        .generations
        .following
        .unconfirmed
        .is_some_and(|it| it.is_irreversible || it.turn.generation == ask.generation);
    (!is_trying).then_some(turn)
}

pub fn follow(node: &mut NodeState, candidate: &Candidate, turn: Turn) {
    let is_the_same = candidate.effect.is_none() && !node.generations.is_unconfirmed();
    let serial = if is_the_same { node.generations.desired.serial } else { node.generations.next_serial() };
    node.generations.following.before = node.generations.following.before.take().or(node.generations.last_good.clone());
    node.generations.desired =
        Generation { epoch: node.generations.desired.epoch, serial, ..candidate.generation.clone() };
    node.trust = candidate.trust.clone();
    node.generations.rejected = None;
    node.generations.following.last_serial = serial.max(node.generations.following.last_serial);
    node.generations.following.failure = None;
    node.generations.following.unconfirmed = Some(UnconfirmedChange { turn, is_irreversible: false });
    node.generations.following.agent_starts = 0;
    if is_the_same {
        confirm(node, node.generations.desired.clone());
    }
}

/// Takes a generation that has passed verification as the one to go back to.
pub fn confirm(node: &mut NodeState, generation: Generation) {
    if generation.serial == node.generations.desired.serial && node.generations.following.unconfirmed.take().is_some() {
        node.etcd.bootstrapped = generation.assets.as_ref().and_then(DataVersions::of).or(node.etcd.bootstrapped);
        node.generations.following.is_unsure = false;
        node.generations.following.agent_starts = 0;
    }
    node.generations.last_good = Some(generation);
    drop_obsolete(node);
}

/// Notes that the one-way binary has answered, so that its data may have changed for good.
pub fn pass_point_of_no_return(node: &mut NodeState) {
    node.generations.following.unconfirmed.iter_mut().for_each(|unconfirmed| unconfirmed.is_irreversible = true);
    node.etcd.bootstrapped =
        node.generations.desired.assets.as_ref().and_then(DataVersions::of).or(node.etcd.bootstrapped);
}

/// Lets go of what the cluster's goal has made pointless.
pub(crate) fn drop_obsolete(node: &mut NodeState) {
    let Some(goal) = node.cluster.goal() else { return };
    if node
        .generations
        .following
        .unconfirmed
        .is_some_and(|unconfirmed| unconfirmed.turn.is_void(goal) && !unconfirmed.is_irreversible)
    {
        node.generations.withdraw();
    }
    let is_back = node.generations.following.before.as_ref().map(|before| before.number) == node.generations.running();
    if node.generations.following.unconfirmed.is_none() && (is_back || node.generations.running() == Some(goal.settled))
    {
        node.generations.following.before = None;
    }
}

/// `readiness` is that of the lacking generation. `is_at_rest` says that no restart is left from its last change.
pub fn report(
    node: &NodeState,
    readiness: &Progress<Candidate>,
    is_at_rest: bool,
    renews: bool,
) -> Option<RolloutReport> {
    let membership_view = node.cluster.membership_view.as_ref()?;
    let good = node.generations.last_good.as_ref()?;
    let goal = membership_view.goal;
    let lacking = missing_generation(node);
    let failure = match readiness {
        Progress::Failed(diagnosis) if lacking.is_some() => {
            Some(Failure { generation: goal.generation, attempt: goal.attempt, diagnosis: diagnosis.clone() })
        }
        _ => node.generations.following.failure.clone().filter(|failure| failure.counts(goal)),
    };
    let candidate = readiness.done().filter(|it| lacking.is_some_and(|ask| ask.generation == it.generation.number));
    let is_through = |turn: &Turn| {
        let has_outcome = lacking.is_none() || failure.is_some() || turn.is_void(goal);
        turn.stage == Stage::Changing && has_outcome && node.generations.following.unconfirmed.is_none() && is_at_rest
    };
    Some(RolloutReport {
        running: node.generations.running(),
        kubelet: good.assets.as_ref().and_then(|set| set.version_of(Binary::Kubelet)),
        ready: candidate.map(|candidate| Ready { generation: goal.generation, effect: candidate.effect }),
        through: membership_view.me.rollout_progress.turn.filter(is_through).map(|turn| turn.id).or(membership_view
            .me
            .rollout_progress
            .report
            .through),
        renews: renews && !node.cluster.is_alone(),
        failure,
    })
}

/// The binaries in the store that nothing needs. While anything can still be rolled back there are none.
pub fn unused_binaries(node: &NodeState) -> BTreeSet<Sha256> {
    let is_settled =
        !node.cluster.is_rolling() && node.generations.following.before.is_none() && missing_generation(node).is_none();
    match &node.generations.desired.assets {
        Some(set) if is_settled && node.generations.last_good.as_ref() == Some(&node.generations.desired) => {
            &node.generations.following.binaries - &set.digests().collect()
        }
        _ => BTreeSet::new(),
    }
}

/// Add-ons, other nodes' documents, and where lines were written, make no difference to a node.
fn runs_alike(one: &Generation, other: &Generation) -> bool {
    let own = |generation: &Generation| Node { name: None, ..generation.node().cloned().unwrap_or_default() };
    let shared = |generation: &Generation| Cluster { addons: BTreeMap::new(), ..generation.config.cluster.clone() };
    (shared(one), own(one), &one.assets, &one.keys) == (shared(other), own(other), &other.assets, &other.keys)
}

/// Ends the trial of `serial` as failed, and says whether that was on trial. The node goes back to the last good
/// generation, unless it has passed a point of no return.
pub fn roll_back(node: &mut NodeState, serial: u64, mut diagnosis: Diagnosis) -> bool {
    let Some(good) = node
        .generations
        .last_good
        .clone()
        .filter(|_| node.generations.is_unconfirmed() && node.generations.desired.serial == serial)
    else {
        return false;
    };
    if let Some(unconfirmed) = node.generations.following.unconfirmed.take() {
        let generation = unconfirmed.turn.generation;
        let attempt = unconfirmed.turn.attempt;
        node.generations.following.failure = Some(Failure { generation, attempt, diagnosis: diagnosis.clone() });
        if unconfirmed.is_irreversible {
            node.generations.last_good = Some(node.generations.desired.clone());
            return true;
        }
    }
    diagnosis.details.push(format!("the change was rolled back: the node returns to generation {}", good.number));
    node.generations.rejected = Some(Rejection { number: node.generations.desired.number, serial, diagnosis });
    node.generations.remember_secrets_beyond(&good.config);
    node.generations.desired = good;
    drop_obsolete(node);
    true
}
