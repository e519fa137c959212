//! A node's word to the controllers: whether it is worth a write, and what a refusal of it means.

use crate::{
    admission,
    node_api::{Code, Sync},
    rollout,
    roster::{Member, Roster},
    seating::{self, Policy},
};

/// Most words repeat the last one, and those must not queue for a change to the roster. `now` is in Unix seconds.
pub fn is_news(roster: &Roster, member: &Member, sync: &Sync, policy: &Policy, now: i64) -> bool {
    let has_new_profile = sync.profile.as_ref().is_some_and(|profile| *profile != member.profile);
    let has_moved = sync.address.is_some_and(|address| address != member.identity.address)
        || admission::is_adrift(member, sync) != member.is_adrift;
    let has_come_further =
        (sync.reached.is_some() && member.phase.is_joining()) || admission::catches_up(member, sync, roster);
    let has_news_of_course = sync.course.iter().any(|report| rollout::is_news(roster, member, report, now));
    let has_news_of_posts = sync.posts.as_ref().filter(|reports| !reports.is_empty()).is_some_and(|reports| {
        let mut heard = roster.clone();
        seating::hear(&mut heard, &member.id, reports, policy, now);
        heard != *roster
    });
    has_new_profile || has_moved || has_come_further || has_news_of_course || has_news_of_posts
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{node_api::Milestone, node_state::tests::running, roster::Phase, standing::tests::share};

    #[test]
    fn a_word_is_news_only_if_the_roster_does_not_have_it() {
        let node = running();
        let news = |phase, sync: &Sync| {
            let member = share(&node, phase).me;
            is_news(&Roster::default(), &member, sync, &Policy::of(&node.desired.config.cluster), 0)
        };
        let profile = Some(share(&node, Phase::Member).me.profile);
        let same = Sync { profile, address: Some(node.identity.address), ..Sync::default() };
        assert!(!news(Phase::Member, &same));
        assert!(news(Phase::Member, &Sync { address: Some([192, 0, 2, 9].into()), ..same }));
        let prepared = Sync { reached: Some(Milestone::Prepared), ..Sync::default() };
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
