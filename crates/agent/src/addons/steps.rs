//! Takes one step for an add-on, under its lease. Before it changes anything, it stores in the entry what
//! may be left half done.

use std::{
    collections::BTreeSet,
    fs, mem,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use evenkeel_api::{
    assets::{CHART_FILE, ExtraKind},
    record::{Write, addons},
};
use evenkeel_config::{Addon, BUILT_IN_ADDONS};
use evenkeel_host::helm::{HelmError, HelmResult};
use evenkeel_plan::{
    addons::{
        Content, DesiredAddon,
        crds::{self, CrdStep},
        errors::AddonError,
        health::{self, Health},
        helm::{Commands, forget_protected, values_in, without_secrets},
        next_step::{AddonStep, Entry, Release},
        objects::{self, HELM_POLICY, ObjectRef},
        prune,
    },
    diagnostics::redaction,
    node::repairs::Repair,
};
use serde_json::{Value, json};
use tokio::{task::spawn_blocking, time::sleep};
use tracing::{info, warn};

use super::{
    Input,
    api::{Api, code_of},
    helm,
    observe::{self, Drift, EVENKEEL, HELM, Observation, as_sent, field_manager, secret_of},
    prune::delete_leftovers,
};
use crate::{
    clients::cluster_store::{ClusterStore, in_time},
    node::repairs,
    runtime::reconciler::eager_pause,
};

const ESTABLISHED_WITHIN: Duration = Duration::from_secs(30);
/// Discovery lists a kind a moment after its CRD is established. If it never does, what uses the kind says so.
const DISCOVERED_WITHIN: Duration = Duration::from_secs(5);

pub struct Steps<'a> {
    pub cluster_store: &'a ClusterStore,
    pub api: &'a mut Api,
    pub name: &'a str,
    pub input: &'a Input,
    pub observed: Observation,
}

/// Lets `?` turn any error into an [`AddonError`].
struct Failed(AddonError);

impl From<anyhow::Error> for Failed {
    fn from(error: anyhow::Error) -> Self {
        Self(AddonError::of_error(format!("{error:#}"), code_of(&error)))
    }
}

fn helm_result<T>(outcome: HelmResult<T>) -> Result<T, Failed> {
    outcome.map_err(|error| match error {
        HelmError::Reported(message) => Failed(AddonError::of_helm(message)),
        HelmError::Interrupted(reason) => Failed(AddonError::of_error(reason, None)),
    })
}

impl<'a> Steps<'a> {
    pub async fn take(mut self, step: AddonStep, desired: Option<&DesiredAddon>) -> Result<()> {
        let name = self.name;
        let entry = self.observed.entry.clone().unwrap_or_default();
        match (step, &self.input.addon, desired) {
            (AddonStep::Store(updated), ..) => {
                if updated.attempts != entry.attempts
                    && let Some(failure) = updated.last_failure()
                {
                    warn!("the add-on {name} has failed: {}", failure.reason);
                }
                self.store(Some(&updated), None).await
            }
            (AddonStep::Install, Some(addon), Some(desired)) => self.install(entry, addon, desired).await,
            (AddonStep::Confirm, _, Some(desired)) => self.confirm(entry, desired).await,
            (AddonStep::Install | AddonStep::Confirm, ..) => bail!("it is no longer in the config"),
            (AddonStep::Prune, ..) => self.prune(entry).await,
            (AddonStep::RollBack, ..) => self.roll_back(entry).await,
            (AddonStep::Repair, ..) => self.repair(&entry).await,
            (AddonStep::DropPendingRevision, ..) => self.drop_pending_revision(entry).await,
            (AddonStep::Remove, ..) => self.remove(entry).await,
        }
    }

    async fn store(&mut self, entry: Option<&Entry>, also: Option<Write>) -> Result<()> {
        let etcd = self.cluster_store.etcd()?;
        let key = addons::entry_key(self.name);
        let write = addons::write(&self.observed.stored, &key, entry, &self.cluster_store.store_context()?.secrets)?;
        let written = in_time(etcd.commit([write].into_iter().chain(also).collect())).await?;
        ensure!(written, "another controller has changed its entry");
        self.observed.stored = in_time(etcd.one(&key)).await?;
        Ok(())
    }

    /// Helm and the API server quote values: those of the config, of the newest revision, and of the last good one.
    async fn without_values(&mut self, message: &str, entry: &Entry) -> String {
        let mut secrets = self.input.secrets(self.name);
        let mut revisions = Vec::new();
        if let Some(newest) = &self.observed.revision {
            revisions.push(newest.clone());
            revisions.extend(entry.good.and_then(|good| good.revision).map(|number| newest.sibling(number)));
        }
        for revision in revisions {
            // What cannot be read here, Helm could not read either.
            if let Ok(Some(secret)) = self.api.get(&secret_of(&revision, &entry.namespace)).await
                && let Ok(values) = values_in(&secret)
            {
                secrets.extend(Addon { values, ..Addon::default() }.secrets(self.name));
            }
        }
        redaction::without(&secrets, without_secrets(message))
    }

    async fn manifests_write(&self, objects: Option<&[Value]>) -> Result<Write> {
        let key = addons::manifests_key(self.name);
        let packed = objects.map(|objects| self.input.packed_manifests(objects)).transpose();
        let found = in_time(self.cluster_store.etcd()?.one(&key)).await?;
        Ok(addons::write(
            &found,
            &key,
            packed.map_err(anyhow::Error::msg)?,
            &self.cluster_store.store_context()?.secrets,
        )?)
    }

    fn release<'b>(&self, entry: &'b Entry) -> helm::Release<'b>
    where
        'a: 'b,
    {
        let commands = Commands {
            helm_version: self.input.helm_version,
            kubeconfig: self.cluster_store.layout().admin_kubeconfig(),
            name: self.name,
            namespace: &entry.namespace,
            timeout: self.input.addon.as_ref().map_or(Addon::default().timeout, |addon| addon.timeout).0,
        };
        helm::Release { binary: &self.input.helm, commands }
    }

    async fn install(&mut self, entry: Entry, addon: &Addon, desired: &DesiredAddon) -> Result<()> {
        let mut entry = if self.observed.entry.is_none() { entry.with_settings_of(addon) } else { entry };
        entry.is_chart = desired.is_chart();
        // A rollback of manifests needs the namespace of the last good release.
        if entry.good.is_none() {
            entry.namespace = desired.namespace.clone();
        }
        let outcome = match &desired.content {
            Content::Manifests(objects) => {
                self.install_manifests(&mut entry, desired, objects).await.map_err(Failed::from)
            }
            _ => self.install_chart(&mut entry, desired).await,
        };
        match outcome {
            Ok(revision) => {
                entry.applied = Some(Release { digest: desired.digest, revision });
                let revision = revision.map(|number| format!(", revision {number}")).unwrap_or_default();
                info!("installed the add-on {}{revision}", self.name);
            }
            Err(Failed(error)) => {
                let is_lasting = error.needs_long_backoff(self.name, entry.good.is_some());
                let reason = &self.without_values(&error.reason, &entry).await;
                let before = self.observed.entry.as_ref().and_then(Entry::last_failure);
                if before.is_none_or(|before| before.reason != *reason) {
                    warn!("cannot install the add-on {}: {reason}", self.name);
                }
                entry.fail(desired.digest, reason, is_lasting);
            }
        }
        self.store(Some(&entry), None).await
    }

    async fn install_manifests(
        &mut self,
        entry: &mut Entry,
        desired: &DesiredAddon,
        objects: &[Value],
    ) -> Result<Option<u64>> {
        let objects = as_sent(objects, self.name, &Entry { namespace: desired.namespace.clone(), ..entry.clone() });
        entry.objects.extend(objects.iter().map(|(object, _)| object.clone()));
        entry.applied = None;
        entry.begin_attempt(desired.digest);
        self.store(Some(entry), None).await?;
        let namespace = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": desired.namespace}});
        self.api.create(&ObjectRef::of(&namespace, ""), &namespace, EVENKEEL).await?;
        self.apply_all(&objects).await?;
        Ok(None)
    }

    async fn apply_all(&mut self, objects: &[(ObjectRef, Value)]) -> Result<()> {
        for group in objects.chunk_by(|(one, _), (other, _)| one.apply_order() == other.apply_order()) {
            for (object, content) in group {
                self.api.apply(object, content, EVENKEEL, false).await?;
            }
            self.await_established(group.iter().map(|(object, _)| object).collect()).await?;
        }
        Ok(())
    }

    /// Those that are ours to create or upgrade.
    async fn own_crds(&mut self, crds: &[Value], namespace: &str) -> Result<Vec<(ObjectRef, Value, CrdStep)>> {
        let store_context = self.cluster_store.store_context()?;
        let is_enabled = |name: &str| store_context.cluster.addons.get(name).is_some_and(|addon| addon.enabled);
        let mut own = Vec::new();
        // They are marked as manifests are, because they are no part of the release.
        for (object, content) in as_sent(crds, self.name, &Entry { namespace: namespace.into(), ..Entry::default() }) {
            let live = self.api.metadata(&object).await?;
            match crds::step(self.name, live.as_ref(), self.observed.revision.is_some(), is_enabled) {
                CrdStep::Leave => {
                    let owner = live.as_ref().and_then(objects::owner).unwrap_or("whoever made it");
                    warn!("the add-on {} has {object} too, and leaves it to {owner}", self.name);
                }
                step => own.push((object, content, step)),
            }
        }
        Ok(own)
    }

    async fn apply_crds(&mut self, crds: &[(ObjectRef, Value, CrdStep)]) -> Result<()> {
        for group in crds.chunk_by(|(one, ..), (other, ..)| one.apply_order() == other.apply_order()) {
            for (object, content, step) in group {
                if *step == CrdStep::Create {
                    self.api.create(object, content, HELM).await?;
                } else {
                    self.api.apply(object, content, HELM, false).await?;
                }
            }
            self.await_established(group.iter().map(|(object, ..)| object).collect()).await?;
        }
        Ok(())
    }

    async fn await_established(&mut self, objects: Vec<&ObjectRef>) -> Result<()> {
        let since = Instant::now();
        let mut kinds = Vec::new();
        for object in objects.into_iter().filter(|object| object.is_crd()) {
            let crd = loop {
                match self.api.get(object).await? {
                    Some(live) if health::of(&live, 0) == Health::Ready => break live,
                    _ => ensure!(since.elapsed() < ESTABLISHED_WITHIN, "{object} is not established"),
                }
                sleep(eager_pause(since)).await;
            };
            kinds.extend(crds::served_kinds(&crd));
        }
        let established = Instant::now();
        for kind in &kinds {
            while !self.api.serves(kind).await && established.elapsed() < DISCOVERED_WITHIN {
                sleep(eager_pause(established)).await;
            }
        }
        Ok(())
    }

    async fn chart(&self, entry: &Entry, content: &Content) -> Result<Vec<u8>, Failed> {
        let remote = match content {
            Content::Remote(remote) => remote,
            Content::Chart(packed) => {
                return packed.compressed().map_err(|reason| Failed(AddonError { reason, is_lasting: true }));
            }
            Content::Manifests(_) => return Err(anyhow!("it is no chart").into()),
        };
        let store_context = self.cluster_store.store_context()?;
        if let Some(bundled) = store_context.assets.extra(ExtraKind::Chart, CHART_FILE, remote.digest()) {
            let path = self.cluster_store.layout().asset(bundled.asset.sha256, CHART_FILE);
            let read = move || fs::read(&path).with_context(|| format!("cannot read {}", path.display()));
            return Ok(spawn_blocking(read).await.map_err(anyhow::Error::from)??);
        }
        let pull = remote.pull(&store_context.cluster.registries);
        let environment = self.input.environment.clone();
        let pulled = self.release(entry).pull(pull, environment).await?;
        pulled.map_err(|error| match error {
            HelmError::Reported(message) => Failed(AddonError::of_pull(&message)),
            HelmError::Interrupted(why) => Failed(AddonError::of_error(format!("cannot pull its chart: {why}"), None)),
        })
    }

    async fn install_chart(&mut self, entry: &mut Entry, desired: &DesiredAddon) -> Result<Option<u64>, Failed> {
        let chart = self.chart(entry, &desired.content).await?;
        let is_built_in = BUILT_IN_ADDONS.contains(&self.name);
        let values = Vec::from(Value::from(desired.values.clone()).to_string());
        let kubernetes = self.cluster_store.store_context()?.assets.kubernetes;
        let crds = helm_result(self.release(entry).crds(chart.clone(), values.clone(), kubernetes).await?)?;
        // Before the first install, the operator may have made a release of that name.
        self.observed.revision = observe::newest_revision(self.api, self.name, &entry.namespace).await?;
        let revision_before = self.observed.revision.clone();
        let crds = self.own_crds(&crds, &entry.namespace).await?;
        // Anything else in those directories would be pruned at once, as no part of the release.
        for (crd, ..) in crds.iter().filter(|(object, ..)| object.is_crd()) {
            entry.objects.insert(ObjectRef { namespace: String::new(), ..crd.clone() });
        }
        let applied_before = entry.applied.take();
        let had_release = mem::replace(&mut entry.has_release, true);
        entry.begin_attempt(desired.digest);
        self.store(Some(entry), None).await?;
        self.record_protected(entry).await?;
        let outcome = match self.apply_crds(&crds).await {
            Ok(()) => helm_result(self.release(entry).install(chart, values, is_built_in).await?),
            Err(error) => Err(error.into()),
        };
        let revision = observe::newest_revision(self.api, self.name, &entry.namespace).await?;
        if outcome.is_err() && revision == revision_before {
            // Helm has failed before it changed the release, as on a mistake in a template.
            entry.applied = applied_before;
            entry.has_release = had_release;
        }
        outcome?;
        Ok(Some(revision.context("Helm has left no release")?.number))
    }

    /// Keeps Helm from deleting what holds data. It is ours to prune from then on.
    async fn record_protected(&mut self, entry: &mut Entry) -> Result<()> {
        let mut protected = Vec::new();
        if let Some(revision) = self.observed.revision.clone() {
            let all = observe::objects_of(self.api, &revision, &entry.namespace).await?;
            protected.extend(all.iter().map(|object| ObjectRef::of(object, &entry.namespace)));
            protected.retain(|object| object.protected_kind().is_some());
        }
        if !protected.iter().all(|object| entry.objects.contains(object)) {
            entry.objects.extend(protected);
            self.store(Some(entry), None).await?;
        }
        for object in &entry.objects {
            self.api.merge(object, json!({"metadata": {"annotations": {HELM_POLICY: "keep"}}})).await?;
        }
        Ok(())
    }

    async fn confirm(&mut self, mut entry: Entry, desired: &DesiredAddon) -> Result<()> {
        let mut manifests = None;
        if let Content::Manifests(objects) = &desired.content {
            manifests = Some(self.manifests_write(Some(objects)).await?);
        }
        entry.good = entry.applied;
        entry.attempts = None;
        entry.namespace = desired.namespace.clone();
        self.store(Some(&entry), manifests).await?;
        info!("the add-on {} is ready", self.name);
        Ok(())
    }

    async fn prune(&mut self, mut entry: Entry) -> Result<()> {
        let leftovers = self.observed.leftovers();
        delete_leftovers(self.api, self.name, &leftovers, &self.observed.uids).await?;
        entry.objects.retain(|object| !leftovers.contains(object));
        self.store(Some(&entry), None).await
    }

    async fn roll_back(&mut self, mut entry: Entry) -> Result<()> {
        let good = entry.good.context("it has no good release")?;
        entry.applied = None;
        self.store(Some(&entry), None).await?;
        let outcome = match good.revision {
            Some(revision) => self.roll_back_chart(&mut entry, revision).await,
            None => self.roll_back_manifests(&entry).await.map(|()| None).map_err(Failed::from),
        };
        match outcome {
            Ok(revision) => {
                entry.good = Some(Release { revision, ..good });
                entry.applied = entry.good;
                warn!("the add-on {} is back at its last good release", self.name);
            }
            Err(Failed(error)) => {
                let why = &self.without_values(&error.reason, &entry).await;
                ensure!(error.is_lasting, "cannot go back: {why}");
                warn!("the add-on {} cannot go back: {why}", self.name);
                entry.give_up_rollback(why);
            }
        }
        self.store(Some(&entry), None).await
    }

    async fn roll_back_chart(&mut self, entry: &mut Entry, revision: u64) -> Result<Option<u64>, Failed> {
        self.record_protected(entry).await?;
        helm_result(self.release(entry).roll_back(revision).await?)?;
        Ok(observe::newest_revision(self.api, self.name, &entry.namespace).await?.map(|newest| newest.number))
    }

    async fn roll_back_manifests(&mut self, entry: &Entry) -> Result<()> {
        let objects = as_sent(&observe::good_manifests(self.cluster_store, self.name).await?, self.name, entry);
        self.apply_all(&objects).await?;
        let mut restored = Vec::new();
        let mut uids = BTreeSet::new();
        for (object, _) in objects {
            uids.extend(self.api.metadata(&object).await?.map(|live| live.uid));
            restored.push(object);
        }
        delete_leftovers(self.api, self.name, &prune::after_rollback(entry, &restored), &uids).await
    }

    async fn repair(&mut self, entry: &Entry) -> Result<()> {
        for Drift { object, content, is_missing } in &self.observed.drifted {
            if *is_missing && entry.is_chart {
                self.api.create(object, content, HELM).await?;
            } else {
                self.api.apply(object, content, field_manager(entry), false).await?;
            }
            repairs::report(Repair::Addon, format!("repaired {object} of the add-on {}", self.name));
        }
        Ok(())
    }

    /// The next install takes over what that revision has made. An uninstall would delete it, data and all.
    async fn drop_pending_revision(&mut self, mut entry: Entry) -> Result<()> {
        let revision = self.observed.revision.clone().context("it has no release")?;
        entry.applied = None;
        self.store(Some(&entry), None).await?;
        self.api.delete(&secret_of(&revision, &entry.namespace), None).await?;
        warn!("revision {} of the add-on {} was left {}, and is dropped", revision.number, self.name, revision.status);
        Ok(())
    }

    async fn remove(&mut self, mut entry: Entry) -> Result<()> {
        entry.applied = None;
        self.store(Some(&entry), None).await?;
        if entry.has_release
            && let Some(revision) = self.observed.revision.clone()
        {
            self.record_protected(&mut entry).await?;
            let secret = secret_of(&revision, &entry.namespace);
            let found = self.api.get(&secret).await?.context("its release has just gone")?;
            self.api.merge(&secret, forget_protected(&found).map_err(anyhow::Error::msg)?).await?;
            if let Err(why) = self.release(&entry).uninstall().await? {
                bail!("cannot uninstall it: {}", self.without_values(&why.to_string(), &entry).await);
            }
        }
        delete_leftovers(self.api, self.name, &prune::after_removal(&entry), &BTreeSet::new()).await?;
        let manifests = self.manifests_write(None).await?;
        info!("removed the add-on {}", self.name);
        self.store(None, Some(manifests)).await
    }
}
