//! Which etcd members a controller compares its own with.

use std::net::SocketAddr;

use evenkeel_api::{etcd::EtcdMemberState, membership::MembershipView};
use evenkeel_config::Component;

use super::Other;

/// The other voters in the cluster of this node's member `own`, with their client addresses and as yet no answer.
pub fn beside(membership_view: &MembershipView, own: Component) -> Vec<(SocketAddr, Other)> {
    let mut voters = Vec::new();
    for controller in &membership_view.controllers {
        for (&component, etcd_member) in &controller.etcd_members {
            let (EtcdMemberState::Voting { id }
            | EtcdMemberState::Broken { id, .. }
            | EtcdMemberState::Retiring { id }) = &etcd_member.member_state
            else {
                continue;
            };
            let is_own = controller.id == membership_view.me.id && component == own;
            if component.etcd_cluster() == own.etcd_cluster() && !is_own {
                let other = Other {
                    node: controller.name.clone(),
                    id: id.clone(),
                    is_auxiliary: matches!(component, Component::Auxiliary(_)),
                    is_broken: matches!(etcd_member.member_state, EtcdMemberState::Broken { .. }),
                    answer: None,
                };
                voters.push((etcd_member.sockets.client, other));
            }
        }
    }
    voters
}

#[cfg(test)]
mod tests {
    use evenkeel_api::{
        etcd::{Cause, EtcdMember, Sockets},
        membership::{Controller, Phase},
    };

    use super::*;
    use crate::{membership::join_state::tests::membership_view, rollout::generation::tests::running};

    #[test]
    fn a_broken_member_and_an_own_auxiliary_still_vote() {
        let at = SocketAddr::from(([192, 0, 2, 1], 2379));
        let etcd_member = |member_state| EtcdMember::new(Sockets { client: at, peer: at }, member_state);
        let mut membership_view = membership_view(&running(), Phase::Member);
        membership_view
            .me
            .etcd_members
            .insert(Component::Etcd, etcd_member(EtcdMemberState::Voting { id: "a".into() }));
        membership_view
            .me
            .etcd_members
            .insert(Component::Auxiliary(1), etcd_member(EtcdMemberState::Retiring { id: "b".into() }));
        membership_view.me.etcd_members.insert(Component::Auxiliary(2), etcd_member(EtcdMemberState::Vacant));
        let broken = etcd_member(EtcdMemberState::Broken { id: "c".into(), cause: Cause::Wiped });
        membership_view.controllers[0].etcd_members.insert(Component::Etcd, broken);
        membership_view.controllers.push(Controller::from(&membership_view.me));
        let others = beside(&membership_view, Component::Etcd);
        let seen =
            Vec::from_iter(others.iter().map(|(_, other)| (other.id.as_str(), other.is_auxiliary, other.is_broken)));
        assert_eq!(seen, [("c", false, true), ("b", true, false)]);
    }
}
