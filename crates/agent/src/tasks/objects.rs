//! Keeps our Kubernetes objects as they were rendered.

use std::time::Duration;

use anyhow::{Context, Result};
use evenkeel_plan::objects::satisfies;
use kube::{
    Api, Client,
    api::{ApiResource, DynamicObject, GroupVersionKind, Patch, PatchParams},
};
use serde_json::Value;
use tracing::info;

use crate::{
    clients::{Asking, SharedClients},
    worker::{Fault, Report, Task},
};

pub struct Objects(pub SharedClients);

impl Task for Objects {
    type Input = Vec<Value>;
    type Output = ();
    const DOING: &'static str = "applying RBAC rules and CoreDNS";
    const EVERY: Duration = Duration::from_secs(20);

    async fn run(&mut self, objects: &Vec<Value>, _: &Report<'_, ()>) -> Result<(), Fault> {
        let client = self.0.get()?.kube.clone();
        for object in objects {
            ensure(&client, object).await?;
        }
        Ok(())
    }
}

/// Objects are handled as plain JSON, which spares the agent the code of a type for each kind.
pub fn api(client: &Client, api_version: &str, kind: &str, namespace: Option<&str>) -> Api<DynamicObject> {
    let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
    let resource = ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, kind));
    match namespace {
        Some(namespace) => Api::namespaced_with(client.clone(), namespace, &resource),
        None => Api::all_with(client.clone(), &resource),
    }
}

pub async fn get(api: &Api<DynamicObject>, name: &str) -> Result<Option<Value>> {
    let found = api.get_opt(name).await.asking(&format!("get {name} from the API"))?;
    Ok(found.map(serde_json::to_value).transpose()?)
}

async fn ensure(client: &Client, wanted: &Value) -> Result<()> {
    let text = |pointer| wanted.pointer(pointer).and_then(Value::as_str);
    let ((api_version, kind), name) =
        text("/apiVersion").zip(text("/kind")).zip(text("/metadata/name")).context("an object has no name")?;
    let api = api(client, api_version, kind, text("/metadata/namespace"));
    let before = get(&api, name).await?;
    if before.as_ref().is_some_and(|found| satisfies(found, wanted)) {
        return Ok(());
    }
    let applied = api.patch(name, &PatchParams::apply("evenkeel").force(), &Patch::Apply(wanted)).await;
    let version = applied.asking(&format!("apply the {kind} {name}"))?.metadata.resource_version;
    // An admission webhook can keep an object from ever matching, and that is no news.
    if before.is_none_or(|before| before["metadata"]["resourceVersion"].as_str() != version.as_deref()) {
        info!("applied the {kind} {name}");
    }
    Ok(())
}
