//! A node's word to the controllers: whether it is worth a write, and what a refusal of it means.

use evenkeel_api::{
    diagnosis::Diagnosis,
    membership::{Member, Membership, MembershipView, Role},
    node_api::{Code, Heartbeat},
    node_state::{NodeState, cluster_view::JoinState},
};

use crate::{
    etcd::{
        local_members,
        repair::{self, Policy},
    },
    membership::admission,
    rollout::{self, following},
};

/// Most words repeat the last one, and those must not queue for a change to the membership. `now` is in Unix seconds.
pub fn is_news(membership: &Membership, member: &Member, sync: &Heartbeat, policy: &Policy, now: i64) -> bool {
    let has_new_profile = sync.profile.as_ref().is_some_and(|profile| *profile != member.profile);
    let has_moved = sync.address.is_some_and(|address| address != member.identity.address)
        || admission::has_lost_address(member, sync) != member.has_lost_address;
    let has_come_further =
        (sync.reached.is_some() && member.phase.is_joining()) || admission::catches_up(member, sync, membership);
    let has_news_of_rollout_progress =
        sync.rollout_progress.iter().any(|report| rollout::is_news(membership, member, report, now));
    let has_news_of_etcd_members =
        sync.etcd_members.as_ref().filter(|reports| !reports.is_empty()).is_some_and(|reports| {
            let mut heard = membership.clone();
            repair::hear(&mut heard, &member.id, reports, policy, now);
            heard != *membership
        });
    has_new_profile || has_moved || has_come_further || has_news_of_rollout_progress || has_news_of_etcd_members
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refused {
    /// The node no longer belongs to the cluster.
    Out,
    /// Another host runs the node.
    Duplicate,
    /// No retry changes the answer.
    ForGood,
    ForNow,
}

/// `code` is absent if no controller has answered.
pub fn refused(code: Option<Code>, is_joining: bool) -> Refused {
    match code {
        Some(Code::Removed) => Refused::Out,
        Some(Code::Duplicate) => Refused::Duplicate,
        // A member that is not known has more likely reached a damaged record than been forgotten.
        Some(Code::Unknown) if is_joining => Refused::Out,
        Some(Code::Token | Code::Conflict | Code::Forbidden | Code::Invalid) => Refused::ForGood,
        _ => Refused::ForNow,
    }
}

/// What the cluster says to a node.
#[derive(Clone, Debug, PartialEq)]
pub enum ClusterAnswer {
    MembershipView(Box<MembershipView>),
    /// It has been removed, or was never admitted.
    Out,
    /// Another host runs this node.
    Duplicate(Diagnosis),
}

/// Takes in what the cluster has said.
pub fn apply_answer(node: &mut NodeState, heard: &ClusterAnswer) {
    let membership_view = match heard {
        _ if node.cluster.is_out() => return,
        ClusterAnswer::Out => return node.cluster.join_state = node.cluster.join_state.once_out(),
        ClusterAnswer::Duplicate(failure) => return node.cluster.stay_out_as_duplicate(failure.clone()),
        ClusterAnswer::MembershipView(membership_view) => membership_view,
    };
    // One controller can lag behind another, and a list with nobody to turn to would strand the node.
    let known = node.cluster.membership_view.as_ref().map_or((0, 0), |known| (known.epoch, known.revision));
    let is_stale = (membership_view.epoch, membership_view.revision) < known
        || membership_view.epoch < node.generations.desired.epoch;
    if is_stale
        || membership_view.me.id != node.id
        || !membership_view.controllers.iter().any(|other| other.phase.serves())
    {
        return;
    }
    if node.cluster.is_joining() {
        node.pod_subnet = membership_view.me.pod_subnet;
        if membership_view.me.phase.serves() {
            node.cluster.join_state = JoinState::Member;
        }
    }
    local_members::apply_membership(node, membership_view);
    // Otherwise each change to one node would have every worker write its state.
    let heard = MembershipView { keys: None, receipt: None, ..MembershipView::clone(membership_view) };
    let says_the_same = |known: &MembershipView| {
        MembershipView { revision: heard.revision, nodes: heard.nodes, ..known.clone() } == heard
    };
    let is_news = match node.role {
        Role::Controller => node.cluster.membership_view.as_ref() != Some(&heard),
        Role::Worker => !node.cluster.membership_view.as_ref().is_some_and(says_the_same),
    };
    if is_news {
        node.cluster.membership_view = Some(heard);
        node.cluster.receipt = membership_view.receipt.clone();
    }
    node.cluster.known_addresses.clear();
    following::drop_obsolete(node);
}

/// What the log should say of the change from `before`.
pub fn news_since(node: &NodeState, before: &NodeState) -> Vec<String> {
    let names = |state: &NodeState| {
        let all = state
            .cluster
            .membership_view
            .iter()
            .flat_map(|membership_view| &membership_view.controllers)
            .filter(|other| other.phase.serves());
        all.map(|controller| controller.name.as_str()).collect::<Vec<_>>().join(", ")
    };
    let news = [
        (
            !before.cluster.is_admitted() && node.cluster.is_admitted(),
            format!("admitted, with the pod subnet {}", node.pod_subnet),
        ),
        (
            before.cluster.is_joining() && node.cluster.join_state == JoinState::Member,
            format!("joined as a {}", node.role),
        ),
        (
            !before.cluster.is_out() && node.cluster.is_out(),
            "this node is out of the cluster, so its components stop".into(),
        ),
        (
            !before.cluster.is_duplicate() && node.cluster.is_duplicate(),
            node.cluster.why_out().map(|why| why.message).unwrap_or_default(),
        ),
        (
            before.generations.desired.epoch != node.generations.desired.epoch,
            format!(
                "the cluster was restored or recovered, and this node follows it into epoch {}",
                node.generations.desired.epoch
            ),
        ),
        (
            before.generations.desired.serial != node.generations.desired.serial,
            format!(
                "the cluster has given up generation {}, so this node goes back",
                before.generations.desired.number
            ),
        ),
        (names(before) != names(node), format!("the controllers are {}", names(node))),
        (
            !before.cluster.is_in_maintenance() && node.cluster.is_in_maintenance(),
            "maintenance begins: repairs are paused".into(),
        ),
        (before.cluster.is_in_maintenance() && !node.cluster.is_in_maintenance(), "maintenance has ended".into()),
    ];
    news.into_iter().filter_map(|(happened, text)| happened.then_some(text)).collect()
}

#[cfg(test)]
mod tests {
    use evenkeel_api::{membership::Phase, node_api::Milestone};

    use super::*;
    use crate::{membership::join_state::tests::membership_view, rollout::generation::tests::running};

    #[test]
    fn a_word_is_news_only_if_the_membership_does_not_have_it() {
        let node = running();
        let news = |phase, sync: &Heartbeat| {
            let member = membership_view(&node, phase).me;
            is_news(&Membership::default(), &member, sync, &Policy::of(&node.generations.desired.config.cluster), 0)
        };
        let profile = Some(membership_view(&node, Phase::Member).me.profile);
        let same = Heartbeat { profile, address: Some(node.identity.address), ..Heartbeat::default() };
        assert!(!news(Phase::Member, &same));
        assert!(news(Phase::Member, &Heartbeat { address: Some([192, 0, 2, 9].into()), ..same }));
        let prepared = Heartbeat { reached: Some(Milestone::Prepared), ..Heartbeat::default() };
        assert_eq!([news(Phase::Admitted, &prepared), news(Phase::Member, &prepared)], [true, false]);
    }

    #[test]
    fn only_a_joiner_is_out_for_being_unknown() {
        let of_both = |code| [true, false].map(|is_joining| refused(code, is_joining));
        assert_eq!(of_both(Some(Code::Unknown)), [Refused::Out, Refused::ForNow]);
        assert_eq!(of_both(Some(Code::Removed)), [Refused::Out; 2]);
        assert_eq!(of_both(Some(Code::Token)), [Refused::ForGood; 2]);
        assert_eq!(of_both(None), [Refused::ForNow; 2]);
    }
}
