//! The settings that govern changes to etcd's members.

use std::collections::BTreeSet;

use evenkeel_api::membership::Member;
use evenkeel_config::{Cluster, DatastoreName};

use super::{AllRules, Rule, SafetyRules};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Policy<R = AllRules> {
    pub rebuild: bool,
    pub auxiliaries_until: Option<u8>,
    pub datastores: BTreeSet<DatastoreName>,
    pub rules: R,
}

impl Policy {
    pub fn of(cluster: &Cluster) -> Self {
        Self {
            rebuild: cluster.etcd.repair.rebuild,
            auxiliaries_until: cluster.etcd.auxiliaries_until,
            datastores: cluster.etcd.datastores.keys().copied().collect(),
            rules: AllRules,
        }
    }
}

impl<R: SafetyRules> Policy<R> {
    /// Whether this node's etcd members are added and rebuilt.
    pub(super) fn keeps_etcd_members_of(&self, member: &Member) -> bool {
        member.phase.serves() || (member.phase.is_leaving() && !self.rules.enforces(Rule::RemovedStaysOut))
    }
}
