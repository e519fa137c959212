//! Asks what is left of the cluster, with or without an agent on this host.

use std::{
    collections::BTreeMap,
    net::SocketAddr,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use evenkeel_api::{
    etcd::Sockets,
    membership::Membership,
    node_api::EPOCH,
    node_state::NodeState,
    record::{Entries, PREFIX, generations::Head, membership},
};
use evenkeel_config::{EtcdCluster, Sha256};
use evenkeel_pki::{CertificateAuthority, CertificateSpec, Secrets};
use evenkeel_plan::recovery::quorum::{self, Answer, Verdict, Voter};
use evenkeel_transport::Client;
use futures::{StreamExt, future::join_all, stream};
use tokio::time::{sleep, timeout};
use tonic::transport::{Certificate, ClientTlsConfig, Endpoint, Identity};

use crate::clients::etcd::Etcd;

const ANSWERS_WITHIN: Duration = Duration::from_secs(2);
const NODES_AT_ONCE: usize = 128;

pub struct Asker<'a> {
    pub node: &'a NodeState,
    pub secrets: &'a Secrets,
    /// Where this node's permanent members listen.
    pub sockets: &'a BTreeMap<EtcdCluster, Sockets>,
}

impl Asker<'_> {
    /// Asks every voter that the node knows of, for as long as it takes to be sure.
    pub async fn quorum(&self, cluster: EtcdCluster) -> Result<Verdict> {
        let began = Instant::now();
        loop {
            if let Some(verdict) = quorum::judge(&self.round(cluster).await?, began.elapsed()) {
                return Ok(verdict);
            }
            sleep(Duration::from_millis(250)).await;
        }
    }

    /// A member of the main etcd that has a quorum right now.
    pub(super) async fn main_etcd(&self) -> Result<Etcd> {
        let answers = self.round(EtcdCluster::Main).await?;
        let alive = answers.iter().find(|(_, answer)| *answer == Answer::Quorum).context("etcd has no quorum")?;
        self.connect(EtcdCluster::Main, alive.0.client)
    }

    /// Absent: it cannot be read.
    pub async fn membership(&self) -> Option<Membership> {
        membership_in(&self.main_etcd().await.ok()?.list(PREFIX).await.ok()?, self.node).ok()
    }

    /// The name and epoch of each node that answers, among these and the controllers that this node knows.
    pub(super) async fn epochs(&self, memberships: &[&Membership]) -> Vec<(String, u32)> {
        let members = memberships.iter().flat_map(|membership| membership.members.values());
        let controllers =
            self.node.cluster.membership_view.iter().flat_map(|membership_view| &membership_view.controllers);
        let mut nodes = Vec::from_iter(members.map(|it| (&it.identity.name, it.key, it.profile.endpoints.node_api)));
        nodes.extend(controllers.map(|it| (&it.name, it.key, it.endpoints.node_api)));
        let ask = async |(name, key, address): (&String, Sha256, SocketAddr)| {
            let client = Client::to_node(&self.node.key, key, address).ok()?;
            Some((name.clone(), timeout(ANSWERS_WITHIN, client.get::<u32>(EPOCH)).await.ok()?.ok()?))
        };
        let answers = stream::iter(nodes).map(ask).buffer_unordered(NODES_AT_ONCE).collect::<Vec<_>>().await;
        answers.into_iter().flatten().collect()
    }

    async fn round(&self, cluster: EtcdCluster) -> Result<Vec<(Voter, Answer)>> {
        let own = self.sockets.get(&cluster).with_context(|| format!("this node has no {cluster}"))?;
        let ask = async |voter: Voter| {
            let etcd = self.connect(cluster, voter.client)?;
            let (status, proof) =
                tokio::join!(timeout(ANSWERS_WITHIN, etcd.status()), timeout(ANSWERS_WITHIN, etcd.prove_quorum()));
            let answer = match (status, proof) {
                (_, Ok(Ok(()))) => Answer::Quorum,
                (Ok(Ok(status)), _) if !status.is_learner => Answer::NoQuorum(status.raft_index),
                _ => Answer::None,
            };
            Ok((voter, answer))
        };
        join_all(quorum::voters(self.node, cluster, own.client).into_iter().map(ask)).await.into_iter().collect()
    }

    /// With a certificate of its own, as the agent's may have expired, and a refusal would look like a lost quorum.
    fn connect(&self, cluster: EtcdCluster, address: SocketAddr) -> Result<Etcd> {
        let ca = CertificateAuthority::of(cluster);
        let certificate_spec = CertificateSpec {
            ca,
            common_name: "evenkeel-agent".into(),
            organization: None,
            node_group: None,
            client: true,
            names: Default::default(),
            lifetime: Duration::from_secs(3600),
        };
        let login = certificate_spec.issue(&self.secrets.ca(ca)?.active, None, crate::unix_time())?;
        let tls = ClientTlsConfig::new().ca_certificate(Certificate::from_pem(self.secrets.trusted(ca)?));
        let tls = tls.identity(Identity::from_pem(&login.certificate, login.key.expose()));
        let endpoint = Endpoint::from_shared(format!("https://{address}"))?.tls_config(tls)?;
        Ok(Etcd::at(endpoint.timeout(Duration::from_secs(15))))
    }
}

/// The record must be that of the node's cluster.
pub(super) fn membership_in(found: &Entries, node: &NodeState) -> Result<Membership> {
    Head::read(found, &node.cluster_id)?;
    Ok(membership::read(found)?)
}
