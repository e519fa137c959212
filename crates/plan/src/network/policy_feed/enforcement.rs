//! Which tables a node needs for what it knows of the policies, and when it writes them.

use std::collections::BTreeSet;

use evenkeel_api::status::Progress;

/// What a node does about NetworkPolicies. With the reason why it hears nothing of them, once that has lasted a while.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Enforcement {
    Idle(Option<String>),
    Closed(Option<String>),
    InForce(Option<String>),
}

/// Whether the node knows enough to let its pods connect. A failure to write the rules has its own condition.
pub fn sync_progress(enforcement: &Progress<Enforcement>) -> Progress {
    const WAITING: &str = "pods have no network until a controller has said whether there are NetworkPolicies";
    match enforcement {
        Progress::Done(Enforcement::Closed(None)) => Progress::Working(WAITING.into()),
        Progress::Done(Enforcement::Closed(Some(why))) => Progress::Retrying(format!("{WAITING}: {why}")),
        Progress::Retrying(_) => Progress::Done(()),
        other => other.bare(),
    }
}

/// That it hears nothing from the controllers is no fault of the node's rules.
pub fn warning(enforcement: &Progress<Enforcement>) -> Option<String> {
    match enforcement.done()? {
        Enforcement::InForce(Some(why)) => {
            Some(format!("the rules for NetworkPolicies are not being updated, so new pods get no network: {why}"))
        }
        Enforcement::Idle(Some(why)) => Some(format!("a new NetworkPolicy would not be enforced on this node: {why}")),
        _ => None,
    }
}

/// What the node's tables for NetworkPolicies hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tables {
    Absent,
    /// No new pod can send or receive, because the policies are not known yet.
    Closed,
    Policies,
}

/// What a node has heard from a controller, or has read in its journal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Knowledge {
    Nothing {
        has_pods: bool,
    },
    NoPolicy,
    /// It had no rules until it heard that there are policies, and has yet to get those.
    PoliciesAreComing,
    Policies,
}

/// Absent: they are left as they are. `admitted` are the sandboxes that the tables let through, if there are tables.
pub fn wanted(knowledge: Knowledge, admitted: Option<&BTreeSet<String>>) -> Option<Tables> {
    match knowledge {
        Knowledge::Policies => Some(Tables::Policies),
        Knowledge::NoPolicy => Some(Tables::Absent),
        // With no pods it may have booted, and the first policy may have been made while it was off.
        Knowledge::PoliciesAreComing | Knowledge::Nothing { has_pods: false } => Some(Tables::Closed),
        Knowledge::Nothing { .. } if admitted.is_some_and(BTreeSet::is_empty) => Some(Tables::Closed),
        // Pods that have been using the network are not cut off on a mere suspicion.
        Knowledge::Nothing { .. } => None,
    }
}

/// Whether something else has changed the tables.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Interference {
    None,
    /// The kernel has dropped events.
    Possible,
    Certain,
}

/// Why the tables' being written again counts as a repair. Absent if it does not.
pub fn damage(were_in_place: bool, are_all_there: bool, interference: Interference) -> Option<&'static str> {
    match (were_in_place, are_all_there) {
        (true, false) => Some("deleted"),
        (true, true) if interference == Interference::Certain => Some("changed"),
        _ => None,
    }
}

/// A snapshot replaces a journal that has grown to twice its first size, so its cost is in proportion to the changes.
pub fn is_journal_too_long(first_bytes: u64, bytes: u64) -> bool {
    bytes > 2 * first_bytes + (1 << 20)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_that_knows_nothing_is_closed_unless_its_pods_have_been_using_the_network() {
        let none = BTreeSet::new();
        let one = BTreeSet::from(["sandbox".to_owned()]);
        let with_pods = Knowledge::Nothing { has_pods: true };
        assert_eq!(wanted(Knowledge::Nothing { has_pods: false }, None), Some(Tables::Closed), "after a boot");
        assert_eq!(wanted(with_pods, Some(&none)), Some(Tables::Closed), "pods have started since");
        assert_eq!(wanted(with_pods, None), None, "an earlier evenkeel has started the pods");
        assert_eq!(wanted(with_pods, Some(&one)), None, "the journal is lost");
        assert_eq!(wanted(Knowledge::NoPolicy, Some(&none)), Some(Tables::Absent));
        assert_eq!(wanted(Knowledge::PoliciesAreComing, Some(&one)), Some(Tables::Closed));
        assert_eq!(wanted(Knowledge::Policies, None), Some(Tables::Policies));
    }

    #[test]
    fn only_a_closed_node_waits_and_an_outdated_one_only_warns() {
        let away = || Some("no controller answers".to_owned());
        let closed = Progress::Done(Enforcement::Closed(away()));
        assert!(matches!(sync_progress(&closed), Progress::Retrying(why) if why.ends_with("no controller answers")));
        let outdated = Progress::Done(Enforcement::InForce(away()));
        assert_eq!(sync_progress(&outdated), Progress::Done(()));
        assert!(warning(&outdated).is_some() && warning(&Progress::Done(Enforcement::InForce(None))).is_none());
        assert!(warning(&Progress::Done(Enforcement::Idle(away()))).is_some());
        // Or `network.policy: false` could not be applied to a node whose kernel refuses the rules.
        assert_eq!(sync_progress(&Progress::Retrying("nft failed".into())), Progress::Done(()));
    }

    #[test]
    fn neither_the_first_write_nor_lost_events_count_as_a_repair() {
        assert_eq!(damage(false, false, Interference::None), None);
        assert_eq!(damage(true, true, Interference::Possible), None);
        assert_eq!(damage(true, false, Interference::None), Some("deleted"));
        assert_eq!(damage(true, true, Interference::Certain), Some("changed"));
    }
}
