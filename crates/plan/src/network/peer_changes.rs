//! Follows the Nodes one change at a time, so that a change costs the same in a cluster of any size.

use std::{collections::VecDeque, time::Duration};

use serde::{Deserialize, Serialize};

use super::{
    overlay::Overlay,
    peers::{Announcement, Announcements, Claims, Peer},
};

/// A reader that falls further behind must resync from all the Nodes.
const KEPT_CHANGES: usize = 256;

/// Every Node, and the latest changes to them.
#[derive(Debug, Default)]
pub struct Nodes {
    all: Announcements,
    latest: VecDeque<Change>,
    changes: u64,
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

    /// Stores a whole list. Returns true if that is a change.
    pub fn replace(&mut self, all: Announcements) -> bool {
        let differs = all != self.all;
        if differs {
            *self = Self { all, latest: VecDeque::new(), changes: self.changes + 1 };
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
            && peer_change.after.iter().all(|peer| claims.add(peer.subnet, peer.mac));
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
            peers::{peers, tests::announcement_of},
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
        assert!(!nodes.set("0".into(), Some(Announcement::default())) && !nodes.replace(nodes.all().clone()));
        let name = |changes| nodes.change_after(changes).map(|change| change.name.as_str());
        assert_eq!([0, 1, 256, 257].map(name), [None, Some("1"), Some("256"), None]);
        assert!(nodes.replace(Announcements::new()));
        assert_eq!((nodes.changes(), nodes.change_after(257)), (258, None));
    }

    #[test]
    fn resyncs_are_five_seconds_apart_in_a_small_cluster_and_at_most_a_minute() {
        assert_eq!([0, 250, 500, 5000].map(|nodes| resync_interval(nodes).as_secs()), [5, 5, 10, 60]);
    }
}
