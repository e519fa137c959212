//! What a host may run while it could be a copy of a node, or could have booted from an older disk.

use std::time::Duration;

use evenkeel_api::{membership::Role, node_state::NodeState};
use evenkeel_config::Component;

use super::{
    handover,
    outdated::{self, Settled},
};

/// How long a node that starts waits for a controller to say whether it runs elsewhere. They may all be off.
pub const CONTROLLERS_ANSWER_WITHIN: Duration = Duration::from_secs(3);

/// What a controller has read in the cluster record.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Recorded {
    /// Absent: the record is missing or damaged, which must not keep Kubernetes down.
    pub settled: Option<Settled>,
    /// Why no API server may run, if etcd's revision has gone back.
    pub regression: Option<String>,
}

#[derive(Clone, Debug, Default)]
pub struct Evidence {
    pub lacks_address: bool,
    /// It has yet to find out whether the node runs at its former address.
    pub looks_for_original: bool,
    /// It has yet to ask the controllers whether the node runs elsewhere.
    pub awaits_controllers: bool,
    pub reaches_etcd: bool,
    /// Absent until this agent has read it.
    pub recorded: Option<Recorded>,
    /// The node is replacing etcd's data to begin a new epoch.
    pub is_recovering: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Restriction {
    /// It must not start. If it runs, it may go on.
    Wait(String),
    Stop(String),
}

impl Restriction {
    pub fn reason(&self) -> &str {
        match self {
            Self::Wait(reason) | Self::Stop(reason) => reason,
        }
    }
}

pub fn restriction(node: &NodeState, component: Component, evidence: &Evidence) -> Option<Restriction> {
    if component == Component::Containerd {
        return None;
    }
    if evidence.is_recovering && handover::disturbs(&[Component::Etcd], &[], component) {
        return Some(Restriction::Stop("etcd's revision has gone back, and a new epoch is being begun".into()));
    }
    if component == Component::KubeApiserver
        && let Some(restriction) = of_api_server(node, evidence)
    {
        return Some(restriction);
    }
    if evidence.lacks_address {
        return Some(Restriction::Wait(format!("the host lacks the node's address {}", node.identity.address)));
    }
    if evidence.looks_for_original || evidence.awaits_controllers {
        return Some(Restriction::Wait("checking that this node does not run on another host".into()));
    }
    None
}

/// Whether it is a controller of a cluster that has a record.
pub fn must_read_record(node: &NodeState) -> bool {
    node.role == Role::Controller && node.cluster.membership_view.is_some() && !node.cluster.is_out()
}

fn of_api_server(node: &NodeState, evidence: &Evidence) -> Option<Restriction> {
    if !must_read_record(node) {
        return None;
    }
    // Without etcd it waits anyway, and for a better reason.
    let unread =
        if evidence.reaches_etcd { Some(Restriction::Wait("reading the cluster record".into())) } else { None };
    let Some(recorded) = &evidence.recorded else { return unread };
    if recorded.settled.as_ref().is_some_and(|settled| settled.epoch < node.generations.desired.epoch) {
        return unread;
    }
    if let Some(reason) = &recorded.regression {
        return Some(Restriction::Stop(reason.clone()));
    }
    let settled = recorded.settled.as_ref()?;
    if settled.epoch > node.generations.desired.epoch {
        return Some(Restriction::Stop("the cluster was restored, and this node has yet to follow it".into()));
    }
    outdated::version_conflict(node, settled).map(Restriction::Stop)
}

#[cfg(test)]
mod tests {
    use evenkeel_api::membership::Phase;

    use super::*;
    use crate::{membership::join_state::tests::membership_view, rollout::generation::tests::running};

    fn restricted(evidence: &Evidence) -> Vec<(Component, bool)> {
        let mut node = running();
        node.cluster.membership_view = Some(membership_view(&node, Phase::Member));
        let stops =
            |component| Some((component, matches!(restriction(&node, component, evidence)?, Restriction::Stop(_))));
        Component::ALL.into_iter().filter_map(stops).collect()
    }

    fn read_in(epoch: u32) -> Evidence {
        let settled = Some(Settled { epoch, generation: 1, keys: None, versions: None, service_families: None });
        Evidence { reaches_etcd: true, recorded: Some(Recorded { settled, regression: None }), ..Evidence::default() }
    }

    #[test]
    fn an_api_server_starts_only_once_the_record_of_its_own_epoch_is_read() {
        assert_eq!(restricted(&Evidence { recorded: None, ..read_in(1) }), [(Component::KubeApiserver, false)]);
        assert_eq!(restricted(&read_in(0)), [(Component::KubeApiserver, false)]);
        assert_eq!(restricted(&read_in(1)), []);
        assert_eq!(restricted(&read_in(2)), [(Component::KubeApiserver, true)]);
    }

    #[test]
    fn a_damaged_record_keeps_nothing_down() {
        assert_eq!(restricted(&Evidence { recorded: Some(Recorded::default()), ..read_in(1) }), []);
    }

    #[test]
    fn a_host_that_may_be_a_copy_starts_only_containerd_and_stops_nothing() {
        let waiting = restricted(&Evidence { lacks_address: true, ..read_in(1) });
        assert_eq!(waiting.len(), Component::ALL.len() - 1);
        assert!(waiting.iter().all(|(component, stops)| *component != Component::Containerd && !stops));
    }
}
