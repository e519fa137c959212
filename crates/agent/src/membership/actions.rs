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
        drain::{self, ObservedDrain, full_name},
        objects::dns,
    },
    membership::departure::{self, NodeAction},
};
use futures::{StreamExt, stream};
use kube::{
    Client,
    api::{DeleteParams, EvictParams, Preconditions},
};
use serde_json::Value;
use tokio::{task::JoinSet, time::sleep};
use tracing::info;

use super::expulsion;
use crate::{
    clients::{
        Asking,
        cluster_store::ClusterStore,
        kube_api::{api, dns_pods, get, merge, nodes, pods_on},
        node_list,
    },
    etcd::members::{agent_probe::AgentProbe, survey::Survey},
    runtime::leader::{IDLE_FOR, RETRY_AFTER, change, note_wait},
    unix_time,
};

const EVICTIONS_AT_ONCE: usize = 8;
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
const READ_MEMBERS: &str = "read the cluster's members";

/// Runs until it is dropped, which ends the nodes' tasks too.
pub async fn tend(cluster_store: &ClusterStore) {
    let mut tasks: BTreeMap<String, JoinSet<()>> = BTreeMap::new();
    loop {
        let Some(membership) = cluster_store.faults().note(READ_MEMBERS, cluster_store.membership().await) else {
            sleep(RETRY_AFTER).await;
            continue;
        };
        // A task is not ended midway: a cordon still on its way could then land after the uncordoning.
        tasks.retain(|_, task| task.try_join_next().is_none());
        for member in membership.members.values().filter(|member| NodeAction::of(member).is_some()) {
            tasks
                .entry(member.id.clone())
                .or_insert_with(|| JoinSet::from_iter([tend_node(cluster_store.clone(), member.id.clone())]));
        }
        cluster_store.newer_than(membership.revision, if tasks.is_empty() { IDLE_FOR } else { RETRY_AFTER }).await;
    }
}

/// One action of one node, from its first round on.
struct Attempt {
    action: NodeAction,
    began: Instant,
    agent_probe: Option<AgentProbe>,
    pods_at_first: Option<Vec<Value>>,
}

async fn tend_node(cluster_store: ClusterStore, id: String) {
    let mut last: Option<Attempt> = None;
    let mut recording = String::new();
    loop {
        let Some(membership) = cluster_store.faults().note(READ_MEMBERS, cluster_store.membership().await) else {
            sleep(RETRY_AFTER).await;
            continue;
        };
        let Some((member, action)) =
            membership.members.get(&id).and_then(|member| Some((member, NodeAction::of(member)?)))
        else {
            return cluster_store.faults().forget(&recording);
        };
        recording = format!("record the progress of {}", member.identity.name);
        last.take_if(|attempt| attempt.action != action);
        let attempt = last.get_or_insert_with(|| Attempt {
            action,
            began: Instant::now(),
            agent_probe: None,
            pods_at_first: None,
        });
        let waiting =
            attempt.round(&cluster_store, member, &membership).await.unwrap_or_else(|error| Some(format!("{error:#}")));
        // Should a write fail, the next round makes it again.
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
    change(cluster_store, |membership| action.finish(id, membership, lifetime, unix_time())).await
}

impl Attempt {
    /// Gives what it waits for, or nothing once the action is done.
    async fn round(
        &mut self,
        cluster_store: &ClusterStore,
        member: &Member,
        membership: &Membership,
    ) -> Result<Option<String>> {
        let client = cluster_store.clients().get()?.kube.clone();
        match self.action {
            NodeAction::Uncordon => uncordon(&client, &member.identity.name).await.map(|()| None),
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
            self.agent_probe = Some(AgentProbe::post(cluster_store, member)?);
        }
        let nodes = node_list::all(client).await?;
        for node in nodes.iter().filter(|node| node["metadata"]["name"] == *name) {
            merge(client, "Node", node, drain::cordon(node)).await?;
        }
        let (pods, dns_pods) = tokio::try_join!(pods_on(client, name), dns_pods(client))?;
        let round = drain::next_round(&ObservedDrain {
            node: name,
            pods: &pods,
            pods_at_first: self.pods_at_first.get_or_insert_with(|| pods.clone()),
            since: self.began.elapsed(),
            agent_is_silent: self.agent_probe.as_ref().and_then(AgentProbe::silence) >= Some(DEAD_AFTER),
            nodes: &nodes,
            dns_pods: &dns_pods,
        });
        if let Some(pod) = round.release {
            merge(client, "Pod", pod, dns::release(pod)).await?;
        }
        let evictions: Vec<_> = round.evict.iter().map(|pod| evict(client, pod)).collect();
        let refusals: Vec<_> = stream::iter(evictions).buffered(EVICTIONS_AT_ONCE).collect().await;
        Ok(refusals.into_iter().flatten().next().or(round.waiting))
    }
}

/// Gives the reason if the pod has to stay for now.
async fn evict(client: &Client, pod: &Value) -> Option<String> {
    let field = |field: &str| pod["metadata"][field].as_str();
    let pods = api(client, "v1", "Pod", field("namespace"));
    // A StatefulSet's next pod has the same name, and may be on another node.
    let this_one = Preconditions { uid: field("uid").map(String::from), resource_version: None };
    let order =
        EvictParams { delete_options: Some(DeleteParams::default().preconditions(this_one)), ..EvictParams::default() };
    let request = kube::core::Request::new(pods.resource_url()).evict(field("name")?, &order).ok()?;
    match client.request_text(request).await {
        Err(kube::Error::Api(status)) if status.is_not_found() || status.is_conflict() => None,
        Err(kube::Error::Api(status)) if status.code == 429 => {
            let cause = status.details.iter().flat_map(|details| &details.causes).next();
            Some(format!(
                "the pod {} cannot be evicted yet: {}",
                full_name(pod),
                cause.map_or(&status.message, |cause| &cause.message)
            ))
        }
        answer => answer.asking(&format!("evict the pod {}", full_name(pod))).err().map(|error| error.to_string()),
    }
}

async fn uncordon(client: &Client, name: &str) -> Result<()> {
    if let Some(node) = get(&nodes(client), name).await? {
        merge(client, "Node", &node, drain::uncordon(&node)).await?;
    }
    for pod in dns_pods(client).await?.iter().filter(|pod| pod["spec"]["nodeName"] == name) {
        merge(client, "Pod", pod, dns::give_back(pod)).await?;
    }
    Ok(())
}
