//! The API server, for objects of any kind.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use evenkeel_plan::addons::objects::ObjectRef;
use kube::{
    Client,
    api::{DeleteParams, GetParams, ListParams, Patch, PatchParams, PostParams, Preconditions},
    core::Request,
};
use serde_json::Value;

use crate::clients::plain::{Page, Plain};

pub struct Api {
    pub client: Client,
    /// The resources of each `apiVersion` that has been asked about.
    served: BTreeMap<String, Vec<Value>>,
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

fn plainly(error: kube::Error) -> anyhow::Error {
    match error {
        kube::Error::Api(status) => Refused { code: status.code, message: status.message }.into(),
        other => other.into(),
    }
}

fn absent_as_none<T>(answer: Result<T, kube::Error>) -> Result<Option<T>> {
    match answer {
        Err(kube::Error::Api(status)) if status.code == 404 => Ok(None),
        answer => answer.map(Some).map_err(plainly),
    }
}

impl Api {
    pub fn new(client: Client) -> Self {
        Self { client, served: BTreeMap::new() }
    }

    /// The path of the object's collection, and whether that is in a namespace. Absent: no such kind is served.
    async fn find(&mut self, object: &ObjectRef) -> Result<Option<(Request, bool)>> {
        let ObjectRef { api_version, kind, namespace, .. } = object;
        let (directory, version) = api_version
            .split_once('/')
            .map_or(("/api".into(), &**api_version), |(group, version)| (format!("/apis/{group}"), version));
        let is_meant =
            |it: &&Value| it["kind"] == **kind && it["name"].as_str().is_some_and(|name| !name.contains('/'));
        // A kind that is not known may have come since the last question.
        if !self.served.get(api_version).is_some_and(|known| known.iter().any(|it| is_meant(&it))) {
            let answer =
                self.client.request::<Value>(Request::new(&directory).get(version, &GetParams::default())?).await;
            let list = absent_as_none(answer).with_context(|| format!("cannot ask for the kinds of {api_version}"))?;
            let resources = list.and_then(|list| list["resources"].as_array().cloned());
            self.served.insert(api_version.clone(), resources.unwrap_or_default());
        }
        Ok(self.served.get(api_version).into_iter().flatten().find(is_meant).map(|resource| {
            let plural = resource["name"].as_str().unwrap_or_default();
            let is_namespaced = resource["namespaced"] == true;
            let scope = if is_namespaced { format!("/namespaces/{namespace}") } else { String::new() };
            (Request::new(format!("{directory}/{version}{scope}/{plural}")), is_namespaced)
        }))
    }

    pub async fn get(&mut self, object: &ObjectRef) -> Result<Option<Value>> {
        let Some((collection, _)) = self.find(object).await? else { return Ok(None) };
        let found = self.client.request::<Plain>(collection.get(&object.name, &GetParams::default())?).await;
        Ok(absent_as_none(found).with_context(|| format!("cannot read {object}"))?.map(Value::from))
    }

    /// `path` is that of a collection. With `only_metadata`, large objects cost little.
    pub async fn list(&self, path: &str, selector: &str, only_metadata: bool) -> Result<Vec<Value>> {
        let collection = Request::new(path);
        let which = ListParams::default().labels(selector);
        let request = if only_metadata { collection.list_metadata(&which)? } else { collection.list(&which)? };
        let page = self.client.request::<Page>(request).await.map_err(plainly);
        Ok(page.with_context(|| format!("cannot list {path}"))?.take_items())
    }

    async fn place(&mut self, object: &ObjectRef, content: &Value) -> Result<(Request, Value)> {
        let unknown = || format!("no matches for kind {} in {}", object.kind, object.api_version);
        let (collection, is_namespaced) = self.find(object).await?.with_context(unknown)?;
        let mut content = content.clone();
        if let Some(metadata) = content.get_mut("metadata").and_then(Value::as_object_mut) {
            metadata.remove("namespace");
            metadata.extend(is_namespaced.then(|| ("namespace".into(), object.namespace.as_str().into())));
        }
        Ok((collection, content))
    }

    /// A server-side apply that overrules other managers.
    pub async fn apply(&mut self, object: &ObjectRef, content: &Value, manager: &str, dry_run: bool) -> Result<Value> {
        let (collection, content) = self.place(object, content).await?;
        let how = PatchParams { dry_run, ..PatchParams::apply(manager).force() };
        let applied = self.client.request::<Plain>(collection.patch(&object.name, &how, &Patch::Apply(content))?).await;
        Ok(applied.map_err(plainly).with_context(|| format!("cannot apply {object}"))?.into())
    }

    /// It takes what Helm has been let off with, and a server-side apply would refuse.
    pub async fn create(&mut self, object: &ObjectRef, content: &Value, manager: &str) -> Result<()> {
        let (collection, content) = self.place(object, content).await?;
        let how = PostParams { dry_run: false, field_manager: Some(manager.into()) };
        match self.client.request_text(collection.create(&how, serde_json::to_vec(&content)?)?).await {
            Err(kube::Error::Api(status)) if status.code == 409 => Ok(()),
            made => made.map(drop).map_err(plainly).with_context(|| format!("cannot make {object}")),
        }
    }

    /// These two do nothing if the object is gone.
    pub async fn merge(&mut self, object: &ObjectRef, patch: Value) -> Result<()> {
        let Some((collection, _)) = self.find(object).await? else { return Ok(()) };
        let request = collection.patch(&object.name, &PatchParams::default(), &Patch::Merge(patch))?;
        absent_as_none(self.client.request_text(request).await)
            .with_context(|| format!("cannot change {object}"))
            .map(drop)
    }

    pub async fn delete(&mut self, object: &ObjectRef, uid: Option<&str>) -> Result<()> {
        let Some((collection, _)) = self.find(object).await? else { return Ok(()) };
        let how = DeleteParams::background()
            .preconditions(Preconditions { uid: uid.map(Into::into), resource_version: None });
        let deleted = self.client.request_text(collection.delete(&object.name, &how)?).await;
        absent_as_none(deleted).with_context(|| format!("cannot delete {object}")).map(drop)
    }
}
