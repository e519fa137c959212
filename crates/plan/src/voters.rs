//! Which etcd members a controller compares its own with.

use std::net::SocketAddr;

use evenkeel_config::Component;

use crate::{anchor::Other, post::Tenure, roster::Share};

/// The other voters in the cluster of this node's member `own`, with their client addresses and as yet no answer.
pub fn beside(share: &Share, own: Component) -> Vec<(SocketAddr, Other)> {
    let mut voters = Vec::new();
    for controller in &share.controllers {
        for (&member, post) in &controller.posts {
            let (Tenure::Voting { id } | Tenure::Broken { id, .. } | Tenure::Retiring { id }) = &post.tenure else {
                continue;
            };
            if member.etcd_cluster() == own.etcd_cluster() && (&controller.id, member) != (&share.me.id, own) {
                let other = Other {
                    node: controller.name.clone(),
                    id: id.clone(),
                    is_auxiliary: matches!(member, Component::Auxiliary(_)),
                    is_broken: matches!(post.tenure, Tenure::Broken { .. }),
                    answer: None,
                };
                voters.push((post.sockets.client, other));
            }
        }
    }
    voters
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        node_state::tests::running,
        post::{Cause, Post, Sockets},
        roster::{Controller, Phase},
        standing::tests::share,
    };

    #[test]
    fn a_broken_member_and_an_own_auxiliary_still_vote() {
        let at = SocketAddr::from(([192, 0, 2, 1], 2379));
        let post = |tenure| Post::new(Sockets { client: at, peer: at }, tenure);
        let mut share = share(&running(), Phase::Member);
        share.me.posts.insert(Component::Etcd, post(Tenure::Voting { id: "a".into() }));
        share.me.posts.insert(Component::Auxiliary(1), post(Tenure::Retiring { id: "b".into() }));
        share.me.posts.insert(Component::Auxiliary(2), post(Tenure::Vacant));
        let broken = post(Tenure::Broken { id: "c".into(), cause: Cause::Wiped });
        share.controllers[0].posts.insert(Component::Etcd, broken);
        share.controllers.push(Controller::from(&share.me));
        let others = beside(&share, Component::Etcd);
        let seen = Vec::from_iter(others.iter().map(|(_, it)| (it.id.as_str(), it.is_auxiliary, it.is_broken)));
        assert_eq!(seen, [("c", false, true), ("b", true, false)]);
    }
}
