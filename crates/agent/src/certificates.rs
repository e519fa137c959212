//! Gets from the controllers what a node cannot make itself: a controller's secrets, or a worker's certificates.

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Context, Result, ensure};
use evenkeel_api::{
    layout::Layout,
    node_api::{self, Code},
};
use evenkeel_pki::{Credential, Details, Secrets, key_for_signing};
use evenkeel_plan::certificates::{
    needs::{DesiredKeys, Need},
    renewal,
};
use serde::de::IgnoredAny;
use tokio::{sync::Mutex, task::spawn_blocking};
use tracing::info;

use crate::{
    clients::Controllers,
    node::{files, stored},
    runtime::reconciler::{Fault, Reconciler, Report},
    unix_time,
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
        match need {
            Need::Secrets { cluster_id } => self.fetch_secrets(cluster_id).await?,
            Need::IssuedCertificates(wanted) => self.renew(wanted).await?,
        }
        Ok(self.deliveries)
    }
}

impl Keys {
    async fn fetch_secrets(&mut self, cluster_id: &str) -> Result<()> {
        let secrets: Secrets = self.controllers.get()?.get(node_api::SECRETS).await?;
        ensure!(secrets.cluster_id == cluster_id, "a controller gave the secrets of another cluster");
        self.deliver(move |layout| stored::save_secrets(layout, &secrets).map(drop)).await?;
        info!("got the cluster's keys");
        Ok(())
    }

    async fn renew(&mut self, wanted: &DesiredKeys) -> Result<()> {
        let mut due = Vec::new();
        let mut public_keys = BTreeMap::new();
        for (name, mut spec) in wanted.certificate_specs.clone() {
            let found = on_disk(&self.layout, move |layout| files::read_certificate(layout, name)).await?;
            let ca = wanted.trust.get(&spec.ca).with_context(|| format!("the node's state lacks the CA of {name}"))?;
            if wanted.takes_any_lifetime
                && let Some(present) = Details::of(&found.certificate)
            {
                spec.lifetime = present.lifetime();
            }
            if let Some(reason) = renewal::reason(&spec, ca, &found, &wanted.to_renew, unix_time()) {
                let (key, public_key) = key_for_signing(found.key.expose())?;
                public_keys.insert(name, public_key);
                due.push((name, key, reason));
            }
        }
        if due.is_empty() {
            return Ok(());
        }
        let controllers = self.controllers.get()?;
        let mut signed: BTreeMap<String, String> = match controllers.post(node_api::CERTIFICATES, &public_keys).await {
            // The worker has no Node yet.
            Err(error) if error.code() == Some(Code::Conflict) => {
                controllers.post::<IgnoredAny>(node_api::NODE, &wanted.registration).await?;
                controllers.post(node_api::CERTIFICATES, &public_keys).await?
            }
            answer => answer?,
        };
        self.deliver(move |layout| {
            for (name, key, reason) in due {
                let certificate = signed.remove(name).with_context(|| format!("the controller did not sign {name}"))?;
                files::save_certificate(layout, name, &Credential { certificate, key }, reason)?;
            }
            Ok(())
        })
        .await
    }

    /// The delivery is counted first, because the write completes even if this run is cancelled.
    async fn deliver(&mut self, write: impl FnOnce(&Layout) -> Result<()> + Send + 'static) -> Result<()> {
        self.deliveries += 1;
        on_disk(&self.layout, write).await
    }
}

/// Runs `work` off the runtime's thread, after any that a cancelled run has left behind.
async fn on_disk<T: Send + 'static>(
    layout: &Layout,
    work: impl FnOnce(&Layout) -> Result<T> + Send + 'static,
) -> Result<T> {
    static ONE_AT_A_TIME: Mutex<()> = Mutex::const_new(());
    let turn = ONE_AT_A_TIME.lock().await;
    let layout = layout.clone();
    spawn_blocking(move || {
        let _turn = turn;
        work(&layout)
    })
    .await?
}
