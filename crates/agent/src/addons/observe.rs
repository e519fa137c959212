//! Observes an add-on: its entry, its release, and each of its objects.

use std::{borrow::Cow, collections::BTreeSet};

use anyhow::{Context, Result, anyhow};
use evenkeel_api::record::{Entries, addons};
use evenkeel_config::Packed;
use evenkeel_plan::{
    addons::{
        Content, DesiredAddon,
        health::{self, Health},
        helm::{self, Revision},
        next_step::Entry,
        objects::{self, ObjectRef},
        prune,
    },
    kubernetes::views::Metadata,
};
use serde_json::Value;

use super::{
    api::{Api, code_of},
    content,
};
use crate::clients::{
    cluster_store::{ClusterStore, in_time},
    node_list::Pages,
};

pub struct Observation {
    /// The entry as it was read, for the compare-and-swap that writes it.
    pub stored: Entries,
    pub entry: Option<Entry>,
    pub revision: Option<Revision>,
    /// The objects of the release that is present.
    objects: Vec<ObjectRef>,
    /// The resource version of each of them that exists.
    resource_versions: Vec<Option<String>>,
    /// The UIDs of those that exist.
    pub uids: BTreeSet<String>,
    pub drifted: Vec<Drift>,
    pub health: Health,
}

/// The versions of all that an observation has read. While they stay the same, so does the observation.
pub struct Versions {
    entry: Option<i64>,
    /// For a chart, with its namespace.
    release: Option<(Option<Revision>, String)>,
    objects: Vec<(ObjectRef, Option<String>)>,
}

impl Versions {
    pub async fn are_current(&self, cluster_store: &ClusterStore, api: &mut Api, name: &str) -> Result<bool> {
        let stored = in_time(cluster_store.etcd()?.one(&addons::entry_key(name))).await?;
        if stored.values().next().map(|entry| entry.revision) != self.entry {
            return Ok(false);
        }
        if let Some((revision, namespace)) = &self.release
            && newest_revision(api, name, namespace).await? != *revision
        {
            return Ok(false);
        }
        for (object, version) in &self.objects {
            if api.resource_version(object).await? != *version {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

pub struct Drift {
    pub object: ObjectRef,
    /// What it should be.
    pub content: Value,
    pub is_missing: bool,
}

/// The UID and the resource version of each object that differs from its manifest, but that a dry run left unchanged.
pub type NotDrifted = BTreeSet<(String, String)>;

/// The field managers.
pub const HELM: &str = "helm";
pub const EVENKEEL: &str = "evenkeel";

/// A chart is repaired under Helm's name, so that Helm keeps owning its fields.
pub fn field_manager(entry: &Entry) -> &'static str {
    if entry.is_chart { HELM } else { EVENKEEL }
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
    let stored = in_time(cluster_store.etcd()?.one(&key)).await?;
    let packed = addons::read::<Packed>(&stored, &key, &cluster_store.store_context()?.secrets)?;
    content::objects_of(cluster_store.layout(), packed.context("etcd lacks its last good manifests")?).await
}

/// The objects as they are sent, in the order in which they are applied.
pub fn as_sent(objects: &[Value], name: &str, entry: &Entry) -> Vec<(ObjectRef, Value)> {
    let release_namespace = entry.is_chart.then_some(&*entry.namespace);
    let sent = |object| (ObjectRef::of(object, &entry.namespace), objects::marked(object, name, release_namespace));
    let mut all: Vec<_> = objects.iter().map(sent).collect();
    all.sort_by_key(|(object, _)| object.apply_order());
    all
}

impl Observation {
    pub async fn of(
        cluster_store: &ClusterStore,
        api: &mut Api,
        name: &str,
        desired: Option<&DesiredAddon>,
        not_drifted: &mut NotDrifted,
    ) -> Result<Self> {
        let key = addons::entry_key(name);
        let stored = in_time(cluster_store.etcd()?.one(&key)).await?;
        let entry: Option<Entry> = addons::read(&stored, &key, &cluster_store.store_context()?.secrets)?;
        let mut observed = Self {
            stored,
            entry: entry.clone(),
            revision: None,
            objects: Vec::new(),
            resource_versions: Vec::new(),
            uids: BTreeSet::new(),
            drifted: Vec::new(),
            health: Health::Ready,
        };
        let Some(entry) = entry else { return Ok(observed) };
        if entry.is_chart {
            observed.revision = newest_revision(api, name, &entry.namespace).await?;
        }
        let (Some(desired), Some(present)) = (desired, entry.present(observed.revision.as_ref())) else {
            return Ok(observed);
        };
        let objects: Cow<[Value]> = match (&observed.revision, &desired.content) {
            (Some(revision), _) => objects_of(api, revision, &entry.namespace).await?.into(),
            (None, Content::Manifests(objects)) if present.digest == desired.digest => objects.into(),
            (None, _) if !entry.is_chart && entry.good == Some(present) => {
                good_manifests(cluster_store, name).await?.into()
            }
            (None, _) => return Ok(observed),
        };
        let namespace = if present.digest == desired.digest { &desired.namespace } else { &entry.namespace };
        let objects = as_sent(&objects, name, &Entry { namespace: namespace.clone(), ..entry.clone() });
        observed.examine(api, name, &entry, objects, not_drifted).await?;
        Ok(observed)
    }

    pub fn into_versions(self) -> Versions {
        Versions {
            entry: self.stored.values().next().map(|entry| entry.revision),
            release: self.entry.filter(|entry| entry.is_chart).map(|entry| (self.revision, entry.namespace)),
            objects: self.objects.into_iter().zip(self.resource_versions).collect(),
        }
    }

    /// The objects to prune once the present release is confirmed.
    pub fn leftovers(&self) -> Vec<ObjectRef> {
        self.entry.as_ref().map(|entry| prune::after_upgrade(entry, &self.objects)).unwrap_or_default()
    }

    async fn examine(
        &mut self,
        api: &mut Api,
        name: &str,
        entry: &Entry,
        objects: Vec<(ObjectRef, Value)>,
        not_drifted: &mut NotDrifted,
    ) -> Result<()> {
        let known = std::mem::take(not_drifted);
        for (object, content) in objects {
            self.objects.push(object.clone());
            let live = api.get(&object).await?;
            self.resource_versions.push(live.as_ref().map(|live| Metadata::of(live).resource_version));
            let Some(live) = live else {
                if !objects::deletes_itself(&content) {
                    self.health = self.health.clone().max(Health::Down(format!("{object} is missing")));
                    self.drifted.push(Drift { object, content, is_missing: true });
                }
                continue;
            };
            let metadata = Metadata::of(&live);
            self.uids.insert(metadata.uid.clone());
            // Two add-ons that have the same object must not fight over it.
            if objects::owner(&metadata).is_none_or(|owner| owner == name) && !objects::satisfies(&live, &content) {
                let version = (metadata.uid, metadata.resource_version);
                if !known.contains(&version) && would_change(api, &object, &content, &live, entry).await? {
                    self.drifted.push(Drift { object: object.clone(), content, is_missing: false });
                } else {
                    not_drifted.insert(version);
                }
            }
            self.health = self.health.clone().max(health_of(api, &object, live).await?);
        }
        Ok(())
    }
}

async fn would_change(api: &mut Api, object: &ObjectRef, desired: &Value, live: &Value, entry: &Entry) -> Result<bool> {
    match api.apply(object, desired, field_manager(entry), true).await {
        Ok(applied) => Ok(objects::would_change(live, &applied)),
        // What cannot be applied cannot be repaired either.
        Err(error) if matches!(code_of(&error), Some(400 | 422 | 500)) => Ok(false),
        Err(error) => Err(error),
    }
}

async fn health_of(api: &Api, object: &ObjectRef, live: Value) -> Result<Health> {
    let mut health = health::of(&live, 0);
    if health != Health::Ready && object.kind == "DaemonSet" {
        let mut pages = Pages::of(&api.client);
        let mut unreachable = 0;
        while let Some(page) = pages.next().await? {
            unreachable += page.iter().filter(|node| health::is_unreachable(node)).count();
        }
        health = health::of(&live, unreachable as u64);
    }
    let pods = match health::selector(&live) {
        _ if health == Health::Ready => Vec::new(),
        Some(selector) => api.list(&format!("/api/v1/namespaces/{}/pods", object.namespace), &selector, false).await?,
        None if object.kind == "Pod" => vec![live],
        None => Vec::new(),
    };
    Ok(health.explained_by(&pods))
}
