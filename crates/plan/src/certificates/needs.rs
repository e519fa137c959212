//! What a node must get from the controllers because it cannot make it itself.

use std::collections::{BTreeMap, BTreeSet};

use evenkeel_api::{
    membership::{Identity, Role},
    node_state::NodeState,
};
use evenkeel_config::Sha256;
use evenkeel_pki::{CertificateAuthority, CertificateSpec};

use crate::{components::render::credentials, kubernetes::node_object::Registration};

#[derive(Clone, PartialEq)]
pub enum Need {
    Secrets { cluster_id: String },
    IssuedCertificates(Box<DesiredKeys>),
}

#[derive(Clone, PartialEq)]
pub struct DesiredKeys {
    pub certificate_specs: Vec<(&'static str, CertificateSpec)>,
    pub trust: BTreeMap<CertificateAuthority, String>,
    pub registration: Registration,
    pub to_renew: BTreeSet<Sha256>,
    /// The controllers sign for the lifetime that they run with, which may differ from this node's during a rollout.
    pub takes_any_lifetime: bool,
}

/// `is_rendered`: its files are those of its present address.
pub fn of(node: &NodeState, has_secrets: bool, is_rendered: bool) -> Option<Need> {
    if !node.cluster.is_admitted() || node.cluster.is_out() {
        return None;
    }
    let (generation, _) = node.generations.runnable()?;
    let cluster = &generation.config.cluster;
    let registered = node.cluster.membership_view.as_ref().map_or(&node.identity, |view| &view.me.identity);
    // The cluster may never accept a secondary address, and the certificates must not expire over that.
    let identity = Identity { secondary_address: registered.secondary_address, ..node.identity.clone() };
    let is_moving = *registered != identity;
    match node.role {
        Role::Controller if has_secrets || node.cluster.is_alone() => None,
        Role::Controller => Some(Need::Secrets { cluster_id: node.cluster_id.clone() }),
        // The controllers sign for the address in the membership, so a worker waits until that is its new one. But if
        // its certificates have expired, it needs some for the old address before it can render the move and report it.
        Role::Worker if is_moving && is_rendered => None,
        Role::Worker => Some(Need::IssuedCertificates(Box::new(DesiredKeys {
            certificate_specs: credentials::worker_certificates(&node.id, &identity, cluster.certificates.lifetime.0),
            trust: node.trust.clone(),
            registration: Registration::of(cluster, generation.node()),
            to_renew: node.certificates_to_renew.clone(),
            takes_any_lifetime: node.cluster.is_rolling() || !node.is_on_settled(),
        }))),
    }
}

#[cfg(test)]
mod tests {
    use evenkeel_api::{
        membership::{MembershipView, Phase},
        node_state::cluster_view::JoinState,
        rollout::Goal,
    };

    use super::*;
    use crate::{membership::join_state::tests::membership_view, rollout::generation::tests::running};

    fn member(role: Role, is_rolling: bool) -> NodeState {
        let mut node = NodeState { role, ..running() };
        let goal = Goal { settled: node.generations.desired.number, is_rolling, ..Goal::default() };
        node.cluster.membership_view = Some(MembershipView { goal, ..membership_view(&node, Phase::Member) });
        node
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
        let mut removed = node.clone();
        removed.cluster.join_state = JoinState::Removed;
        assert!(of(&removed, false, true).is_none());
        let mut not_admitted = node;
        not_admitted.cluster.membership_view = None;
        not_admitted.cluster.inherited = Some(1);
        assert!(of(&not_admitted, false, true).is_none());
    }

    #[test]
    fn a_worker_that_has_rendered_its_move_waits_for_the_membership() {
        let mut node = member(Role::Worker, false);
        node.identity.address = [192, 0, 2, 9].into();
        assert_eq!([false, true].map(|is_rendered| of(&node, false, is_rendered).is_some()), [true, false]);
    }

    #[test]
    fn a_worker_asks_for_a_secondary_address_only_once_the_membership_has_it() {
        let mut node = member(Role::Worker, false);
        let before = of(&node, false, true);
        node.identity.secondary_address = "2001:db8::1".parse().ok();
        assert!(before.is_some() && of(&node, false, true) == before);
        node.cluster.membership_view.as_mut().unwrap().me.identity = node.identity.clone();
        assert!(of(&node, false, true).is_some_and(|need| Some(need) != before));
    }

    #[test]
    fn any_lifetime_will_do_during_a_rollout() {
        let takes_any = |is_rolling| match of(&member(Role::Worker, is_rolling), false, true) {
            Some(Need::IssuedCertificates(wanted)) => Some(wanted.takes_any_lifetime),
            _ => None,
        };
        assert_eq!([false, true].map(takes_any), [Some(false), Some(true)]);
    }
}
