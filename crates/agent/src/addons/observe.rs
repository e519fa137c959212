//! One look at an add-on: its entry, its release, and each of its objects.

use std::collections::BTreeSet;

use anyhow::{Context, Result, anyhow};
use evenkeel_api::record::{Entries, addons};
use evenkeel_config::Packed;
use evenkeel_plan::addons::{
    Content, DesiredAddon,
    health::{self, Health},
    helm::{self, Revision},
    next_step::Entry,
    objects::{self, ObjectRef},
};
use serde_json::Value;

use super::api::{Api, code_of};
use crate::clients::{
    cluster_store::{ClusterStore, in_time},
    node_list::Pages,
};

pub struct Observation {
    /// The entry as it was read, for the comparison when it is written.
    pub stored: Entries,
    pub entry: Option<Entry>,
    pub revision: Option<Revision>,
    /// Those of the release that is present, as they are sent.
    pub objects: Vec<(ObjectRef, Value)>,
    /// By their index, with whether each is missing.
    pub drifted: Vec<(usize, bool)>,
    pub health: Health,
    /// The IDs of those that exist, as two references can mean one object.
    pub uids: BTreeSet<String>,
}

/// The versions of objects that only seem to have drifted.
pub type Cleared = BTreeSet<String>;

/// Under Helm's name, our repairs leave its fields with it.
pub fn manager(is_chart: bool) -> &'static str {
    if is_chart { "helm" } else { "evenkeel" }
}

pub fn secret_of(revision: &Revision, namespace: &str) -> ObjectRef {
    let namespace = namespace.into();
    let name = revision.secret.clone();
    ObjectRef { api_version: "v1".into(), kind: "Secret".into(), namespace, name }
}

pub async fn newest_revision(api: &Api, name: &str, namespace: &str) -> Result<Option<Revision>> {
    let secrets = api.list(&format!("/api/v1/namespaces/{namespace}/secrets"), &Revision::selector(name), true).await?;
    Ok(Revision::newest(&secrets))
}

pub async fn objects_of(api: &mut Api, revision: &Revision, namespace: &str) -> Result<Vec<Value>> {
    let secret = api.get(&secret_of(revision, namespace)).await?.context("its release has just gone")?;
    helm::objects_in(&secret).map_err(|why| anyhow!("cannot read its release: {why}"))
}

pub async fn good_manifests(cluster_store: &ClusterStore, name: &str) -> Result<Vec<Value>> {
    let key = addons::manifests_key(name);
    let packed = addons::read::<Packed>(
        &in_time(cluster_store.etcd()?.one(&key)).await?,
        &key,
        &cluster_store.store_context()?.secrets,
    )?;
    packed.context("the record lacks its last good manifests")?.objects().map_err(anyhow::Error::msg)
}

/// In the order in which they are applied.
pub fn as_sent(objects: &[Value], name: &str, entry: &Entry) -> Vec<(ObjectRef, Value)> {
    let release_namespace = entry.is_chart.then_some(&*entry.namespace);
    let sent = |object| (ObjectRef::of(object, &entry.namespace), objects::marked(object, name, release_namespace));
    let mut all: Vec<_> = objects.iter().map(sent).collect();
    all.sort_by_key(|(object, _)| object.rank());
    all
}

impl Observation {
    pub async fn at(
        cluster_store: &ClusterStore,
        api: &mut Api,
        name: &str,
        wanted: Option<&DesiredAddon>,
        cleared: &mut Cleared,
    ) -> Result<Self> {
        let key = addons::entry_key(name);
        let stored = in_time(cluster_store.etcd()?.one(&key)).await?;
        let entry: Option<Entry> = addons::read(&stored, &key, &cluster_store.store_context()?.secrets)?;
        let (objects, drifted, uids) = Default::default();
        let mut look =
            Self { stored, entry: entry.clone(), revision: None, objects, drifted, health: Health::Ready, uids };
        let Some(entry) = entry else { return Ok(look) };
        if entry.is_chart {
            look.revision = newest_revision(api, name, &entry.namespace).await?;
        }
        let Some((wanted, present)) = wanted.zip(entry.present(look.revision.as_ref())) else { return Ok(look) };
        let objects = match (&look.revision, &wanted.content) {
            (Some(revision), _) => objects_of(api, revision, &entry.namespace).await?,
            (None, Content::Manifests(objects)) if present.digest == wanted.digest => objects.clone(),
            (None, _) if !entry.is_chart && entry.good == Some(present) => good_manifests(cluster_store, name).await?,
            (None, _) => return Ok(look),
        };
        let namespace = if present.digest == wanted.digest { &wanted.namespace } else { &entry.namespace };
        look.objects = as_sent(&objects, name, &Entry { namespace: namespace.clone(), ..entry.clone() });
        look.examine(api, name, &entry, cleared).await?;
        Ok(look)
    }

    /// What only earlier releases had, and may go. A chart's `crds` directory stays for as long as the chart does.
    pub fn leftovers(&self) -> Vec<ObjectRef> {
        let Some(entry) = &self.entry else { return Vec::new() };
        let current: Vec<_> = self.objects.iter().map(|(object, _)| object.clone()).collect();
        let mut all = objects::leftovers(&entry.objects, &current, &entry.prune);
        all.retain(|object| !entry.is_chart || object.kind != "CustomResourceDefinition");
        all
    }

    async fn examine(&mut self, api: &mut Api, name: &str, entry: &Entry, cleared: &mut Cleared) -> Result<()> {
        let earlier = std::mem::take(cleared);
        for (index, (object, wanted)) in self.objects.iter().enumerate() {
            let Some(found) = api.get(object).await? else {
                if !objects::is_fleeting(wanted) {
                    self.drifted.push((index, true));
                    self.health = self.health.clone().max(Health::Down(format!("{object} is missing")));
                }
                continue;
            };
            let uid = found["metadata"]["uid"].as_str().unwrap_or_default();
            self.uids.insert(uid.into());
            // Two add-ons that hold the same object must not take turns at it.
            if objects::owner(&found).is_none_or(|owner| owner == name) && !objects::holds(&found, wanted) {
                let version = format!("{uid} {}", found["metadata"]["resourceVersion"]);
                match !earlier.contains(&version) && would_change(api, object, wanted, &found, entry).await? {
                    true => self.drifted.push((index, false)),
                    false => drop(cleared.insert(version)),
                }
            }
            self.health = self.health.clone().max(health_of(api, object, found).await?);
        }
        Ok(())
    }
}

async fn would_change(api: &mut Api, object: &ObjectRef, wanted: &Value, found: &Value, entry: &Entry) -> Result<bool> {
    match api.apply(object, wanted, manager(entry.is_chart), true).await {
        Ok(applied) => Ok(objects::would_change(found, &applied)),
        // What cannot be applied cannot be repaired either.
        Err(error) if matches!(code_of(&error), Some(400 | 422 | 500)) => Ok(false),
        Err(error) => Err(error),
    }
}

async fn health_of(api: &Api, object: &ObjectRef, found: Value) -> Result<Health> {
    let mut health = health::of(&found, 0);
    if health != Health::Ready && object.kind == "DaemonSet" {
        let mut pages = Pages::of(&api.client);
        let mut silent = 0;
        while let Some(page) = pages.next().await? {
            silent += page.iter().filter(|node| health::is_silent(node)).count();
        }
        health = health::of(&found, silent as u64);
    }
    let pods = match health::selector(&found) {
        _ if health == Health::Ready => Vec::new(),
        Some(selector) => api.list(&format!("/api/v1/namespaces/{}/pods", object.namespace), &selector, false).await?,
        None => Vec::from_iter((object.kind == "Pod").then_some(found)),
    };
    Ok(health.explained_by(&pods))
}
