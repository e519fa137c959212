//! Sets damaged CNI results aside, and keeps the address leases in step with the pods.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use evenkeel_host::{
    attachments::{self, Reading},
    containerd::{cni_files, store::Store},
    files, set_aside,
};
use evenkeel_plan::node::{
    repairs::Repair,
    runtime_files::cni::{Finding, KnownResults, findings},
};
use tokio::{sync::Mutex, task::spawn_blocking};

use crate::{
    node::repairs,
    runtime::reconciler::{Fault, Reconciler, Report},
};

pub struct CniFiles(Arc<Mutex<Check>>);

struct Check {
    store: Store,
    /// The files as they were when nothing was wrong.
    sound: Option<Arc<Reading>>,
    found_at: BTreeMap<Finding, Instant>,
    known: KnownResults,
}

impl CniFiles {
    pub fn new(store: Store) -> Self {
        let check = Check { store, sound: None, found_at: BTreeMap::new(), known: KnownResults::default() };
        Self(Arc::new(Mutex::new(check)))
    }
}

impl Reconciler for CniFiles {
    /// Whether containerd runs.
    type Input = bool;
    type Output = ();
    const DOING: &'static str = "checking the CNI plugins' files";
    const EVERY: Duration = Duration::from_secs(5);

    async fn run(&mut self, &containerd_runs: &bool, _: &Report<'_, ()>) -> Result<(), Fault> {
        let mut check = self.0.clone().lock_owned().await;
        Ok(spawn_blocking(move || check.run(containerd_runs)).await??)
    }
}

impl Check {
    fn run(&mut self, containerd_runs: bool) -> Result<()> {
        let reading = attachments::read();
        if self.sound.as_ref().is_some_and(|sound| Arc::ptr_eq(sound, &reading)) {
            return Ok(());
        }
        let observed = cni_files::observe(&reading, &self.store.sandboxes());
        let mut found = findings(&observed);
        found.extend(self.known.update(&observed).into_iter().map(Finding::LostResult));
        self.found_at.retain(|finding, _| found.contains(finding));
        self.sound = found.is_empty().then_some(reading);
        let mut repaired = Vec::new();
        let mut outcome = Ok(());
        for finding in found {
            let since = *self.found_at.entry(finding.clone()).or_insert_with(Instant::now);
            // After a boot this comes before the kubelet's first try, after which it would back off.
            let is_certain = !containerd_runs && matches!(finding, Finding::DamagedResult(_));
            if is_certain || since.elapsed() >= finding.grace() {
                self.found_at.remove(&finding);
                outcome = outcome.and(self.repair(&finding).map(|message| repaired.push(message)));
            }
        }
        // A power cut can damage hundreds.
        if let Some((first, others)) = repaired.split_first() {
            let others = if others.is_empty() { String::new() } else { format!("; repaired {} more", others.len()) };
            repairs::report(Repair::Checkpoint, format!("{first}{others}"));
        }
        outcome
    }

    fn repair(&self, finding: &Finding) -> Result<String> {
        match finding {
            Finding::DamagedResult(name) => {
                let copy = set_aside::keep(&self.store.0, &cni_files::result(name))?;
                Ok(format!("a cached CNI result was damaged; set aside {}", copy.display()))
            }
            // A damaged one has been set aside by now, because that finding comes first.
            Finding::LostResult(name) => {
                self.known.0.get(name).map(|content| cni_files::write_result(name, content)).transpose()?;
                Ok(format!("restored the cached CNI result {name} of a running pod"))
            }
            Finding::LostLease { address, content } => {
                cni_files::write_lease(*address, content)?;
                Ok(format!("restored the lease of {address}, which a running pod has"))
            }
            Finding::LeakedLease(address, _) => {
                files::remove_file(&cni_files::lease(*address))?;
                Ok(format!("released the lease of {address}, which no pod has"))
            }
        }
    }
}
