//! A node's conditions, and how they add up to its stages and its health.

use evenkeel_api::{
    diagnosis::Diagnosis,
    status::{ConditionState, ConditionStatus, FaultKind, Progress, Stage, StageState},
};

/// The condition that all components run and are healthy.
pub const COMPONENTS: &str = "components";
/// The condition that the cluster counts the node in.
pub const MEMBERSHIP: &str = "membership";
/// The condition that the node's disks take writes.
pub const DISKS: &str = "disks";
/// The condition that none of the node's pods is stuck.
pub const PODS: &str = "pods";
/// The condition that the kubelet is short of neither disk space, memory nor PIDs.
pub const PRESSURE: &str = "pressure";
/// The condition that a probe pod has run.
pub const VERIFICATION: &str = "verification";
/// The condition that the cluster's ranges have their routes and routing rules.
pub const ROUTING: &str = "routing";
/// The condition that the scheduled backups are made.
pub const BACKUPS: &str = "backups";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StageName {
    Assets,
    Core,
    Addons,
}

impl StageName {
    const ALL: [Self; 3] = [Self::Assets, Self::Core, Self::Addons];

    fn as_str(self) -> &'static str {
        match self {
            Self::Assets => "assets",
            Self::Core => "core",
            Self::Addons => "add-ons",
        }
    }
}

/// What a condition counts for. It has no default, so that whoever adds a condition must choose.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Affects {
    stage: Option<StageName>,
    gates_verification: bool,
    fails_change: bool,
    is_health_only: bool,
}

impl Affects {
    /// The condition is reported, and the node can be healthy without it.
    pub const NOTHING: Self =
        Self { stage: None, gates_verification: false, fails_change: false, is_health_only: false };

    /// The stage is not done, and the node not healthy, until the condition is met. `check` fails while it is retried.
    pub const fn stage(stage: StageName) -> Self {
        Self { stage: Some(stage), ..Self::NOTHING }
    }

    /// The node is not healthy, and `check` fails, while the condition is failing. No change, join or other command waits
    /// for it: a rollback would not help, and a change may be the way out.
    pub const fn health(stage: StageName) -> Self {
        Self { is_health_only: true, ..Self::stage(stage) }
    }

    /// The probe pod is not started until the condition is met.
    pub const fn gates_verification(self) -> Self {
        Self { gates_verification: true, ..self }
    }

    /// A failure that no retry can fix ends the waiting command, and rolls back an unconfirmed generation or a join.
    pub const fn fails_change(self) -> Self {
        Self { fails_change: true, ..self }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Condition {
    pub name: String,
    pub affects: Affects,
    pub progress: Progress,
    pub fault_kind: Option<FaultKind>,
}

/// All of a node's conditions, in the order in which they were registered.
pub struct Conditions(pub Vec<Condition>);

impl Conditions {
    pub fn stages(&self) -> Vec<Stage> {
        StageName::ALL.map(|name| self.stage(name)).into()
    }

    pub fn allow_verification(&self) -> bool {
        self.0.iter().filter(|condition| condition.affects.gates_verification).all(Condition::is_met)
    }

    /// All that a change or a command waits for is done.
    pub fn allow_confirmation(&self) -> bool {
        self.awaited().all(Condition::is_met)
    }

    /// All that a joining node can do by itself is done.
    pub fn await_only_the_cluster(&self) -> bool {
        self.awaited().filter(|condition| condition.name != MEMBERSHIP).all(Condition::is_met)
    }

    /// A failure that no retry can fix. Having lost its membership comes first, because it explains any other.
    pub fn failure(&self) -> Option<Diagnosis> {
        let failures = self.0.iter().filter_map(|condition| match &condition.progress {
            Progress::Failed(diagnosis) if condition.affects.fails_change => Some((&condition.name, diagnosis)),
            _ => None,
        });
        failures.min_by_key(|(name, _)| *name != MEMBERSHIP).map(|(_, diagnosis)| diagnosis.clone())
    }

    /// Why conditions that health depends on are being retried. Each component reports its own reason.
    pub fn retry_reasons(&self) -> Vec<String> {
        let conditions = self.in_stages().filter(|condition| condition.name != COMPONENTS);
        let reasons = conditions.filter_map(|condition| match &condition.progress {
            Progress::Retrying(reason) => Some(reason.clone()),
            _ => None,
        });
        reasons.collect()
    }

    /// A paused reconciler that no stage waits for is left out.
    pub fn statuses(&self) -> Vec<ConditionStatus> {
        let is_shown = |condition: &&Condition| condition.counts() || condition.progress != Progress::Pending;
        self.0.iter().filter(is_shown).map(Condition::status).collect()
    }

    fn in_stages(&self) -> impl Iterator<Item = &Condition> {
        self.0.iter().filter(|condition| condition.counts())
    }

    fn awaited(&self) -> impl Iterator<Item = &Condition> {
        self.in_stages().filter(|condition| !condition.affects.is_health_only)
    }

    /// A stage is done when its conditions are met. Until then the first of the worst gives the reason.
    fn stage(&self, name: StageName) -> Stage {
        let conditions = self.in_stages().filter(|condition| condition.affects.stage == Some(name));
        let worst = conditions.min_by_key(|condition| condition.state());
        let state = match worst.map(Condition::state) {
            Some(ConditionState::Failed) => StageState::Failed,
            Some(ConditionState::Retrying | ConditionState::Working) => StageState::Working,
            Some(ConditionState::Pending) => StageState::Pending,
            Some(ConditionState::Done) | None => StageState::Done,
        };
        let reason = worst.and_then(|condition| condition.progress.reason()).map(String::from);
        Stage { name: name.as_str().into(), state, reason }
    }
}

impl Condition {
    /// Whether it has a part in its stage now.
    fn counts(&self) -> bool {
        self.affects.stage.is_some() && (!self.affects.is_health_only || self.state().is_failing())
    }

    fn is_met(&self) -> bool {
        self.progress.done().is_some()
    }

    fn state(&self) -> ConditionState {
        match self.progress {
            Progress::Failed(_) => ConditionState::Failed,
            Progress::Retrying(_) => ConditionState::Retrying,
            Progress::Working(_) => ConditionState::Working,
            Progress::Pending => ConditionState::Pending,
            Progress::Done(()) => ConditionState::Done,
        }
    }

    fn status(&self) -> ConditionStatus {
        ConditionStatus {
            name: self.name.clone(),
            stage: self.affects.stage.map(|stage| stage.as_str().into()),
            state: self.state(),
            reason: self.progress.reason().map(String::from),
            hint: if let Progress::Failed(diagnosis) = &self.progress { diagnosis.hint.clone() } else { None },
            kind: self.fault_kind.filter(|_| self.state().is_failing()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CORE: Affects = Affects::stage(StageName::Core);

    fn conditions<const N: usize>(all: [(&str, Affects, Progress); N]) -> Conditions {
        Conditions(
            all.map(|(name, affects, progress)| Condition { name: name.into(), affects, progress, fault_kind: None })
                .into(),
        )
    }

    fn failed(message: &str) -> Progress {
        Progress::Failed(Diagnosis::new(message))
    }

    #[test]
    fn a_stage_shows_the_first_of_its_worst_conditions() {
        let all = conditions([
            ("keys", CORE, Progress::Working("waiting".into())),
            (COMPONENTS, CORE, Progress::Retrying("kubelet: crashed".into())),
            ("network", CORE, Progress::Retrying("no bridge".into())),
            ("dns", Affects::stage(StageName::Addons), Progress::Pending),
        ]);
        let stages: Vec<_> = all.stages().into_iter().map(|stage| (stage.name, stage.state, stage.reason)).collect();
        let expected = [
            ("assets".to_string(), StageState::Done, None),
            ("core".to_string(), StageState::Working, Some("kubelet: crashed".to_string())),
            ("add-ons".to_string(), StageState::Pending, None),
        ];
        assert_eq!(stages, expected);
        assert_eq!(all.retry_reasons(), ["no bridge"]);
    }

    #[test]
    fn a_condition_that_affects_nothing_is_only_reported() {
        let all = conditions([
            ("backups", Affects::NOTHING, failed("no bucket")),
            ("metrics", Affects::NOTHING, Progress::Retrying("port in use".into())),
            ("leader", Affects::NOTHING, Progress::Pending),
        ]);
        assert!(all.stages().iter().all(|stage| stage.state == StageState::Done));
        assert!(all.allow_verification() && all.failure().is_none() && all.retry_reasons().is_empty());
        let reported: Vec<_> = all.statuses().into_iter().map(|status| status.name).collect();
        assert_eq!(reported, ["backups", "metrics"]);
    }

    #[test]
    fn a_health_check_counts_only_while_it_fails_and_holds_up_no_change() {
        let with = |progress| conditions([(PODS, Affects::health(StageName::Core), progress)]);
        let is_healthy = |all: &Conditions| all.stages().iter().all(|stage| stage.state == StageState::Done);
        assert!(is_healthy(&with(Progress::Pending)) && is_healthy(&with(Progress::Working("looking".into()))));
        let failing = with(Progress::Retrying("stuck".into()));
        assert!(!is_healthy(&failing) && failing.allow_confirmation() && failing.await_only_the_cluster());
        assert_eq!(failing.retry_reasons(), ["stuck"]);
        assert!(!conditions([("keys", CORE, Progress::Pending)]).allow_confirmation());
    }

    #[test]
    fn only_declared_conditions_gate_verification_or_fail_a_change() {
        let undeclared = conditions([("keys", CORE, failed("refused"))]);
        assert!(undeclared.allow_verification() && undeclared.failure().is_none());
        let declared = conditions([("files", CORE.gates_verification().fails_change(), failed("refused"))]);
        assert!(!declared.allow_verification() && declared.failure().is_some());
    }

    #[test]
    fn membership_explains_other_failures_and_is_not_a_joining_nodes_own_work() {
        let with_files = |files| {
            conditions([("files", CORE.fails_change(), files), (MEMBERSHIP, CORE.fails_change(), failed("removed"))])
        };
        assert_eq!(with_files(failed("no secrets")).failure(), Some(Diagnosis::new("removed")));
        assert!(!with_files(Progress::Pending).await_only_the_cluster());
        assert!(with_files(Progress::Done(())).await_only_the_cluster());
    }
}
