//! When leaves are issued again, and whose turn it is to restart the components that cannot reload one.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Write,
};

use evenkeel_config::{Component, Sha256};
use evenkeel_pki::{Credential, Details, Leaf, Reissue};
use serde::{Deserialize, Serialize};

use crate::{node_state::NodeState, render::ProcessSpec, roster::Roster};

/// In seconds. A node that is not done by then is taken to be gone.
const LONGEST_TURN: u64 = 120;
/// With this share of a certificate's life left, its process restarts without a turn, as the cluster may be down.
const LAST_SHARE: u64 = 12;

/// Whose turn it is.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Renewal {
    pub node: String,
    /// In Unix seconds.
    pub since: i64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Freshness {
    Current,
    /// Only a certificate differs, and the old one is still good for a while.
    Renewable,
    Outdated,
}

pub fn is_worn(leaf: &Credential, worn: &BTreeSet<Sha256>) -> bool {
    !worn.is_empty() && Details::of(&leaf.certificate).is_some_and(|details| worn.contains(&details.digest))
}

/// Why a leaf is to be issued again. `worn` has those that the operator has asked to replace.
pub fn reason(leaf: &Leaf, authority: &str, found: &Credential, worn: &BTreeSet<Sha256>, now: i64) -> Option<Reissue> {
    leaf.reissue(authority, found, now).or(is_worn(found, worn).then_some(Reissue::Asked))
}

/// Whether the leaf is served with another certificate of the intermediate than the one that signs now.
pub fn has_old_chain(signer: &str, found: &Credential) -> bool {
    Details::of(signer).is_some_and(|signer| !signer.is_self_signed) && !found.certificate.ends_with(signer)
}

/// A component that starts with an expired leaf keeps the connection on which that is refused for minutes.
pub fn is_usable(leaf: &Credential, now: i64) -> bool {
    !leaf.key.expose().is_empty() && Details::of(&leaf.certificate).is_some_and(|details| now < details.not_after)
}

/// Adds to each fingerprint the leaves that its process would not pick up, and until when it can do with them.
pub fn with_leaves(
    mut processes: BTreeMap<Component, ProcessSpec>,
    leaves: &BTreeMap<String, Credential>,
) -> BTreeMap<Component, ProcessSpec> {
    for process in processes.values_mut() {
        let held = process.restarts_with.iter().filter_map(|name| Details::of(&leaves.get(*name)?.certificate));
        for leaf in held {
            let until = leaf.not_after.saturating_sub_unsigned(leaf.lifetime().as_secs() / LAST_SHARE);
            let _ = write!(process.fingerprint, "+{}@{until}", leaf.digest);
        }
    }
    processes
}

/// Compares the fingerprint of a running process with the wanted one.
pub fn freshness(running: &str, wanted: &str, now: i64) -> Freshness {
    let lasts = |leaf: &str| leaf.split_once('@').and_then(|(_, until)| until.parse().ok()) > Some(now);
    match (running.split_once('+'), wanted.split_once('+')) {
        _ if running == wanted => Freshness::Current,
        (Some((was, leaves)), Some((is, _))) if was == is && leaves.split('+').all(lasts) => Freshness::Renewable,
        _ => Freshness::Outdated,
    }
}

pub fn is_overdue(roster: &Roster, now: i64) -> bool {
    let is_over = |turn: &Renewal| now.abs_diff(turn.since) > LONGEST_TURN || !roster.members.contains_key(&turn.node);
    roster.changes.renewal.as_ref().is_some_and(is_over)
}

/// Gives the turn to the next node that waits, once its holder is done or overdue.
pub fn pass_on(roster: &mut Roster, now: i64) {
    let is_overdue = is_overdue(roster, now);
    let holder = roster.changes.renewal.as_ref().map(|turn| turn.node.clone()).unwrap_or_default();
    if let Some(member) = roster.members.get_mut(&holder).filter(|member| member.course.report.renews) {
        if !is_overdue {
            return;
        }
        member.course.report.renews = false;
    }
    let waiting = roster.members.values().filter(|member| member.course.report.renews);
    let next = waiting.min_by_key(|member| (member.id <= holder, &member.id));
    roster.changes.renewal = next.map(|member| Renewal { node: member.id.clone(), since: now });
}

impl NodeState {
    pub fn has_renewal_turn(&self) -> bool {
        self.share.as_ref().is_some_and(|share| share.may_renew)
    }

    /// A change or a join is verified as a whole, so no restart may be left for later.
    pub fn may_renew(&self) -> bool {
        self.is_alone() || self.is_joining() || self.is_on_trial() || self.has_renewal_turn()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        admission::tests::{member, roster_of},
        rollout::{self, Report},
        roster::{Phase, Role},
    };

    #[test]
    fn a_renewed_leaf_can_wait_until_the_old_one_is_about_to_expire() {
        assert_eq!(freshness("a+x@100", "a+x@100", 500), Freshness::Current);
        assert_eq!(freshness("a+x@100+y@200", "a+z@900+y@200", 99), Freshness::Renewable);
        assert_eq!(freshness("a+x@100+y@200", "a+z@900+y@200", 100), Freshness::Outdated);
        assert_eq!(freshness("a+x@100", "b+x@100", 0), Freshness::Outdated);
        assert_eq!(freshness("a", "a+x@100", 0), Freshness::Outdated);
    }

    #[test]
    fn one_node_renews_at_a_time_and_a_dead_one_holds_nobody_up_for_long() {
        let members = [1, 2, 3].map(|number| member(number, Role::Worker, Phase::Member));
        let (ids, mut roster) = (members.clone().map(|member| member.id), roster_of(members));
        let mut say = |index: usize, renews, now| {
            rollout::hear(&mut roster, &ids[index], &Report { renews, ..Report::default() }, now);
            roster.changes.renewal.as_ref().and_then(|turn| ids.iter().position(|id| *id == turn.node))
        };
        assert_eq!([say(1, true, 0), say(0, true, 1), say(2, true, 2)], [Some(1); 3]);
        assert_eq!(say(1, false, 10), Some(2));
        assert_eq!(say(0, true, 100), Some(2));
        assert_eq!(say(0, true, 200), Some(0));
        assert_eq!(say(0, false, 201), None);
    }
}
