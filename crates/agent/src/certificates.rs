//! Gets from the controllers what a node cannot make itself: a controller's secrets, or a worker's certificates.

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Context, Result, ensure};
use evenkeel_api::{
    layout::Layout,
    node_api::{self, Code},
};
use evenkeel_pki::{CertificateSpec, Credential, Details, Secrets, key_for_signing};
use evenkeel_plan::certificates::{
    needs::{DesiredKeys, Need},
    renewal,
};
use serde::de::IgnoredAny;
use tracing::info;

use crate::{
    clients::Controllers,
    node::{files, stored},
    runtime::reconciler::{Fault, Reconciler, Report},
};

pub struct Keys {
    pub controllers: Controllers,
    pub layout: Layout,
    /// How often it has written something, so that the loop can tell when to read the files again.
    pub deliveries: u64,
}

impl Reconciler for Keys {
    type Input = Need;
    type Output = u64;
    const DOING: &'static str = "getting keys from the controllers";
    const EVERY: Duration = Duration::from_secs(5);
    const RETRIES_WITHIN: Duration = Duration::from_secs(2);

    async fn run(&mut self, need: &Need, _: &Report<'_, u64>) -> Result<u64, Fault> {
        let delivered = match need {
            Need::Secrets { cluster_id } => self.fetch_secrets(cluster_id).await?,
            Need::IssuedCertificates(wanted) => self.renew(wanted).await?,
        };
        self.deliveries += u64::from(delivered);
        Ok(self.deliveries)
    }
}

impl Keys {
    async fn fetch_secrets(&self, cluster_id: &str) -> Result<bool> {
        let secrets: Secrets = self.controllers.get()?.get(node_api::SECRETS).await?;
        ensure!(secrets.cluster_id == cluster_id, "a controller gave the secrets of another cluster");
        let written = stored::save_secrets(&self.layout, &secrets)?;
        info!("got the cluster's keys");
        Ok(written)
    }

    async fn renew(
        &self,
        DesiredKeys { certificate_specs, trust, registration, to_renew, takes_any_lifetime }: &DesiredKeys,
    ) -> Result<bool> {
        let mut due = Vec::new();
        let mut public_keys = BTreeMap::new();
        for (name, certificate_spec) in certificate_specs {
            let found = files::read_certificate(&self.layout, name)?;
            let ca = trust.get(&certificate_spec.ca);
            let ca = ca.with_context(|| format!("the node's state lacks the CA of {name}"))?;
            let present = Details::of(&found.certificate).filter(|_| *takes_any_lifetime);
            let certificate_spec = CertificateSpec {
                lifetime: present.map_or(certificate_spec.lifetime, |present| present.lifetime()),
                ..certificate_spec.clone()
            };
            if let Some(reason) = renewal::reason(&certificate_spec, ca, &found, to_renew, crate::unix_time()) {
                let (key, public_key) = key_for_signing(found.key.expose())?;
                public_keys.insert(*name, public_key);
                due.push((*name, key, reason));
            }
        }
        if due.is_empty() {
            return Ok(false);
        }
        let controllers = self.controllers.get()?;
        let mut signed: BTreeMap<String, String> = match controllers.post(node_api::CERTIFICATES, &public_keys).await {
            Err(error) if error.code() == Some(Code::Conflict) => {
                controllers.post::<IgnoredAny>(node_api::NODE, registration).await?;
                controllers.post(node_api::CERTIFICATES, &public_keys).await?
            }
            answer => answer?,
        };
        for (name, key, reason) in due {
            let certificate = signed.remove(name).with_context(|| format!("the controller did not sign {name}"))?;
            files::save_certificate(&self.layout, name, &Credential { certificate, key }, reason)?;
        }
        Ok(true)
    }
}
