//! Takes one step for an add-on, under its lease. The entry says what may be half done before anything is.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use evenkeel_api::{
    assets::{CHART_FILE, ExtraKind},
    record::{Write, addons},
};
use evenkeel_config::{Addon, BUILT_IN_ADDONS, Packed};
use evenkeel_host::helm::Said;
use evenkeel_plan::{
    addons::{
        Content, DesiredAddon,
        errors::AddonError,
        health::{self, Health},
        helm::{definitions_in, forget_precious, values_in, without_secrets},
        next_step::{AddonStep, Entry, Release},
        objects::{self, HELM_POLICY, ObjectRef},
    },
    diagnostics::redaction,
    node::repairs::Repair,
};
use serde_json::{Value, json};
use tokio::time::sleep;
use tracing::{info, warn};

use super::{
    Input,
    api::{Api, code_of},
    helm,
    observe::{self, Observation, as_sent, manager, secret_of},
};
use crate::{
    clients::cluster_store::{ClusterStore, in_time},
    node::repairs,
    runtime::reconciler::eager_pause,
};

const ESTABLISHED_WITHIN: Duration = Duration::from_secs(30);
/// An object that takes longer is named, and waited for again.
const GONE_WITHIN: Duration = Duration::from_secs(10);

pub struct Steps<'a> {
    pub cluster_store: &'a ClusterStore,
    pub api: &'a mut Api,
    pub name: &'a str,
    pub input: &'a Input,
    pub look: Observation,
}

/// Lets `?` make a setback of any error.
struct Failed(AddonError);

impl From<anyhow::Error> for Failed {
    fn from(error: anyhow::Error) -> Self {
        Self(AddonError::of_error(format!("{error:#}"), code_of(&error)))
    }
}

fn heard<T>(said: Said<T>) -> Result<T, Failed> {
    said.map_err(AddonError::of_helm).map_err(Failed)
}

impl<'a> Steps<'a> {
    pub async fn take(mut self, step: AddonStep, wanted: Option<&DesiredAddon>) -> Result<()> {
        let name = self.name;
        let entry = self.look.entry.clone().unwrap_or_default();
        match (step, self.input.addon.as_ref().zip(wanted)) {
            (AddonStep::Note(noted), _) => {
                let failure = noted.tries.iter().filter(|_| noted.tries != entry.tries).flat_map(|it| &it.failure);
                failure.for_each(|failure| warn!("the add-on {name} has failed: {}", failure.reason));
                self.store(Some(&noted), None).await
            }
            (AddonStep::Install, Some((addon, wanted))) => self.install(entry, addon, wanted).await,
            (AddonStep::Confirm, Some((_, wanted))) => self.confirm(entry, wanted).await,
            (AddonStep::Install | AddonStep::Confirm, None) => bail!("it is no longer wanted"),
            (AddonStep::GoBack, _) => self.go_back(entry).await,
            (AddonStep::Repair, _) => self.repair(&entry).await,
            (AddonStep::Unstick, _) => self.unstick(entry).await,
            (AddonStep::Remove, _) => self.remove(entry).await,
        }
    }

    async fn store(&mut self, entry: Option<&Entry>, also: Option<Write>) -> Result<()> {
        let etcd = self.cluster_store.etcd()?;
        let key = addons::entry_key(self.name);
        let write = addons::write(&self.look.stored, &key, entry, &self.cluster_store.store_context()?.secrets)?;
        let written = in_time(etcd.commit([write].into_iter().chain(also).collect())).await?;
        ensure!(written, "another controller has come between");
        self.look.stored = in_time(etcd.one(&key)).await?;
        Ok(())
    }

    /// Helm and the API server quote values: those of the config, of the newest revision, and of the last good one.
    async fn without_values(&mut self, complaint: &str, entry: &Entry) -> String {
        let mut secrets = self.input.secrets(self.name);
        let newest = self.look.revision.clone();
        let good = newest.as_ref().zip(entry.good.and_then(|good| good.revision));
        let good = good.map(|(newest, number)| newest.sibling(number));
        for revision in newest.into_iter().chain(good) {
            // What cannot be read here, Helm could not read either.
            if let Ok(Some(secret)) = self.api.get(&secret_of(&revision, &entry.namespace)).await
                && let Ok(values) = values_in(&secret)
            {
                secrets.extend(Addon { values, ..Addon::default() }.secrets(self.name));
            }
        }
        redaction::without(&secrets, without_secrets(complaint))
    }

    async fn manifests_write(&self, objects: Option<&[Value]>) -> Result<Write> {
        let key = addons::manifests_key(self.name);
        let packed = objects.map(Packed::of_objects).transpose();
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
        helm::Release {
            binary: &self.input.helm,
            kubeconfig: self.cluster_store.layout().admin_kubeconfig(),
            name: self.name,
            namespace: &entry.namespace,
            timeout: self.input.addon.as_ref().map_or(Addon::default().timeout, |addon| addon.timeout).0,
        }
    }

    async fn install(&mut self, entry: Entry, addon: &Addon, wanted: &DesiredAddon) -> Result<()> {
        let mut entry = if self.look.entry.is_none() { entry.following(addon) } else { entry };
        entry.is_chart = wanted.is_chart();
        // That of manifests stays the last good one's, for the way back.
        if entry.good.is_none() {
            entry.namespace = wanted.namespace.clone();
        }
        let outcome = match &wanted.content {
            Content::Manifests(objects) => {
                self.install_manifests(&mut entry, wanted, objects).await.map_err(Failed::from)
            }
            _ => self.install_chart(&mut entry, wanted).await,
        };
        match outcome {
            Ok(revision) => {
                entry.applied = Some(Release { digest: wanted.digest, revision });
                info!(
                    "installed the add-on {}{}",
                    self.name,
                    revision.map_or("".into(), |it| format!(", revision {it}"))
                );
            }
            Err(Failed(setback)) => {
                let is_lasting = setback.earns_long_pause(self.name, entry.good.is_some());
                let reason = &self.without_values(&setback.reason, &entry).await;
                let before = self.look.entry.as_ref().and_then(|it| it.tries.as_ref()?.failure.as_ref());
                if before.is_none_or(|before| before.reason != *reason) {
                    warn!("cannot install the add-on {}: {reason}", self.name);
                }
                entry.fail(wanted.digest, reason, is_lasting);
            }
        }
        self.store(Some(&entry), None).await
    }

    async fn install_manifests(
        &mut self,
        entry: &mut Entry,
        wanted: &DesiredAddon,
        objects: &[Value],
    ) -> Result<Option<u64>> {
        let objects = as_sent(objects, self.name, &Entry { namespace: wanted.namespace.clone(), ..entry.clone() });
        entry.objects.extend(objects.iter().map(|(object, _)| object.clone()));
        entry.applied = None;
        entry.try_again(wanted.digest);
        self.store(Some(entry), None).await?;
        let namespace = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": wanted.namespace}});
        self.api.create(&ObjectRef::of(&namespace, ""), &namespace, manager(false)).await?;
        self.apply_all(&objects).await.map(|()| None)
    }

    async fn apply_all(&mut self, objects: &[(ObjectRef, Value)]) -> Result<()> {
        for group in objects.chunk_by(|(one, _), (other, _)| one.rank() == other.rank()) {
            for (object, content) in group {
                self.api.apply(object, content, manager(false), false).await?;
            }
            let since = Instant::now();
            for (object, _) in group.iter().filter(|(object, _)| object.kind == "CustomResourceDefinition") {
                while self.api.get(object).await?.is_none_or(|found| health::of(&found, 0) != Health::Ready) {
                    ensure!(since.elapsed() < ESTABLISHED_WITHIN, "{object} is not established");
                    sleep(eager_pause(since)).await;
                }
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
            return Ok(std::fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?);
        }
        let pull = remote.pull(&store_context.cluster.registries);
        let environment = self.input.environment.clone();
        let pulled = self.release(entry).pull(pull, environment).await?;
        pulled.map_err(|complaint| Failed(AddonError::of_pull(&complaint)))
    }

    async fn install_chart(&mut self, entry: &mut Entry, wanted: &DesiredAddon) -> Result<Option<u64>, Failed> {
        let chart = self.chart(entry, &wanted.content).await?;
        let is_built_in = BUILT_IN_ADDONS.contains(&self.name);
        let values = Vec::from(Value::from(wanted.values.clone()).to_string());
        let mut definitions = Vec::new();
        let kubernetes = self.cluster_store.store_context()?.assets.kubernetes;
        // A chart that cannot be rendered away from the cluster may install all the same, and if not, that says why.
        if !is_built_in && let Ok(text) = self.release(entry).render(chart.clone(), values.clone(), kubernetes).await? {
            definitions = as_sent(&heard(definitions_in(&text))?, self.name, &Entry::default());
        }
        // Before the first install, it may be one that the operator has made.
        self.look.revision = observe::newest_revision(self.api, self.name, &entry.namespace).await?;
        let before =
            (self.look.revision.clone(), entry.applied.take(), std::mem::replace(&mut entry.has_release, true));
        entry.try_again(wanted.digest);
        self.store(Some(entry), None).await?;
        self.shield_precious(entry).await?;
        // Helm installs them once, and would leave the new objects with the old definitions.
        for (object, content) in definitions.iter().filter(|_| before.0.is_some()) {
            if self.api.get(object).await?.is_some_and(|found| objects::owner(&found).is_none_or(|it| it == self.name))
            {
                self.api.apply(object, content, manager(true), false).await?;
            }
        }
        let said = self.release(entry).install(chart, values, is_built_in).await?;
        let revision = observe::newest_revision(self.api, self.name, &entry.namespace).await?;
        if said.is_err() && revision == before.0 {
            // It has failed before it changed anything, as on a mistake in a template.
            entry.applied = before.1;
            entry.has_release = before.2;
        }
        heard(said)?;
        entry.objects.extend(definitions.into_iter().map(|(object, _)| object));
        Ok(Some(revision.context("Helm has left no release")?.number))
    }

    /// Keeps Helm from deleting what holds data. It is ours to prune from then on.
    async fn shield_precious(&mut self, entry: &mut Entry) -> Result<()> {
        let mut precious = Vec::new();
        if let Some(revision) = self.look.revision.clone() {
            let all = observe::objects_of(self.api, &revision, &entry.namespace).await?;
            precious
                .extend(all.iter().map(|it| ObjectRef::of(it, &entry.namespace)).filter(|it| it.precious().is_some()));
        }
        if !precious.iter().all(|object| entry.objects.contains(object)) {
            entry.objects.extend(precious);
            self.store(Some(entry), None).await?;
        }
        for object in &entry.objects {
            self.api.merge(object, json!({"metadata": {"annotations": {HELM_POLICY: "keep"}}})).await?;
        }
        Ok(())
    }

    async fn confirm(&mut self, mut entry: Entry, wanted: &DesiredAddon) -> Result<()> {
        if entry.good != entry.applied {
            let mut manifests = None;
            if let Content::Manifests(objects) = &wanted.content {
                manifests = Some(self.manifests_write(Some(objects)).await?);
            }
            entry.good = entry.applied;
            entry.tries = None;
            entry.namespace = wanted.namespace.clone();
            self.store(Some(&entry), manifests).await?;
            info!("the add-on {} is ready", self.name);
            return Ok(());
        }
        let leftovers = self.look.leftovers();
        self.prune(&leftovers).await?;
        entry.objects.retain(|object| !leftovers.contains(object));
        self.store(Some(&entry), None).await
    }

    /// Waits until each is gone, as the controller that sees to its finalizers may be next.
    async fn prune(&mut self, objects: &[ObjectRef]) -> Result<()> {
        for group in objects.chunk_by(|one, other| one.pruning_rank() == other.pruning_rank()) {
            let mut going = Vec::new();
            let since = Instant::now();
            for object in group {
                let Some(found) = self.api.get(object).await? else { continue };
                let uid = found["metadata"]["uid"].as_str().unwrap_or_default();
                // A chart's definitions bear no mark until its first upgrade.
                let is_definition = object.kind == "CustomResourceDefinition";
                if objects::owner(&found).map_or(is_definition, |owner| owner == self.name)
                    && !self.look.uids.contains(uid)
                {
                    going.push(object);
                    if found["metadata"]["deletionTimestamp"].is_null() {
                        self.api.delete(object, Some(uid)).await?;
                        info!("pruned {object} of the add-on {}", self.name);
                    }
                }
            }
            for object in going {
                while self.api.get(object).await?.is_some() {
                    ensure!(since.elapsed() < GONE_WITHIN, "waiting for {object} to go");
                    sleep(eager_pause(since)).await;
                }
            }
        }
        Ok(())
    }

    async fn go_back(&mut self, mut entry: Entry) -> Result<()> {
        let good = entry.good.context("it has no good release")?;
        entry.applied = None;
        self.store(Some(&entry), None).await?;
        let outcome = match good.revision {
            Some(revision) => self.roll_chart_back(&mut entry, revision).await,
            None => self.put_manifests_back(&entry).await.map(|()| None).map_err(Failed::from),
        };
        match outcome {
            Ok(revision) => {
                entry.good = Some(Release { revision, ..good });
                entry.applied = entry.good;
                warn!("the add-on {} is back at its last good release", self.name);
            }
            Err(Failed(setback)) => {
                let why = &self.without_values(&setback.reason, &entry).await;
                ensure!(setback.is_lasting, "cannot go back: {why}");
                warn!("the add-on {} cannot go back: {why}", self.name);
                entry.lose_way_back(why);
            }
        }
        self.store(Some(&entry), None).await
    }

    async fn roll_chart_back(&mut self, entry: &mut Entry, revision: u64) -> Result<Option<u64>, Failed> {
        self.shield_precious(entry).await?;
        heard(self.release(entry).roll_back(revision).await?)?;
        Ok(observe::newest_revision(self.api, self.name, &entry.namespace).await?.map(|it| it.number))
    }

    async fn put_manifests_back(&mut self, entry: &Entry) -> Result<()> {
        let objects = as_sent(&observe::good_manifests(self.cluster_store, self.name).await?, self.name, entry);
        self.apply_all(&objects).await?;
        self.look.uids.clear();
        for (object, _) in &objects {
            let found = self.api.get(object).await?;
            self.look.uids.extend(found.and_then(|it| it["metadata"]["uid"].as_str().map(String::from)));
        }
        let current: Vec<_> = objects.into_iter().map(|(object, _)| object).collect();
        self.prune(&objects::leftovers(&entry.objects, &current, &[].into())).await
    }

    async fn repair(&mut self, entry: &Entry) -> Result<()> {
        for (index, is_missing) in &self.look.drifted {
            let Some((object, content)) = self.look.objects.get(*index) else { continue };
            match *is_missing && entry.is_chart {
                true => self.api.create(object, content, manager(true)).await?,
                false => drop(self.api.apply(object, content, manager(entry.is_chart), false).await?),
            }
            info!("put {object} of the add-on {} right", self.name);
            repairs::count(Repair::Addon);
        }
        Ok(())
    }

    /// The next install takes over what that revision has made. An uninstall would delete it, data and all.
    async fn unstick(&mut self, mut entry: Entry) -> Result<()> {
        let revision = self.look.revision.clone().context("it has no release")?;
        entry.applied = None;
        self.store(Some(&entry), None).await?;
        self.api.delete(&secret_of(&revision, &entry.namespace), None).await?;
        warn!("revision {} of the add-on {} was left {}, and is dropped", revision.number, self.name, revision.status);
        Ok(())
    }

    async fn remove(&mut self, mut entry: Entry) -> Result<()> {
        entry.applied = None;
        self.store(Some(&entry), None).await?;
        if let Some(revision) = self.look.revision.clone().filter(|_| entry.has_release) {
            self.shield_precious(&mut entry).await?;
            let secret = secret_of(&revision, &entry.namespace);
            let found = self.api.get(&secret).await?.context("its release has just gone")?;
            self.api.merge(&secret, forget_precious(&found).map_err(anyhow::Error::msg)?).await?;
            if let Err(why) = self.release(&entry).uninstall().await? {
                bail!("cannot uninstall it: {}", self.without_values(&why, &entry).await);
            }
        }
        self.look.uids.clear();
        if entry.has_release || !entry.is_chart {
            self.prune(&objects::leftovers(&entry.objects, &[], &entry.prune)).await?;
        }
        let manifests = self.manifests_write(None).await?;
        info!("removed the add-on {}", self.name);
        self.store(None, Some(manifests)).await
    }
}
