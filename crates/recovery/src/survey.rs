//! Asks the etcd members what is left of the cluster. It needs no agent on this host.

use std::{
    net::SocketAddr,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use evenkeel_agent::{
    recovery::draft::{Draft, Etcd},
    unix_time,
};
use evenkeel_api::{
    membership::Membership,
    node_api::{Code, EPOCH, TOKENS, TokenInfo},
    record::PREFIX,
};
use evenkeel_config::EtcdCluster;
use evenkeel_pki::{CertificateAuthority, CertificateSpec};
use evenkeel_plan::recovery::{
    lost_quorum::LostClusters,
    quorum::{self, Answer, Verdict, Voter},
};
use evenkeel_transport::Client;
use futures::future::{join_all, try_join_all};
use tokio::time::{sleep, timeout};
use tonic::transport::{Certificate, ClientTlsConfig, Endpoint, Identity};

const ANSWERS_WITHIN: Duration = Duration::from_secs(2);

/// Asks as the node of this draft.
pub struct Survey<'a>(pub &'a Draft);

impl Survey<'_> {
    /// Those of the clusters that have no quorum.
    pub async fn lost_among(&self, clusters: &[EtcdCluster]) -> Result<LostClusters> {
        let verdicts = try_join_all(clusters.iter().map(|cluster| self.verdict(*cluster)));
        let (verdicts, is_disowned) = tokio::join!(verdicts, self.call_controllers());
        ensure!(
            !is_disowned,
            "etcd has a quorum on the other controllers, and they have removed this node; `evenkeel reset` wipes it"
        );
        let mut lost = LostClusters::new();
        for (cluster, verdict) in clusters.iter().zip(verdicts?) {
            if let Verdict::Lost(surviving) = verdict {
                lost.insert(*cluster, surviving);
            }
        }
        Ok(lost)
    }

    /// The other controllers' etcd refuses a host that they do not know, which must not be taken for a lost quorum. If
    /// this node has moved, the call tells them its address. Returns true if they have removed it, which they can tell
    /// only with a quorum.
    async fn call_controllers(&self) -> bool {
        let node = &self.0.node;
        let call = async |node_api: SocketAddr| {
            let controller = Client::to_controllers(&node.key, node.pins().ok()?, vec![node_api]).ok()?;
            let calls = async { tokio::join!(controller.get::<u32>(EPOCH), controller.get::<Vec<TokenInfo>>(TOKENS)) };
            let (_, with_quorum) = timeout(ANSWERS_WITHIN, calls).await.ok()?;
            with_quorum.err()?.code()
        };
        let refusals = join_all(node.other_controllers().map(|other| call(other.endpoints.node_api))).await;
        refusals.iter().any(|code| matches!(code, Some(Code::Removed | Code::Unknown)))
    }

    /// A member of the main etcd that has a quorum right now.
    pub async fn main_etcd(&self) -> Result<Etcd> {
        let answers = self.ask_voters(EtcdCluster::Main).await?;
        let (voter, _) = answers.iter().find(|(_, answer)| *answer == Answer::Quorum).context("etcd has no quorum")?;
        self.connect(EtcdCluster::Main, voter.client)
    }

    /// The running cluster's membership, if it can be read.
    pub async fn membership(&self) -> Option<Membership> {
        let entries = self.main_etcd().await.ok()?.list(PREFIX).await.ok()?;
        self.0.membership_in(&entries).ok()
    }

    /// Asks every voter that the node knows of, for as long as it takes to be sure.
    async fn verdict(&self, cluster: EtcdCluster) -> Result<Verdict> {
        let began = Instant::now();
        loop {
            if let Some(verdict) = quorum::judge(&self.ask_voters(cluster).await?, began.elapsed()) {
                return Ok(verdict);
            }
            sleep(Duration::from_millis(250)).await;
        }
    }

    async fn ask_voters(&self, cluster: EtcdCluster) -> Result<Vec<(Voter, Answer)>> {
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
        let voters = quorum::voters(&self.0.node, cluster, self.0.sockets(cluster)?.client);
        try_join_all(voters.into_iter().map(ask)).await
    }

    /// It issues a certificate of its own: the agent's may have expired, and a refusal would look like a lost quorum.
    fn connect(&self, cluster: EtcdCluster, address: SocketAddr) -> Result<Etcd> {
        let secrets = &self.0.secrets;
        let ca = CertificateAuthority::of(cluster);
        let spec = CertificateSpec {
            ca,
            common_name: "evenkeel-agent".into(),
            organization: None,
            node_group: None,
            client: true,
            names: Default::default(),
            lifetime: Duration::from_secs(3600),
        };
        let credential = spec.issue(&secrets.ca(ca)?.active, None, unix_time())?;
        let tls = ClientTlsConfig::new()
            .ca_certificate(Certificate::from_pem(secrets.trusted(ca)?))
            .identity(Identity::from_pem(&credential.certificate, credential.key.expose()));
        let endpoint = Endpoint::from_shared(format!("https://{address}"))?.tls_config(tls)?;
        Ok(Etcd::at(endpoint.timeout(Duration::from_secs(15))))
    }
}
