//! What a node remembers of each etcd member that it keeps, and so what it may do with that member's folder.

use serde::{Deserialize, Serialize};

use crate::{
    etcd_data::Past,
    post::{Cause, Claim, Tenure},
    roster::Seat,
};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Holding {
    pub right: Right,
    /// How it entered its cluster. The founder has none.
    pub seat: Option<Seat>,
    /// The ID of the seat under which the folder was written.
    pub seated: Option<String>,
    /// The member ID under which it has answered with the present folder.
    pub member: Option<String>,
    /// The folder is from a founding that never answered or a learner that never voted, so nothing is only in it.
    pub tentative: bool,
}

/// What the cluster has last allowed it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Right {
    /// It must not run.
    #[default]
    None,
    Founding,
    Learning,
    Voting,
    /// It votes, and is to get no more requests.
    Retiring,
    /// It must not run, and its folder can go.
    Retired,
}

impl Holding {
    pub fn founding() -> Self {
        Self { right: Right::Founding, ..Self::default() }
    }

    /// A member whose folder was made by a restore.
    pub fn restored(member: String) -> Self {
        Self { right: Right::Voting, member: Some(member), ..Self::default() }
    }

    pub fn may_run(&self) -> bool {
        !matches!(self.right, Right::None | Right::Retired)
    }

    /// Whether clients may be sent to it. A learner answers almost no request.
    pub fn serves(&self) -> bool {
        matches!(self.right, Right::Founding | Right::Voting)
    }

    /// Whether it has never entered a cluster that others had made, so that a first start makes a new one.
    pub fn founds(&self) -> bool {
        self.right == Right::Founding && self.member.is_none()
    }

    /// Takes in what the roster says of the post. The caller has made sure that this is newer than all it heard before.
    pub fn hear(&mut self, tenure: &Tenure) {
        let is_own = |id: &String| self.id().is_none_or(|own| own == id);
        self.right = match tenure {
            Tenure::Vacant => Right::None,
            Tenure::Founding if self.right == Right::Voting => Right::Voting,
            Tenure::Founding => Right::Founding,
            Tenure::Learning(seat) => {
                if self.id() != Some(&seat.id) {
                    self.member = None;
                }
                self.seat = Some(seat.clone());
                Right::Learning
            }
            Tenure::Broken { .. } if self.right == Right::Learning => Right::Learning,
            Tenure::Voting { id } | Tenure::Broken { id, .. } | Tenure::Retiring { id } => {
                // The roster knows of a member that this folder is not, so that one's data is gone.
                let own = is_own(id) && self.may_run();
                self.member = Some(id.clone());
                match tenure {
                    _ if !own => Right::None,
                    Tenure::Retiring { .. } => Right::Retiring,
                    _ => Right::Voting,
                }
            }
            Tenure::Retired => Right::Retired,
        };
        self.tentative &= !matches!(self.right, Right::Voting | Right::Retiring);
        if *tenure == Tenure::Vacant {
            (self.seat, self.member) = (None, None);
        }
    }

    /// The ID of its member, if that is known.
    pub fn id(&self) -> Option<&String> {
        self.member.as_ref().or(self.seat.as_ref().map(|seat| &seat.id))
    }

    /// Call once the folder has been made ready for a start, and before that start.
    pub fn prepared(&mut self) {
        self.seated = self.seat.as_ref().map(|seat| seat.id.clone());
        self.tentative = matches!(self.right, Right::Learning | Right::Founding);
    }

    /// Its process has answered under this ID. From now on it never starts without its log.
    pub fn answered(&mut self, id: &str) {
        if !self.may_run() || self.id().is_some_and(|own| own != id) {
            return;
        }
        self.member = Some(id.into());
        self.founded();
    }

    /// The cluster's first member has answered, and may be written to from now on.
    pub fn founded(&mut self) {
        if self.right == Right::Founding {
            (self.right, self.tentative) = (Right::Voting, false);
        }
    }

    pub fn past(&self) -> Past {
        match &self.seat {
            _ if self.member.is_some() || matches!(self.right, Right::Voting | Right::Retiring) => Past::Voting,
            Some(seat) if self.seated.as_ref() == Some(&seat.id) => Past::Learning,
            // Failed tries at a rebuild must not push the copies that matter off the shelf.
            _ if self.tentative => Past::None,
            _ => Past::Superseded,
        }
    }

    /// What to tell the controllers. `verdict` is the anchor's, with the ID of the member that it judged.
    pub fn claim(&self, verdict: Option<(&str, Cause)>, is_fit: bool) -> Claim {
        let verdict = verdict.filter(|(id, _)| self.id().is_some_and(|own| own == id));
        match (&self.member, verdict) {
            (_, Some((id, cause))) => Claim::Broken { id: id.into(), cause },
            (Some(id), None) if self.right == Right::None => Claim::Broken { id: id.clone(), cause: Cause::Wiped },
            (Some(id), None) => Claim::Holds { id: id.clone() },
            (None, None) if is_fit && self.right != Right::Voting => Claim::Ready,
            (None, None) => Claim::Unfit,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn learning(id: &str) -> Tenure {
        Tenure::Learning(Seat { id: id.into(), initial_cluster: String::new() })
    }

    fn voting(id: &str) -> Tenure {
        Tenure::Voting { id: id.into() }
    }

    fn after(mut holding: Holding, tenures: &[Tenure]) -> Holding {
        tenures.iter().for_each(|tenure| holding.hear(tenure));
        holding
    }

    fn started(mut holding: Holding) -> Holding {
        holding.prepared();
        holding
    }

    #[test]
    fn a_voters_data_is_shelved_only_for_a_new_seat() {
        let voter = Holding::restored("a".into());
        let broken = after(voter, &[Tenure::Broken { id: "a".into(), cause: Cause::Damaged }]);
        assert_eq!((broken.may_run(), broken.past()), (true, Past::Voting));
        assert!(!after(broken.clone(), &[Tenure::Vacant]).may_run());
        // It may miss the vacancy.
        for heard in [&[Tenure::Vacant, learning("b")][..], &[learning("b")]] {
            let seated = after(broken.clone(), heard);
            assert_eq!((seated.may_run(), seated.serves(), seated.past()), (true, false, Past::Superseded));
            assert_eq!(started(seated).past(), Past::Learning);
        }
    }

    #[test]
    fn a_failed_learner_takes_no_place_on_the_shelf_and_a_promoted_one_does() {
        let learner = started(after(Holding::default(), &[learning("a")]));
        assert_eq!(after(learner.clone(), &[learning("b")]).past(), Past::None);
        assert_eq!(after(learner, &[voting("a"), learning("b")]).past(), Past::Superseded);
    }

    #[test]
    fn a_founding_keeps_what_it_finds_and_happens_once() {
        assert_eq!(Holding::founding().past(), Past::Superseded);
        let mut founder = started(Holding::founding());
        assert_eq!((founder.founds(), founder.past()), (true, Past::None));
        founder.answered("a");
        let founder = after(founder, &[Tenure::Founding]);
        assert_eq!((founder.founds(), founder.past()), (false, Past::Voting));
    }

    #[test]
    fn a_word_about_another_member_counts_for_nothing() {
        let mut learner = started(after(Holding::restored("a".into()), &[learning("b")]));
        learner.answered("a");
        assert_eq!(learner.claim(Some(("a", Cause::Diverged)), true), Claim::Ready);
        learner.answered("b");
        assert_eq!(learner.claim(None, true), Claim::Holds { id: "b".into() });
    }

    #[test]
    fn a_folder_never_runs_as_a_member_that_it_is_not() {
        let behind = after(Holding::restored("a".into()), &[voting("b"), voting("b")]);
        assert!(!behind.may_run());
        assert_eq!(behind.claim(None, true), Claim::Broken { id: "b".into(), cause: Cause::Wiped });
    }
}
