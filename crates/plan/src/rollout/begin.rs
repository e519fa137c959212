//! Starts a rollout, and takes the operator's commands for one that is under way.

use evenkeel_api::{
    membership::{Membership, Role},
    node_api::{Code, Refusal},
    record::generations::{Made, Spec},
    rollout::{
        self, Backup, Rollout, RolloutPhase, State,
        messages::{RolloutCommand, RolloutRequest, Target},
    },
};
use evenkeel_config::{Component, Config};
use evenkeel_pki::{Keyring, SymmetricKey};

use super::{cluster_rollback, phases, ranges, skew, steps};

fn conflict(message: impl Into<String>, hint: impl Into<String>) -> Refusal {
    Code::Conflict.because(message).hint(hint)
}

/// Whether the request asks for what the latest rollout, which leads to `destination`, is already doing.
pub fn is_under_way(membership: &Membership, request: &RolloutRequest, destination: &Spec) -> bool {
    let Some(latest) = &membership.changes.rollout else { return false };
    let is_alike = match &request.target {
        Some(target) => (&target.config, Some(&target.assets)) == (&destination.config, destination.assets.as_ref()),
        None => true,
    };
    let is_rotation = latest.phases.iter().any(|phase| phase.part == rollout::Part::UseKey);
    latest.id == request.id || (latest.state == State::Running && is_alike && is_rotation == request.target.is_none())
}

/// Enters the rollout in the membership, and returns its last generation, to be stored in the same transaction.
///
/// `base` has the keys that are in use. `new_key` is taken if the request is for a rotation.
pub fn begin(
    membership: &mut Membership,
    request: &RolloutRequest,
    base: &Spec,
    new_key: SymmetricKey,
    made: Made,
) -> Result<Spec, Refusal> {
    let first = membership.goal().newest + 1;
    let target = |number| match &request.target {
        Some(target) => target.after(base, number),
        None => {
            Spec { keys: Some(Keyring::of(new_key.clone())), replaced: Vec::new(), steps: Vec::new(), ..base.clone() }
        }
    };
    let phases = phases::between(base, &target(first), first, membership.halted_part());
    check_can_begin(membership, request, phases.iter().any(|phase| phase.part.needs_every_controller()))?;
    match &request.target {
        Some(target) => check_versions(membership, base, target, &phases)?,
        None => check_keys_are_ours(&base.config)?,
    }
    let adds_family = phases.iter().any(|phase| phase.part == rollout::Part::IpFamily);
    if let Some(target) = request.target.as_ref().filter(|_| adds_family) {
        check_can_add_family(membership, base, target)?;
    }
    let newest = phases.last().map_or(first, |phase| phase.generation);
    let spec = Spec { made: Some(made), ..target(newest) };
    membership.generation = membership.basis();
    membership.changes.newest = newest;
    membership.changes.attempt += 1;
    membership.changes.rollout = Some(Rollout {
        id: request.id.clone(),
        from: request.from,
        is_laid_out: phases.len() == 1,
        phases,
        phase: 0,
        state: State::Running,
        is_paused: false,
        backup: if spec.assets == base.assets && !adds_family { Backup::Needless } else { Backup::Due },
        is_rewritten: false,
        is_proven_on_controller: false,
        is_proven_on_worker: false,
        options: request.options,
        failure: None,
        waiting: None,
    });
    Ok(spec)
}

fn check_can_begin(
    membership: &Membership,
    request: &RolloutRequest,
    needs_every_controller: bool,
) -> Result<(), Refusal> {
    if let Some(rollout) = membership.rollout().filter(|rollout| rollout.state != State::Halted) {
        let message = format!("the rollout of generation {} is under way", rollout.target());
        return Err(conflict(message, "`evenkeel rollout status` shows it; let it end, or abort it"));
    }
    if request.from != membership.basis() {
        let message = format!("the cluster has moved to generation {} meanwhile", membership.basis());
        return Err(conflict(message, "run the command again"));
    }
    if let Some(joiner) = membership.members.values().find(|member| member.phase.is_joining()) {
        let name = &joiner.identity.name;
        return Err(conflict(format!("{name} is joining"), format!("wait, or run `evenkeel node remove {name}`")));
    }
    // A controller that is still ahead, after a rollback, would make the point of no return come early.
    let mut controllers =
        membership.members.values().filter(|member| member.role == Role::Controller && member.phase.serves());
    let replaces_halted = membership.rollout().is_some() && request.target.is_some();
    if needs_every_controller
        && !replaces_halted
        && let Some(controller) = controllers.find(|controller| !controller.rollout_progress.is_at(membership.goal()))
    {
        return Err(conflict(
            format!("the controller {} does not run generation {} yet", controller.identity.name, membership.basis()),
            "this change needs every controller; `evenkeel rollout status` says what that one waits for",
        ));
    }
    Ok(())
}

fn check_can_add_family(membership: &Membership, base: &Spec, target: &Target) -> Result<(), Refusal> {
    if let Some(problem) = ranges::refuse_with_binaries(base, target) {
        return Err(conflict(problem.message, problem.hint.unwrap_or_default()));
    }
    // One that has missed an upgrade of evenkeel could not read the generation that brings it.
    match membership.members.values().find(|member| !member.rollout_progress.is_at(membership.goal())) {
        Some(member) => Err(conflict(
            format!("{} does not run generation {} yet", member.identity.name, membership.basis()),
            "let it catch up, or remove it, before you add an IP family; `evenkeel rollout status` shows it",
        )),
        None => Ok(()),
    }
}

fn check_versions(
    membership: &Membership,
    base: &Spec,
    target: &Target,
    phases: &[RolloutPhase],
) -> Result<(), Refusal> {
    let Some(old) = &base.assets else { return Ok(()) };
    let of_skew = skew::refusal_on_the_way(old, &target.steps, &target.assets, skew::kubelets(membership));
    match of_skew.or_else(|| steps::refuse_too_long(phases)) {
        Some(diagnosis) => Err(Refusal { code: Code::Conflict, diagnosis }),
        None => Ok(()),
    }
}

fn check_keys_are_ours(config: &Config) -> Result<(), Refusal> {
    const FLAG: &str = "encryption-provider-config";
    let layers = config.nodes.iter().map(|node| &node.components).chain([&config.cluster.components]);
    let mut keys = layers.filter_map(|components| components.get(&Component::KubeApiserver));
    if keys.any(|own| own.args.keys().chain(own.config.keys()).any(|key| key.trim_start_matches('-') == FLAG)) {
        return Err(conflict(format!("the config sets --{FLAG}, so the keys are yours"), "rotate them in that file"));
    }
    Ok(())
}

/// Carries out `rollout pause`, `resume` or `abort`. A command that is repeated changes nothing more.
pub fn steer(membership: &mut Membership, command: RolloutCommand) -> Result<(), Refusal> {
    let goal = membership.goal();
    let has_failures = membership.members.values().any(|member| member.rollout_progress.failure(goal).is_some());
    match (command, membership.rollout_mut()) {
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
        (RolloutCommand::Abort, Some(rollout)) if rollout.state == State::RollingBack => rollout.is_paused = false,
        (RolloutCommand::Abort, Some(_)) => cluster_rollback::abort(membership)?,
        (_, None) => return Err(conflict("no rollout is under way", "`evenkeel rollout status` shows the last one")),
    }
    Ok(())
}
