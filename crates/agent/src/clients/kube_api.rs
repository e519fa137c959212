//! Reads and patches Kubernetes objects as plain JSON, or as the typed views of `plan` (the functions that end in
//! `_as`). That spares the agent the code of `k8s-openapi`'s type for each kind.

use anyhow::Result;
use evenkeel_plan::kubernetes::{
    objects::{NAMESPACE, dns},
    views::{Metadata, Pod},
};
use kube::{
    Api, Client,
    api::{ApiResource, DynamicObject, GetParams, GroupVersionKind, ListParams, Patch, PatchParams},
    core::{ListMeta, Request},
};
use serde::{
    Deserialize,
    de::{DeserializeOwned, IgnoredAny},
};
use serde_json::Value;

use super::{RequestContext, plain::Plain};

pub fn api(client: &Client, api_version: &str, kind: &str, namespace: Option<&str>) -> Api<DynamicObject> {
    let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
    let resource = ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, kind));
    match namespace {
        Some(namespace) => Api::namespaced_with(client.clone(), namespace, &resource),
        None => Api::all_with(client.clone(), &resource),
    }
}

pub fn nodes(client: &Client) -> Api<DynamicObject> {
    api(client, "v1", "Node", None)
}

pub async fn get(api: &Api<DynamicObject>, name: &str) -> Result<Option<Value>> {
    Ok(get_as::<Plain>(api, name).await?.map(Value::from))
}

pub async fn get_as<T: DeserializeOwned>(api: &Api<DynamicObject>, name: &str) -> Result<Option<T>> {
    let request = Request::new(api.resource_url()).get(name, &GetParams::default())?;
    match api.clone().into_client().request(request).await {
        Err(kube::Error::Api(status)) if status.is_not_found() => Ok(None),
        found => found.map(Some).failed_to(&format!("get {name} from the API")),
    }
}

pub async fn list(api: &Api<DynamicObject>, params: &ListParams) -> Result<Vec<Value>> {
    Ok(list_as::<Plain>(api, params).await?.into_iter().map(Value::from).collect())
}

pub async fn list_as<T: DeserializeOwned>(api: &Api<DynamicObject>, params: &ListParams) -> Result<Vec<T>> {
    let page = list_page(api, params).await.failed_to(&format!("list {} from the API", api.resource_url()))?;
    Ok(page.items)
}

pub struct ListPage<T> {
    pub items: Vec<T>,
    /// The parameters for the next page, unless this is the last.
    pub next: Option<ListParams>,
    pub resource_version: String,
}

pub async fn list_page<T: DeserializeOwned>(
    api: &Api<DynamicObject>,
    params: &ListParams,
) -> kube::Result<ListPage<T>> {
    #[derive(Deserialize)]
    struct List<T> {
        metadata: ListMeta,
        items: Option<Vec<T>>,
    }
    let request = Request::new(api.resource_url()).list(params).map_err(kube::Error::BuildRequest)?;
    let list: List<T> = api.clone().into_client().request(request).await?;
    let token = list.metadata.continue_.filter(|token| !token.is_empty());
    let next = token.map(|token| params.clone().continue_token(&token));
    let resource_version = list.metadata.resource_version.unwrap_or_default();
    Ok(ListPage { items: list.items.unwrap_or_default(), next, resource_version })
}

pub async fn pods_on(client: &Client, node: &str) -> Result<Vec<Value>> {
    Ok(pods_on_as::<Plain>(client, node).await?.into_iter().map(Value::from).collect())
}

pub async fn pods_on_as<T: DeserializeOwned>(client: &Client, node: &str) -> Result<Vec<T>> {
    list_as(&api(client, "v1", "Pod", None), &ListParams::default().fields(&format!("spec.nodeName={node}"))).await
}

pub async fn dns_pods(client: &Client) -> Result<Vec<Pod>> {
    let (label, value) = dns::LABEL;
    let selector = ListParams::default().labels(&format!("{label}={value}"));
    list_as(&api(client, "v1", "Pod", Some(NAMESPACE)), &selector).await
}

/// Applies a merge patch, and returns the patched object.
pub async fn patch_as<T: DeserializeOwned>(api: &Api<DynamicObject>, name: &str, patch: Value) -> kube::Result<T> {
    let request = Request::new(api.resource_url()).patch(name, &PatchParams::default(), &Patch::Merge(patch));
    api.clone().into_client().request(request.map_err(kube::Error::BuildRequest)?).await
}

/// Applies a merge patch, if there is one, to an object of the core API. Its UID keeps the patch from reaching a later
/// object of that name.
pub async fn merge(client: &Client, kind: &str, object: &Metadata, patch: Option<Value>) -> Result<()> {
    let Some(mut patch) = patch else { return Ok(()) };
    patch["metadata"]["uid"] = object.uid.clone().into();
    let api = api(client, "v1", kind, object.namespace.as_deref());
    let name = &object.name;
    patch_as::<IgnoredAny>(&api, name, patch).await.failed_to(&format!("change the {kind} {name}"))?;
    Ok(())
}
