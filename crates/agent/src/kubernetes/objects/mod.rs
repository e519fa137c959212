//! Keeps our Kubernetes objects as they were rendered.

mod datastores;

use std::time::{Duration, Instant};

use anyhow::Result;
use evenkeel_api::membership::Membership;
use evenkeel_plan::kubernetes::{
    objects::{
        self, DNS_DEPLOYMENT, NAMESPACE,
        dns::{self, Spread},
        policy, runtime_classes, satisfies,
    },
    service_cidrs,
    views::{Deployment, Node, Object, SchedulabilityByNode},
};
use kube::{
    Client,
    api::{DeleteParams, DynamicObject, Patch, PatchParams, PostParams, Preconditions},
};
use serde_json::Value;
use tokio::time::sleep;
use tracing::info;

use crate::{
    clients::{
        RequestContext,
        cluster_store::ClusterStore,
        kube_api::{api, get, get_as},
        node_list::Pages,
    },
    runtime::reconciler::{Fault, Reconciler, Report},
};

/// A new member has its joining taint removed as soon as it learns that it is a member.
const TAINT_GOES_WITHIN: Duration = Duration::from_secs(3);

pub struct Objects(pub ClusterStore);

impl Reconciler for Objects {
    /// The generation and the membership's revision, which serve only to trigger a run.
    type Input = (u64, i64);
    type Output = ();
    const DOING: &'static str = "applying RBAC rules and Services";
    const EVERY: Duration = Duration::from_secs(20);

    async fn run(&mut self, _: &Self::Input, _: &Report<'_, ()>) -> Result<(), Fault> {
        let cluster_store = &self.0;
        let store_context = cluster_store.store_context()?;
        let membership = cluster_store.membership().await?;
        if !membership.members.get(&store_context.node_id).is_some_and(|me| me.phase.serves()) {
            return Ok(());
        }
        let client = cluster_store.clients().get()?.kube.clone();
        for object in objects::all() {
            ensure(&client, &object).await?;
        }
        for class in runtime_classes::wanted(membership.members.values()) {
            create_if_missing(&client, class).await?;
        }
        ensure_policy(cluster_store, &client).await?;
        datastores::publish(&client, &store_context, &membership).await?;
        spread_dns(&client, &membership).await?;
        // Last, because a cluster may have an admission policy that forbids them.
        for range in service_cidrs::wanted(&store_context.cluster.network) {
            create_if_missing(&client, range).await?;
        }
        Ok(())
    }
}

/// Makes the admission policy name the nodes that are shut out now.
pub async fn ensure_policy(cluster_store: &ClusterStore, client: &Client) -> Result<()> {
    let apis = policy::KINDS.map(|kind| api(client, policy::API_VERSION, kind, None));
    // The objects are read before the membership, and written only if they are still as read. So an older membership
    // never overwrites a newer one's policy.
    let found = [get(&apis[0], policy::NAME).await?, get(&apis[1], policy::NAME).await?];
    let wanted = policy::wanted(&*cluster_store.membership().await?);
    for (index, kind) in policy::KINDS.into_iter().enumerate() {
        let api = &apis[index];
        let found = found[index].as_ref();
        let wanted = wanted.as_ref().map(|objects| &objects[index]);
        let version = found.map(resource_version);
        let (verb, written) = match (found, wanted) {
            (None, None) => continue,
            (Some(found), Some(wanted)) if satisfies(found, wanted) => continue,
            (Some(_), None) => {
                let as_read =
                    DeleteParams::default().preconditions(Preconditions { resource_version: version, uid: None });
                ("deleted", api.delete(policy::NAME, &as_read).await.map(drop))
            }
            (found, Some(wanted)) => {
                let mut object: DynamicObject = serde_json::from_value(wanted.clone())?;
                object.metadata.resource_version = version;
                let written = match found {
                    Some(_) => api.replace(policy::NAME, &PostParams::default(), &object).await,
                    None => api.create(&PostParams::default(), &object).await,
                };
                ("applied", written.map(drop))
            }
        };
        match written {
            Ok(()) => info!("{verb} the {kind} {}", policy::NAME),
            // Another controller came first. It may have read an older membership, so this one starts again.
            Err(kube::Error::Api(status)) if status.code == 409 => {
                return Box::pin(ensure_policy(cluster_store, client)).await;
            }
            failed => failed.failed_to(&format!("write the {kind} {}", policy::NAME))?,
        }
    }
    Ok(())
}

async fn spread_dns(client: &Client, membership: &Membership) -> Result<()> {
    let deployments = api(client, "apps/v1", "Deployment", Some(NAMESPACE));
    let since = Instant::now();
    while let Some(found) = get_as(&deployments, DNS_DEPLOYMENT).await?
        && dns::may_spread(&found, membership)
    {
        match decide_spread(client, &found, membership).await? {
            Spread::Now(patch) => {
                match deployments.patch(DNS_DEPLOYMENT, &PatchParams::default(), &Patch::Merge(patch)).await {
                    Err(kube::Error::Api(status)) if status.is_conflict() => {}
                    patched => {
                        patched.failed_to("scale CoreDNS")?;
                        info!("scaled CoreDNS to the cluster's size");
                        return Ok(());
                    }
                }
            }
            Spread::Soon if since.elapsed() < TAINT_GOES_WITHIN => sleep(TAINT_GOES_WITHIN / 15).await,
            Spread::Soon | Spread::No => break,
        }
    }
    Ok(())
}

/// Reads no more Nodes than it takes, and keeps only those that affect the answer. The list is a consistent one,
/// because replicas that start on a stale view may land on one node, and stay there.
async fn decide_spread(client: &Client, deployment: &Deployment, membership: &Membership) -> Result<Spread> {
    let mut pages = Pages::of(client);
    let mut nodes = SchedulabilityByNode::new();
    let mut spread = dns::spread(deployment, membership, &nodes);
    while !matches!(spread, Spread::Now(_))
        && let Some(page) = pages.next_as::<Node>().await?
    {
        for node in page {
            let schedulability = node.schedulability();
            if dns::affects_spread(&node.metadata.name, &schedulability, deployment, membership) {
                nodes.insert(node.metadata.name, schedulability);
            }
        }
        spread = dns::spread(deployment, membership, &nodes);
    }
    Ok(spread)
}

async fn ensure(client: &Client, wanted: &Value) -> Result<()> {
    let Object { api_version, kind, metadata } = Object::of(wanted);
    let name = &metadata.name;
    let api = api(client, &api_version, &kind, metadata.namespace.as_deref());
    let before = get(&api, name).await?;
    if before.as_ref().is_some_and(|found| satisfies(found, wanted)) {
        return Ok(());
    }
    let applied = api.patch(name, &PatchParams::apply("evenkeel").force(), &Patch::Apply(wanted)).await;
    let version = applied.failed_to(&format!("apply the {kind} {name}"))?.metadata.resource_version;
    // An admission webhook can keep an object from ever matching, which must not be logged on every run.
    if before.is_none_or(|before| Some(resource_version(&before)) != version) {
        info!("applied the {kind} {name}");
    }
    Ok(())
}

async fn create_if_missing(client: &Client, wanted: Value) -> Result<()> {
    let Object { api_version, kind, metadata } = Object::of(&wanted);
    let name = &metadata.name;
    let api = api(client, &api_version, &kind, metadata.namespace.as_deref());
    if get(&api, name).await?.is_some() {
        return Ok(());
    }
    match api.create(&PostParams::default(), &serde_json::from_value(wanted)?).await {
        // Another controller came first.
        Err(kube::Error::Api(status)) if status.code == 409 => {}
        created => {
            created.failed_to(&format!("create the {kind} {name}"))?;
            info!("created the {kind} {name}");
        }
    }
    Ok(())
}

fn resource_version(object: &Value) -> String {
    Object::of(object).metadata.resource_version
}
