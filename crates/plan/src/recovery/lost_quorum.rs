//! When `etcd recover` must not go on, and what it tells the operator when it may.

use std::collections::BTreeMap;

use evenkeel_api::diagnosis::Diagnosis;
use evenkeel_config::EtcdCluster;

use super::quorum::SurvivingData;

/// The question before a recovery that leaves the main etcd alone.
pub const OLD_DATASTORE_MEMBERS_MUST_BE_OFF: &str =
    "The other members of these datastores must be off: whatever they still accept is lost.";

/// The etcd clusters that have no quorum, the main one first.
pub type LostClusters = BTreeMap<EtcdCluster, SurvivingData>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Refusal {
    HasQuorum,
    QuorumReturned,
    /// This member did not answer at first, and now does.
    MemberReturned {
        cluster: EtcdCluster,
        member: String,
    },
    /// This node's member was down from the start, its data is sound, and the others need only it for a quorum.
    OwnMemberWouldCompleteQuorum(EtcdCluster),
    /// Another node is in a later epoch than this node's data.
    Outdated {
        newer_node: String,
    },
    NoUsableData {
        faults: Vec<String>,
    },
}

/// The last check before the clusters in `recovering` are replaced.
///
/// `first` is from before this node's members were stopped. `later` is from afterwards, so it cannot show a quorum that
/// needs one of them.
pub fn check_still_lost(recovering: &[EtcdCluster], first: &LostClusters, later: &LostClusters) -> Result<(), Refusal> {
    if recovering.iter().any(|cluster| !later.contains_key(cluster)) {
        return Err(Refusal::QuorumReturned);
    }
    for (&cluster, later) in later {
        let Some(first) = first.get(&cluster) else { continue };
        for (member, _) in &later.others {
            if first.others.iter().all(|(earlier, _)| earlier != member) {
                return Err(Refusal::MemberReturned { cluster, member: member.clone() });
            }
        }
        let own_completes_quorum = !later.others.is_empty() && (later.others.len() + 1) * 2 > later.voters;
        if own_completes_quorum && !first.own_answers {
            return Err(Refusal::OwnMemberWouldCompleteQuorum(cluster));
        }
    }
    Ok(())
}

/// What is lost if the cluster is recovered from this node's member, whose log ends at `last_index`.
pub fn consequences(cluster: EtcdCluster, last_index: u64, surviving: &SurvivingData) -> Vec<String> {
    let mut lines =
        vec![format!("{cluster} keeps every write that this node has received. Any that only others have is lost.")];
    for (name, index) in &surviving.others {
        if *index > last_index {
            let count = index - last_index;
            lines.push(format!("{name} has {count} later entries of {cluster}; a recovery there would keep them."));
        }
    }
    lines
}

impl From<Refusal> for Diagnosis {
    fn from(refusal: Refusal) -> Self {
        let unchanged = |why: &str| Self::new(format!("{why}; nothing was changed"));
        let has_quorum = |why: &str| {
            unchanged(why).hint(
                "a broken member is rebuilt by itself; remove a node that is gone for good with \
                 `evenkeel node remove NAME`",
            )
        };
        let may_be_alive = |cluster: EtcdCluster, why: &str| {
            unchanged(&format!("{cluster} may need no recovery: {why}"))
                .hint("run `evenkeel start`, and recover only if `evenkeel status` then still says so")
        };
        match refusal {
            Refusal::HasQuorum => has_quorum("etcd has a quorum, so there is nothing to recover"),
            Refusal::QuorumReturned => has_quorum("the other members have a quorum again"),
            Refusal::MemberReturned { cluster, member } => {
                may_be_alive(cluster, &format!("the member {member} has come back"))
            }
            Refusal::OwnMemberWouldCompleteQuorum(cluster) => {
                may_be_alive(cluster, "this node's member is not running, and would complete a quorum")
            }
            Refusal::Outdated { newer_node: name } => {
                unchanged(&format!("{name} has followed a restore or recovery that is newer than this node's data"))
                    .hint(format!(
                        "this node follows once it reaches a controller of that cluster; to give that cluster up \
                         instead, turn {name} off and run this again"
                    ))
            }
            Refusal::NoUsableData { faults } => {
                Self { details: faults, ..unchanged("this node has no data that a recovery could use") }.hint(
                    "run `evenkeel etcd recover` on a controller whose data is sound, or else \
                     `evenkeel etcd restore FILE`; `evenkeel etcd snapshot list` shows the backups",
                )
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MAIN: EtcdCluster = EtcdCluster::Main;

    fn lost(voters: usize, own_answers: bool, others: &[&str]) -> LostClusters {
        let others = others.iter().map(|name| (name.to_string(), 5)).collect();
        [(MAIN, SurvivingData { voters, own_answers, others })].into()
    }

    #[test]
    fn a_quorum_that_only_lacks_this_nodes_stopped_member_is_not_lost() {
        let later = lost(3, false, &["n2"]);
        let check = |first: LostClusters| check_still_lost(&[MAIN], &first, &later);
        assert_eq!(check(lost(3, false, &["n2"])), Err(Refusal::OwnMemberWouldCompleteQuorum(MAIN)));
        assert_eq!(check(lost(3, true, &[])), Err(Refusal::MemberReturned { cluster: MAIN, member: "n2".into() }));
        assert_eq!(check(lost(3, true, &["n2"])), Ok(()));
        assert_eq!(check_still_lost(&[MAIN], &lost(1, false, &[]), &lost(1, false, &[])), Ok(()));
    }

    #[test]
    fn a_quorum_that_has_returned_ends_the_recovery() {
        assert_eq!(check_still_lost(&[MAIN], &lost(3, true, &[]), &LostClusters::new()), Err(Refusal::QuorumReturned));
    }

    #[test]
    fn only_a_member_with_a_longer_log_is_named() {
        let surviving = &lost(5, true, &["n2"])[&MAIN];
        assert!(consequences(MAIN, 3, surviving)[1].starts_with("n2 has 2 later entries"));
        assert_eq!(consequences(MAIN, 5, surviving).len(), 1);
    }
}
