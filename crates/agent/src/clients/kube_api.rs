//! Reads and patches Kubernetes objects as plain JSON, which spares the agent the code of a type for each kind.

use anyhow::Result;
use evenkeel_plan::kubernetes::objects::{NAMESPACE, dns};
use kube::{
    Api, Client,
    api::{ApiResource, DynamicObject, GetParams, GroupVersionKind, ListParams, Patch, PatchParams},
    core::Request,
};
use serde_json::Value;

use super::{
    Asking,
    plain::{Page, Plain},
};

pub fn api(client: &Client, api_version: &str, kind: &str, namespace: Option<&str>) -> Api<DynamicObject> {
    let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
    let resource = ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, kind));
    match namespace {
        Some(namespace) => Api::namespaced_with(client.clone(), namespace, &resource),
        None => Api::all_with(client.clone(), &resource),
    }
}

pub async fn get(api: &Api<DynamicObject>, name: &str) -> Result<Option<Value>> {
    let request = Request::new(api.resource_url()).get(name, &GetParams::default())?;
    match api.clone().into_client().request::<Plain>(request).await {
        Err(kube::Error::Api(status)) if status.is_not_found() => Ok(None),
        found => Ok(Some(found.asking(&format!("get {name} from the API"))?.into())),
    }
}

pub async fn list(api: &Api<DynamicObject>, which: &ListParams) -> Result<Vec<Value>> {
    let found = api.clone().into_client().request::<Page>(Request::new(api.resource_url()).list(which)?).await;
    Ok(found.asking(&format!("list {} from the API", api.resource_url()))?.take_items())
}

pub fn nodes(client: &Client) -> Api<DynamicObject> {
    api(client, "v1", "Node", None)
}

pub async fn pods_on(client: &Client, node: &str) -> Result<Vec<Value>> {
    list(&api(client, "v1", "Pod", None), &ListParams::default().fields(&format!("spec.nodeName={node}"))).await
}

pub async fn dns_pods(client: &Client) -> Result<Vec<Value>> {
    let (label, value) = dns::LABEL;
    list(&api(client, "v1", "Pod", Some(NAMESPACE)), &ListParams::default().labels(&format!("{label}={value}"))).await
}

/// Applies a merge patch, if there is one, to this very object of the core API and to no successor of that name.
pub async fn merge(client: &Client, kind: &str, object: &Value, patch: Option<Value>) -> Result<()> {
    let (Some(mut patch), metadata) = (patch, &object["metadata"]) else { return Ok(()) };
    patch["metadata"]["uid"] = metadata["uid"].clone();
    let api = api(client, "v1", kind, metadata["namespace"].as_str());
    let name = metadata["name"].as_str().unwrap_or_default();
    let request = Request::new(api.resource_url()).patch(name, &PatchParams::default(), &Patch::Merge(patch))?;
    client.request_text(request).await.asking(&format!("change the {kind} {name}")).map(drop)
}
