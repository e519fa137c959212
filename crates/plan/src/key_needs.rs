//! What a node must get from the controllers because it cannot make it itself.

use std::collections::{BTreeMap, BTreeSet};

use evenkeel_config::Sha256;
use evenkeel_pki::{Authority, Leaf};

use crate::{node_object::Registration, node_state::NodeState, render::credentials, roster::Role};

#[derive(Clone, PartialEq)]
pub enum Need {
    Secrets { cluster_id: String },
    Leaves(Box<Wanted>),
}

#[derive(Clone, PartialEq)]
pub struct Wanted {
    pub leaves: Vec<(&'static str, Leaf)>,
    pub trust: BTreeMap<Authority, String>,
    pub registration: Registration,
    pub worn: BTreeSet<Sha256>,
    /// The controllers sign for the lifetime that they run with, which is another one while a change is on its way.
    pub takes_any_lifetime: bool,
}

/// `is_rendered`: its files are those of its present address.
pub fn of(node: &NodeState, has_secrets: bool, is_rendered: bool) -> Option<Need> {
    let (generation, _) = node.runnable().filter(|_| node.is_admitted() && !node.is_out())?;
    let lifetime = generation.config.cluster.certificates.lifetime.0;
    match node.role {
        // The controllers sign for the address that the roster has. One whose leaves have expired needs any at all
        // before it can render the move and report it.
        Role::Worker if is_rendered && node.share.as_ref().is_some_and(|share| share.me.identity != node.identity) => {
            None
        }
        Role::Worker => {
            let leaves = credentials::worker_leaves(&node.id, &node.identity, lifetime);
            let registration = Registration::of(&generation.config.cluster, generation.node());
            let (trust, worn) = (node.trust.clone(), node.worn_leaves.clone());
            let takes_any_lifetime = node.is_rolling() || !node.is_on_settled();
            Some(Need::Leaves(Wanted { leaves, trust, registration, worn, takes_any_lifetime }.into()))
        }
        Role::Controller => {
            (!has_secrets && !node.is_alone()).then(|| Need::Secrets { cluster_id: node.cluster_id.clone() })
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        node_state::tests::running,
        rollout::Goal,
        roster::{Phase, Share},
        standing::{Standing, tests::share},
    };

    fn member(role: Role, is_rolling: bool) -> NodeState {
        let node = NodeState { role, ..running() };
        let goal = Goal { settled: node.desired.number, is_rolling, ..Goal::default() };
        NodeState { share: Some(Share { goal, ..share(&node, Phase::Member) }), ..node }
    }

    #[test]
    fn a_controller_asks_for_secrets_only_if_it_lacks_them_and_has_someone_to_ask() {
        let node = member(Role::Controller, false);
        assert!(of(&node, false, false) == Some(Need::Secrets { cluster_id: node.cluster_id.clone() }));
        assert!(of(&node, true, false).is_none());
        assert!(of(&running(), false, false).is_none());
    }

    #[test]
    fn a_node_that_is_not_in_the_cluster_asks_for_nothing() {
        let node = member(Role::Worker, false);
        assert!(of(&node, false, true).is_some());
        assert!(of(&NodeState { standing: Standing::Removed, ..node.clone() }, false, true).is_none());
        assert!(of(&NodeState { share: None, inherited: Some(1), ..node }, false, true).is_none());
    }

    #[test]
    fn a_worker_that_has_rendered_its_move_waits_for_the_roster() {
        let mut node = member(Role::Worker, false);
        node.identity.address = [192, 0, 2, 9].into();
        assert_eq!([false, true].map(|is_rendered| of(&node, false, is_rendered).is_some()), [true, false]);
    }

    #[test]
    fn any_lifetime_will_do_during_a_rollout() {
        let takes_any = |is_rolling| match of(&member(Role::Worker, is_rolling), false, true) {
            Some(Need::Leaves(wanted)) => Some(wanted.takes_any_lifetime),
            _ => None,
        };
        assert_eq!([false, true].map(takes_any), [Some(false), Some(true)]);
    }
}
