//! The agent's connections to the node's components and to the controllers. None of them goes through a proxy.

pub mod cluster_store;
pub mod etcd;
pub mod kube_api;
pub mod node_api;
pub mod node_list;
pub mod node_watch;
pub mod plain;
pub mod shared_read;
pub mod watched;

use std::{
    collections::{BTreeMap, btree_map::Entry},
    net::SocketAddr,
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use anyhow::{Context, Result};
use base64::{Engine, prelude::BASE64_STANDARD};
use evenkeel_api::{layout::CONTAINERD_SOCKET, node_state::NodeState};
use evenkeel_config::{DatastoreName, EtcdCluster};
use evenkeel_pki::{CertificateAuthority, Credential};
use evenkeel_plan::components::render::{Inputs, credentials};
use rustls::{
    ClientConfig, RootCertStore,
    crypto::CryptoProvider,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};
use tokio::sync::watch;
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Endpoint, Identity};

use self::{etcd::Etcd, node_watch::NodeWatch};

const TIMEOUT: Duration = Duration::from_secs(15);
const NO_ETCD: &str = "a worker has no access to etcd";

pub mod cri {
    tonic::include_proto!("runtime.v1");
}

/// The addresses and credentials of the clients, which are rebuilt when these change.
#[derive(Clone, PartialEq)]
pub struct Access {
    /// The balancer's port for the API.
    pub api: SocketAddr,
    pub api_trust: String,
    /// An administrator's on a controller, and the kubelet's on a worker.
    pub api_login: Credential,
    pub node_login: Credential,
    pub proxy_login: Credential,
    /// Absent on a worker.
    pub etcd: Option<EtcdAccess>,
}

#[derive(Clone, PartialEq)]
pub struct EtcdAccess {
    /// The balancer's port for etcd.
    pub any_voter: SocketAddr,
    pub trust: String,
    pub login: Credential,
    /// The CAs and the client certificate for each datastore.
    pub datastores: BTreeMap<DatastoreName, (String, Credential)>,
}

pub struct Clients {
    pub access: Access,
    pub http: reqwest::Client,
    pub kube: kube::Client,
    /// Authenticates as the kubelet, which may change this node's Node, and read no other.
    pub as_node: kube::Client,
    /// Authenticates as kube-proxy, which may watch every Node.
    pub as_proxy: kube::Client,
    pub cri: Channel,
    any_voter: Option<Etcd>,
    members: Mutex<BTreeMap<(EtcdCluster, SocketAddr), Etcd>>,
}

/// The newest of something, for tasks that outlive a certificate or a list of controllers.
#[derive(Clone)]
pub struct Shared<T>(pub watch::Receiver<Option<T>>);

pub type Controllers = Shared<evenkeel_transport::Client>;

impl<T: Clone> Shared<T> {
    pub fn get(&self) -> Result<T> {
        self.0.borrow().clone().context("the agent's certificates are not there yet")
    }
}

/// The newest clients, and the watch of Nodes, which outlives them.
#[derive(Clone)]
pub struct SharedClients {
    newest: Shared<Arc<Clients>>,
    pub node_watch: NodeWatch,
}

impl SharedClients {
    pub fn new(newest: watch::Receiver<Option<Arc<Clients>>>) -> Self {
        let newest = Shared(newest);
        let for_watch = newest.clone();
        Self { newest, node_watch: NodeWatch::new(move || Ok(for_watch.get()?.as_proxy.clone())) }
    }

    pub fn get(&self) -> Result<Arc<Clients>> {
        self.newest.get()
    }
}

impl Clients {
    pub fn new(access: Access) -> Result<Self> {
        let cas = CertificateDer::pem_slice_iter(access.api_trust.as_bytes()).collect::<Result<Vec<_>, _>>()?;
        let http = https_client(&access.api_trust, &access.api_login)?;

        let kube = |login: &Credential| {
            let mut config = kube::Config::new(format!("https://{}", access.api).parse()?);
            config.root_cert = Some(cas.iter().map(|der| der.to_vec()).collect());
            config.auth_info.client_certificate_data = Some(base64(&login.certificate));
            config.auth_info.client_key_data = Some(base64(login.key.expose()).into());
            config.connect_timeout = Some(TIMEOUT);
            config.read_timeout = Some(TIMEOUT * 4);
            // It would silently repeat an eviction that a PodDisruptionBudget refuses, for minutes.
            config.default_retry = false;
            anyhow::Ok(kube::Client::try_from(config)?)
        };
        Ok(Self {
            http,
            kube: kube(&access.api_login)?,
            as_node: kube(&access.node_login)?,
            as_proxy: kube(&access.proxy_login)?,
            cri: with_timeouts(Endpoint::from_shared(format!("unix://{CONTAINERD_SOCKET}"))?).connect_lazy(),
            any_voter: access.etcd.as_ref().map(|etcd| etcd.connect(EtcdCluster::Main, etcd.any_voter)).transpose()?,
            members: Mutex::default(),
            access,
        })
    }

    /// Some healthy voter, through the balancer.
    pub fn etcd(&self) -> Result<&Etcd> {
        self.any_voter.as_ref().context(NO_ETCD)
    }

    /// The one member of that etcd cluster at this address.
    pub fn member_of(&self, cluster: EtcdCluster, address: SocketAddr) -> Result<Etcd> {
        let access = self.access.etcd.as_ref().context(NO_ETCD)?;
        let mut members = self.members.lock().unwrap_or_else(PoisonError::into_inner);
        Ok(match members.entry((cluster, address)) {
            Entry::Occupied(known) => known.get().clone(),
            Entry::Vacant(new) => new.insert(access.connect(cluster, address)?).clone(),
        })
    }

    /// The one member of the main etcd at this address.
    pub fn etcd_at(&self, address: SocketAddr) -> Result<Etcd> {
        self.member_of(EtcdCluster::Main, address)
    }
}

impl EtcdAccess {
    pub fn to_datastores(
        inputs: &Inputs,
        certificates: &BTreeMap<String, Credential>,
    ) -> BTreeMap<DatastoreName, (String, Credential)> {
        let access = |name: &DatastoreName| {
            let login = certificates.get(&credentials::agent_certificate(EtcdCluster::Datastore(*name)))?;
            Some((*name, (inputs.trusted(CertificateAuthority::Datastore(*name)).ok()?, login.clone())))
        };
        inputs.config.cluster.etcd.datastores.keys().filter_map(access).collect()
    }

    pub fn connect(&self, cluster: EtcdCluster, address: SocketAddr) -> Result<Etcd> {
        let (trust, login) = match cluster {
            EtcdCluster::Main => (&self.trust, &self.login),
            EtcdCluster::Datastore(name) => (self.datastores.get(&name).map(|(trust, login)| (trust, login)))
                .with_context(|| format!("the agent has no certificate for {cluster}"))?,
        };
        let login = Identity::from_pem(&login.certificate, login.key.expose());
        let tls = ClientTlsConfig::new().ca_certificate(Certificate::from_pem(trust)).identity(login);
        // No other timeout covers the handshake. A member that is catching up takes connections without answering, and
        // if it then loses power, the channel would wait for ever and never connect again.
        let endpoint = Endpoint::from_shared(format!("https://{address}"))?.tls_config(tls.timeout(TIMEOUT))?;
        // A host that loses power closes no connection. etcd accepts a ping at most every five seconds.
        let endpoint = endpoint.http2_keep_alive_interval(Duration::from_secs(6)).keep_alive_timeout(TIMEOUT / 2);
        Ok(Etcd::at(with_timeouts(endpoint)))
    }
}

/// Trusts only the CAs in `trust`, and shows the client certificate of `login`.
pub fn https_client(trust: &str, login: &Credential) -> Result<reqwest::Client> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(CertificateDer::pem_slice_iter(trust.as_bytes()).collect::<Result<Vec<_>, _>>()?);
    let chain = vec![CertificateDer::from_pem_slice(login.certificate.as_bytes())?];
    let tls = ClientConfig::builder_with_provider(CryptoProvider::get_default().context("TLS is not set up")?.clone());
    let tls = tls.with_safe_default_protocol_versions()?.with_root_certificates(roots);
    let tls = tls.with_client_auth_cert(chain, PrivateKeyDer::from_pem_slice(login.key.expose().as_bytes())?)?;
    Ok(reqwest::Client::builder().no_proxy().tls_backend_preconfigured(tls).timeout(TIMEOUT).build()?)
}

pub fn set_up_tls() {
    #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but needs only a C compiler")]
    let _ = rustls::crypto::ring::default_provider().install_default();
}

fn with_timeouts(endpoint: Endpoint) -> Endpoint {
    endpoint.connect_timeout(TIMEOUT).timeout(TIMEOUT)
}

/// A client for the controllers, as far as the node knows them.
pub fn cluster_client(node: &NodeState) -> Result<evenkeel_transport::Client> {
    evenkeel_transport::Client::to_controllers(&node.key, node.pins()?, node.contacts())
}

fn base64(pem: &str) -> String {
    BASE64_STANDARD.encode(pem)
}

/// The innermost cause. The layers around it only repeat that a request failed.
pub fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    let innermost = std::iter::successors(Some(error), |error| error.source()).last().unwrap_or(error);
    innermost.downcast_ref::<tonic::Status>().map_or_else(|| innermost.to_string(), |status| status.message().into())
}

/// A client's error, shown in one short line. It has no `source`, or the layers would be printed after all.
#[derive(Debug, thiserror::Error)]
#[error("cannot {what}: {}", root_cause(.cause.as_ref()))]
pub struct RequestFailed {
    what: String,
    pub cause: Box<dyn std::error::Error + Send + Sync>,
}

/// Says what a failed request was for.
pub trait RequestContext<T> {
    fn failed_to(self, what: &str) -> Result<T>;
}

impl<T, E: std::error::Error + Send + Sync + 'static> RequestContext<T> for Result<T, E> {
    fn failed_to(self, what: &str) -> Result<T> {
        self.map_err(|error| RequestFailed { what: what.into(), cause: error.into() }.into())
    }
}
