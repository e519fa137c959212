//! Finds out whether an API server, and a voter of etcd, answer through the balancer.

use std::time::Duration;

use evenkeel_config::EtcdCluster;
use evenkeel_plan::{
    components::{render::Probe, supervise::Health},
    node::stages::Reach,
};

use super::probe;
use crate::{
    clients::SharedClients,
    runtime::reconciler::{Fault, Reconciler, Report},
};

pub struct ReachProbe(pub SharedClients);

impl Reconciler for ReachProbe {
    /// The balancer's PID.
    type Input = u32;
    type Output = Reach;
    const DOING: &'static str = "looking for the control plane";
    const EVERY: Duration = Duration::from_secs(3);

    async fn run(&mut self, _: &u32, _: &Report<'_, Reach>) -> Result<Reach, Fault> {
        let clients = self.0.get()?;
        let answers = async |probe: Option<Probe>| match probe {
            Some(probe) => probe::ask(&clients, probe).await == Health::Healthy,
            None => false,
        };
        let api = Probe::Https(clients.access.api, "/readyz");
        let etcd = clients.access.etcd.as_ref().map(|etcd| Probe::Etcd(EtcdCluster::Main, etcd.any_voter));
        let (api, etcd) = tokio::join!(answers(Some(api)), answers(etcd));
        Ok(Reach { api, etcd })
    }

    fn is_settled(reach: &Reach) -> bool {
        reach.api
    }
}
