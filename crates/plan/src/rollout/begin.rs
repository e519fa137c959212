//! Starts a rollout, and takes the operator's orders for one that is under way.

use std::collections::BTreeSet;

use evenkeel_config::{Component, Config, Node, Origins};
use evenkeel_pki::{Keyring, SymmetricKey};
use serde::{Deserialize, Serialize};

use super::{Backup, Manner, Rollout, State, advance, legs, skew};
use crate::{
    assets::{AssetRequest, AssetSet},
    diagnose::Diagnosis,
    node_api::{Code, Refusal},
    record::generations::{Made, Spec},
    roster::{Role, Roster},
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Order {
    /// Random. An order that is repeated with the same one starts nothing.
    pub id: String,
    /// The generation that the change was worked out against.
    pub from: u64,
    /// Absent: the key that encrypts Secrets is rotated.
    pub target: Option<Box<Target>>,
    pub manner: Manner,
    /// The command, for the list of generations.
    pub command: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Target {
    pub config: Config,
    pub origins: Origins,
    pub request: AssetRequest,
    pub assets: AssetSet,
    /// The nodes whose documents it replaces, by name.
    pub given: BTreeSet<String>,
    /// The documents that those nodes run until then.
    #[serde(default)]
    pub replaced: Vec<Node>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Steering {
    Pause,
    Resume,
    Abort,
}

impl Target {
    /// Its generation, should that get this number.
    pub fn after(&self, base: &Spec, number: u64) -> Spec {
        let Self { config, origins, request, assets, given, replaced } = self.clone();
        let given = base.given.clone().into_iter().chain(given.into_iter().map(|name| (name, number))).collect();
        Spec { config, origins, request, assets: Some(assets), given, replaced, ..base.clone() }
    }
}

fn conflict(message: impl Into<String>, hint: impl Into<String>) -> Refusal {
    Code::Conflict.because(message).hint(hint)
}

/// Whether the order asks for what the latest rollout, which leads to `destination`, is already doing.
pub fn is_under_way(roster: &Roster, order: &Order, destination: &Spec) -> bool {
    let Some(latest) = &roster.changes.rollout else { return false };
    let is_alike = match &order.target {
        Some(target) => (&target.config, Some(&target.assets)) == (&destination.config, destination.assets.as_ref()),
        None => true,
    };
    let is_rotation = latest.legs.iter().any(|leg| leg.part == legs::Part::UseKey);
    latest.id == order.id || (latest.state == State::Running && is_alike && is_rotation == order.target.is_none())
}

/// Enters the rollout in the roster, and gives its last generation, which must be stored with that.
///
/// `base` has the keys that are in use. `new_key` is taken if the order is for a rotation.
pub fn begin(
    roster: &mut Roster,
    order: &Order,
    base: &Spec,
    new_key: SymmetricKey,
    made: Made,
) -> Result<Spec, Refusal> {
    let first = roster.goal().newest + 1;
    let target = |number| match &order.target {
        Some(target) => target.after(base, number),
        None => Spec { keys: Some(Keyring::of(new_key.clone())), replaced: Vec::new(), ..base.clone() },
    };
    let legs = legs::between(base, &target(first), first, roster.halted_part());
    is_free(roster, order, legs.iter().any(|leg| leg.part.needs_every_controller()))?;
    match &order.target {
        Some(target) => within_skew(roster, base, &target.assets)?,
        None => has_our_keys(&base.config)?,
    }
    let newest = legs.last().map_or(first, |leg| leg.generation);
    let spec = Spec { made: Some(made), ..target(newest) };
    roster.generation = roster.basis();
    (roster.changes.newest, roster.changes.attempt) = (newest, roster.changes.attempt + 1);
    roster.changes.rollout = Some(Rollout {
        id: order.id.clone(),
        from: order.from,
        is_laid_out: legs.len() == 1,
        legs,
        leg: 0,
        state: State::Running,
        is_paused: false,
        backup: if spec.assets == base.assets { Backup::Needless } else { Backup::Due },
        is_rewritten: false,
        is_proven_on_controller: false,
        is_proven_on_worker: false,
        manner: order.manner,
        failure: None,
        waiting: None,
    });
    Ok(spec)
}

fn is_free(roster: &Roster, order: &Order, needs_every_controller: bool) -> Result<(), Refusal> {
    if let Some(rollout) = roster.rollout().filter(|rollout| rollout.state != State::Halted) {
        let message = format!("the rollout of generation {} is under way", rollout.target());
        return Err(conflict(message, "`evenkeel rollout status` shows it; let it end, or abort it"));
    }
    if order.from != roster.basis() {
        let message = format!("the cluster has moved to generation {} meanwhile", roster.basis());
        return Err(conflict(message, "run the command again"));
    }
    if let Some(joiner) = roster.members.values().find(|member| member.phase.is_joining()) {
        let name = &joiner.identity.name;
        return Err(conflict(format!("{name} is joining"), format!("wait, or run `evenkeel node remove {name}`")));
    }
    // One that is still ahead, after a rollback, would make the point of no return come early.
    let controllers = roster.members.values().filter(|it| it.role == Role::Controller && it.phase.serves());
    let mut astray = controllers.filter(|controller| !controller.course.is_at(roster.goal()));
    let can_be_replaced = roster.rollout().is_some() && order.target.is_some();
    match astray.next().filter(|_| needs_every_controller && !can_be_replaced) {
        Some(controller) => Err(conflict(
            format!("the controller {} does not run generation {} yet", controller.identity.name, roster.basis()),
            "this change needs every controller; `evenkeel rollout status` says what that one waits for",
        )),
        None => Ok(()),
    }
}

fn within_skew(roster: &Roster, base: &Spec, new: &AssetSet) -> Result<(), Refusal> {
    let kubelets = roster.members.values().filter_map(|it| Some((&*it.identity.name, it.course.report.kubelet?)));
    let old = base.assets.as_ref().filter(|old| *old != new);
    let refusal = old.and_then(|old| skew::refusals(old, new, kubelets).into_iter().next());
    refusal.map_or(Ok(()), |diagnosis| Err(Refusal { code: Code::Conflict, diagnosis }))
}

fn has_our_keys(config: &Config) -> Result<(), Refusal> {
    const FLAG: &str = "encryption-provider-config";
    let layers = config.nodes.iter().map(|node| &node.components).chain([&config.cluster.components]);
    let mut keys = layers.filter_map(|components| components.get(&Component::KubeApiserver));
    if keys.any(|own| own.args.keys().chain(own.config.keys()).any(|key| key.trim_start_matches('-') == FLAG)) {
        return Err(conflict(format!("the config sets --{FLAG}, so the keys are yours"), "rotate them in that file"));
    }
    Ok(())
}

/// An order that is repeated changes nothing more.
pub fn steer(roster: &mut Roster, steering: Steering) -> Result<(), Refusal> {
    let goal = roster.goal();
    let is_crossing = roster.members.values().any(|member| member.course.turn.is_some_and(|it| it.one_way.is_some()));
    let is_crossed = advance::is_crossed(roster);
    let has_failures = roster.members.values().any(|member| member.course.failure(goal).is_some());
    match (steering, roster.rollout_mut()) {
        (Steering::Pause, Some(rollout)) => rollout.is_paused = true,
        (Steering::Resume, Some(rollout)) if rollout.state == State::Halted => {
            (rollout.state, rollout.failure, rollout.is_paused) = (State::Running, None, false);
            roster.changes.attempt += 1;
        }
        (Steering::Resume, Some(rollout)) => rollout.is_paused = false,
        // A node that could not catch up tries again.
        (Steering::Resume, None) if has_failures => roster.changes.attempt += 1,
        (Steering::Abort, Some(rollout)) if rollout.state == State::Returning => rollout.is_paused = false,
        (Steering::Abort, Some(_)) if is_crossed || is_crossing => {
            let tense = if is_crossed { "has passed" } else { "is passing" };
            return Err(conflict(format!("this phase {tense} its point of no return"), advance::WAY_OUT));
        }
        (Steering::Abort, Some(_)) => advance::turn_back(roster, Diagnosis::new("the operator aborted it")),
        (_, None) => return Err(conflict("no rollout is under way", "`evenkeel rollout status` shows the last one")),
    }
    Ok(())
}
