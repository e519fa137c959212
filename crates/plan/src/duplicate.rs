//! Tells a copy of a node's disk from the node at a new address.
//!
//! Both have the node's key. But where a node has moved, nothing proves that key at the old address any more.

use std::net::SocketAddr;

use crate::{
    diagnose::Diagnosis,
    node_api::Sync,
    node_state::NodeState,
    roster::{Member, Phase},
    standing::Standing,
};

impl NodeState {
    /// Where the original would answer, if this host were a copy. `has_address` is about the node's own.
    pub fn place_of_original(&self, has_address: bool) -> Option<SocketAddr> {
        if self.standing != Standing::Member {
            return None;
        }
        if !has_address {
            return Some(self.own_node_api());
        }
        // `up` moves a node at once, and the cluster then still has the old address.
        let registered = self.share.as_ref()?.me.profile.endpoints.node_api;
        (registered.ip() != self.identity.address).then_some(registered)
    }

    /// It stays out even while the original is off, or a reboot of that would hand the node over.
    pub fn stay_out_as_duplicate(&mut self, failure: Diagnosis) {
        if self.standing == Standing::Member {
            self.standing = Standing::Duplicate { failure };
        }
    }

    pub fn is_duplicate(&self) -> bool {
        matches!(self.standing, Standing::Duplicate { .. })
    }
}

/// Where a controller looks for the original before it lets `member` move, if this word asks for that.
pub fn place_of_original(member: &Member, sync: &Sync) -> Option<SocketAddr> {
    let moves = sync.address.is_some_and(|address| address != member.identity.address);
    (moves && member.phase < Phase::Departing).then_some(member.profile.endpoints.node_api)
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
        node_state::tests::running,
        standing::{Heard, tests::share},
    };

    #[test]
    fn the_original_is_looked_for_until_the_cluster_knows_of_the_move() {
        let mut node = running();
        node.share = Some(share(&node, Phase::Member));
        let old = node.share.as_ref().unwrap().me.profile.endpoints.node_api;
        assert_eq!(node.place_of_original(true), None);
        assert_eq!(node.place_of_original(false).unwrap().ip(), old.ip());
        node.identity.address = [192, 0, 2, 9].into();
        assert_eq!(node.place_of_original(true), Some(old));
    }

    #[test]
    fn a_duplicate_stays_out_until_the_operator_runs_up() {
        let mut node = running();
        let heard = Heard::Share(share(&node, Phase::Member).into());
        node.hear(&Heard::Duplicate(diagnosis("n1", node.own_node_api())));
        node.hear(&heard);
        assert!(node.why_out().unwrap().message.contains("a copy of the node n1, which runs at 192.0.2.1"));
        node.accept(node.desired.clone(), &node.identity.clone(), node.pod_subnet, Default::default());
        assert_eq!(node.why_out(), None);
    }

    #[test]
    fn a_controller_looks_only_when_the_address_changes() {
        let member = share(&running(), Phase::Member).me;
        let from = |last| Sync { address: Some([192, 0, 2, last].into()), ..Sync::default() };
        assert_eq!(place_of_original(&member, &from(1)), None);
        assert_eq!(place_of_original(&member, &from(9)), Some(member.profile.endpoints.node_api));
    }
}
