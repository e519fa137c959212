//! What a controller's own word about its posts changes in the roster.

use std::collections::BTreeMap;

use evenkeel_config::Component;

use super::{Policy, Rule, is_unsettled};
use crate::{
    post::{Claim, Post, Report, Tenure},
    roster::{Founded, Member, Role, Roster},
};

/// A word that is repeated changes nothing. `now` is in Unix seconds.
pub fn hear(roster: &mut Roster, node_id: &str, reports: &BTreeMap<Component, Report>, policy: &Policy, now: i64) {
    let is_heard = |member: &&Member| member.role == Role::Controller && !member.phase.is_joining();
    let Some(member) = roster.members.get(node_id).filter(is_heard) else { return };
    let (is_kept, mut posts) = (policy.keeps_posts_of(member), member.posts.clone());
    for (component, report) in reports.iter().filter(|(component, _)| component.is_etcd()) {
        let first = || first_tenure(*component, &report.claim).filter(|_| is_kept);
        let known = posts.remove(component).or_else(|| Some(Post::new(report.sockets, first()?)));
        let Some(mut post) = known else { continue };
        if post.tenure != Tenure::Retired {
            post.moved |= post.sockets.peer != report.sockets.peer && post.tenure != Tenure::Vacant;
            (post.sockets, post.claim) = (report.sockets, report.claim.clone());
        }
        if let Component::Datastore(name) = component {
            let is_founded = match policy.rules.has(Rule::FoundOnce) {
                true => roster.founded.contains_key(&name.to_string()),
                false => roster.posts().any(|(_, of, post)| of == *component && post.tenure.is_voting()),
            };
            if !is_founded && is_kept && (&post.tenure, &post.claim) == (&Tenure::Vacant, &Claim::Ready) {
                (post.tenure, post.waiting) = (Tenure::Founding, None);
            }
            if post.tenure != Tenure::Vacant {
                roster.founded.entry(name.to_string()).or_insert_with(|| Founded { by: node_id.into(), at: now });
            }
        }
        heed_claim(&mut post);
        // A wait can end without a step, and the steward is then gone.
        if !roster.members.get(node_id).is_some_and(|member| is_unsettled(member, *component, &post, roster, policy)) {
            post.waiting = None;
        }
        posts.insert(*component, post);
    }
    let is_dropped = |component: &Component| match component {
        Component::Datastore(name) => !policy.datastores.contains(name) && !reports.contains_key(component),
        _ => false,
    };
    let dropped: Vec<_> = posts.extract_if(.., |component, _| is_dropped(component)).collect();
    if let Some(member) = roster.members.get_mut(node_id) {
        member.posts = posts;
    }
    // A datastore that the operator has taken out of the config is over once no node keeps it.
    for (component, _) in dropped {
        let is_over = !roster.posts().any(|(_, of, _)| of == component);
        if let (Component::Datastore(name), true) = (component, is_over) {
            roster.founded.remove(&name.to_string());
        }
    }
}

/// A member that already runs is never told to stop on its own word: only etcd's list can say that it is none.
fn first_tenure(component: Component, claim: &Claim) -> Option<Tenure> {
    match claim {
        Claim::Holds { id } | Claim::Broken { id, .. } => Some(Tenure::Voting { id: id.clone() }),
        // The founder's member holds this very roster, and its node has yet to see it answer.
        Claim::Ready | Claim::Unfit if component == Component::Etcd => None,
        Claim::Ready | Claim::Unfit => Some(Tenure::Vacant),
    }
}

/// Makes the changes of tenure that need no look at etcd.
pub(crate) fn heed_claim(post: &mut Post) {
    let tenure = match (&post.tenure, &post.claim) {
        (Tenure::Founding, Claim::Holds { id }) => Tenure::Voting { id: id.clone() },
        (Tenure::Founding, Claim::Broken { id, cause }) => Tenure::Broken { id: id.clone(), cause: *cause },
        (Tenure::Broken { id: own, .. }, Claim::Holds { id }) if own == id => Tenure::Voting { id: id.clone() },
        (Tenure::Voting { id: own } | Tenure::Retiring { id: own }, Claim::Broken { id, cause }) if own == id => {
            Tenure::Broken { id: id.clone(), cause: *cause }
        }
        _ => return,
    };
    (post.tenure, post.waiting) = (tenure, None);
}
