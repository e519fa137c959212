//! A node's side: which generation it fetches, when it runs that, and what it reports.
//!
//! When a generation fails, [`node_rollback`] decides.

use std::collections::{BTreeMap, BTreeSet};

use evenkeel_api::{
    assets::{AssetSet, Binary, Source},
    diagnosis::Diagnosis,
    membership::Role,
    node_state::{
        NodeState,
        generations::{Generation, Proposal},
    },
    rollout::{
        messages::{Assignment, AssignmentRequest},
        progress::{Effect, Failure, Ready, RolloutReport, Stage, Turn},
    },
    status::Progress,
};
use evenkeel_config::{Component, Config, Node, Problem, Sha256, Version};
use evenkeel_pki::CertificateAuthority;

use super::{assignment::Documents, diff, equivalence, generation, node_rollback, ranges, refusals, registration};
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

/// Whether `up` with this file needs a rollout: it is an upgrade, adds an address range, or changes more than the
/// node that it runs on.
pub fn needs_rollout(node: &NodeState, file: &Config, source: Option<Source>) -> bool {
    let now = &node.generations.desired;
    let proposal = Proposal { config: file.clone(), document: None, origins: Default::default(), source };
    let next = generation::next_generation(node, proposal);

    let asks_for_other_version = match (file.cluster.kubernetes.version, &now.assets) {
        (Some(asked), Some(running)) => {
            Some(asked) != now.config.cluster.kubernetes.version && !asked.matches(running.kubernetes)
        }
        _ => false,
    };
    let own_binaries = |config: &Config| {
        Vec::from_iter(config.cluster.assets.binaries.iter().map(|(name, own)| (*name, own.sha256, own.version)))
    };
    let is_upgrade = asks_for_other_version
        || own_binaries(&next.config) != own_binaries(&now.config)
        || next.request.extras != now.request.extras;

    let is_of_other_node = |document: &&Node| document.name.as_ref().is_some_and(|name| *name != node.identity.name);
    let affects_others = next.config.cluster != now.config.cluster
        || next.request != now.request
        || file.nodes.iter().filter(is_of_other_node).any(|document| !now.config.nodes.contains(document));
    let adds_range = ranges::adds_any(&now.config.cluster.network, &next.config.cluster.network);
    node.serves()
        && node.generations.last_good.is_some()
        && (is_upgrade || adds_range || (affects_others && !node.cluster.is_alone()))
}

/// The generation that the node must fetch, if it does not run the goal.
pub fn missing_generation(node: &NodeState) -> Option<AssignmentRequest> {
    let goal = node.cluster.goal()?;
    let generations = &node.generations;
    let since = generations.baseline()?.number;
    let follows = goal.is_rolling || generations.desired.is_followed || !node.cluster.is_alone();
    let has_failed = generations.following.failure.as_ref().is_some_and(|failure| failure.counts(goal));
    let is_behind = goal.generation > 0 && generations.running() != Some(goal.generation);
    if node.cluster.is_member() && follows && is_behind && !has_failed {
        Some(AssignmentRequest { generation: goal.generation, since })
    } else {
        None
    }
}

/// `assignment` is absent when the node returns to its [`node_rollback::rollback_target`].
pub fn candidate(node: &NodeState, assignment: Option<&Assignment>) -> Result<Candidate, Diagnosis> {
    let now = node.generations.last_good.as_ref().unwrap_or(&node.generations.desired);
    let generation = match assignment {
        Some(assignment) => generation_of(node, assignment),
        None => node_rollback::rollback_target(node).unwrap_or(now).clone(),
    };
    let refuse = |problems: Vec<Problem>| Diagnosis {
        details: problems.into_iter().map(|problem| problem.located(&generation.origins).to_string()).collect(),
        ..Diagnosis::new("the config does not fit this node")
    };
    let old = Side::of(now);
    let new = Side::of(&generation);
    let mut problems = refusals::on_node(old, new, &node.identity, node.role);
    let moves = moves(node, old, new);
    if moves && assignment.is_some() {
        problems.extend(refusals::of_move(node, new));
    }
    if !problems.is_empty() {
        return Err(refuse(problems));
    }
    let restarts = diff::restarted(old, new, &node.identity, node.role).map_err(refuse)?;
    let moves_controller = moves && node.role == Role::Controller;
    let kubelets = (kubelet_version(now), kubelet_version(&generation));
    let effect = Effect {
        restarts_etcd: moves_controller || restarts.iter().any(|component| component.is_etcd()),
        restarts_api: moves_controller || restarts.contains(&Component::KubeApiserver) || now.keys != generation.keys,
        needs_drain: matches!(kubelets, (Some(was), Some(is)) if !was.same_minor(is)),
    };
    let trust = assignment.map_or_else(|| node.trust.clone(), |assignment| assignment.trust.clone());
    // A worker's config has no CAs, so a changed one shows only here.
    let has_new_trust = node.role == Role::Worker && trust != node.trust;
    let differs = has_new_trust || !equivalence::same_on_node(now, &generation);
    let mut binaries = Vec::from_iter(generation.assets.clone());
    if let Some(Assignment { steps, further, .. }) = assignment {
        binaries.extend(steps.iter().chain([further]).cloned());
    }
    Ok(Candidate { effect: if differs { Some(effect) } else { None }, binaries, trust, generation })
}

/// Whether the new document names another address or interface than the node has.
fn moves(node: &NodeState, old: Side, new: Side) -> bool {
    let Some(document) = new.node() else { return false };
    let before = old.node().cloned().unwrap_or_default();
    match document.address {
        Some(address) => Some(address) != before.address && address != node.identity.address,
        None => document.interface.is_some() && ![&before.interface, &node.interface].contains(&&document.interface),
    }
}

fn generation_of(node: &NodeState, assignment: &Assignment) -> Generation {
    let Assignment {
        generation: number,
        config,
        mut document,
        origins,
        request,
        assets,
        keys,
        further: _,
        steps: _,
        trust: _,
    } = assignment.clone();
    let desired = &node.generations.desired;
    let base = node.generations.baseline().unwrap_or(desired);
    let mut documents = Documents { config, origins };
    // The node keeps the document that it has. Among other nodes' documents, its own is known by its name.
    if document.is_none() && (base.node().is_some() || !documents.config.nodes.is_empty()) {
        let own = Node { name: Some(node.identity.name.clone()), ..base.node().cloned().unwrap_or_default() };
        document = Some(documents.push(own, &base.origins, base.document));
    }
    Generation {
        epoch: desired.epoch,
        number,
        serial: desired.serial,
        is_followed: true,
        keys,
        config: documents.config,
        document,
        origins: documents.origins,
        request,
        assets: Some(assets),
    }
}

/// The turn in which the node is to start running the goal now.
pub fn turn_to_take(node: &NodeState) -> Option<Turn> {
    let view = node.cluster.membership_view.as_ref()?;
    let missing = missing_generation(node)?;
    let turn = view.me.rollout_progress.turn?;
    let unconfirmed = node.generations.following.unconfirmed;
    let is_changing =
        unconfirmed.is_some_and(|change| change.is_irreversible || change.turn.generation == missing.generation);
    if turn.stage == Stage::Changing && !turn.is_void(view.goal) && !is_changing { Some(turn) } else { None }
}

/// Takes the turn. A generation that changes nothing on this node is confirmed at once.
pub fn follow(node: &mut NodeState, candidate: &Candidate, turn: Turn) {
    let generations = &mut node.generations;
    let changes_nothing = candidate.effect.is_none() && !generations.is_unconfirmed();
    let serial = if changes_nothing { generations.desired.serial } else { generations.next_serial() };
    let next = Generation { epoch: generations.desired.epoch, serial, ..candidate.generation.clone() };
    generations.begin_turn(next, turn);
    node.trust = candidate.trust.clone();
    if changes_nothing {
        confirm(node, node.generations.desired.clone());
    }
}

/// Makes a generation that has passed verification the one to roll back to.
pub fn confirm(node: &mut NodeState, generation: Generation) {
    let ends_turn = node.generations.confirm(generation.clone());
    if ends_turn {
        node.etcd.record_versions(&generation);
    }
    node_rollback::drop_obsolete(node);
}

/// Records that the one-way binary has answered, so that its data may have changed for good.
pub fn pass_point_of_no_return(node: &mut NodeState) {
    node.generations.mark_irreversible();
    node.etcd.record_versions(&node.generations.desired);
}

/// `readiness` is that of the missing generation. `is_at_rest` says that no restart is left from the last change, and
/// `is_verified` that the node works with all that it has stored.
pub fn report(
    node: &NodeState,
    readiness: &Progress<Candidate>,
    is_at_rest: bool,
    is_verified: bool,
    renews: bool,
) -> Option<RolloutReport> {
    let view = node.cluster.membership_view.as_ref()?;
    let good = node.generations.last_good.as_ref()?;
    let goal = view.goal;
    let missing = missing_generation(node).map(|request| request.generation);
    let failure = match readiness {
        Progress::Failed(diagnosis) if missing.is_some() => {
            Some(Failure { generation: goal.generation, attempt: goal.attempt, diagnosis: diagnosis.clone() })
        }
        _ => node.generations.following.failure.clone().filter(|failure| failure.counts(goal)),
    };
    let candidate = readiness.done().filter(|candidate| missing == Some(candidate.generation.number));
    let is_finished = |turn: Turn| {
        let has_outcome = if turn.registers_again {
            failure.is_some() || registration::has_passed(node, is_verified)
        } else {
            missing.is_none() || failure.is_some() || turn.is_void(goal)
        };
        turn.stage == Stage::Changing && has_outcome && node.generations.following.unconfirmed.is_none() && is_at_rest
    };
    let through = match view.me.rollout_progress.turn {
        Some(turn) if is_finished(turn) => Some(turn.id),
        _ => view.me.rollout_progress.report.through,
    };
    Some(RolloutReport {
        running: node.generations.running(),
        kubelet: kubelet_version(good),
        ready: candidate.map(|candidate| Ready { generation: goal.generation, effect: candidate.effect }),
        through,
        renews: renews && !node.cluster.is_alone(),
        failure,
        is_dual_stack: good.config.cluster.network.secondary_family().is_some(),
    })
}

fn kubelet_version(generation: &Generation) -> Option<Version> {
    generation.assets.as_ref()?.version_of(Binary::Kubelet)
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
