//! Tells a copy of a node's disk from the node at a new address.
//!
//! Both have the node's key. But where a node has moved, nothing proves that key at the old address any more.

use std::net::SocketAddr;

use evenkeel_api::{
    diagnosis::Diagnosis,
    membership::{Member, Phase},
    node_api::Heartbeat,
    node_state::NodeState,
};

/// Where the original would answer, if this host were a copy. `has_address`: the host has the node's address.
pub fn address_to_probe(node: &NodeState, has_address: bool) -> Option<SocketAddr> {
    if !node.cluster.is_member() {
        return None;
    }
    if !has_address {
        return Some(node.own_node_api());
    }
    // `up` moves a node at once, and the cluster then still has the old address.
    let registered = node.cluster.membership_view.as_ref()?.me.profile.endpoints.node_api;
    if registered.ip() == node.identity.address { None } else { Some(registered) }
}

/// Where a controller looks for the original before it lets `member` move, if this heartbeat asks for that.
pub fn place_of_original(member: &Member, heartbeat: &Heartbeat) -> Option<SocketAddr> {
    let moves = heartbeat.address.is_some_and(|address| address != member.identity.address);
    if moves && member.phase < Phase::Departing { Some(member.profile.endpoints.node_api) } else { None }
}

pub fn diagnosis(name: &str, original: SocketAddr) -> Diagnosis {
    let address = original.ip();
    Diagnosis::new(format!("this host is a copy of the node {name}, which runs at {address}, so it stays out")).hint(
        format!(
            "to make it a node of its own, give it another host name, run `evenkeel reset`, and join; to let it take \
             the place of {address}, turn that host off for good and run `evenkeel up` here"
        ),
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        membership::join_state::tests::membership_view,
        node::heartbeat::{self, ClusterAnswer},
        rollout::generation::{self, tests::running},
    };

    #[test]
    fn the_original_is_looked_for_until_the_cluster_knows_of_the_move() {
        let mut node = running();
        node.cluster.membership_view = Some(membership_view(&node, Phase::Member));
        let old = node.cluster.membership_view.as_ref().unwrap().me.profile.endpoints.node_api;
        assert_eq!(address_to_probe(&node, true), None);
        assert_eq!(address_to_probe(&node, false).unwrap().ip(), old.ip());
        node.identity.address = [192, 0, 2, 9].into();
        assert_eq!(address_to_probe(&node, true), Some(old));
    }

    #[test]
    fn a_duplicate_stays_out_until_the_operator_runs_up() {
        let mut node = running();
        let view = ClusterAnswer::MembershipView(membership_view(&node, Phase::Member).into());
        let answer = ClusterAnswer::Duplicate(diagnosis("n1", node.own_node_api()));
        heartbeat::apply_answer(&mut node, &answer);
        heartbeat::apply_answer(&mut node, &view);
        assert!(node.cluster.why_out().unwrap().message.contains("a copy of the node n1, which runs at 192.0.2.1"));
        let before = node.clone();
        generation::accept(
            &mut node,
            before.generations.desired,
            &before.identity,
            &[before.pod_subnet],
            Default::default(),
        );
        assert_eq!(node.cluster.why_out(), None);
    }

    #[test]
    fn a_controller_looks_only_when_the_address_changes() {
        let member = membership_view(&running(), Phase::Member).me;
        let from = |last| Heartbeat { address: Some([192, 0, 2, last].into()), ..Heartbeat::default() };
        assert_eq!(place_of_original(&member, &from(1)), None);
        assert_eq!(place_of_original(&member, &from(9)), Some(member.profile.endpoints.node_api));
    }
}
