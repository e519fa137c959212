//! Keeps the cluster record in etcd up to date.

use std::time::Duration;

use evenkeel_pki::Secrets;
use evenkeel_plan::{
    diagnose::Diagnosis,
    record::{self, Publication},
};

use crate::{
    clients::SharedClients,
    worker::{Fault, Report, Task},
};

pub struct Record(pub SharedClients);

impl Task for Record {
    type Input = (Publication, Secrets);
    type Output = ();
    const DOING: &'static str = "writing the cluster record";
    const EVERY: Duration = Duration::from_secs(60);

    async fn run(&mut self, (publication, secrets): &Self::Input, _: &Report<'_, ()>) -> Result<(), Fault> {
        let etcd = self.0.get()?.etcd.clone();
        loop {
            let writes = record::update(&etcd.list(record::PREFIX).await?, publication, secrets);
            let writes = writes.map_err(|error| Fault::Lasting(Diagnosis::new(error.to_string())))?;
            if writes.is_empty() || etcd.commit(writes).await? {
                return Ok(());
            }
        }
    }
}

/// Stands in until a node stores its key and knows its profile.
pub fn sole_node(node: &evenkeel_plan::node_state::NodeState) -> Publication {
    use evenkeel_plan::roster::*;
    let at = |port| std::net::SocketAddr::from((node.identity.address, port));
    let control_plane = Some(ControlPlane { api: at(6443), etcd: at(2379), etcd_peer: at(2380) });
    let endpoints = Endpoints { node_api: at(6442), kubelet: at(10250), control_plane };
    let me = Member {
        id: node.id.clone(),
        identity: node.identity.clone(),
        role: Role::Controller,
        key: evenkeel_config::Sha256([0; 32]),
        phase: Phase::Member,
        pod_subnet: node.pod_subnet,
        profile: Profile { endpoints, labels: [].into(), taints: Vec::new(), resolvers: Vec::new() },
        admitted_at: 0,
        token: None,
        seat: None,
        maintenance: Maintenance::Off,
        waiting: None,
    };
    let (generation, last_good) = (node.desired.clone(), node.last_good.clone());
    Publication { cluster_id: node.cluster_id.clone(), me, generation, last_good, may_found: true, publishes: true }
}
