//! Epochs tell a restored cluster from what it was before. The newest one counts, whatever the revisions say.

use std::net::SocketAddr;

use evenkeel_api::{
    membership::{Membership, Role},
    node_api::{Code, Heartbeat, Refusal},
    node_state::NodeState,
};
use evenkeel_config::Sha256;

/// A higher value from a clock or a worker is ignored, so that neither can use up the epochs.
const HIGHEST_TRUSTED: u32 = u32::MAX - 1_000_000;

/// The newest epoch that the node has adopted.
pub fn of(node: &NodeState) -> u32 {
    let of_membership = node.cluster.membership_view.as_ref().map_or(0, |view| view.epoch);
    of_membership.max(node.generations.desired.epoch)
}

/// The epoch of a restore. `known` is the highest that this host has stored, and `reported` are the other nodes'.
///
/// It is the time where that is higher, so that two restores which know nothing of each other still differ, and the
/// later one wins.
pub fn next(known: u32, reported: impl IntoIterator<Item = u32>, now: i64) -> u32 {
    let is_trusted = |epoch: &u32| *epoch <= HIGHEST_TRUSTED;
    let highest = reported.into_iter().filter(is_trusted).fold(known, u32::max);
    u32::try_from(now).ok().filter(is_trusted).unwrap_or(0).max(highest.saturating_add(1))
}

/// The revision at which a cluster begins whose data ends at `from`. It must be above all that any client has seen.
///
/// The same backup may have been restored before, so it also follows a clock that is faster than any etcd writes.
pub fn first_revision(from: i64, now: i64) -> i64 {
    const LEAP: i64 = 1_000_000_000;
    const EACH_SECOND: i64 = 100_000;
    from.saturating_add(LEAP).max(now.clamp(0, u32::MAX.into()) * EACH_SECOND)
}

/// Of the nodes that have reported their epoch, one that has followed a restore of which this node knows nothing.
pub fn ahead_of<'a>(node: &NodeState, reported: &'a [(String, u32)]) -> Option<&'a str> {
    reported.iter().find(|(_, epoch)| *epoch > of(node) && *epoch <= HIGHEST_TRUSTED).map(|(name, _)| name.as_str())
}

/// Keeps the epochs apart when a node reports to a controller.
pub fn screen(membership: &Membership, caller: Sha256, heartbeat: &mut Heartbeat) -> Result<(), Refusal> {
    let Some(epoch) = heartbeat.epoch.filter(|epoch| *epoch != membership.epoch) else { return Ok(()) };
    if epoch > membership.epoch {
        return Err(Code::Unavailable.because("this controller has yet to hear that the cluster was restored"));
    }
    if !membership.members.values().any(|member| member.key == caller) {
        let refusal = Code::Removed.because("the cluster was restored to a state in which this node is no member");
        return Err(refusal.hint("`evenkeel reset` wipes this host, and it can then join with a new token"));
    }
    // What it says of its join and its etcd members is about the cluster from before the restore.
    heartbeat.reached = None;
    heartbeat.etcd_members = None;
    heartbeat.rollout_progress = None;
    heartbeat.newer_than = None;
    Ok(())
}

/// The key and node API of each node that a controller announces its epoch to. After a restore those include removed
/// controllers: one that was replaced while it was off would otherwise come back as a cluster of its own.
pub fn announcement_targets(membership: &Membership, node_api_port: u16) -> Vec<(Sha256, SocketAddr)> {
    let members = membership.members.values().map(|member| (member.key, member.profile.endpoints.node_api));
    let is_free = |address| membership.members.values().all(|member| member.identity.address != address);
    let mut announcement_targets: Vec<_> = members.collect();
    let was_restored = membership.epoch > 1;
    for removed in membership.removed.values() {
        if was_restored && removed.role == Role::Controller && is_free(removed.identity.address) {
            announcement_targets.push((removed.key, SocketAddr::from((removed.identity.address, node_api_port))));
        }
    }
    announcement_targets
}

/// The epoch and the controllers that a node knows.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct KnownControllers {
    pub epoch: u32,
    /// The node APIs of its controllers.
    pub controllers: Vec<SocketAddr>,
}

impl KnownControllers {
    pub fn of(node: &NodeState) -> Self {
        let listed = node.cluster.membership_view.iter().flat_map(|view| &view.controllers);
        Self { epoch: of(node), controllers: listed.map(|controller| controller.endpoints.node_api).collect() }
    }

    /// Whether a controller in this epoch and at this address has something to tell the node.
    pub fn is_news(&self, epoch: u32, node_api: SocketAddr) -> bool {
        epoch > self.epoch || (epoch == self.epoch && !self.controllers.contains(&node_api))
    }
}

#[cfg(test)]
mod tests {
    use evenkeel_api::{membership::Phase, node_api::Milestone};

    use super::*;
    use crate::{membership::join_state::tests::membership_view, rollout::generation::tests::running};

    #[test]
    fn an_epoch_is_above_all_that_were_seen_whatever_the_clock_says() {
        assert_eq!([0, -5, i64::MAX, u32::MAX.into()].map(|now| next(7, [3, 9], now)), [10; 4]);
        assert_eq!(next(7, [u32::MAX], 0), 8);
        assert_eq!(next(HIGHEST_TRUSTED + 1, [], 0), HIGHEST_TRUSTED + 2);
    }

    #[test]
    fn of_two_restores_of_one_backup_the_later_wins() {
        assert!(next(1, [], 1_800_000_001) > next(1, [], 1_800_000_000));
    }

    #[test]
    fn a_second_restore_begins_above_what_the_first_has_written_since() {
        let first = first_revision(900, 1_800_000_000);
        assert!(first_revision(500, 1_800_000_060) > first + 60 * 50_000);
        assert_eq!([0, -5].map(|now| first_revision(900, now)), [1_000_000_900; 2]);
        // Clients in JavaScript still count exactly.
        assert!(first_revision(900, i64::MAX) < 1 << 53);
    }

    #[test]
    fn a_node_in_a_later_epoch_is_noticed() {
        let reported = |epoch| [("n2".to_owned(), 1), ("n4".to_owned(), epoch)];
        assert_eq!(ahead_of(&running(), &reported(1_800_000_000)), Some("n4"));
        assert_eq!(ahead_of(&running(), &reported(1)), None);
    }

    #[test]
    fn a_report_counts_only_in_its_own_epoch() {
        let me = membership_view(&running(), Phase::Member).me;
        let key = me.key;
        let stranger = Sha256([9; 32]);
        let membership = Membership { epoch: 5, members: [(me.id.clone(), me)].into(), ..Membership::default() };
        let heartbeat_in = |epoch| Heartbeat {
            epoch: Some(epoch),
            reached: Some(Milestone::Prepared),
            etcd_members: Some(Default::default()),
            newer_than: Some(3),
            ..Heartbeat::default()
        };
        let screened = |caller, epoch| {
            let mut heartbeat = heartbeat_in(epoch);
            screen(&membership, caller, &mut heartbeat).map(|()| heartbeat).map_err(|refusal| refusal.code)
        };
        assert_eq!(screened(key, 5), Ok(heartbeat_in(5)));
        assert_eq!(screened(key, 4), Ok(Heartbeat { epoch: Some(4), ..Heartbeat::default() }));
        assert_eq!(screened(stranger, 4), Err(Code::Removed));
        // An old controller must not tell a node of the restored cluster that it is out.
        assert_eq!(screened(stranger, 6), Err(Code::Unavailable));
    }

    #[test]
    fn news_is_a_newer_epoch_or_a_new_address_in_the_same() {
        let [known, new]: [SocketAddr; 2] = [1, 2].map(|host| ([192, 0, 2, host], 6440).into());
        let search = KnownControllers { epoch: 5, controllers: vec![known] };
        assert_eq!([4, 5, 6].map(|epoch| search.is_news(epoch, known)), [false, false, true]);
        assert_eq!([4, 5, 6].map(|epoch| search.is_news(epoch, new)), [false, true, true]);
    }
}
