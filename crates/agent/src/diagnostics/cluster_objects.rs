//! Reads the objects that can block a cluster, and tries in dry runs what admission refuses. It changes nothing.

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Context, Result};
use evenkeel_api::{layout::Layout, membership::Role};
use evenkeel_config::Cluster;
use evenkeel_plan::{
    diagnostics::doctor::cluster::{
        ClusterObjects,
        dry_runs::{self, DryRun, Refusal, WORKLOADS},
        tells_of_volumes,
        views::{Definition, Event},
    },
    kubernetes::{json_view, views::Object},
};
use futures::{StreamExt, future::join, stream};
use kube::{
    Client, Config,
    api::{ListParams, PostParams},
    config::{KubeConfigOptions, Kubeconfig},
    core::Request,
};
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::Value;
use tokio::time::{sleep, timeout};

use crate::{
    clients::{
        self, RequestContext,
        kube_api::{api, list_page},
        plain::Plain,
    },
    kubernetes::cluster_dns,
    unix_time,
};

const API_ANSWERS_WITHIN: Duration = Duration::from_secs(10);
const LISTS_WITHIN: Duration = Duration::from_secs(60);
/// The API server gives a webhook up to 30 s, and only then names it.
const DRY_RUNS_WITHIN: Duration = Duration::from_secs(35);
const AT_ONCE: usize = 16;
const PAGE: u32 = 250;
const ADMISSION: &str = "admissionregistration.k8s.io/v1";

/// A client with the rights that a node of this role has, which works without its agent.
pub(super) async fn connect(layout: &Layout, role: Role) -> Result<Client> {
    let kubeconfig = match role {
        Role::Controller => layout.admin_kubeconfig(),
        Role::Worker => layout.rendered().join("kubelet.kubeconfig"),
    };
    clients::set_up_tls();
    let kubeconfig = Kubeconfig::read_from(kubeconfig)?;
    let mut config = Config::from_custom_kubeconfig(kubeconfig, &KubeConfigOptions::default()).await?;
    // The server is on loopback, whatever proxy the shell has.
    config.proxy_url = None;
    Ok(Client::try_from(config)?)
}

/// For a controller. `probe` is the Job that its verification would create.
pub async fn read(layout: &Layout, cluster: &Cluster, probe: Value) -> Result<ClusterObjects> {
    let client = &connect(layout, Role::Controller).await?;
    let namespaces =
        timeout(API_ANSWERS_WITHIN, list(client, "v1", "Namespace")).await.context("the API does not answer")??;
    let lists =
        timeout(LISTS_WITHIN, async { anyhow::Ok((list_all(client, cluster).await?, lacking_pods(client).await?)) });
    let (mut objects, of_workloads) = lists.await.context("the API is too slow to list them")??;
    let runs = dry_runs::all(probe, of_workloads, &namespaces);
    let count = runs.len();
    let tried = stream::iter(runs).map(|run| dry_run(client, run)).buffer_unordered(AT_ONCE);
    let tried = tried.take_until(sleep(DRY_RUNS_WITHIN)).collect::<Vec<_>>();
    let (tried, list_errors) = join(tried, list_errors(client, &objects.definitions)).await;
    let answered: Vec<_> = tried.into_iter().flatten().collect();
    if answered.len() < count {
        objects.gaps.push(format!("the API has answered only {} of {count} dry runs", answered.len()));
    }
    // Events can have a datastore of their own, which may be down alone.
    match timeout(API_ANSWERS_WITHIN, volume_events(client)).await {
        Ok(Ok(events)) => objects.events = events,
        _ => objects.gaps.push("the Events cannot be listed, so a volume that fails to mount is not noticed".into()),
    }
    Ok(ClusterObjects { namespaces, list_errors, refusals: answered.into_iter().flatten().collect(), ..objects })
}

/// All or nothing: with a list missing, an object would be blamed for a Service or a claim that exists. For the same
/// reason an object is listed before those that it refers to.
async fn list_all(client: &Client, cluster: &Cluster) -> Result<ClusterObjects> {
    let limit_ranges: Vec<Object> = list(client, "v1", "LimitRange").await?;
    Ok(ClusterObjects {
        now: unix_time(),
        limit_ranges: limit_ranges.into_iter().map(|range| range.metadata).collect(),
        validating_webhooks: list(client, ADMISSION, "ValidatingWebhookConfiguration").await?,
        mutating_webhooks: list(client, ADMISSION, "MutatingWebhookConfiguration").await?,
        api_services: list(client, "apiregistration.k8s.io/v1", "APIService").await?,
        definitions: list(client, "apiextensions.k8s.io/v1", "CustomResourceDefinition").await?,
        services: list(client, "v1", "Service").await?,
        endpoint_slices: list(client, "discovery.k8s.io/v1", "EndpointSlice").await?,
        pods: list(client, "v1", "Pod").await?,
        claims: list(client, "v1", "PersistentVolumeClaim").await?,
        volumes: list(client, "v1", "PersistentVolume").await?,
        storage_classes: list(client, "storage.k8s.io/v1", "StorageClass").await?,
        nodes: list(client, "v1", "Node").await?,
        dns_policies: cluster_dns::policies(client, cluster, &ListParams::default()).await?,
        ..ClusterObjects::default()
    })
}

async fn list<T: DeserializeOwned + Default>(client: &Client, api_version: &str, kind: &str) -> Result<Vec<T>> {
    list_some(client, api_version, kind, ListParams::default(), Some).await
}

/// Page by page, so that only what `keep` returns of each view is held.
async fn list_some<T: DeserializeOwned + Default, U>(
    client: &Client,
    api_version: &str,
    kind: &str,
    params: ListParams,
    keep: impl Fn(T) -> Option<U>,
) -> Result<Vec<U>> {
    let api = api(client, api_version, kind, None);
    let mut kept = Vec::new();
    let mut next = Some(params.limit(PAGE));
    while let Some(params) = next {
        let page = list_page::<Plain>(&api, &params).await.failed_to(&format!("list each {kind}"))?;
        kept.extend(page.items.into_iter().filter_map(|item| keep(json_view::read(&item.into()))));
        next = page.next;
    }
    Ok(kept)
}

async fn lacking_pods(client: &Client) -> Result<Vec<DryRun>> {
    let mut runs = Vec::new();
    for (kind, api_version, _) in WORKLOADS {
        let next_pod = |workload| dry_runs::of_workload(kind, &workload);
        runs.extend(list_some(client, api_version, kind, ListParams::default(), next_pod).await?);
    }
    Ok(runs)
}

async fn volume_events(client: &Client) -> Result<Vec<Event>> {
    let of_volume = |event: Event| tells_of_volumes(&event).then_some(event);
    list_some(client, "v1", "Event", ListParams::default(), of_volume).await
}

/// Fails if the API server gave no verdict.
async fn dry_run(client: &Client, DryRun { subject, object, user }: DryRun) -> Result<Option<Refusal>> {
    let Object { api_version, kind, metadata } = Object::of(&object);
    let api = api(client, &api_version, &kind, metadata.namespace.as_deref());
    let params = PostParams { dry_run: true, ..PostParams::default() };
    let mut request = Request::new(api.resource_url()).create(&params, serde_json::to_vec(&object)?)?;
    if let Some(user) = user {
        request.headers_mut().insert("impersonate-user", user.parse()?);
    }
    match client.request::<IgnoredAny>(request).await {
        Ok(_) => Ok(None),
        Err(kube::Error::Api(status)) => {
            let namespace = metadata.namespace.unwrap_or_default();
            Ok(Some(Refusal { subject, namespace, code: status.code, message: status.message }))
        }
        Err(error) => Err(error.into()),
    }
}

/// Lists one object in each version of each definition that has a conversion webhook.
async fn list_errors(client: &Client, definitions: &[Definition]) -> BTreeMap<String, String> {
    let try_list = async |(name, path): (&String, String)| {
        let request = Request::new(path).list(&ListParams::default().limit(1)).ok()?;
        match client.request::<IgnoredAny>(request).await {
            Err(kube::Error::Api(status)) if !status.is_not_found() => Some((name.clone(), status.message)),
            _ => None,
        }
    };
    let paths = definitions.iter().flat_map(|definition| {
        definition.converted_paths().into_iter().map(move |path| (&definition.metadata.name, path))
    });
    let tried = stream::iter(paths).map(try_list).buffer_unordered(AT_ONCE).take_until(sleep(DRY_RUNS_WITHIN));
    tried.collect::<Vec<_>>().await.into_iter().flatten().collect()
}
