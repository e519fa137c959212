//! Starts a rollout, and takes the operator's orders for one that is under way.

use evenkeel_api::{
    assets::AssetSet,
    diagnosis::Diagnosis,
    membership::{Membership, Role},
    node_api::{Code, Refusal},
    record::generations::{Made, Spec},
    rollout::{
        self, Backup, Rollout, State,
        messages::{RolloutCommand, RolloutRequest},
    },
};
use evenkeel_config::{Component, Config};
use evenkeel_pki::{Keyring, SymmetricKey};

use super::{advance, phases, skew};

fn conflict(message: impl Into<String>, hint: impl Into<String>) -> Refusal {
    Code::Conflict.because(message).hint(hint)
}

/// Whether the order asks for what the latest rollout, which leads to `destination`, is already doing.
pub fn is_under_way(membership: &Membership, order: &RolloutRequest, destination: &Spec) -> bool {
    let Some(latest) = &membership.changes.rollout else { return false };
    let is_alike = match &order.target {
        Some(target) => (&target.config, Some(&target.assets)) == (&destination.config, destination.assets.as_ref()),
        None => true,
    };
    let is_rotation = latest.phases.iter().any(|phase| phase.part == rollout::Part::UseKey);
    latest.id == order.id || (latest.state == State::Running && is_alike && is_rotation == order.target.is_none())
}

/// Enters the rollout in the membership, and gives its last generation, which must be stored with that.
///
/// `base` has the keys that are in use. `new_key` is taken if the order is for a rotation.
pub fn begin(
    membership: &mut Membership,
    order: &RolloutRequest,
    base: &Spec,
    new_key: SymmetricKey,
    made: Made,
) -> Result<Spec, Refusal> {
    let first = membership.goal().newest + 1;
    let target = |number| match &order.target {
        Some(target) => target.after(base, number),
        None => Spec { keys: Some(Keyring::of(new_key.clone())), replaced: Vec::new(), ..base.clone() },
    };
    let phases = phases::between(base, &target(first), first, membership.halted_part());
    is_free(membership, order, phases.iter().any(|phase| phase.part.needs_every_controller()))?;
    match &order.target {
        Some(target) => within_skew(membership, base, &target.assets)?,
        None => has_our_keys(&base.config)?,
    }
    let newest = phases.last().map_or(first, |phase| phase.generation);
    let spec = Spec { made: Some(made), ..target(newest) };
    membership.generation = membership.basis();
    (membership.changes.newest, membership.changes.attempt) = (newest, membership.changes.attempt + 1);
    membership.changes.rollout = Some(Rollout {
        id: order.id.clone(),
        from: order.from,
        is_laid_out: phases.len() == 1,
        phases,
        phase: 0,
        state: State::Running,
        is_paused: false,
        backup: if spec.assets == base.assets { Backup::Needless } else { Backup::Due },
        is_rewritten: false,
        is_proven_on_controller: false,
        is_proven_on_worker: false,
        options: order.options,
        failure: None,
        waiting: None,
    });
    Ok(spec)
}

fn is_free(membership: &Membership, order: &RolloutRequest, needs_every_controller: bool) -> Result<(), Refusal> {
    if let Some(rollout) = membership.rollout().filter(|rollout| rollout.state != State::Halted) {
        let message = format!("the rollout of generation {} is under way", rollout.target());
        return Err(conflict(message, "`evenkeel rollout status` shows it; let it end, or abort it"));
    }
    if order.from != membership.basis() {
        let message = format!("the cluster has moved to generation {} meanwhile", membership.basis());
        return Err(conflict(message, "run the command again"));
    }
    if let Some(joiner) = membership.members.values().find(|member| member.phase.is_joining()) {
        let name = &joiner.identity.name;
        return Err(conflict(format!("{name} is joining"), format!("wait, or run `evenkeel node remove {name}`")));
    }
    // One that is still ahead, after a rollback, would make the point of no return come early.
    let controllers = membership.members.values().filter(|it| it.role == Role::Controller && it.phase.serves());
    let mut astray = controllers.filter(|controller| !controller.rollout_progress.is_at(membership.goal()));
    let can_be_replaced = membership.rollout().is_some() && order.target.is_some();
    match astray.next().filter(|_| needs_every_controller && !can_be_replaced) {
        Some(controller) => Err(conflict(
            format!("the controller {} does not run generation {} yet", controller.identity.name, membership.basis()),
            "this change needs every controller; `evenkeel rollout status` says what that one waits for",
        )),
        None => Ok(()),
    }
}

fn within_skew(membership: &Membership, base: &Spec, new: &AssetSet) -> Result<(), Refusal> {
    let kubelets =
        membership.members.values().filter_map(|it| Some((&*it.identity.name, it.rollout_progress.report.kubelet?)));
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
pub fn steer(membership: &mut Membership, steering: RolloutCommand) -> Result<(), Refusal> {
    let goal = membership.goal();
    let is_crossing =
        membership.members.values().any(|member| member.rollout_progress.turn.is_some_and(|it| it.one_way.is_some()));
    let is_irreversible = advance::is_irreversible(membership);
    let has_failures = membership.members.values().any(|member| member.rollout_progress.failure(goal).is_some());
    match (steering, membership.rollout_mut()) {
        (RolloutCommand::Pause, Some(rollout)) => rollout.is_paused = true,
        (RolloutCommand::Resume, Some(rollout)) if rollout.state == State::Halted => {
            rollout.state = State::Running;
            rollout.failure = None;
            rollout.is_paused = false;
            membership.changes.attempt += 1;
        }
        (RolloutCommand::Resume, Some(rollout)) => rollout.is_paused = false,
        // A node that could not catch up tries again.
        (RolloutCommand::Resume, None) if has_failures => membership.changes.attempt += 1,
        (RolloutCommand::Abort, Some(rollout)) if rollout.state == State::Returning => rollout.is_paused = false,
        (RolloutCommand::Abort, Some(_)) if is_irreversible || is_crossing => {
            let tense = if is_irreversible { "has passed" } else { "is passing" };
            return Err(conflict(format!("this phase {tense} its point of no return"), advance::WAY_OUT));
        }
        (RolloutCommand::Abort, Some(_)) => advance::turn_back(membership, Diagnosis::new("the operator aborted it")),
        (_, None) => return Err(conflict("no rollout is under way", "`evenkeel rollout status` shows the last one")),
    }
    Ok(())
}
