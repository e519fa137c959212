//! What a node must get from the controllers because it cannot make it itself.

use std::collections::{BTreeMap, BTreeSet};

use evenkeel_api::{membership::Role, node_state::NodeState};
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
    /// The controllers sign for the lifetime that they run with, which is another one while a change is on its way.
    pub takes_any_lifetime: bool,
}

/// `is_rendered`: its files are those of its present address.
pub fn of(node: &NodeState, has_secrets: bool, is_rendered: bool) -> Option<Need> {
    let (generation, _) =
        node.generations.runnable().filter(|_| node.cluster.is_admitted() && !node.cluster.is_out())?;
    let lifetime = generation.config.cluster.certificates.lifetime.0;
    match node.role {
        // The controllers sign for the address that the membership has. One whose leaves have expired needs any at all
        // before it can render the move and report it.
        Role::Worker
            if is_rendered
                && node
                    .cluster
                    .membership_view
                    .as_ref()
                    .is_some_and(|membership_view| membership_view.me.identity != node.identity) =>
        {
            None
        }
        Role::Worker => {
            let certificate_specs = credentials::worker_certificates(&node.id, &node.identity, lifetime);
            let registration = Registration::of(&generation.config.cluster, generation.node());
            let trust = node.trust.clone();
            let to_renew = node.certificates_to_renew.clone();
            let takes_any_lifetime = node.cluster.is_rolling() || !node.is_on_settled();
            Some(Need::IssuedCertificates(
                DesiredKeys { certificate_specs, trust, registration, to_renew, takes_any_lifetime }.into(),
            ))
        }
        Role::Controller => {
            (!has_secrets && !node.cluster.is_alone()).then(|| Need::Secrets { cluster_id: node.cluster_id.clone() })
        }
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
    use evenkeel_api::node_state::cluster_view::ClusterView;

    fn member(role: Role, is_rolling: bool) -> NodeState {
        let node = NodeState { role, ..running() };
        let goal = Goal { settled: node.generations.desired.number, is_rolling, ..Goal::default() };
        NodeState {
            cluster: ClusterView {
                membership_view: Some(MembershipView { goal, ..membership_view(&node, Phase::Member) }),
                ..node.cluster
            },
            ..node
        }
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
        assert!(
            of(
                &NodeState {
                    cluster: ClusterView { join_state: JoinState::Removed, ..node.cluster.clone() },
                    ..node.clone()
                },
                false,
                true
            )
            .is_none()
        );
        assert!(
            of(
                &NodeState {
                    cluster: ClusterView { membership_view: None, inherited: Some(1), ..node.cluster },
                    ..node
                },
                false,
                true
            )
            .is_none()
        );
    }

    #[test]
    fn a_worker_that_has_rendered_its_move_waits_for_the_membership() {
        let mut node = member(Role::Worker, false);
        node.identity.address = [192, 0, 2, 9].into();
        assert_eq!([false, true].map(|is_rendered| of(&node, false, is_rendered).is_some()), [true, false]);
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
