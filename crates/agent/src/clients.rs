//! The agent's connections to the node's components. None of them goes through a proxy.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use evenkeel_pki::Credential;
use evenkeel_plan::layout::CONTAINERD_SOCKET;
use rustls::{
    ClientConfig, RootCertStore,
    crypto::CryptoProvider,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};
use tokio::sync::watch;
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Endpoint, Identity};

use crate::etcd::Etcd;

const TIMEOUT: Duration = Duration::from_secs(15);

pub mod cri {
    tonic::include_proto!("runtime.v1");
}

/// All that the clients are made from. They are made again when it changes.
#[derive(Clone, PartialEq)]
pub struct Access {
    pub api: SocketAddr,
    pub api_trust: String,
    pub api_login: Credential,
    pub etcd: SocketAddr,
    pub etcd_trust: String,
    pub etcd_login: Credential,
}

pub struct Clients {
    pub access: Access,
    pub http: reqwest::Client,
    pub kube: kube::Client,
    pub etcd: Etcd,
    pub cri: Channel,
}

/// The newest clients, for tasks that outlive a certificate.
#[derive(Clone)]
pub struct SharedClients(pub watch::Receiver<Option<Arc<Clients>>>);

impl SharedClients {
    pub fn get(&self) -> Result<Arc<Clients>> {
        self.0.borrow().clone().context("the agent's certificates are not there yet")
    }
}

impl Clients {
    pub fn new(access: Access) -> Result<Self> {
        let authorities = CertificateDer::pem_slice_iter(access.api_trust.as_bytes()).collect::<Result<Vec<_>, _>>()?;
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(authorities.iter().cloned());
        let (certificate, key) = (&access.api_login.certificate, access.api_login.key.expose());
        let chain = vec![CertificateDer::from_pem_slice(certificate.as_bytes())?];
        let tls =
            ClientConfig::builder_with_provider(CryptoProvider::get_default().context("TLS is not set up")?.clone());
        let tls = tls.with_safe_default_protocol_versions()?.with_root_certificates(roots);
        let tls = tls.with_client_auth_cert(chain, PrivateKeyDer::from_pem_slice(key.as_bytes())?)?;
        let http = reqwest::Client::builder().no_proxy().tls_backend_preconfigured(tls).timeout(TIMEOUT).build()?;

        let mut config = kube::Config::new(format!("https://{}", access.api).parse()?);
        config.root_cert = Some(authorities.iter().map(|der| der.to_vec()).collect());
        config.auth_info.client_certificate_data = Some(base64(certificate));
        config.auth_info.client_key_data = Some(base64(key).into());
        (config.connect_timeout, config.read_timeout) = (Some(TIMEOUT), Some(TIMEOUT * 4));

        let login = Identity::from_pem(&access.etcd_login.certificate, access.etcd_login.key.expose());
        let tls = ClientTlsConfig::new().ca_certificate(Certificate::from_pem(&access.etcd_trust)).identity(login);
        let channel = |endpoint: Endpoint| endpoint.connect_timeout(TIMEOUT).timeout(TIMEOUT).connect_lazy();
        Ok(Self {
            http,
            kube: config.try_into()?,
            etcd: Etcd(channel(Endpoint::from_shared(format!("https://{}", access.etcd))?.tls_config(tls)?)),
            cri: channel(Endpoint::from_shared(format!("unix://{CONTAINERD_SOCKET}"))?),
            access,
        })
    }
}

fn base64(pem: &str) -> String {
    base64::Engine::encode(&base64::prelude::BASE64_STANDARD, pem)
}

/// The innermost cause. The layers around it only repeat that a request failed.
pub fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    let innermost = std::iter::successors(Some(error), |error| error.source()).last().unwrap_or(error);
    innermost.downcast_ref::<tonic::Status>().map_or_else(|| innermost.to_string(), |status| status.message().into())
}

/// Words a client's error in one short line.
pub trait Asking<T> {
    fn asking(self, what: &str) -> Result<T>;
}

impl<T, E: std::error::Error + 'static> Asking<T> for Result<T, E> {
    fn asking(self, what: &str) -> Result<T> {
        self.map_err(|error| anyhow::anyhow!("cannot {what}: {}", root_cause(&error)))
    }
}
