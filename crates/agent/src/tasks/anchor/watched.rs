//! What the anchor, the upkeep and the Events are told of the node.

use std::{collections::BTreeMap, net::SocketAddr};

use evenkeel_config::{Cluster, Component, EtcdCluster};
use evenkeel_plan::{
    anchor::Other,
    holding::Holding,
    post::{Post, Sockets},
    roster::Phase,
    upkeep, voters,
};

use crate::{
    local::Local,
    supervisor::{Lived, Supervisor},
};

#[derive(Clone, PartialEq)]
pub struct Watched {
    pub node: String,
    pub node_id: String,
    pub config: Cluster,
    pub posts: BTreeMap<Component, Kept>,
}

/// One of this node's posts.
#[derive(Clone, PartialEq)]
pub struct Kept {
    pub cluster: EtcdCluster,
    pub client: SocketAddr,
    pub holding: Holding,
    pub paused: bool,
    pub lived: Lived,
    pub quota: u64,
    pub in_roster: Option<Post>,
    /// The other voters of its cluster, with their client addresses and as yet no answer.
    pub others: Vec<(SocketAddr, Other)>,
}

impl Watched {
    /// Absent on a node that keeps no etcd member, or is out of its cluster.
    pub fn of(local: &Local, supervisor: &Supervisor) -> Option<Self> {
        let (node, applied) = (&local.node, local.applied.as_ref()?);
        let share = node.share.as_ref();
        let is_leaving = share.is_some_and(|share| share.me.phase >= Phase::Departing);
        let kept = |(&member, sockets): (&Component, &Sockets)| {
            let kept = Kept {
                cluster: member.etcd_cluster()?,
                client: sockets.client,
                holding: node.holding(member),
                paused: is_leaving || node.is_in_maintenance() || node.held.contains(&member),
                lived: supervisor.life_of(member),
                quota: upkeep::quota(applied.specs.get(&member)?),
                in_roster: share.and_then(|share| share.me.posts.get(&member).cloned()),
                others: share.map(|share| voters::beside(share, member)).unwrap_or_default(),
            };
            Some((member, kept))
        };
        // A joiner has no part in the datastores yet.
        let posts = applied.posts.iter().filter(|(member, _)| **member == Component::Etcd || !node.is_joining());
        let posts: BTreeMap<_, _> = posts.filter_map(kept).collect();
        (!posts.is_empty() && !node.is_out()).then(|| Self {
            node: node.identity.name.clone(),
            node_id: node.id.clone(),
            config: applied.generation.config.cluster.clone(),
            posts,
        })
    }
}
