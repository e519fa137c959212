//! The files that the balancer follows. Any of them can be missing or half replaced at any time.

use std::{fs, path::Path, sync::Arc};

use anyhow::{Context, Result, ensure};
use evenkeel_api::balancer;
use reqwest::{Client, redirect};
use rustls::{
    ClientConfig, RootCertStore,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};
use tonic::transport::{Certificate, ClientTlsConfig, Identity};

use crate::probe::Clients;

const LARGEST: u64 = 1 << 20;

pub fn read(path: &Path) -> Result<Vec<u8>> {
    let found = fs::metadata(path)?;
    // Opening a pipe would stop the only thread.
    ensure!(found.is_file() && found.len() <= LARGEST, "it is not a plain file of at most 1 MiB");
    Ok(fs::read(path)?)
}

/// Logs an error once, however often it repeats, and logs when it has ended.
#[derive(Default)]
pub struct ErrorLog(Option<String>);

impl ErrorLog {
    pub fn ok_or_log<T>(&mut self, result: Result<T>) -> Option<T> {
        let error = result.as_ref().err().map(|error| format!("{error:#}"));
        match (&self.0, &error) {
            (old, Some(new)) if old.as_ref() != Some(new) => tracing::warn!("{new}"),
            (Some(old), None) => tracing::info!("no longer {old}"),
            _ => {}
        }
        self.0 = error;
        result.ok()
    }
}

/// The clients for a pool's probes, built from the last consistent set of PEM files.
#[derive(Default)]
pub struct Credentials {
    made_from: [Vec<u8>; 3],
    pub clients: Option<Clients>,
}

impl Credentials {
    pub fn refresh(&mut self, pool: &balancer::Pool) -> Result<()> {
        let read = |path: &Path| read(path).with_context(|| format!("cannot read {}", path.display()));
        let files = [read(&pool.ca)?, read(&pool.certificate)?, read(&pool.key)?];
        if self.clients.is_none() || files != self.made_from {
            let clients = clients(&files).with_context(|| {
                format!("cannot use {}, {} and {}", pool.ca.display(), pool.certificate.display(), pool.key.display())
            })?;
            *self = Self { made_from: files, clients: Some(clients) };
        }
        Ok(())
    }
}

fn clients([ca, certificate, key]: &[Vec<u8>; 3]) -> Result<Clients> {
    let grpc =
        ClientTlsConfig::new().ca_certificate(Certificate::from_pem(ca)).identity(Identity::from_pem(certificate, key));
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(CertificateDer::pem_slice_iter(ca).flatten());
    ensure!(!roots.is_empty(), "the first holds no certificate");
    let chain = CertificateDer::pem_slice_iter(certificate).flatten().collect();
    // The parser's own error could quote the key.
    let key = PrivateKeyDer::from_pem_slice(key).ok().context("the last holds no key")?;
    #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but needs only a C compiler")]
    let tls = ClientConfig::builder_with_provider(Arc::new(rustls::crypto::ring::default_provider()));
    let tls = tls.with_safe_default_protocol_versions()?.with_root_certificates(roots);
    let tls = tls.with_client_auth_cert(chain, key)?;
    let http =
        Client::builder().no_proxy().redirect(redirect::Policy::none()).tls_backend_preconfigured(tls).build()?;
    Ok(Clients { http, grpc })
}
