//! Tells what a planned restart explains from what is wrong.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use evenkeel_api::{
    addons,
    membership::Member,
    rollout::progress::Stage,
    status::{ComponentState, ComponentStatus, StageState, Status},
};
use evenkeel_config::Component;

use crate::{
    components::{
        leader_election::ELECTED,
        supervise::{ComponentStep, Stop},
    },
    network::probe,
    node::conditions::{DISKS, PODS, PRESSURE},
};

/// How long before and after a restart its effects can show. Nodes react when a rollout begins, and news of a
/// controller's restart can take this long, since asking the cluster must first time out.
pub const SETTLES_WITHIN: Duration = Duration::from_secs(15);

/// It is this node's turn in a rollout to restart what has changed.
pub fn has_turn(member: &Member) -> bool {
    let progress = &member.rollout_progress;
    !progress.is_away && progress.turn.is_some_and(|turn| turn.is_change && turn.stage == Stage::Changing)
}

/// For new settings, a renewed certificate or a command, and not for a failure.
pub fn is_planned_restart(step: &ComponentStep) -> bool {
    matches!(step, ComponentStep::Stop(Stop::Outdated | Stop::Asked))
}

/// Whether a planned restart, on this node or on another, could explain all that is wrong with this one.
pub fn is_transient(status: &Status, is_changing: bool) -> bool {
    let has_own_fault = [DISKS, PODS, PRESSURE, probe::CONDITION].iter().any(|name| status.failure_of(name).is_some());
    !has_own_fault
        && status.stages.iter().all(|stage| stage.state != StageState::Failed)
        && status.components.iter().all(|component| component.healthy || is_explained(component, is_changing))
}

/// As [`is_transient`], for one component that is not healthy.
fn is_explained(component: &ComponentStatus, is_changing: bool) -> bool {
    let outlasts_the_api = [Component::Containerd, Component::Kubelet, Component::KubeProxy].contains(&component.name);
    match component.state {
        ComponentState::Stopped => false,
        // These exit when they cannot renew their leases.
        ComponentState::Backoff => ELECTED.contains(&component.name),
        _ => is_changing || !outlasts_the_api,
    }
}

/// What to make of something that does not work.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Severity {
    Wrong,
    /// Its node is applying a change.
    Changing,
    /// A controller's change explains it, or may be about to.
    Waiting,
}

/// The changes that are under way, which give each fault its [`Severity`].
pub struct Changes<'a> {
    /// The nodes that are applying a change, or have just done so.
    pub changing: &'a BTreeSet<String>,
    /// The nodes that were healthy a moment ago. A restart that explains their state may not be known yet.
    pub lately_healthy: &'a BTreeSet<String>,
    pub affect_a_controller: bool,
}

impl Changes<'_> {
    /// For a cluster that does not answer.
    pub fn of_cluster(&self) -> Severity {
        if self.affect_a_controller { Severity::Waiting } else { Severity::Wrong }
    }

    pub fn of_status(&self, status: &Status) -> Severity {
        let node = &status.node.name;
        self.of_fault(node, is_transient(status, self.changing.contains(node)))
    }

    pub fn of_component(&self, node: &str, component: &ComponentStatus) -> Severity {
        self.of_fault(node, is_explained(component, self.changing.contains(node)))
    }

    pub fn of_node(&self, node: &str, answers: bool, is_transient: bool) -> Severity {
        // A node that upgrades its evenkeel does not answer for a moment.
        let is_restarting = !answers && self.changing.contains(node);
        self.of_fault(node, is_transient || is_restarting)
    }

    /// A chart is upgraded once the nodes are done, and fails if that takes too long.
    pub fn of_addon(&self, state: addons::State) -> Severity {
        match state {
            addons::State::Working => Severity::Changing,
            addons::State::Failed => Severity::Wrong,
            // Its pods may be on any node.
            _ if !self.changing.is_empty() => Severity::Waiting,
            _ => Severity::Wrong,
        }
    }

    fn of_fault(&self, node: &str, is_transient: bool) -> Severity {
        if is_transient && self.changing.contains(node) {
            Severity::Changing
        } else if is_transient && (self.lately_healthy.contains(node) || self.affect_a_controller) {
            Severity::Waiting
        } else {
            Severity::Wrong
        }
    }
}

/// When each node was last seen in some state, by the caller's monotonic clock.
#[derive(Default)]
pub struct RecentNodes(BTreeMap<String, Duration>);

impl RecentNodes {
    pub fn note(&mut self, node: &str, now: Duration) {
        self.0.insert(node.into(), now);
    }

    pub fn nodes(&self, now: Duration) -> BTreeSet<String> {
        let recent = self.0.iter().filter(|(_, at)| now.saturating_sub(**at) < SETTLES_WITHIN);
        recent.map(|(node, _)| node.clone()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::node::status::tests::healthy;

    #[test]
    fn a_restart_explains_neither_a_crash_nor_a_stopped_component_nor_another_nodes_kubelet() {
        let of = |name, state| {
            let component = ComponentStatus { name, state, healthy: false, pid: None, restarts: 0, reason: None };
            let status = Status { components: vec![component], ..healthy() };
            [true, false].map(|is_changing| is_transient(&status, is_changing))
        };
        assert_eq!(of(Component::Kubelet, ComponentState::Starting), [true, false]);
        assert_eq!(of(Component::KubeApiserver, ComponentState::Unhealthy), [true, true]);
        assert_eq!(of(Component::KubeScheduler, ComponentState::Backoff), [true, true]);
        assert_eq!(of(Component::KubeApiserver, ComponentState::Backoff), [false, false]);
        assert_eq!(of(Component::Etcd, ComponentState::Stopped), [false, false]);
    }

    #[test]
    fn a_change_explains_nothing_for_long_after_it() {
        let mut changes = RecentNodes::default();
        changes.note("n1", Duration::ZERO);
        assert_eq!([SETTLES_WITHIN / 2, SETTLES_WITHIN].map(|now| changes.nodes(now).len()), [1, 0]);
    }
}
