//! What the health check, the maintenance and the Events need to know of the node.

use std::{collections::BTreeMap, net::SocketAddr};

use evenkeel_api::{
    etcd::{EtcdMember, Sockets, local_member::LocalMember},
    membership::Phase,
};
use evenkeel_config::{Cluster, Component, EtcdCluster};
use evenkeel_plan::etcd::{
    health::{Other, voters},
    maintenance,
};

use crate::{
    components::supervisor::{ProcessHistory, Supervisor},
    node::local::Local,
};

#[derive(Clone, PartialEq)]
pub struct WatchedMembers {
    pub node: String,
    pub node_id: String,
    pub config: Cluster,
    pub etcd_members: BTreeMap<Component, WatchedMember>,
}

/// One of this node's etcd members.
#[derive(Clone, PartialEq)]
pub struct WatchedMember {
    pub cluster: EtcdCluster,
    pub client: SocketAddr,
    pub local_member: LocalMember,
    pub paused: bool,
    pub lived: ProcessHistory,
    pub quota: u64,
    pub in_membership: Option<EtcdMember>,
    /// The other voters of its cluster, with their client addresses and as yet no answer.
    pub others: Vec<(SocketAddr, Other)>,
}

impl WatchedMembers {
    /// Absent on a node that has no etcd member, or is out of its cluster.
    pub fn of(local: &Local, supervisor: &Supervisor) -> Option<Self> {
        let node = &local.node;
        let applied = local.applied.as_ref()?;
        let membership_view = node.cluster.membership_view.as_ref();
        let is_leaving = membership_view.is_some_and(|membership_view| membership_view.me.phase >= Phase::Departing);
        let watched_member = |(&member, sockets): (&Component, &Sockets)| {
            let watched_member = WatchedMember {
                cluster: member.etcd_cluster()?,
                client: sockets.client,
                local_member: node.etcd.local_member(member),
                paused: is_leaving || node.cluster.is_in_maintenance() || node.held.contains(&member),
                lived: supervisor.history(member),
                quota: maintenance::quota(applied.specs.get(&member)?),
                in_membership: membership_view
                    .and_then(|membership_view| membership_view.me.etcd_members.get(&member).cloned()),
                others: membership_view
                    .map(|membership_view| voters::beside(membership_view, member))
                    .unwrap_or_default(),
            };
            Some((member, watched_member))
        };
        // A joiner has no part in the datastores yet.
        let etcd_members =
            applied.etcd_members.iter().filter(|(member, _)| **member == Component::Etcd || !node.cluster.is_joining());
        let etcd_members: BTreeMap<_, _> = etcd_members.filter_map(watched_member).collect();
        if etcd_members.is_empty() || node.cluster.is_out() {
            return None;
        }
        Some(Self {
            node: node.identity.name.clone(),
            node_id: node.id.clone(),
            config: applied.generation.config.cluster.clone(),
            etcd_members,
        })
    }
}
