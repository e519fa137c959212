//! Whether an etcd cluster is lost, and which data on this host it can be recovered from.

use std::{net::SocketAddr, time::Duration};

use evenkeel_api::{
    etcd::{Cause, EtcdMemberState, local_member::Permission, member_name},
    node_state::NodeState,
};
use evenkeel_config::{Component, EtcdCluster};

/// A busy host can miss one question.
const SILENT_FOR: Duration = Duration::from_secs(3);
/// Members that are enough for a quorum get the time for several elections.
const LEADERLESS_FOR: Duration = Duration::from_secs(30);

/// A voter, as this node last knew it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Voter {
    pub name: String,
    pub client: SocketAddr,
    pub is_own: bool,
    /// It was a learner then, and counts only if it answers as a voter.
    pub is_doubtful: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Answer {
    None,
    /// With the index up to which it knows its log to be committed.
    NoQuorum(u64),
    Quorum,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Verdict {
    Alive(Voter),
    Lost(SurvivingData),
}

/// What is left of an etcd cluster with no quorum.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SurvivingData {
    pub voters: usize,
    pub own_answers: bool,
    /// The voters on other hosts that answer, each with its commit index.
    pub others: Vec<(String, u64)>,
}

/// `own` is where this node's permanent member listens now.
pub fn voters(node: &NodeState, cluster: EtcdCluster, own: SocketAddr) -> Vec<Voter> {
    let mut voters = vec![Voter { name: node.identity.name.clone(), client: own, is_own: true, is_doubtful: false }];
    for controller in node.cluster.membership_view.iter().flat_map(|view| &view.controllers) {
        let is_own = controller.id == node.id;
        for (component, etcd_member) in &controller.etcd_members {
            // A learner may have been promoted since.
            let may_vote = !matches!(etcd_member.member_state, EtcdMemberState::Vacant | EtcdMemberState::Retired);
            if may_vote && component.etcd_cluster() == Some(cluster) && !(is_own && *component == cluster.component()) {
                voters.push(Voter {
                    name: member_name(&controller.name, *component),
                    client: etcd_member.sockets.client,
                    is_own,
                    is_doubtful: matches!(etcd_member.member_state, EtcdMemberState::Learning(_)),
                });
            }
        }
    }
    voters
}

/// Absent: ask again. `asked_for` is how long ago the first round of questions began.
pub fn judge(answers: &[(Voter, Answer)], asked_for: Duration) -> Option<Verdict> {
    if let Some((voter, _)) = answers.iter().find(|(_, answer)| *answer == Answer::Quorum) {
        return Some(Verdict::Alive(voter.clone()));
    }
    let running = answers.iter().filter_map(|(voter, answer)| match answer {
        Answer::NoQuorum(index) => Some((voter, *index)),
        _ => None,
    });
    let voters = answers.iter().filter(|(voter, answer)| !voter.is_doubtful || *answer != Answer::None).count();
    let timeout = if running.clone().count() * 2 > voters { LEADERLESS_FOR } else { SILENT_FOR };
    let own_answers = running.clone().any(|(voter, _)| voter.is_own);
    let others = running.filter(|(voter, _)| !voter.is_own).map(|(voter, index)| (voter.name.clone(), index));
    if asked_for < timeout {
        return None;
    }
    Some(Verdict::Lost(SurvivingData { voters, own_answers, others: others.collect() }))
}

/// The members on this host whose data is a voter's. What the cluster has given up must never run again.
pub fn survivors(node: &NodeState, cluster: EtcdCluster) -> Vec<Component> {
    let mut survivors = Vec::new();
    for (component, local_member) in &node.etcd.local_members {
        let recorded = node.cluster.membership_view.as_ref().and_then(|view| view.me.etcd_members.get(component));
        let has_diverged = recorded.is_some_and(|member| {
            matches!(member.member_state, EtcdMemberState::Broken { cause: Cause::Diverged, .. })
        });
        let has_voters_data = match local_member.permission {
            Permission::Voting | Permission::Retiring => true,
            // A recovery that was cut short has named its new member in the membership already.
            Permission::None => local_member.member.is_some(),
            Permission::Bootstrapping | Permission::Learning | Permission::Retired => false,
        };
        if component.etcd_cluster() == Some(cluster) && has_voters_data && !has_diverged {
            survivors.push(*component);
        }
    }
    survivors
}

#[cfg(test)]
mod tests {
    use evenkeel_api::{
        etcd::{EtcdMember, Sockets, local_member::LocalMember},
        membership::Phase,
    };

    use super::*;
    use crate::{membership::join_state::tests, rollout::generation::tests::running};

    fn judged(answers: &[Answer], seconds: u64) -> Option<Verdict> {
        let voter = |n| Voter {
            name: format!("n{n}"),
            client: ([192, 0, 2, n], 2379).into(),
            is_own: n == 1,
            is_doubtful: n == 4,
        };
        judge(&Vec::from_iter((1..).map(voter).zip(answers.iter().copied())), Duration::from_secs(seconds))
    }

    #[test]
    fn one_proof_of_a_quorum_is_enough_even_from_another_host() {
        assert!(matches!(judged(&[Answer::None, Answer::Quorum, Answer::None], 99), Some(Verdict::Alive(_))));
    }

    #[test]
    fn members_that_could_elect_a_leader_get_the_time_to() {
        let two = [Answer::NoQuorum(4), Answer::NoQuorum(5), Answer::None];
        let one = [Answer::NoQuorum(4), Answer::None];
        assert_eq!([judged(&two, 29), judged(&one, 0)], [None, None]);
        assert_eq!(judged(&two, 30), Some(Verdict::Lost(surviving(3, true, &["n2"]))));
        assert_eq!(judged(&one, 3), Some(Verdict::Lost(surviving(2, true, &[]))));
    }

    #[test]
    fn a_silent_learner_does_not_raise_the_quorum() {
        let answers = [Answer::None, Answer::NoQuorum(5), Answer::None, Answer::None];
        assert_eq!(judged(&answers, 3), Some(Verdict::Lost(surviving(3, false, &["n2"]))));
    }

    fn surviving(voters: usize, own_answers: bool, others: &[&str]) -> SurvivingData {
        SurvivingData { voters, own_answers, others: others.iter().map(|name| (name.to_string(), 5)).collect() }
    }

    #[test]
    fn a_member_that_was_outvoted_for_its_data_is_no_survivor() {
        let mut node = running();
        node.etcd.local_members = [(Component::Etcd, LocalMember::restored("1".into()))].into();
        let mut membership_view = tests::membership_view(&node, Phase::Member);
        let sockets = Sockets { client: node.own_node_api(), peer: node.own_node_api() };
        let broken = EtcdMemberState::Broken { id: "1".into(), cause: Cause::Diverged };
        membership_view.me.etcd_members.insert(Component::Etcd, EtcdMember::new(sockets, broken));
        assert_eq!(survivors(&node, EtcdCluster::Main), [Component::Etcd]);
        node.cluster.membership_view = Some(membership_view);
        assert!(survivors(&node, EtcdCluster::Main).is_empty());
    }

    #[test]
    fn data_that_never_voted_or_was_given_up_is_no_survivor() {
        let mut node = running();
        let learner = LocalMember { permission: Permission::Learning, ..LocalMember::restored("1".into()) };
        let [first, second] = Component::AUXILIARIES;
        node.etcd.local_members =
            [(Component::Etcd, learner), (first, LocalMember::restored("2".into())), (second, LocalMember::default())]
                .into();
        assert_eq!(survivors(&node, EtcdCluster::Main), [first]);
    }
}
