//! Follows the Nodes one change at a time, so that a change costs the same in a cluster of any size.

use std::{
    collections::{BTreeMap, VecDeque},
    time::{Duration, Instant},
};

use serde::{Deserialize, Serialize};

use super::{
    overlay::Overlay,
    peers::{Announcement, Announcements, Claims, Peer},
};

/// A reader that falls further behind must resync from all the Nodes.
const KEPT_CHANGES: usize = 256;
/// How long a deleted Node that is to register again stays a peer.
const REREGISTERS_WITHIN: Duration = Duration::from_secs(120);

/// Every Node, and the latest changes to them.
#[derive(Debug, Default)]
pub struct Nodes {
    all: Announcements,
    latest: VecDeque<Change>,
    changes: u64,
    /// Those of `all` that are deleted and expected back, each with the time at which it is given up.
    awaited: BTreeMap<String, Instant>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Change {
    name: String,
    before: Option<Announcement>,
    after: Option<Announcement>,
}

/// One peer comes, moves or goes, and no other is affected.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PeerChange {
    pub before: Option<Peer>,
    pub after: Option<Peer>,
}

impl Nodes {
    pub fn all(&self) -> &Announcements {
        &self.all
    }

    /// How many changes there have been.
    pub fn changes(&self) -> u64 {
        self.changes
    }

    /// The change that came after that many, if it is still kept.
    pub fn change_after(&self, changes: u64) -> Option<&Change> {
        let back = usize::try_from(self.changes.checked_sub(changes)?).ok()?;
        self.latest.get(self.latest.len().checked_sub(back)?)
    }

    /// Stores one Node, or removes it. Returns true if that is a change.
    pub fn set(&mut self, name: String, after: Option<Announcement>) -> bool {
        self.awaited.remove(&name);
        if self.all.get(&name) == after.as_ref() {
            return false;
        }
        let before = match after.clone() {
            Some(after) => self.all.insert(name.clone(), after),
            None => self.all.remove(&name),
        };
        if self.latest.len() == KEPT_CHANGES {
            self.latest.pop_front();
        }
        self.latest.push_back(Change { name, before, after });
        self.changes += 1;
        true
    }

    /// Removes a deleted Node, unless it is to register again. Returns true if that is a change.
    pub fn delete(&mut self, name: String, now: Instant) -> bool {
        if self.all.get(&name).is_some_and(|node| node.is_reregistering) {
            self.awaited.entry(name).or_insert(now + REREGISTERS_WITHIN);
            return false;
        }
        self.set(name, None)
    }

    /// When to call [`Self::expire`].
    pub fn next_expiry(&self) -> Option<Instant> {
        self.awaited.values().min().copied()
    }

    /// Removes the deleted Nodes that have not registered again in time. Returns true if there were any.
    pub fn expire(&mut self, now: Instant) -> bool {
        let overdue = self.awaited.iter().filter(|(_, deadline)| **deadline <= now);
        let overdue: Vec<_> = overdue.map(|(name, _)| name.clone()).collect();
        for name in &overdue {
            self.set(name.clone(), None);
        }
        !overdue.is_empty()
    }

    /// Stores a whole list. Returns true if that is a change.
    pub fn replace(&mut self, mut all: Announcements, now: Instant) -> bool {
        self.awaited.retain(|name, _| !all.contains_key(name));
        for (name, node) in &self.all {
            if node.is_reregistering && !all.contains_key(name) {
                self.awaited.entry(name.clone()).or_insert(now + REREGISTERS_WITHIN);
                all.insert(name.clone(), node.clone());
            }
        }
        let differs = all != self.all;
        if differs {
            self.all = all;
            self.latest.clear();
            self.changes += 1;
        }
        differs
    }
}

impl Change {
    /// Absent if the change concerns this node, or a Node that is refused or contested. The caller must then resync
    /// from all the Nodes, which also replaces `claims`.
    pub fn peer_change(&self, claims: &mut Claims, own_name: &str, overlay: &Overlay) -> Option<PeerChange> {
        let peer = |node: &Option<Announcement>| match node {
            Some(node) if !node.is_starting() => node.peer(&self.name, overlay).map(Some),
            _ => Ok(None),
        };
        let peer_change = PeerChange { before: peer(&self.before).ok()?, after: peer(&self.after).ok()? };
        let affects_no_other = self.name != own_name
            && peer_change.before.iter().all(|peer| claims.release(peer))
            && peer_change.after.iter().all(|peer| claims.add(peer.subnets(), peer.mac));
        affects_no_other.then_some(peer_change)
    }
}

impl PeerChange {
    pub fn peers(&self) -> impl Iterator<Item = &Peer> {
        self.before.iter().chain(&self.after)
    }

    pub fn apply(self, peers: &mut Vec<Peer>) {
        peers.retain(|peer| self.peers().all(|changed| changed.name != peer.name));
        peers.extend(self.after);
    }
}

/// The time between full resyncs, which find what no event reports. Each costs more with more Nodes.
pub fn resync_interval(nodes: usize) -> Duration {
    Duration::from_millis((nodes as u64).clamp(250, 3000) * 20)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::{
        host::mac::Mac,
        network::{
            overlay::tests::overlay,
            peers::{REREGISTERING, peers, tests::announcement_of},
        },
    };

    fn announcement(subnet: u8, mac: u8, address: u8) -> Announcement {
        let theirs = Overlay { mac: Mac([2, 0, 0, 0, 0, mac]), ..overlay() };
        let mut node = Announcement::default().patch(&theirs, [192, 0, 2, address].into()).unwrap();
        node["spec"] = json!({"podCIDR": format!("10.244.{subnet}.0/24")});
        announcement_of(&node)
    }

    /// Each of three Nodes is absent, starting, unusable, usable in two ways, or claims what this node or another has.
    #[test]
    fn an_incremental_change_gives_what_a_resync_would() {
        let unusable = announcement_of(&json!({"metadata": {"annotations": {"flannel.alpha.coreos.com/a": ""}}}));
        let usable = [(2, 2, 2), (2, 2, 9), (3, 3, 3), (2, 4, 4), (4, 3, 4), (1, 5, 5)];
        let usable = usable.map(|(subnet, mac, address)| Some(announcement(subnet, mac, address)));
        let states = [&[None, Some(Announcement::default()), Some(unusable)], &usable[..]].concat();
        let overlay = overlay();
        let count = states.len();
        let mut incremental = 0;
        for case in 0..count.pow(4) {
            let state = |place| states[case / count.pow(place) % count].clone();
            let mut nodes = Nodes::default();
            for (name, place) in [("a", 0), ("b", 1), ("c", 2)] {
                nodes.set(name.into(), state(place));
            }
            let mut followed = peers(nodes.all(), "me", &overlay);
            let seen = nodes.changes();
            if nodes.set("b".into(), state(3))
                && let Some(peer_change) =
                    nodes.change_after(seen).unwrap().peer_change(&mut followed.claims, "me", &overlay)
            {
                peer_change.apply(&mut followed.routable);
                followed.routable.sort_by_key(|peer| peer.subnet);
                assert_eq!(followed, peers(nodes.all(), "me", &overlay));
                incremental += 1;
            }
        }
        assert!(incremental > 1000, "{incremental}");
    }

    #[test]
    fn a_peer_that_comes_moves_and_goes_is_an_incremental_change_and_this_node_never_is() {
        let mut nodes = Nodes::default();
        let overlay = overlay();
        let mut claims = peers(nodes.all(), "me", &overlay).claims;
        let mut peer_changes = |name: &str, node| {
            assert!(nodes.set(name.into(), node));
            nodes.change_after(nodes.changes() - 1).unwrap().peer_change(&mut claims, "me", &overlay).is_some()
        };
        assert!(peer_changes("a", Some(announcement(2, 2, 2))) && peer_changes("a", Some(announcement(2, 2, 9))));
        assert!(peer_changes("a", None) && !peer_changes("me", Some(announcement(2, 2, 2))));
    }

    #[test]
    fn a_change_that_is_forgotten_or_came_with_a_list_is_not_given() {
        let mut nodes = Nodes::default();
        for number in 0..=KEPT_CHANGES {
            assert!(nodes.set(number.to_string(), Some(Announcement::default())));
        }
        assert!(!nodes.set("0".into(), Some(Announcement::default())));
        assert!(!nodes.replace(nodes.all().clone(), Instant::now()));
        let name = |changes| nodes.change_after(changes).map(|change| change.name.as_str());
        assert_eq!([0, 1, 256, 257].map(name), [None, Some("1"), Some("256"), None]);
        assert!(nodes.replace(Announcements::new(), Instant::now()));
        assert_eq!((nodes.changes(), nodes.change_after(257)), (258, None));
    }

    #[test]
    fn a_node_that_is_to_register_again_outlasts_its_deletion_for_a_while() {
        let marked = announcement_of(&json!({"metadata": {"annotations": {REREGISTERING: ""}}}));
        let now = Instant::now();
        let deadline = now + REREGISTERS_WITHIN;
        let mut nodes = Nodes::default();
        for name in ["returns", "stays-away", "deleted-unseen"] {
            nodes.set(name.into(), Some(marked.clone()));
        }
        nodes.set("removed".into(), Some(announcement(2, 2, 2)));
        assert_eq!(
            ["returns", "stays-away", "removed"].map(|name| nodes.delete(name.into(), now)),
            [false, false, true]
        );
        assert!(!nodes.replace(Announcements::new(), now) && !nodes.expire(now));
        assert_eq!((nodes.all().len(), nodes.next_expiry()), (3, Some(deadline)));

        nodes.set("returns".into(), Some(announcement(3, 3, 3)));
        assert!(nodes.expire(deadline));
        assert_eq!(Vec::from_iter(nodes.all().keys()), ["returns"]);
        assert_eq!(nodes.next_expiry(), None);
    }

    #[test]
    fn resyncs_are_five_seconds_apart_in_a_small_cluster_and_at_most_a_minute() {
        assert_eq!([0, 250, 500, 5000].map(|nodes| resync_interval(nodes).as_secs()), [5, 5, 10, 60]);
    }
}
