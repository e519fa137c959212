//! Drains, uncordons and shuts out nodes, each in a task of its own so that none holds up another.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use anyhow::Result;
use evenkeel_api::membership::{Member, Membership, Role};
use evenkeel_plan::{
    etcd::members::DEAD_AFTER,
    kubernetes::{
        drain::{self, DrainRound, ObservedDrain},
        objects::dns,
        views::{Metadata, Node, Pod},
    },
    membership::departure::{self, NodeAction},
};
use futures::{StreamExt, stream};
use kube::{
    Client,
    api::{DeleteParams, EvictParams, Preconditions},
    core::Request,
};
use tokio::{task::JoinSet, time::sleep};
use tracing::info;

use super::expulsion;
use crate::{
    clients::{
        RequestContext,
        cluster_store::ClusterStore,
        kube_api::{api, dns_pods, get_as, merge, nodes, pods_on_as},
        node_list,
        node_watch::NodeSubscription,
    },
    etcd::members::{agent_probe::AgentProbe, survey::Survey},
    rollout::registration,
    runtime::leader::{IDLE_FOR, RETRY_AFTER, note_wait},
    unix_time,
};

const EVICTIONS_AT_ONCE: usize = 8;
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
const READ_MEMBERS: &str = "read the cluster's members";

/// Runs until it is dropped, which ends the nodes' tasks too.
pub async fn run(cluster_store: &ClusterStore) {
    let mut tasks: BTreeMap<String, JoinSet<()>> = BTreeMap::new();
    loop {
        let Some(membership) = cluster_store.faults().note(READ_MEMBERS, cluster_store.membership().await) else {
            sleep(RETRY_AFTER).await;
            continue;
        };
        // A task is not cancelled midway: a cordon still in flight could then land after the uncordoning.
        tasks.retain(|_, task| task.try_join_next().is_none());
        for member in membership.members.values().filter(|member| NodeAction::of(member).is_some()) {
            tasks
                .entry(member.id.clone())
                .or_insert_with(|| JoinSet::from_iter([run_actions_of(cluster_store.clone(), member.id.clone())]));
        }
        let longest_wait = if tasks.is_empty() { IDLE_FOR } else { RETRY_AFTER };
        cluster_store.newer_than(membership.revision, longest_wait).await;
    }
}

/// One action of one node, from its first round on.
struct Attempt {
    action: NodeAction,
    began: Instant,
    agent_probe: Option<AgentProbe>,
    initial_pods: Option<Vec<Pod>>,
    /// Absent until a drain depends on other Nodes.
    nodes: Option<NodeSubscription>,
}

async fn run_actions_of(cluster_store: ClusterStore, id: String) {
    let mut last: Option<Attempt> = None;
    let mut recording = String::new();
    loop {
        let Some(membership) = cluster_store.faults().note(READ_MEMBERS, cluster_store.membership().await) else {
            sleep(RETRY_AFTER).await;
            continue;
        };
        let member = membership.members.get(&id);
        let (Some(member), Some(action)) = (member, member.and_then(NodeAction::of)) else {
            return cluster_store.faults().forget(&recording);
        };
        recording = format!("record the progress of {}", member.identity.name);
        last.take_if(|attempt| attempt.action != action);
        let attempt = last.get_or_insert_with(|| Attempt::new(action));
        let waiting = match attempt.round(&cluster_store, member, &membership).await {
            Ok(waiting) => waiting,
            Err(error) => Some(format!("{error:#}")),
        };
        // If a write fails, the next round repeats it.
        if waiting.is_some() {
            cluster_store.faults().note(&recording, note_wait(&cluster_store, member, waiting).await);
        } else if cluster_store.faults().note(&recording, finish(&cluster_store, action, &id).await) == Some(true) {
            info!("{}: {}", member.identity.name, action.result());
            last = None;
            continue;
        }
        sleep((attempt.began.elapsed() / 20).clamp(RETRY_AFTER, LONGEST_PAUSE)).await;
    }
}

async fn finish(cluster_store: &ClusterStore, action: NodeAction, id: &str) -> Result<bool> {
    let lifetime = cluster_store.store_context()?.cluster.certificates.lifetime.0;
    cluster_store.update(|membership| action.finish(id, membership, lifetime, unix_time())).await
}

impl Attempt {
    fn new(action: NodeAction) -> Self {
        Self { action, began: Instant::now(), agent_probe: None, initial_pods: None, nodes: None }
    }

    /// Returns what it waits for, or nothing once the action is done.
    async fn round(
        &mut self,
        cluster_store: &ClusterStore,
        member: &Member,
        membership: &Membership,
    ) -> Result<Option<String>> {
        let client = cluster_store.clients().get()?.kube.clone();
        match self.action {
            NodeAction::Uncordon => {
                uncordon(&client, &member.identity.name).await?;
                registration::replace_pods(&client, member, &mut self.initial_pods, self.began.elapsed()).await
            }
            NodeAction::RegisterAgain => registration::register_again(cluster_store, &client, &member.id).await,
            NodeAction::ShutOut => expulsion::round(cluster_store, &client, member, self.began.elapsed()).await,
            NodeAction::DrainToMaintain | NodeAction::DrainToChange => self.drain(cluster_store, &client, member).await,
            NodeAction::DrainToLeave => match self.drain(cluster_store, &client, member).await? {
                None if member.role == Role::Controller => {
                    let etcd = Survey::clusters_of(cluster_store, membership, member).await?;
                    Ok(departure::may_depart(member, &etcd, membership).err().map(|why| why.to_string()))
                }
                waiting => Ok(waiting),
            },
        }
    }

    async fn drain(
        &mut self,
        cluster_store: &ClusterStore,
        client: &Client,
        member: &Member,
    ) -> Result<Option<String>> {
        let name = &member.identity.name;
        if self.agent_probe.is_none() {
            self.agent_probe = Some(AgentProbe::start(cluster_store, member)?);
        }
        // Read afresh: a stale Node could make us skip the cordon, or take the operator's cordon for ours.
        let node = get_as::<Node>(&nodes(client), name).await?;
        if let Some(node) = &node {
            merge(client, "Node", &node.metadata, drain::cordon(node)).await?;
        }
        let (mut pods, dns_pods): (Vec<Pod>, _) = tokio::try_join!(pods_on_as(client, name), dns_pods(client))?;
        let initial_pods = self.initial_pods.get_or_insert_with(|| pods.clone());
        let spared = registration::spare_pods(client, member, &mut pods, self.began.elapsed()).await?;
        let observed = ObservedDrain {
            node: name,
            node_is_ready: node.is_some_and(|node| node.is_ready()),
            agent_is_silent: self.agent_probe.as_ref().and_then(AgentProbe::silence) >= Some(DEAD_AFTER),
            pods: &pods,
            initial_pods,
            dns_pods: &dns_pods,
            elapsed: self.began.elapsed(),
        };
        let round = if observed.depends_on_other_nodes() {
            let nodes = self.nodes.get_or_insert_with(|| cluster_store.clients().node_watch.subscribe());
            match round_from_cache(&observed, nodes) {
                Some(round) => round,
                None => drain::next_round(&observed, &node_list::by_name(client, Node::schedulability).await?),
            }
        } else {
            drain::next_round(&observed, &BTreeMap::new())
        };
        if let Some(pod) = round.release {
            merge(client, "Pod", &pod.metadata, dns::release(pod)).await?;
        }
        let evictions: Vec<_> = round.evict.iter().map(|pod| evict(client, &pod.metadata)).collect();
        let refusals: Vec<_> = stream::iter(evictions).buffered(EVICTIONS_AT_ONCE).collect().await;
        Ok(refusals.into_iter().flatten().next().or(round.waiting).or(spared))
    }
}

/// Absent if the round needs a consistent list of the Nodes, or the watch does not work.
fn round_from_cache<'a>(observed: &ObservedDrain<'a>, nodes: &NodeSubscription) -> Option<DrainRound<'a>> {
    if nodes.failure.borrow().is_some() {
        return None;
    }
    let cache = nodes.cache.borrow();
    drain::next_round_from_cache(observed, &cache.as_ref().ok()?.schedulability)
}

/// Returns the reason if the pod has to stay for now.
pub async fn evict(client: &Client, pod: &Metadata) -> Option<String> {
    let pods = api(client, "v1", "Pod", pod.namespace.as_deref());
    // A StatefulSet's next pod has the same name, and may be on another node.
    let same_uid = Preconditions { uid: Some(pod.uid.clone()), resource_version: None };
    let params =
        EvictParams { delete_options: Some(DeleteParams::default().preconditions(same_uid)), ..EvictParams::default() };
    let request = Request::new(pods.resource_url()).evict(&pod.name, &params).ok()?;
    let name = pod.full_name();
    match client.request_text(request).await {
        Err(kube::Error::Api(status)) if status.is_not_found() || status.is_conflict() => None,
        Err(kube::Error::Api(status)) if status.code == 429 => {
            let cause = status.details.as_ref().and_then(|details| details.causes.first());
            let why = cause.map_or(&status.message, |cause| &cause.message);
            Some(format!("the pod {name} cannot be evicted yet: {why}"))
        }
        answer => answer.failed_to(&format!("evict the pod {name}")).err().map(|error| error.to_string()),
    }
}

async fn uncordon(client: &Client, name: &str) -> Result<()> {
    if let Some(node) = get_as::<Node>(&nodes(client), name).await? {
        merge(client, "Node", &node.metadata, drain::uncordon(&node)).await?;
    }
    for pod in dns_pods(client).await?.iter().filter(|pod| pod.spec.node_name == name) {
        merge(client, "Pod", &pod.metadata, dns::reattach(pod)).await?;
    }
    Ok(())
}
