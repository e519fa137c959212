//! A node's join state, as the node itself sees it: joining, a member, or out.

use std::net::IpAddr;

use evenkeel_api::{
    membership::{Endpoints, Maintenance, Member, Phase, Profile},
    node_api::Milestone,
    node_state::{
        NodeState,
        cluster_view::{JoinState, removed},
        generations::Generation,
    },
    status::Progress,
};
use evenkeel_config::{Component, Node};

use crate::{
    components::{render, supervise::Exit},
    etcd::health::ExitCause,
};

/// A join fails once one component has had this many false starts in a row.
pub const FALSE_STARTS_END_A_JOIN: u32 = 2;

/// How far the join has come. `works` is true when all but the cluster's own part is verified.
pub fn milestone(node: &NodeState, can_start_etcd: bool, works: bool) -> Option<Milestone> {
    match node.cluster.join_state {
        JoinState::GivingUp { .. } => Some(Milestone::GaveUp),
        JoinState::Joining { .. } if works => Some(Milestone::Verified {
            added_member: node.etcd.local_member(Component::Etcd).added_member.map(|added_member| added_member.id),
        }),
        JoinState::Joining { .. } if can_start_etcd => Some(Milestone::Prepared),
        _ => None,
    }
}

/// Whether the cluster knows this node as it is, and counts it as a member.
pub fn membership_progress(node: &NodeState, heartbeat: &Progress, profile: Option<&Profile>) -> Progress {
    let me = node.cluster.membership_view.as_ref().map(|membership_view| &membership_view.me);
    let waiting = me.and_then(|me| me.waiting.as_deref());
    match (&node.cluster.join_state, heartbeat) {
        (JoinState::Removed, _) => Progress::Failed(removed()),
        (JoinState::Undone { failure } | JoinState::Duplicate { failure }, _) => Progress::Failed(failure.clone()),
        (JoinState::GivingUp { failure, .. }, _) => {
            let held_up = heartbeat.reason().or(waiting).map(|why| format!(" ({why})")).unwrap_or_default();
            Progress::Working(format!("undoing the join{held_up}, because {}", failure.message))
        }
        (_, Progress::Retrying(_) | Progress::Failed(_)) => heartbeat.clone(),
        (JoinState::Joining { .. }, _) => Progress::Working(match (me, waiting) {
            (_, Some(why)) => why.into(),
            (None, _) => "asking to be admitted".into(),
            (Some(_), _) => "waiting to be counted as a member".into(),
        }),
        _ if profile.is_none() => Progress::Pending,
        _ if me.map(|me| &me.profile) == profile => Progress::Done(()),
        _ => Progress::Working("telling the cluster of this node".into()),
    }
}

/// What a node tells the cluster of itself.
pub fn profile(generation: &Generation, endpoints: Endpoints, resolvers: &[IpAddr]) -> Profile {
    let Node { labels, taints, .. } = generation.node().cloned().unwrap_or_default();
    Profile { endpoints, labels, taints, resolvers: resolvers.to_vec() }
}

/// The profile with which a node applies, before it has keys to be rendered with.
pub fn first_profile(node: &NodeState) -> Option<Profile> {
    let Generation { config, document, .. } = &node.generations.desired;
    let endpoints = render::preview(config, *document, &node.identity, node.role).ok()?.endpoints()?;
    Some(profile(&node.generations.desired, endpoints, &[]))
}

/// Whether an exit looks like one that no retry can cure.
pub fn is_false_start(exit: Exit, was_healthy: bool, log: &str) -> bool {
    matches!(exit, Exit::Status(_)) && !was_healthy && !ExitCause::of(log).is_due_to_other_members()
}

/// The first controller's own entry in a new membership.
pub fn bootstrap_member(node: &NodeState, profile: Profile) -> Result<Member, evenkeel_pki::Error> {
    Ok(Member {
        id: node.id.clone(),
        identity: node.identity.clone(),
        role: node.role,
        key: node.key.digest()?,
        phase: Phase::Member,
        pod_subnet: node.pod_subnet,
        secondary_pod_subnet: node.secondary_pod_subnet,
        profile,
        // Before all others, whatever the clocks say.
        admitted_at: 0,
        token: None,
        added_member: None,
        etcd_members: Default::default(),
        maintenance: Maintenance::Off,
        waiting: None,
        has_lost_address: false,
        is_behind: false,
        rollout_progress: Default::default(),
    })
}

#[cfg(test)]
pub(crate) mod tests {
    use std::net::SocketAddr;

    use evenkeel_api::{
        diagnosis::Diagnosis,
        membership::{AddedMember, ControlPlane, Controller, Membership, MembershipView, Role},
        node_api::TokenSecret,
    };
    use evenkeel_config::Secret;

    use super::*;
    use crate::{
        node::heartbeat::{self, ClusterAnswer},
        rollout::generation::tests::running,
    };

    fn endpoints(last: u8) -> Endpoints {
        let at = |port| SocketAddr::from(([192, 0, 2, last], port));
        let control_plane = Some(ControlPlane { api: at(6443), etcd: at(2379), etcd_peer: at(2380) });
        Endpoints { node_api: at(6442), kubelet: at(10250), control_plane }
    }

    /// The view of `node` in a cluster with one other controller.
    pub fn membership_view(node: &NodeState, phase: Phase) -> MembershipView {
        let me =
            Member { phase, ..bootstrap_member(node, profile(&node.generations.desired, endpoints(1), &[])).unwrap() };
        let other = Controller {
            id: "other".into(),
            name: "n2".into(),
            key: me.key,
            phase: Phase::Member,
            endpoints: endpoints(2),
            etcd_members: Default::default(),
            is_behind: false,
        };
        MembershipView {
            epoch: 1,
            revision: 5,
            controllers: vec![other],
            nodes: 2,
            ..Membership::default().view_of(&me)
        }
    }

    fn joiner() -> NodeState {
        let token_secret = TokenSecret { id: "id".into(), secret: Secret::new("hunter2") };
        let mut node = running();
        node.cluster.join_state = JoinState::Joining { token_secret };
        node.cluster.known_addresses = vec![endpoints(9).node_api];
        node.cluster.inherited = Some(1);
        node
    }

    fn told(mut node: NodeState, phase: Phase, change: impl FnOnce(&mut MembershipView)) -> NodeState {
        let mut membership_view = membership_view(&node, phase);
        change(&mut membership_view);
        heartbeat::apply_answer(&mut node, &ClusterAnswer::MembershipView(membership_view.into()));
        node
    }

    fn added_member(id: &str) -> Option<AddedMember> {
        Some(AddedMember { id: id.into(), initial_cluster: String::new() })
    }

    #[test]
    fn a_member_has_forgotten_its_token_and_keeps_its_member_id() {
        let learner =
            told(joiner(), Phase::Prepared, |membership_view| membership_view.me.added_member = added_member("a"));
        assert_eq!(
            (render::place(&learner).votes, learner.contacts()),
            (false, vec![endpoints(2).node_api, endpoints(1).node_api])
        );
        let member = told(learner, Phase::Member, |_| ());
        assert!(!serde_json::to_string(&member).unwrap().contains("hunter2"));
        assert_eq!(member.etcd.local_member(Component::Etcd).added_member, added_member("a"));
        assert_eq!(member.contacts(), [endpoints(1).node_api, endpoints(2).node_api]);
    }

    #[test]
    fn an_old_or_empty_list_leaves_the_last_good_one() {
        let node = told(running(), Phase::Member, |_| ());
        assert_eq!(told(node.clone(), Phase::Draining, |membership_view| membership_view.revision = 4), node);
        assert_eq!(told(node.clone(), Phase::Member, |membership_view| membership_view.controllers.clear()), node);
    }

    #[test]
    fn a_worker_stores_nothing_for_a_change_to_another_node() {
        let worker = told(NodeState { role: Role::Worker, ..running() }, Phase::Member, |_| ());
        let later = |membership_view: &mut MembershipView| (membership_view.revision, membership_view.nodes) = (9, 3);
        assert_eq!(told(worker.clone(), Phase::Member, later), worker);
        assert_eq!(told(worker, Phase::Draining, later).cluster.membership_view.unwrap().revision, 9);
    }

    #[test]
    fn only_a_join_is_undone_and_nothing_brings_a_removed_node_back() {
        let [mut failed, mut member] = [joiner(), running()];
        for node in [&mut failed, &mut member] {
            node.cluster.give_up(Diagnosis::new("bad flag"));
            heartbeat::apply_answer(node, &ClusterAnswer::Out);
        }
        assert!(matches!(&failed.cluster.join_state, JoinState::Undone { failure } if failure.message == "bad flag"));
        assert_eq!(failed.cluster.failure_to_report(Some(Diagnosis::new("etcd exited"))).unwrap().message, "bad flag");
        assert_eq!(told(member, Phase::Member, |_| ()).cluster.join_state, JoinState::Removed);
    }

    #[test]
    fn only_a_component_that_cannot_start_ends_a_join() {
        let flag = "unknown flag: --foo";
        assert!(is_false_start(Exit::Status(1), false, flag));
        assert!(!is_false_start(Exit::Signal(9), false, flag));
        assert!(!is_false_start(Exit::Status(1), true, "leaderelection lost"));
        for error in [
            "error validating peerURLs {ClusterID:1}: member count is unequal",
            "cannot fetch cluster info from peer urls: could not retrieve cluster information from the given URLs",
            "member a1 has already been bootstrapped",
        ] {
            let log = format!(r#"{{"level":"fatal","msg":"discovery failed","error":"{error}"}}"#);
            assert!(!is_false_start(Exit::Status(1), false, &log), "{error}");
        }
        let removed = r#"{"level":"warn","error":"the member has been permanently removed from the cluster"}"#;
        assert!(!is_false_start(Exit::Status(0), false, removed));
    }

    #[test]
    fn a_join_is_not_done_before_the_cluster_says_so() {
        let done = |node: NodeState| {
            let profile = profile(&node.generations.desired, endpoints(1), &[]);
            membership_progress(&node, &Progress::Pending, Some(&profile)).done().is_some()
        };
        assert!(!done(told(joiner(), Phase::Verified, |_| ())));
        assert!(done(told(joiner(), Phase::Member, |_| ())));
    }
}
