//! Which changes to the membership are worth waking a node for. One worker's are no news to another.

use super::{
    Entries,
    generations::CLUSTER,
    membership::{CHANGES, NODES, REMOVED},
};
use crate::{
    membership::{Controller, Member, Membership, MembershipView, Role},
    node_api::Heartbeat,
};

/// What takes a walk through the whole membership, and is the same for all who ask.
pub struct News {
    controllers: Vec<Controller>,
    /// The last revision that may have changed every node's share.
    for_all: i64,
}

/// A controller works from the whole membership. A worker whose profile is refused tries it again after each change.
pub fn follows_all(member: &Member, sync: &Heartbeat) -> bool {
    member.role == Role::Controller || sync.profile.is_none()
}

impl News {
    /// `roster` was read from `found`.
    pub fn of(found: &Entries, membership: &Membership) -> Self {
        let controllers: Vec<Controller> = membership.controllers().into_iter().map(Into::into).collect();
        let present = controllers.iter().map(|it| format!("{NODES}{}", it.id));
        let former = membership.removed.values().filter(|it| it.role == Role::Controller);
        let keys =
            present.chain(former.map(|it| format!("{REMOVED}{}", it.id))).chain([CHANGES, CLUSTER].map(Into::into));
        let for_all = keys.filter_map(|key| found.get(&key)).map(|entry| entry.revision).max().unwrap_or(0);
        Self { controllers, for_all }
    }

    /// Whether a worker that was told its share at the revision `heard` has missed nothing since.
    pub fn has_reached(&self, member: &Member, heard: i64, found: &Entries, membership: &Membership) -> bool {
        let own = found.get(&format!("{NODES}{}", member.id)).map_or(i64::MAX, |entry| entry.revision);
        // A revision that is ahead of ours is from before a restore, and waiting would not help.
        heard == membership.revision || (own.max(self.for_all)..membership.revision).contains(&heard)
    }

    /// Whether a worker's share is no longer as it was `told`, in more than its revision and the count of nodes.
    pub fn outdates(&self, told: &MembershipView, membership: &Membership) -> bool {
        let MembershipView { epoch, revision: _, me, controllers, nodes: _, goal, may_renew, keys: _, receipt: _ } =
            told;
        (*epoch, *goal, *may_renew) != (membership.epoch, membership.goal(), membership.may_renew(me))
            || membership.members.get(&me.id) != Some(me)
            || self.controllers != *controllers
    }
}
