//! Watches the node's own pods for those that are stuck.

use std::{pin::pin, sync::Arc, time::Duration};

use anyhow::Result;
use evenkeel_api::{layout, status::Progress};
use evenkeel_config::Component;
use evenkeel_host::logs;
use evenkeel_plan::{
    kubernetes::views::Pod,
    node::stuck_pods::{Findings, WaitingPods},
};
use futures::TryStreamExt;
use kube::{
    Api,
    runtime::watcher::{self, Event, watcher},
};
use tokio::{
    task::spawn_blocking,
    time::{Instant, MissedTickBehavior, interval},
};
use tracing::{debug, warn};

use crate::{
    clients::{
        RequestContext, SharedClients,
        node_watch::{WATCH_SECONDS, renewal},
        watched::Watched,
    },
    runtime::reconciler::{Fault, Reconciler, Report},
};

const JUDGE_EVERY: Duration = Duration::from_secs(4);
/// Holds two rounds of errors of a node that is full of failing pods.
const LOG_READ: u64 = 512 << 10;

pub struct StuckPods(pub SharedClients);

impl Reconciler for StuckPods {
    /// The node's name, and the PIDs of the kubelet and containerd. New processes get the whole time again.
    type Input = (String, u32, u32);
    type Output = Findings;
    const DOING: &'static str = "looking at the node's pods";
    /// A run lasts until its watch fails.
    const EVERY: Duration = Duration::from_secs(5);

    async fn run(&mut self, (node, ..): &Self::Input, report: &Report<'_, Findings>) -> Result<Findings, Fault> {
        // Without the API nothing is known against a pod, and other conditions say that it is away.
        if let Err(error) = self.watch(node, report).await {
            debug!("the watch of the node's pods starts again: {error:#}");
        }
        Ok(Findings::default())
    }
}

impl StuckPods {
    async fn watch(&self, node: &str, report: &Report<'_, Findings>) -> Result<()> {
        let clients = self.0.clone();
        let client = renewal::client(Arc::new(move || Ok(clients.get()?.as_node.clone())), Arc::default());
        let config = watcher::Config::default().timeout(WATCH_SECONDS).fields(&format!("spec.nodeName={node}"));
        let mut events = pin!(watcher(Api::<Watched<Pod>>::all(client), config));
        let mut ticks = interval(JUDGE_EVERY);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let began = Instant::now();
        let mut pods = WaitingPods::default();
        let mut reported = Findings::default();
        report(Progress::Done(Findings::default()));
        loop {
            tokio::select! {
                event = events.try_next() => match event.failed_to("watch the pods")? {
                    Some(Event::Init) => pods = WaitingPods::default(),
                    Some(Event::InitApply(pod) | Event::Apply(pod)) => pods.update(pod.view, began.elapsed()),
                    Some(Event::Delete(pod)) => pods.remove(&pod.view),
                    Some(Event::InitDone) => {}
                    None => return Ok(()),
                },
                _ = ticks.tick() => {
                    let findings = judge(&mut pods, began.elapsed()).await?;
                    if let Some(fault) = &findings.fault
                        && reported.fault.is_none()
                    {
                        warn!("{fault}");
                    }
                    reported = findings.clone();
                    report(Progress::Done(findings));
                }
            }
        }
    }
}

async fn judge(pods: &mut WaitingPods, now: Duration) -> Result<Findings> {
    if !pods.any_is_overdue(now) {
        return Ok(Findings::default());
    }
    let log = spawn_blocking(|| logs::tail(&layout::component_log(Component::Kubelet), 0, LOG_READ)).await?;
    Ok(pods.judge(&log.unwrap_or_default(), now))
}
