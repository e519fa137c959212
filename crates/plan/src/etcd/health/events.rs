//! The Kubernetes Events that report a repair.

use evenkeel_api::etcd::{EtcdMember, EtcdMemberState};
use evenkeel_config::Component;

/// In seconds. The API server forgets an Event after an hour, and a new agent would then report the repair again.
const REMEMBERED_FOR: i64 = 3300;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RepairEvent {
    /// It names the Event, so that the API server refuses a second one.
    pub key: String,
    /// In Unix seconds, as are the other times here.
    pub at: i64,
    pub reason: &'static str,
    pub is_warning: bool,
    pub message: String,
}

impl RepairEvent {
    /// The Events for an etcd member's rebuilds, for an agent that has run since `started`.
    pub fn of_rebuilds(member: Component, etcd_member: &EtcdMember, started: i64, now: i64) -> Vec<Self> {
        let recent =
            || etcd_member.rebuilds.iter().filter(|rebuild| rebuild.at > started.saturating_sub(REMEMBERED_FOR));
        let removals = recent().map(|rebuild| Self {
            key: format!("{member}.{}.removed", rebuild.member),
            at: rebuild.at,
            reason: "EtcdMemberRemoved",
            is_warning: true,
            message: format!("{member} (member {}) is to be rebuilt: {}", rebuild.member, rebuild.cause),
        });
        let successor = recent().next_back().and_then(|rebuild| match &etcd_member.member_state {
            EtcdMemberState::Voting { id } if *id != rebuild.member => Some(Self {
                key: format!("{member}.{}.rebuilt", rebuild.member),
                at: now,
                reason: "EtcdMemberRebuilt",
                is_warning: false,
                message: format!("{member} votes again, as member {id} in place of {}", rebuild.member),
            }),
            _ => None,
        });
        removals.chain(successor).collect()
    }

    pub fn of_hang(member: Component, now: i64) -> Self {
        let message = format!("{member} had stopped answering, and is restarted with its data");
        Self { key: format!("{member}.{now}.hung"), at: now, reason: "EtcdMemberHung", is_warning: true, message }
    }

    pub fn of_quota_recovery(member: Component, now: i64) -> Self {
        let message = format!("{member} had reached its quota; it has room again, and takes writes");
        Self { key: format!("{member}.{now}.quota"), at: now, reason: "EtcdQuotaRecovered", is_warning: false, message }
    }
}

#[cfg(test)]
mod tests {
    use evenkeel_api::etcd::{Cause, Rebuild, Sockets};

    use super::*;

    fn keys(member_state: EtcdMemberState, started: i64) -> Vec<String> {
        let address = ([10, 0, 0, 1], 2379).into();
        let mut etcd_member = EtcdMember::new(Sockets { client: address, peer: address }, member_state);
        etcd_member.rebuilds = [(1000, "a"), (9000, "b")]
            .map(|(at, member)| Rebuild { at, cause: Cause::Damaged, member: member.into() })
            .into();
        RepairEvent::of_rebuilds(Component::Etcd, &etcd_member, started, 99_000)
            .into_iter()
            .map(|event| event.key)
            .collect()
    }

    #[test]
    fn a_rebuild_is_reported_when_it_begins_and_when_the_new_member_votes() {
        assert_eq!(keys(EtcdMemberState::Vacant, 0), ["etcd.a.removed", "etcd.b.removed"]);
        assert_eq!(
            keys(EtcdMemberState::Voting { id: "c".into() }, 0),
            ["etcd.a.removed", "etcd.b.removed", "etcd.b.rebuilt"]
        );
    }

    #[test]
    fn a_new_agent_leaves_out_what_the_api_server_may_have_forgotten() {
        assert_eq!(keys(EtcdMemberState::Vacant, 9100), ["etcd.b.removed"]);
        assert!(keys(EtcdMemberState::Voting { id: "c".into() }, 20_000).is_empty());
    }
}
