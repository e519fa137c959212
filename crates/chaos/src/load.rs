//! The load: on each host a client creates ConfigMaps through that host's balancer, and so shares its partitions.

use std::{
    sync::{
        Mutex, PoisonError,
        atomic::{AtomicBool, Ordering},
    },
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use base64::{Engine, prelude::BASE64_STANDARD};
use evenkeel_lab::Host;
use reqwest::{Certificate, Identity, blocking::Client};
use serde_json::{Value, json};

use crate::checker::{self, Write};

const BALANCER: &str = "https://127.0.0.1:6444";
const PAUSE: Duration = Duration::from_millis(300);
const GIVE_UP_AFTER: Duration = Duration::from_secs(4);

pub struct Load {
    pub namespace: String,
    ca: Certificate,
    identity: Identity,
    began: Instant,
    acknowledged: Mutex<Vec<Write>>,
    is_over: AtomicBool,
}

impl Load {
    /// Makes a namespace that no earlier run has used.
    pub fn prepare(controller: &Host) -> Result<Self> {
        #[allow(deprecated, reason = "ring has no post-quantum key exchange, but builds with a C compiler alone")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let kubeconfig: Value = serde_saphyr::from_str(&controller.run(["evenkeel", "kubeconfig"])?.success()?)?;
        let field = |pointer: &str| -> Result<Vec<u8>> {
            let text = kubeconfig.pointer(pointer).and_then(Value::as_str);
            Ok(BASE64_STANDARD.decode(text.with_context(|| format!("the kubeconfig has no {pointer}"))?)?)
        };
        let login = [field("/users/0/user/client-certificate-data")?, field("/users/0/user/client-key-data")?];
        let namespace = format!("chaos-{:08x}", fastrand::u32(..));
        controller.run(["evenkeel", "kubectl", "create", "namespace", &namespace])?.success()?;
        Ok(Self {
            namespace,
            ca: Certificate::from_pem(&field("/clusters/0/cluster/certificate-authority-data")?)?,
            identity: Identity::from_pem(&login.concat())?,
            began: Instant::now(),
            acknowledged: Mutex::default(),
            is_over: AtomicBool::new(false),
        })
    }

    /// Writes from the host whenever it can, until [`Load::end`].
    pub fn write_from(&self, host: &Host) {
        let mut client = None;
        for number in 0_u64.. {
            if self.is_over.load(Ordering::Relaxed) {
                break;
            }
            if client.is_none() {
                client = self.connect(host).ok();
            }
            // After a failure the host may have booted again, into another network than the client's.
            client.take_if(|client| self.write(client, host, number).is_err());
            thread::sleep(PAUSE);
        }
    }

    pub fn end(&self) {
        self.is_over.store(true, Ordering::Relaxed);
    }

    pub fn now(&self) -> Duration {
        self.began.elapsed()
    }

    pub fn acknowledged(&self) -> Vec<Write> {
        self.acknowledged.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// The client's thread stays in the network where it was made.
    fn connect(&self, host: &Host) -> Result<Client> {
        let builder = Client::builder().no_proxy().timeout(GIVE_UP_AFTER);
        let builder = builder.tls_certs_only([self.ca.clone()]).identity(self.identity.clone());
        Ok(host.on_network(|| builder.build())??)
    }

    fn write(&self, client: &Client, host: &Host, number: u64) -> Result<()> {
        let name = format!("{}-{number}", host.name());
        let object = json!({"metadata": {"name": name}, "data": {"mark": checker::mark(&name)}});
        let url = format!("{BALANCER}/api/v1/namespaces/{}/configmaps", self.namespace);
        let sent = self.now();
        let created: Value = client.post(url).json(&object).send()?.error_for_status()?.json()?;
        let revision = created["metadata"]["resourceVersion"].as_str().context("no revision")?.parse()?;
        let write = Write { name, host: host.number(), revision, sent, acknowledged: self.now() };
        self.acknowledged.lock().unwrap_or_else(PoisonError::into_inner).push(write);
        Ok(())
    }
}
