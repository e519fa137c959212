//! Does the actions of local volumes and of the recycler, whenever a claim, a volume or one of their pods calls for it.

use std::{
    collections::BTreeSet,
    path::PathBuf,
    pin::pin,
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result};
use evenkeel_api::{
    diagnosis::printable,
    node_api::{self, Code},
    volumes::{self, Reply},
};
use evenkeel_plan::storage::{
    self, ACTION, ObservedVolumes, VolumeAction, Work,
    local::{self, Order},
    takeover,
    warnings::Warned,
};
use futures::{StreamExt, future::select_all, stream};
use kube::{
    Client,
    api::{DeleteParams, ListParams, Patch, PatchParams, PostParams, Preconditions, WatchEvent, WatchParams},
    core::Request,
};
use serde_json::{Value, json};
use tracing::{info, warn};

use crate::{
    clients::{
        Asking,
        cluster_store::ClusterStore,
        node_api::post_to_node,
        node_list,
        plain::{Page, Plain},
    },
    runtime::reconciler::{Fault, Reconciler, Report},
};

const CLAIMS: &str = "/api/v1/persistentvolumeclaims";
const VOLUMES: &str = "/api/v1/persistentvolumes";
const PODS: &str = "/api/v1/pods";
const CLASSES: &str = "/apis/storage.k8s.io/v1/storageclasses";
/// Shorter than the client's patience with a silent connection.
const WATCH_SECONDS: u32 = 45;

const REFUSED_POD_RESTS: Duration = Duration::from_secs(15);
/// The node's work goes on after it, and the next request finds it done.
const NODE_ANSWERS_WITHIN: Duration = Duration::from_secs(20);
const ORDERS_AT_ONCE: usize = 8;

pub struct Volumes {
    cluster_store: ClusterStore,
    /// Each watched collection, with its selector and the version at which it was last read.
    read: Vec<(&'static str, &'static str, String)>,
    warned: Warned,
    /// Recycling has steps that come by the clock, and no watch tells when a node can do what it has refused.
    has_work: bool,
    /// The directories that nodes have been told of, each with the node's ID.
    told: BTreeSet<(String, PathBuf)>,
}

impl Volumes {
    pub fn new(cluster_store: ClusterStore) -> Self {
        Self { cluster_store, read: Vec::new(), warned: Warned::default(), has_work: false, told: BTreeSet::new() }
    }

    async fn ask(&self, node: &str, request: &volumes::Request) -> Result<Reply> {
        let membership = self.cluster_store.membership().await?;
        let member = membership.members.values().find(|member| member.identity.name == node);
        let member = member.context("it is no member of the cluster")?;
        let key = &self.cluster_store.store_context()?.key;
        match post_to_node(key, member, node_api::VOLUME, request, NODE_ANSWERS_WITHIN).await {
            Err(error) if error.downcast_ref().and_then(evenkeel_transport::Error::code) == Some(Code::NotFound) => {
                anyhow::bail!("its evenkeel is too old for this; finish or run `evenkeel upgrade --evenkeel FILE`")
            }
            answer => answer,
        }
    }

    /// Has the node do its part, and gives what is left for the API.
    async fn on_node(&self, order: Order) -> Vec<VolumeAction> {
        let answer = self.ask(&order.node, &order.request).await;
        order.follow_up(answer.map_err(|error| printable(&format!("{error:#}"))), &now())
    }

    /// A node that does not answer is told in a later round.
    async fn tell_directories(&mut self, volumes: &[Value]) -> Result<()> {
        for (node, directory) in local::other_directories(volumes) {
            let membership = self.cluster_store.membership().await?;
            let Some(member) = membership.members.values().find(|member| member.identity.name == node) else {
                continue;
            };
            let entry = (member.id.clone(), directory.clone());
            if !self.told.contains(&entry) && self.ask(node, &volumes::Request::Mount { directory }).await.is_ok() {
                self.told.insert(entry);
            }
        }
        Ok(())
    }
}

/// The items of a list do not say what they are.
async fn list(client: &Client, path: &str, selector: &str, kind: &str) -> Result<(Vec<Value>, String)> {
    let request = Request::new(path).list(&ListParams::default().labels(selector))?;
    let mut page: Page = client.request(request).await.asking(&format!("list {path}"))?;
    let mut items = page.take_items();
    items.iter_mut().for_each(|item| item["kind"] = kind.into());
    Ok((items, page.metadata.resource_version.unwrap_or_default()))
}

impl Reconciler for Volumes {
    type Input = ();
    type Output = ();
    const DOING: &'static str = "seeing to volumes";
    const EVERY: Duration = Duration::from_secs(WATCH_SECONDS as u64);
    const RETRIES_WITHIN: Duration = Duration::from_secs(5);

    async fn run(&mut self, (): &(), _: &Report<'_, ()>) -> Result<(), Fault> {
        let client = self.cluster_store.clients().get()?.kube.clone();
        self.read.clear();
        let (pods, of_pods) = list(&client, PODS, ACTION, "Pod").await?;
        let ((claims, of_claims), (volumes, of_volumes)) = tokio::try_join!(
            list(&client, CLAIMS, "", "PersistentVolumeClaim"),
            list(&client, VOLUMES, "", "PersistentVolume"),
        )?;
        self.has_work = volumes.iter().any(takeover::awaits_recycling)
            || claims.iter().any(local::is_wanting)
            || volumes.iter().any(local::is_doomed)
            || !local::expansions(&claims, &volumes).is_empty();
        let mut warned = self.warned.next_round();
        let mut outcome = Ok(());
        if self.has_work || !pods.is_empty() {
            let ((classes, _), nodes) =
                tokio::try_join!(list(&client, CLASSES, "", "StorageClass"), node_list::all(&client))?;
            let membership = self.cluster_store.membership().await?;
            let has_one_host = membership.members.len() == 1 && membership.removed.is_empty();
            let a_while_ago = &humantime::format_rfc3339_seconds(SystemTime::now() - REFUSED_POD_RESTS).to_string();
            let claims = &claims;
            let volumes = &volumes;
            let classes = &classes;
            let pods = &pods;
            let nodes = &nodes;
            let recycler = &self.cluster_store.store_context()?.cluster.recycler;
            let scene = ObservedVolumes { claims, volumes, classes, pods, nodes, recycler, has_one_host, a_while_ago };
            let Work { orders, actions } = storage::work(&scene);
            let phase = membership.rollout().and_then(|rollout| Some(rollout.present()?.part));
            let orders = orders.into_iter().filter(|order| order.may_be_given(phase));
            let asking: Vec<_> = orders.map(|order| self.on_node(order)).collect();
            let mut answered = stream::iter([actions]).chain(stream::iter(asking).buffer_unordered(ORDERS_AT_ONCE));
            while let Some(actions) = answered.next().await {
                for action in actions {
                    let done = if warned.is_due(&action) { carry_out(&client, &action).await } else { Ok(()) };
                    warned.note(&action, done.is_err());
                    outcome = outcome.and(done);
                }
            }
        }
        self.warned = warned;
        outcome?;
        self.tell_directories(&volumes).await?;
        self.read = vec![(PODS, ACTION, of_pods), (CLAIMS, "", of_claims), (VOLUMES, "", of_volumes)];
        Ok(())
    }

    async fn nudged(&mut self) {
        let Some(clients) = self.cluster_store.clients().get().ok().filter(|_| !self.read.is_empty()) else {
            return std::future::pending().await;
        };
        let watch = |(path, selector, version): &(&'static str, &'static str, String)| {
            Box::pin(await_news(clients.kube.clone(), path, selector, version.clone()))
        };
        // Anyone who can make a claim can make news, so each look is paid for with a pause.
        let timeout = if self.has_work { REFUSED_POD_RESTS / 3 } else { Self::EVERY };
        let news = tokio::time::timeout(timeout, select_all(self.read.iter().map(watch))).await;
        let is_news = news.is_ok_and(|(news, ..)| news.is_ok());
        tokio::time::sleep(Duration::from_millis(if is_news { 200 } else { 1000 })).await;
    }
}

async fn await_news(client: Client, path: &'static str, selector: &'static str, version: String) -> Result<()> {
    let request =
        Request::new(path).watch(&WatchParams::default().labels(selector).timeout(WATCH_SECONDS), &version)?;
    let mut events = pin!(client.request_events::<Plain>(request).await?);
    loop {
        match events.next().await.context("the watch has ended")?? {
            WatchEvent::Bookmark(_) => {}
            WatchEvent::Error(status) => anyhow::bail!(status.message),
            WatchEvent::Added(it) | WatchEvent::Modified(it) | WatchEvent::Deleted(it) => {
                if path == PODS || storage::is_worth_a_look(&Value::from(it)) {
                    return Ok(());
                }
            }
        }
    }
}

/// The collection that a core object is in, and its name.
fn place(object: &Value) -> (Request, &str) {
    let text = |pointer| object.pointer(pointer).and_then(Value::as_str);
    let scope = text("/metadata/namespace").map(|namespace| format!("/namespaces/{namespace}")).unwrap_or_default();
    let plural = text("/kind").unwrap_or_default().to_lowercase() + "s";
    (Request::new(format!("/api/v1{scope}/{plural}")), text("/metadata/name").unwrap_or_default())
}

async fn carry_out(client: &Client, action: &VolumeAction) -> Result<()> {
    // A patch is only for the object as it was seen.
    let as_seen = |object: &Value, mut patch: Value| {
        patch["metadata"]["resourceVersion"] = object["metadata"]["resourceVersion"].clone();
        Patch::Merge(patch)
    };
    let (VolumeAction::Create(object)
    | VolumeAction::Delete(object)
    | VolumeAction::Patch(object, _)
    | VolumeAction::PatchStatus(object, _)
    | VolumeAction::Fail(object, _)
    | VolumeAction::Warn(object, _)) = action;
    let (collection, name) = place(object);
    let how = PatchParams::default();
    let what = format!("the {} {name}", object["kind"].as_str().unwrap_or_default());
    let request = match action {
        VolumeAction::Create(_) => collection.create(&PostParams::default(), serde_json::to_vec(object)?)?,
        VolumeAction::Delete(_) => {
            let this_one =
                Preconditions { uid: object["metadata"]["uid"].as_str().map(Into::into), resource_version: None };
            collection.delete(name, &DeleteParams::default().preconditions(this_one))?
        }
        VolumeAction::Patch(_, patch) => collection.patch(name, &how, &as_seen(object, patch.clone()))?,
        VolumeAction::PatchStatus(_, patch) => {
            collection.patch_subresource("status", name, &how, &as_seen(object, patch.clone()))?
        }
        VolumeAction::Fail(_, why) => {
            let failed = json!({"status": {"phase": "Failed", "reason": "UnknownHost", "message": why}});
            collection.patch_subresource("status", name, &how, &as_seen(object, failed))?
        }
        VolumeAction::Warn(_, why) => {
            warn!("{what}: {why}");
            let event = event(object, why);
            place(&event).0.create(&PostParams::default(), serde_json::to_vec(&event)?)?
        }
    };
    match client.request_text(request).await {
        // Another controller has come first.
        Err(kube::Error::Api(status)) if matches!(status.code, 404 | 409) => {}
        Ok(_)
            if object["kind"] == "PersistentVolume"
                && matches!(action, VolumeAction::Create(_) | VolumeAction::Delete(_)) =>
        {
            info!("{} {what}", if matches!(action, VolumeAction::Create(_)) { "made" } else { "deleted" });
        }
        answer => drop(answer.asking(&format!("see to {what}"))?),
    }
    Ok(())
}

fn now() -> String {
    humantime::format_rfc3339_seconds(SystemTime::now()).to_string()
}

fn event(object: &Value, why: &str) -> Value {
    let metadata = &object["metadata"];
    let about = json!({"apiVersion": "v1", "kind": object["kind"], "namespace": metadata["namespace"], "name": metadata["name"], "uid": metadata["uid"]});
    let now = now();
    json!({
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": {"generateName": "evenkeel-volume-", "namespace": metadata["namespace"].as_str().unwrap_or("default")},
        "involvedObject": about,
        "type": "Warning",
        "reason": "LocalVolumeFailed",
        "message": why,
        "source": {"component": "evenkeel"},
        "firstTimestamp": now,
        "lastTimestamp": now,
    })
}
