//! Keeps our Kubernetes objects as they were rendered.

mod datastores;

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use evenkeel_api::membership::Membership;
use evenkeel_plan::kubernetes::objects::{
    self, DNS_DEPLOYMENT, NAMESPACE,
    dns::{self, Spread},
    policy, satisfies,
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
        Asking,
        cluster_store::ClusterStore,
        kube_api::{api, get},
        node_list::Pages,
    },
    runtime::reconciler::{Fault, Reconciler, Report},
};

/// A new member takes its joining taint off as soon as it hears that it is one.
const TAINT_GOES_WITHIN: Duration = Duration::from_secs(3);

pub struct Objects(pub ClusterStore);

impl Reconciler for Objects {
    /// The generation and the membership's revision, which only start a run.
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
        ensure_policy(cluster_store, &client).await?;
        datastores::publish(&client, &store_context, &membership).await?;
        Ok(spread_dns(&client, &membership).await?)
    }
}

/// Makes the admission policy name the nodes that are shut out now.
pub async fn ensure_policy(cluster_store: &ClusterStore, client: &Client) -> Result<()> {
    let apis = policy::KINDS.map(|kind| api(client, policy::API_VERSION, kind, None));
    // The objects are read before the membership, and changed only if they are still as read. So they are never replaced
    // from an older membership than the one that they were made from.
    let found = [get(&apis[0], policy::NAME).await?, get(&apis[1], policy::NAME).await?];
    let wanted = policy::wanted(&*cluster_store.membership().await?).map_or([None, None], |objects| objects.map(Some));
    for (((api, kind), found), wanted) in apis.iter().zip(policy::KINDS).zip(found).zip(wanted) {
        let version = found.as_ref().and_then(|found| found["metadata"]["resourceVersion"].as_str()).map(String::from);
        let (verb, written) = match (found, wanted) {
            (None, None) => continue,
            (Some(found), Some(wanted)) if satisfies(&found, &wanted) => continue,
            (Some(_), None) => {
                let as_read =
                    DeleteParams::default().preconditions(Preconditions { resource_version: version, uid: None });
                ("deleted", api.delete(policy::NAME, &as_read).await.map(drop))
            }
            (found, Some(wanted)) => {
                let mut object: DynamicObject = serde_json::from_value(wanted)?;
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
            // Another controller came first. It may have read an older membership, so this one looks again.
            Err(kube::Error::Api(status)) if status.code == 409 => {
                return Box::pin(ensure_policy(cluster_store, client)).await;
            }
            failed => failed.asking(&format!("write the {kind} {}", policy::NAME))?,
        }
    }
    Ok(())
}

async fn spread_dns(client: &Client, membership: &Membership) -> Result<()> {
    let deployments = api(client, "apps/v1", "Deployment", Some(NAMESPACE));
    let since = Instant::now();
    while let Some(found) = get(&deployments, DNS_DEPLOYMENT).await?.filter(|found| dns::may_spread(found, membership))
    {
        match judge_spread(client, &found, membership).await? {
            Spread::Now(patch) => {
                match deployments.patch(DNS_DEPLOYMENT, &PatchParams::default(), &Patch::Merge(patch)).await {
                    Err(kube::Error::Api(status)) if status.is_conflict() => {}
                    patched => {
                        return patched.asking("scale CoreDNS").map(|_| info!("scaled CoreDNS to the cluster's size"));
                    }
                }
            }
            Spread::Soon if since.elapsed() < TAINT_GOES_WITHIN => sleep(TAINT_GOES_WITHIN / 15).await,
            Spread::Soon | Spread::No => break,
        }
    }
    Ok(())
}

/// Reads no more Nodes than it takes, and keeps only those that bear on the answer.
async fn judge_spread(client: &Client, deployment: &Value, membership: &Membership) -> Result<Spread> {
    let mut pages = Pages::of(client);
    let mut nodes = Vec::new();
    let mut spread = dns::spread(deployment, membership, &[]);
    while !matches!(spread, Spread::Now(_))
        && let Some(page) = pages.next().await?
    {
        nodes.extend(page.into_iter().filter(|node| dns::bears_on_spread(node, deployment, membership)));
        spread = dns::spread(deployment, membership, &nodes);
    }
    Ok(spread)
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
