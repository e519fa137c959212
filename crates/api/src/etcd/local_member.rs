//! What a node remembers of each etcd member that it keeps, and so what it may do with that member's directory.

use serde::{Deserialize, Serialize};

use super::{Cause, EtcdMemberState, ReportedState};
use crate::membership::AddedMember;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct LocalMember {
    #[serde(rename = "right")]
    pub permission: Permission,
    /// The member ID and `--initial-cluster` that it was added with. The first controller has none.
    #[serde(rename = "seat")]
    pub added_member: Option<AddedMember>,
    /// The ID of the added member for which the directory was written.
    #[serde(rename = "seated")]
    pub data_member_id: Option<String>,
    /// The member ID under which it has answered with the present directory.
    pub member: Option<String>,
    /// The directory is from a bootstrap that never answered or a learner that never voted, so it holds no unique data.
    pub tentative: bool,
}

/// What the cluster has last allowed it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Permission {
    /// It must not run.
    #[default]
    None,
    #[serde(rename = "founding")]
    Bootstrapping,
    Learning,
    Voting,
    /// It votes, and is to get no more requests.
    Retiring,
    /// It must not run, and its directory can go.
    Retired,
}

impl LocalMember {
    pub fn bootstrap() -> Self {
        Self { permission: Permission::Bootstrapping, ..Self::default() }
    }

    /// A member whose directory was made by a restore.
    pub fn restored(member: String) -> Self {
        Self { permission: Permission::Voting, member: Some(member), ..Self::default() }
    }

    pub fn may_run(&self) -> bool {
        !matches!(self.permission, Permission::None | Permission::Retired)
    }

    /// Whether clients may be sent to it. A learner answers almost no request.
    pub fn serves(&self) -> bool {
        matches!(self.permission, Permission::Bootstrapping | Permission::Voting)
    }

    /// Whether it has never entered a cluster that others had made, so that a first start makes a new one.
    pub fn bootstraps(&self) -> bool {
        self.permission == Permission::Bootstrapping && self.member.is_none()
    }

    /// Follows the member's state in the membership. The caller has made sure that this is newer than any before it.
    pub fn follow(&mut self, member_state: &EtcdMemberState) {
        let is_own = |id: &String| self.id().is_none_or(|own| own == id);
        self.permission = match member_state {
            EtcdMemberState::Vacant => Permission::None,
            EtcdMemberState::Bootstrapping if self.permission == Permission::Voting => Permission::Voting,
            EtcdMemberState::Bootstrapping => Permission::Bootstrapping,
            EtcdMemberState::Learning(added_member) => {
                if self.id() != Some(&added_member.id) {
                    self.member = None;
                }
                self.added_member = Some(added_member.clone());
                Permission::Learning
            }
            EtcdMemberState::Broken { .. } if self.permission == Permission::Learning => Permission::Learning,
            EtcdMemberState::Voting { id } | EtcdMemberState::Broken { id, .. } | EtcdMemberState::Retiring { id } => {
                // The membership knows of a member that this directory is not, so that one's data is gone.
                let own = is_own(id) && self.may_run();
                self.member = Some(id.clone());
                match member_state {
                    _ if !own => Permission::None,
                    EtcdMemberState::Retiring { .. } => Permission::Retiring,
                    _ => Permission::Voting,
                }
            }
            EtcdMemberState::Retired => Permission::Retired,
        };
        self.tentative &= !matches!(self.permission, Permission::Voting | Permission::Retiring);
        if *member_state == EtcdMemberState::Vacant {
            self.added_member = None;
            self.member = None;
        }
    }

    /// The ID of its member, if that is known.
    pub fn id(&self) -> Option<&String> {
        self.member.as_ref().or(self.added_member.as_ref().map(|added_member| &added_member.id))
    }

    /// Call once the directory has been made ready for a start, and before that start.
    pub fn prepared(&mut self) {
        self.data_member_id = self.added_member.as_ref().map(|added_member| added_member.id.clone());
        self.tentative = matches!(self.permission, Permission::Learning | Permission::Bootstrapping);
    }

    /// Its process has answered under this ID. From now on it never starts without its log.
    pub fn answered(&mut self, id: &str) {
        if !self.may_run() || self.id().is_some_and(|own| own != id) {
            return;
        }
        self.member = Some(id.into());
        self.bootstrapped();
    }

    /// The cluster's first member has answered, and may be written to from now on.
    pub fn bootstrapped(&mut self) {
        if self.permission == Permission::Bootstrapping {
            self.permission = Permission::Voting;
            self.tentative = false;
        }
    }

    pub fn past(&self) -> DataHistory {
        match &self.added_member {
            _ if self.member.is_some() || matches!(self.permission, Permission::Voting | Permission::Retiring) => {
                DataHistory::Voting
            }
            Some(added_member) if self.data_member_id.as_ref() == Some(&added_member.id) => DataHistory::Learning,
            // Failed tries at a rebuild must not push the copies that matter out of the set-aside directory.
            _ if self.tentative => DataHistory::None,
            _ => DataHistory::Superseded,
        }
    }

    /// What to tell the controllers. `verdict` is from the health check, with the ID of the member that it judged.
    pub fn claim(&self, verdict: Option<(&str, Cause)>, is_fit: bool) -> ReportedState {
        let verdict = verdict.filter(|(id, _)| self.id().is_some_and(|own| own == id));
        match (&self.member, verdict) {
            (_, Some((id, cause))) => ReportedState::Broken { id: id.into(), cause },
            (Some(id), None) if self.permission == Permission::None => {
                ReportedState::Broken { id: id.clone(), cause: Cause::Wiped }
            }
            (Some(id), None) => ReportedState::Holds { id: id.clone() },
            (None, None) if is_fit && self.permission != Permission::Voting => ReportedState::Ready,
            (None, None) => ReportedState::Unfit,
        }
    }
}

/// How a member came by its data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DataHistory {
    /// The directory is from a bootstrap that never answered, or an earlier learner's.
    None,
    /// It begins anew, and the directory is an earlier member's.
    Superseded,
    /// It is joining, and the directory is that of its present member ID.
    Learning,
    /// It votes, so what it has stored may matter.
    Voting,
}

#[cfg(test)]
mod tests {
    use super::*;

    fn learning(id: &str) -> EtcdMemberState {
        EtcdMemberState::Learning(AddedMember { id: id.into(), initial_cluster: String::new() })
    }

    fn voting(id: &str) -> EtcdMemberState {
        EtcdMemberState::Voting { id: id.into() }
    }

    fn after(mut local_member: LocalMember, member_states: &[EtcdMemberState]) -> LocalMember {
        for member_state in member_states {
            local_member.follow(member_state);
        }
        local_member
    }

    fn started(mut local_member: LocalMember) -> LocalMember {
        local_member.prepared();
        local_member
    }

    #[test]
    fn a_voters_data_is_set_aside_only_for_a_new_member_id() {
        let voter = LocalMember::restored("a".into());
        let broken = after(voter, &[EtcdMemberState::Broken { id: "a".into(), cause: Cause::Damaged }]);
        assert_eq!((broken.may_run(), broken.past()), (true, DataHistory::Voting));
        assert!(!after(broken.clone(), &[EtcdMemberState::Vacant]).may_run());
        // It may never see the vacant state.
        for states in [&[EtcdMemberState::Vacant, learning("b")][..], &[learning("b")]] {
            let learner = after(broken.clone(), states);
            assert_eq!((learner.may_run(), learner.serves(), learner.past()), (true, false, DataHistory::Superseded));
            assert_eq!(started(learner).past(), DataHistory::Learning);
        }
    }

    #[test]
    fn a_failed_learner_leaves_no_copy_and_a_promoted_one_does() {
        let learner = started(after(LocalMember::default(), &[learning("a")]));
        assert_eq!(after(learner.clone(), &[learning("b")]).past(), DataHistory::None);
        assert_eq!(after(learner, &[voting("a"), learning("b")]).past(), DataHistory::Superseded);
    }

    #[test]
    fn a_bootstrap_keeps_what_it_finds_and_happens_once() {
        assert_eq!(LocalMember::bootstrap().past(), DataHistory::Superseded);
        let mut first_controller = started(LocalMember::bootstrap());
        assert_eq!((first_controller.bootstraps(), first_controller.past()), (true, DataHistory::None));
        first_controller.answered("a");
        let first_controller = after(first_controller, &[EtcdMemberState::Bootstrapping]);
        assert_eq!((first_controller.bootstraps(), first_controller.past()), (false, DataHistory::Voting));
    }

    #[test]
    fn a_verdict_about_another_member_counts_for_nothing() {
        let mut learner = started(after(LocalMember::restored("a".into()), &[learning("b")]));
        learner.answered("a");
        assert_eq!(learner.claim(Some(("a", Cause::Diverged)), true), ReportedState::Ready);
        learner.answered("b");
        assert_eq!(learner.claim(None, true), ReportedState::Holds { id: "b".into() });
    }

    #[test]
    fn a_directory_never_runs_as_a_member_that_it_is_not() {
        let behind = after(LocalMember::restored("a".into()), &[voting("b"), voting("b")]);
        assert!(!behind.may_run());
        assert_eq!(behind.claim(None, true), ReportedState::Broken { id: "b".into(), cause: Cause::Wiped });
    }
}
