//! Keeps the host's CA certificates where a CoreDNS pod on this node can mount them.

use std::{
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::Result;
use evenkeel_host::files;
use evenkeel_plan::addons::ca_certificates::{HOST_BUNDLES, LINK};
use pem::Pem;
use tokio::task::spawn_blocking;
use webpki_root_certs::TLS_SERVER_ROOT_CERTS;

use crate::{
    node::files::ensure_link,
    runtime::reconciler::{Fault, Reconciler, Report},
};

pub struct CaCertificates;

impl Reconciler for CaCertificates {
    type Input = ();
    type Output = ();
    const DOING: &'static str = "linking the host's CA certificates";
    const EVERY: Duration = Duration::from_secs(60);

    async fn run(&mut self, (): &(), _: &Report<'_, ()>) -> Result<(), Fault> {
        Ok(spawn_blocking(|| ensure(Path::new(LINK), &HOST_BUNDLES.map(PathBuf::from))).await??)
    }
}

fn ensure(link: &Path, bundles: &[PathBuf]) -> Result<()> {
    let has_content = |bundle: &&PathBuf| fs::metadata(bundle).is_ok_and(|found| found.is_file() && found.len() > 0);
    match bundles.iter().find(has_content) {
        Some(bundle) => ensure_link(link, bundle),
        // Public resolvers work on a minimal host too.
        None => {
            let public = Vec::from_iter(TLS_SERVER_ROOT_CERTS.iter().map(|der| Pem::new("CERTIFICATE", der.to_vec())));
            files::ensure_file(link, pem::encode_many(&public).as_bytes(), 0o644).map(drop)
        }
    }
}

#[cfg(test)]
mod tests {
    use rustls::pki_types::{CertificateDer, pem::PemObject};

    use super::*;

    #[test]
    fn the_public_cas_stand_in_only_while_the_host_has_none() {
        let directory = tempfile::tempdir().unwrap();
        let [link, absent, empty, own] = ["link", "absent", "empty", "own"].map(|name| directory.path().join(name));
        let bundles = [absent, empty.clone(), own.clone()];
        fs::write(empty, "").unwrap();
        let has_public_cas = || {
            let found: Vec<_> = CertificateDer::pem_file_iter(&link).unwrap().map(Result::unwrap).collect();
            found.len() > 50 && found == TLS_SERVER_ROOT_CERTS
        };
        ensure(&link, &bundles).unwrap();
        assert!(has_public_cas());

        fs::write(&own, "the host's").unwrap();
        ensure(&link, &bundles).unwrap();
        assert_eq!(fs::read_link(&link).unwrap(), own);

        fs::write(&own, "").unwrap();
        ensure(&link, &bundles).unwrap();
        assert!(has_public_cas());
        assert_eq!(fs::read(&own).unwrap(), b"");
    }
}
