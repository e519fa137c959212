//! A Kubernetes client for objects of any kind, which finds their paths by discovery.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use evenkeel_plan::{
    addons::objects::ObjectRef,
    kubernetes::{json_view::read, views::Metadata},
};
use kube::{
    Client,
    api::{DeleteParams, GetParams, ListParams, Patch, PatchParams, PostParams, Preconditions},
    core::Request,
};
use serde::Deserialize;
use serde_json::Value;

use crate::clients::plain::{Page, Plain};

pub struct Api {
    pub client: Client,
    /// The resources of each `apiVersion` that has been discovered.
    served: BTreeMap<String, ResourceList>,
}

#[derive(Default, Deserialize)]
struct ResourceList {
    resources: Vec<Resource>,
}

#[derive(Deserialize)]
struct Resource {
    /// The plural, or `PLURAL/SUBRESOURCE`.
    name: String,
    kind: String,
    namespaced: bool,
}

impl ResourceList {
    fn find(&self, kind: &str) -> Option<&Resource> {
        self.resources.iter().find(|resource| resource.kind == kind && !resource.name.contains('/'))
    }
}

/// The status code with which the API server has refused.
pub fn code_of(error: &anyhow::Error) -> Option<u16> {
    error.chain().find_map(|cause| Some(cause.downcast_ref::<Refused>()?.code))
}

#[derive(Debug, thiserror::Error)]
#[error("{message}")]
struct Refused {
    code: u16,
    message: String,
}

/// Keeps the API server's own message and code, without kube's wording around them.
fn concise(error: kube::Error) -> anyhow::Error {
    match error {
        kube::Error::Api(status) => Refused { code: status.code, message: status.message }.into(),
        other => other.into(),
    }
}

fn absent_as_none<T>(answer: Result<T, kube::Error>) -> Result<Option<T>> {
    match answer {
        Err(kube::Error::Api(status)) if status.code == 404 => Ok(None),
        answer => answer.map(Some).map_err(concise),
    }
}

impl Api {
    pub fn new(client: Client) -> Self {
        Self { client, served: BTreeMap::new() }
    }

    /// The object's collection, and whether that is namespaced. `None` if no such kind is served.
    async fn find(&mut self, object: &ObjectRef) -> Result<Option<(Request, bool)>> {
        let ObjectRef { api_version, kind, namespace, .. } = object;
        let (prefix, version) = match api_version.split_once('/') {
            Some((group, version)) => (format!("/apis/{group}"), version),
            None => ("/api".into(), api_version.as_str()),
        };
        let served = self.served.entry(api_version.clone()).or_default();
        // A kind that is not known may have been added since the last discovery.
        if served.find(kind).is_none() {
            let answer = self.client.request::<Value>(Request::new(&prefix).get(version, &GetParams::default())?).await;
            let list = absent_as_none(answer).with_context(|| format!("cannot ask for the kinds of {api_version}"))?;
            *served = read(&list.unwrap_or_default());
        }
        let Some(resource) = served.find(kind) else { return Ok(None) };
        let scope = if resource.namespaced { format!("/namespaces/{namespace}") } else { String::new() };
        Ok(Some((Request::new(format!("{prefix}/{version}{scope}/{}", resource.name)), resource.namespaced)))
    }

    pub async fn serves(&mut self, kind: &ObjectRef) -> bool {
        matches!(self.find(kind).await, Ok(Some(_)))
    }

    pub async fn get(&mut self, object: &ObjectRef) -> Result<Option<Value>> {
        let Some((collection, _)) = self.find(object).await? else { return Ok(None) };
        let found = self.client.request::<Plain>(collection.get(&object.name, &GetParams::default())?).await;
        Ok(absent_as_none(found).with_context(|| format!("cannot read {object}"))?.map(Value::from))
    }

    pub async fn metadata(&mut self, object: &ObjectRef) -> Result<Option<Metadata>> {
        Ok(self.get(object).await?.as_ref().map(Metadata::of))
    }

    /// Asks for the metadata alone, so a large object costs little.
    pub async fn resource_version(&mut self, object: &ObjectRef) -> Result<Option<String>> {
        let Some((collection, _)) = self.find(object).await? else { return Ok(None) };
        let found = self.client.request::<Plain>(collection.get_metadata(&object.name, &GetParams::default())?).await;
        let found = absent_as_none(found).with_context(|| format!("cannot read {object}"))?;
        Ok(found.map(|found| Metadata::of(&found.into()).resource_version))
    }

    /// `path` is that of a collection. With `only_metadata`, large objects cost little.
    pub async fn list(&self, path: &str, selector: &str, only_metadata: bool) -> Result<Vec<Value>> {
        let collection = Request::new(path);
        let params = ListParams::default().labels(selector);
        let request = if only_metadata { collection.list_metadata(&params)? } else { collection.list(&params)? };
        let page = self.client.request::<Page>(request).await.map_err(concise);
        Ok(page.with_context(|| format!("cannot list {path}"))?.take_items())
    }

    /// The object's collection, and its content with the namespace that fits.
    async fn locate(&mut self, object: &ObjectRef, content: &Value) -> Result<(Request, Value)> {
        let unknown = || format!("no matches for kind {} in {}", object.kind, object.api_version);
        let (collection, is_namespaced) = self.find(object).await?.with_context(unknown)?;
        let mut content = content.clone();
        if let Some(metadata) = content.get_mut("metadata").and_then(Value::as_object_mut) {
            metadata.remove("namespace");
            if is_namespaced {
                metadata.insert("namespace".into(), object.namespace.as_str().into());
            }
        }
        Ok((collection, content))
    }

    /// A server-side apply that takes fields over from other managers.
    pub async fn apply(&mut self, object: &ObjectRef, content: &Value, manager: &str, dry_run: bool) -> Result<Value> {
        let (collection, content) = self.locate(object, content).await?;
        let params = PatchParams { dry_run, ..PatchParams::apply(manager).force() };
        let applied =
            self.client.request::<Plain>(collection.patch(&object.name, &params, &Patch::Apply(content))?).await;
        Ok(applied.map_err(concise).with_context(|| format!("cannot apply {object}"))?.into())
    }

    /// A create accepts some objects that Helm could install and a server-side apply would refuse.
    pub async fn create(&mut self, object: &ObjectRef, content: &Value, manager: &str) -> Result<()> {
        let (collection, content) = self.locate(object, content).await?;
        let params = PostParams { dry_run: false, field_manager: Some(manager.into()) };
        match self.client.request_text(collection.create(&params, serde_json::to_vec(&content)?)?).await {
            Err(kube::Error::Api(status)) if status.code == 409 => Ok(()),
            created => created.map(drop).map_err(concise).with_context(|| format!("cannot create {object}")),
        }
    }

    /// This and `delete` do nothing if the object is gone.
    pub async fn merge(&mut self, object: &ObjectRef, patch: Value) -> Result<()> {
        let Some((collection, _)) = self.find(object).await? else { return Ok(()) };
        let request = collection.patch(&object.name, &PatchParams::default(), &Patch::Merge(patch))?;
        absent_as_none(self.client.request_text(request).await)
            .with_context(|| format!("cannot change {object}"))
            .map(drop)
    }

    pub async fn delete(&mut self, object: &ObjectRef, uid: Option<&str>) -> Result<()> {
        let Some((collection, _)) = self.find(object).await? else { return Ok(()) };
        let params = DeleteParams::background()
            .preconditions(Preconditions { uid: uid.map(Into::into), resource_version: None });
        let deleted = self.client.request_text(collection.delete(&object.name, &params)?).await;
        absent_as_none(deleted).with_context(|| format!("cannot delete {object}")).map(drop)
    }
}
