//! What the leader does for a node that leaves, enters or ends maintenance, or has its turn in a rollout.

use std::time::Duration;

use evenkeel_api::{
    membership::{MOST_PRUNED, Maintenance, Member, Membership, Phase, Removed, tokens},
    rollout::progress::Stage,
};
use serde_json::{Value, json};

use crate::kubernetes::views::Node;

/// The allowance for clock skew, in seconds: a certificate was dated by whichever controller signed it.
pub(super) const CLOCKS_DIFFER_BY: i64 = 3600;

/// The work in Kubernetes that a node needs. Nodes do not wait for each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NodeAction {
    DrainToLeave,
    DrainToMaintain,
    DrainToChange,
    RegisterAgain,
    Uncordon,
    ShutOut,
}

impl NodeAction {
    pub fn of(member: &Member) -> Option<Self> {
        // Once its Node may be gone, nothing else can be done for the node.
        if member.rollout_progress.is_registering() && member.phase <= Phase::Draining {
            return Some(Self::RegisterAgain);
        }
        match (member.phase, member.maintenance) {
            (Phase::Draining, _) => Some(Self::DrainToLeave),
            (Phase::Expelled, _) => Some(Self::ShutOut),
            (Phase::Member, Maintenance::Draining) => Some(Self::DrainToMaintain),
            (Phase::Member, Maintenance::Ending) => Some(Self::Uncordon),
            (Phase::Member, Maintenance::Off) => match member.rollout_progress.turn?.stage {
                Stage::Draining => Some(Self::DrainToChange),
                Stage::Registering | Stage::Changing => None,
                Stage::Uncordoning => Some(Self::Uncordon),
            },
            _ => None,
        }
    }

    /// Records that it is done, if the node still needs it.
    pub fn finish(self, node: &str, membership: &mut Membership, certificate_lifetime: Duration, now: i64) -> bool {
        let Some(member) = membership.members.get_mut(node).filter(|member| Self::of(member) == Some(self)) else {
            return false;
        };
        member.waiting = None;
        match self {
            Self::DrainToLeave => member.phase = Phase::Departing,
            Self::DrainToMaintain => member.maintenance = Maintenance::On,
            Self::DrainToChange => {
                if let Some(turn) = &mut member.rollout_progress.turn {
                    turn.stage = turn.stage_after_drain();
                }
            }
            Self::RegisterAgain => member.rollout_progress.finish_registering(),
            Self::Uncordon => {
                member.maintenance = Maintenance::Off;
                member.rollout_progress.turn.take_if(|turn| turn.stage == Stage::Uncordoning);
            }
            Self::ShutOut => {
                let identity = member.identity.clone();
                let role = member.role;
                let key = member.key;
                let keep_until = (now + CLOCKS_DIFFER_BY).saturating_add_unsigned(certificate_lifetime.as_secs());
                tokens::abandon(membership, node);
                membership.members.remove(node);
                membership
                    .removed
                    .insert(node.into(), Removed { id: node.into(), identity, role, key, at: now, keep_until });
            }
        }
        true
    }

    /// For the log.
    pub fn result(self) -> &'static str {
        match self {
            Self::DrainToLeave => "drained it, and it departs",
            Self::DrainToMaintain => "drained it for maintenance",
            Self::DrainToChange => "drained it for its turn",
            Self::RegisterAgain => "registered it again, with a pod subnet of each family",
            Self::Uncordon => "it is back in service",
            Self::ShutOut => "removed it from the cluster",
        }
    }
}

/// The patch that lets a Node be deleted, if it needs one. A kubelet can put finalizers on its own.
pub fn without_finalizers(node: &Node) -> Option<Value> {
    if node.metadata.finalizers.is_empty() {
        return None;
    }
    Some(json!({"metadata": {"finalizers": null}}))
}

/// Whether any node is on its way in or out, or into or out of maintenance.
pub fn has_work(membership: &Membership) -> bool {
    membership.members.values().any(|member| member.phase != Phase::Member || NodeAction::of(member).is_some())
}

/// Forgets removed nodes whose certificates have all expired, and gives their names.
pub fn prune(membership: &mut Membership, now: i64) -> Vec<String> {
    let expired = membership.removed.extract_if(.., |_, removed| now > removed.keep_until).take(MOST_PRUNED);
    expired.map(|(_, removed)| removed.identity.name).collect()
}
