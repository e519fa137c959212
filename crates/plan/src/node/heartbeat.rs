//! A node's heartbeat: whether it is worth a write to etcd, and what the node makes of the answer.

use evenkeel_api::{
    diagnosis::Diagnosis,
    membership::{Member, Membership, MembershipView},
    node_api::{Code, Heartbeat},
    node_state::{NodeState, cluster_view::JoinState},
};

use crate::{
    etcd::{
        local_members,
        members::{Policy, apply_reports},
    },
    membership::admission,
    rollout::{self, node_rollback},
};

/// Whether the heartbeat would change the membership. Most repeat the last one, and must not queue for a write.
/// `now` is in Unix seconds.
pub fn is_news(membership: &Membership, member: &Member, heartbeat: &Heartbeat, policy: &Policy, now: i64) -> bool {
    let has_new_profile = heartbeat.profile.as_ref().is_some_and(|profile| *profile != member.profile);
    let has_moved = heartbeat.address.is_some_and(|address| address != member.identity.address)
        || admission::has_new_secondary_address(member, heartbeat)
        || admission::has_lost_address(member, heartbeat) != member.has_lost_address;
    let has_come_further = (heartbeat.reached.is_some() && member.phase.is_joining())
        || admission::catches_up(member, heartbeat, membership);
    let has_rollout_news =
        heartbeat.rollout_progress.as_ref().is_some_and(|report| rollout::is_news(membership, member, report, now));
    let has_etcd_news = match &heartbeat.etcd_members {
        Some(reports) if !reports.is_empty() => {
            let mut updated = membership.clone();
            apply_reports(&mut updated, &member.id, reports, policy, now);
            updated != *membership
        }
        _ => false,
    };
    has_new_profile || has_moved || has_come_further || has_rollout_news || has_etcd_news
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

/// Updates the node's state with the answer to a heartbeat.
pub fn apply_answer(node: &mut NodeState, answer: &ClusterAnswer) {
    if node.cluster.is_out() {
        return;
    }
    match answer {
        ClusterAnswer::Out => node.cluster.mark_removed(),
        ClusterAnswer::Duplicate(failure) => node.cluster.stay_out_as_duplicate(failure.clone()),
        ClusterAnswer::MembershipView(view) => apply_view(node, view),
    }
}

fn apply_view(node: &mut NodeState, view: &MembershipView) {
    let is_stale = node.cluster.is_ahead_of(view) || view.epoch < node.generations.desired.epoch;
    // A view with no serving controller would leave the node with nobody to ask.
    let has_serving_controller = view.controllers.iter().any(|controller| controller.phase.serves());
    if is_stale || view.me.id != node.id || !has_serving_controller {
        return;
    }
    if node.cluster.is_joining() {
        node.pod_subnet = view.me.pod_subnet;
        node.secondary_pod_subnet = view.me.secondary_pod_subnet;
        if view.me.phase.serves() {
            node.cluster.join_state = JoinState::Member;
        }
    }
    local_members::apply_membership(node, view);
    node.cluster.store_view(view, node.role);
    node_rollback::drop_obsolete(node);
}

/// The log lines for what an answer has changed since `before`.
pub fn news_since(node: &NodeState, before: &NodeState) -> Vec<String> {
    let mut news = Vec::new();
    if !before.cluster.is_admitted() && node.cluster.is_admitted() {
        let secondary = node.secondary_pod_subnet.map(|subnet| format!(" and {subnet}")).unwrap_or_default();
        news.push(format!("admitted, with the pod subnet {}{secondary}", node.pod_subnet));
    }
    if before.cluster.is_joining() && node.cluster.is_member() {
        news.push(format!("joined as a {}", node.role));
    }
    if !before.cluster.is_out() && node.cluster.is_out() {
        news.push("this node is out of the cluster, so its components stop".into());
    }
    if !before.cluster.is_duplicate() && node.cluster.is_duplicate() {
        news.extend(node.cluster.why_out().map(|why| why.message));
    }
    let was = &before.generations.desired;
    let is = &node.generations.desired;
    if was.epoch != is.epoch {
        news.push(format!("the cluster was restored or recovered, and this node follows it into epoch {}", is.epoch));
    }
    if was.serial != is.serial {
        news.push(format!("the cluster has given up generation {}, so this node goes back", was.number));
    }
    if serving_controllers(before) != serving_controllers(node) {
        news.push(format!("the controllers are {}", serving_controllers(node).join(", ")));
    }
    match (before.cluster.is_in_maintenance(), node.cluster.is_in_maintenance()) {
        (false, true) => news.push("maintenance begins: repairs are paused".into()),
        (true, false) => news.push("maintenance has ended".into()),
        _ => {}
    }
    news
}

fn serving_controllers(node: &NodeState) -> Vec<&str> {
    let all = node.cluster.membership_view.iter().flat_map(|view| &view.controllers);
    all.filter(|controller| controller.phase.serves()).map(|controller| controller.name.as_str()).collect()
}

#[cfg(test)]
mod tests {
    use evenkeel_api::{membership::Phase, node_api::Milestone};

    use super::*;
    use crate::{membership::join_state::tests::membership_view, rollout::generation::tests::running};

    #[test]
    fn a_heartbeat_is_news_only_if_the_membership_does_not_have_it() {
        let node = running();
        let news = |phase, heartbeat: &Heartbeat| {
            let member = membership_view(&node, phase).me;
            is_news(
                &Membership::default(),
                &member,
                heartbeat,
                &Policy::of(&node.generations.desired.config.cluster),
                0,
            )
        };
        let profile = Some(membership_view(&node, Phase::Member).me.profile);
        let same = Heartbeat { profile, address: Some(node.identity.address), ..Heartbeat::default() };
        assert!(!news(Phase::Member, &same));
        assert!(news(Phase::Member, &Heartbeat { secondary_address: "2001:db8::1".parse().ok(), ..same.clone() }));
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
