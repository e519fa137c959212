//! Which changes to the membership are worth waking a node for. A change to one worker does not concern another.

use super::{
    Entries,
    generations::CLUSTER,
    membership::{CHANGES, NODES, REMOVED},
};
use crate::{
    membership::{Controller, Member, Membership, MembershipView, Role},
    node_api::Heartbeat,
};

/// What is the same for every node, and is computed once because it takes a pass over the whole membership.
pub struct News {
    controllers: Vec<Controller>,
    /// The last revision that may have changed every node's view.
    for_all: i64,
}

/// Whether every change concerns this node.
///
/// A controller works from the whole membership. A worker whose profile is refused tries it again after each change.
pub fn follows_all(member: &Member, heartbeat: &Heartbeat) -> bool {
    member.role == Role::Controller || heartbeat.profile.is_none()
}

impl News {
    /// `membership` was read from `found`.
    pub fn of(found: &Entries, membership: &Membership) -> Self {
        let controllers: Vec<Controller> = membership.controllers().into_iter().map(Into::into).collect();
        let present = controllers.iter().map(|controller| format!("{NODES}{}", controller.id));
        let former = membership.removed.values().filter(|removed| removed.role == Role::Controller);
        let former = former.map(|removed| format!("{REMOVED}{}", removed.id));
        let keys = present.chain(former).chain([CHANGES, CLUSTER].map(Into::into));
        let for_all = keys.filter_map(|key| found.get(&key)).map(|entry| entry.revision).max().unwrap_or(0);
        Self { controllers, for_all }
    }

    /// Whether a worker that got its view at the revision `known` has missed nothing since.
    pub fn has_reached(&self, member: &Member, known: i64, found: &Entries, membership: &Membership) -> bool {
        let own = found.get(&format!("{NODES}{}", member.id)).map_or(i64::MAX, |entry| entry.revision);
        // A revision that is ahead of ours is from before a restore, and waiting would not help.
        known == membership.revision || (own.max(self.for_all)..membership.revision).contains(&known)
    }

    /// Whether a worker's view differs from the one that was `sent`, in more than its revision and the node count.
    pub fn outdates(&self, sent: &MembershipView, membership: &Membership) -> bool {
        let MembershipView { epoch, revision: _, me, controllers, nodes: _, goal, may_renew, keys: _, receipt: _ } =
            sent;
        (*epoch, *goal, *may_renew) != (membership.epoch, membership.goal(), membership.may_renew(me))
            || membership.members.get(&me.id) != Some(me)
            || self.controllers != *controllers
    }
}
