//! Verifies that the node works: every component answers, and a pod runs and resolves a Service.

use std::{
    collections::BTreeMap,
    net::{IpAddr, Ipv4Addr},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use evenkeel_api::{
    node_api::{self, ProbeRequest},
    status::Progress,
};
use evenkeel_config::Component;
use evenkeel_plan::{
    components::{kube_proxy, render::Probe, supervise::Health},
    kubernetes::{
        objects::{self, NAMESPACE, PROBE_OF, ProbePod, ProbeWarning},
        views,
    },
    network::{cni_config::ForeignConfig, probe::dns_policies},
};
use futures::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt, StreamExt, future::join_all};
use ipnet::IpNet;
use k8s_openapi::api::core::v1::Pod;
use kube::{
    Api,
    api::{DeleteParams, DynamicObject, ListParams, LogParams, PostParams},
};
use serde_json::Value;
use tokio::{
    time::{sleep, timeout},
    try_join,
};

use crate::{
    clients::{
        Clients, Controllers, RequestContext, SharedClients,
        kube_api::{self, api, list_page},
    },
    components::probe,
    kubernetes::cluster_dns,
    runtime::reconciler::{Fault, Reconciler, Report, eager_pause},
};

/// Covers a leader election, and a slow host's first pod.
const POD_STARTS_WITHIN: Duration = Duration::from_secs(150);
const POD_LOGS_WITHIN: Duration = Duration::from_secs(140);
/// Each time the API server reads all Events of the namespace. Most pods have started before the first.
const READ_EVENTS_EVERY: Duration = Duration::from_secs(3);
const EVENTS_WITHIN: Duration = Duration::from_secs(1);
/// A worker's kubelet serves the log, and a controller must not trust it to end a line.
const LONGEST_LINE: u64 = 4 << 10;

pub struct Verify {
    pub clients: SharedClients,
    /// Present on a worker, which may not create pods, so that a controller runs the probe.
    pub controllers: Option<Controllers>,
}

#[derive(Clone, PartialEq)]
pub struct Input {
    pub subject: Subject,
    /// Raised by each command that wants a new verification.
    pub round: u64,
    /// Not part of the subject, so that a sound node stays healthy while a new config is tried.
    pub foreign_cni_config: Option<ForeignConfig>,
}

/// What a verification is about. When any of it changes, the node must be verified again.
#[derive(Clone, PartialEq)]
pub struct Subject {
    pub serial: u64,
    pub processes: BTreeMap<Component, (u32, Probe)>,
    pub node: String,
    pub image: String,
    pub pod_subnets: Vec<IpNet>,
    /// The name to resolve and its address. Absent while there is no pod network.
    pub service: Option<(String, IpAddr)>,
}

impl Reconciler for Verify {
    type Input = Input;
    type Output = ();
    const DOING: &'static str = "verifying the node";
    /// In effect never: a quiet node runs no probe pods.
    const EVERY: Duration = Duration::from_secs(10 * 365 * 24 * 3600);
    const RETRIES_WITHIN: Duration = Duration::from_secs(10);

    async fn run(&mut self, Input { subject, .. }: &Input, report: &Report<'_, ()>) -> Result<(), Fault> {
        let clients = self.clients.get()?;
        check_components(&clients, subject).await?;
        let Subject { node, image, service, .. } = subject;
        let mut probed = match &self.controllers {
            Some(controllers) => {
                report(Progress::Working("a controller is running the probe pod".into()));
                let order = ProbeRequest { image: image.clone(), pod_network: service.is_some() };
                controllers
                    .get()?
                    .with_answer_timeout(POD_STARTS_WITHIN * 2)
                    .post::<()>(node_api::PROBE, &order)
                    .await
                    .map_err(anyhow::Error::from)
            }
            None => run_probe(&clients, node, image, service.clone(), &|what| report(Progress::Working(what))).await,
        };
        if service.is_some() && !subject.processes.contains_key(&Component::KubeProxy) {
            probed = probed.context(kube_proxy::CNI_MUST_SERVE);
        }
        probed?;
        Ok(check_components(&clients, subject).await?)
    }
}

type ReportProgress<'a> = dyn Fn(String) + Send + Sync + 'a;

/// Runs a pod on `node` that resolves the name of `service` to its address. Without one it only has to start.
///
/// A node that is full is not at fault. With no free slot no pod runs, and with no free address one runs on the host's
/// network. The network probe needs neither. Nor is a NetworkPolicy a fault: where one may keep the pod from CoreDNS,
/// the pod only has to start on the pod network.
pub async fn run_probe(
    clients: &Clients,
    node: &str,
    image: &str,
    service: Option<(String, IpAddr)>,
    report: &ReportProgress<'_>,
) -> Result<()> {
    let jobs = api(&clients.kube, "batch/v1", "Job", Some(NAMESPACE));
    let ours = ListParams::default().labels(&format!("{PROBE_OF}={}", objects::probe_label(node)));
    let clear = async || jobs.delete_collection(&DeleteParams::background(), &ours).await.failed_to("remove the probe");
    let may_ask_dns = async || {
        let policies = cluster_dns::system_policies(&clients.kube, &ListParams::default()).await?;
        anyhow::Ok(dns_policies::let_pod_ask(&policies, objects::probe_labels(node)))
    };
    let (_, may_ask) = try_join!(clear(), may_ask_dns())?;
    let task = match service {
        Some((name, address)) if may_ask => PodTask::Resolve(name, address),
        Some(_) => PodTask::Start,
        None => PodTask::StartOnHostNetwork,
    };
    let mut result = run_pod(clients, &jobs, node, image, task, report).await;
    if result.as_ref().is_err_and(|error| error.is::<NoAddress>()) {
        clear().await?;
        result = run_pod(clients, &jobs, node, image, PodTask::StartOnHostNetwork, report).await;
    }
    // The policy may have come while the pod was starting.
    if result.as_ref().is_err_and(|error| error.is::<Unresolved>()) && matches!(may_ask_dns().await, Ok(false)) {
        result = Ok(());
    }
    result.and(clear().await.map(drop))
}

#[derive(PartialEq)]
enum PodTask {
    Resolve(String, IpAddr),
    Start,
    StartOnHostNetwork,
}

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Unresolved(String);

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct NoAddress(String);

async fn check_components(clients: &Clients, subject: &Subject) -> Result<()> {
    let answers =
        join_all(subject.processes.values().map(|(pid, probe)| probe::ask_process(clients, *probe, *pid))).await;
    for (component, health) in subject.processes.keys().zip(answers) {
        if let Health::Unhealthy(why) | Health::Silent(why) = health {
            bail!("{component} is not healthy: {why}");
        }
    }
    Ok(())
}

async fn run_pod(
    clients: &Clients,
    jobs: &Api<DynamicObject>,
    node: &str,
    image: &str,
    task: PodTask,
    report: &ReportProgress<'_>,
) -> Result<()> {
    let on_host_network = task == PodTask::StartOnHostNetwork;
    let (name, address) = match task {
        PodTask::Resolve(name, address) => (name, address),
        // An address resolves to itself.
        _ => (Ipv4Addr::LOCALHOST.to_string(), Ipv4Addr::LOCALHOST.into()),
    };
    let job = serde_json::from_value(objects::probe(node, image, &name, on_host_network))?;
    let job = jobs.create(&PostParams::default(), &job).await.failed_to("create the probe")?;
    let job = job.metadata.name.context("the probe has no name")?;
    let Some(pod) = await_pod(clients, node, &job, report).await? else { return Ok(()) };
    report(format!("the probe pod is asking cluster DNS for {name}"));
    // Its log comes sooner than its status, and over the API server's connection to the kubelet, which tests that too.
    let pods = Api::<Pod>::namespaced(clients.kube.clone(), NAMESPACE);
    let read = async {
        let follow = LogParams { follow: true, ..LogParams::default() };
        first_line(pods.log_stream(&pod, &follow).await.failed_to("read the probe's log")?).await
    };
    let line = timeout(POD_LOGS_WITHIN, read).await.context("the probe pod has written no line to its log")??;
    if line != format!("{name} {address}") {
        bail!(Unresolved(format!("a pod could not resolve {name} to {address} through cluster DNS; it said: {line}")));
    }
    Ok(())
}

async fn first_line(log: impl AsyncBufRead) -> Result<String> {
    let line = std::pin::pin!(log.take(LONGEST_LINE).lines()).next().await;
    Ok(line.transpose().failed_to("read the probe's log")?.unwrap_or_default())
}

/// The name of the pod once it has started, or none if the node has no slot for it.
async fn await_pod(clients: &Clients, node: &str, job: &str, report: &ReportProgress<'_>) -> Result<Option<String>> {
    let pods = api(&clients.kube, "v1", "Pod", Some(NAMESPACE));
    let since = Instant::now();
    let selector = ListParams::default().labels(&format!("batch.kubernetes.io/job-name={job}"));
    let mut warnings = Vec::new();
    let mut events_read_at = since;
    loop {
        let pod = list_page::<views::Pod>(&pods, &selector).await.failed_to("look for the probe pod")?.items.pop();
        if events_read_at.elapsed() > READ_EVENTS_EVERY {
            warnings = warnings_about(clients, pod.as_ref().map_or(job, |pod| &pod.metadata.name)).await;
            events_read_at = Instant::now();
        }
        let why = match objects::probe_pod(pod.as_ref(), &warnings) {
            ProbePod::Started(name) => return Ok(Some(name)),
            ProbePod::Failed(why) => bail!(why),
            ProbePod::NoAddress(why) if judge_pods(clients, node, objects::fills_subnet).await? => {
                bail!(NoAddress(why))
            }
            ProbePod::NoSlot(_) if judge_pods(clients, node, objects::is_full).await? => return Ok(None),
            // The scheduler tries again, but the kubelet's refusal is final.
            ProbePod::NoSlot(why) if pod.is_some_and(|pod| !pod.spec.node_name.is_empty()) => bail!(why),
            ProbePod::NoSlot(why) | ProbePod::NoAddress(why) | ProbePod::Awaited(why) => why,
        };
        if since.elapsed() > POD_STARTS_WITHIN {
            bail!(why);
        }
        report(why);
        sleep(eager_pause(since)).await;
    }
}

/// Events can have an etcd of their own, which a verification must not depend on.
async fn warnings_about(clients: &Clients, object: &str) -> Vec<ProbeWarning> {
    let events = api(&clients.kube, "v1", "Event", Some(NAMESPACE));
    let about = ListParams::default().fields(&format!("type=Warning,involvedObject.name={object}"));
    let listed = timeout(EVENTS_WITHIN, kube_api::list_as(&events, &about)).await;
    listed.ok().and_then(Result::ok).unwrap_or_default()
}

/// Reads the Node and its pods.
async fn judge_pods(clients: &Clients, node: &str, judge: fn(&Value, &[views::Pod]) -> bool) -> Result<bool> {
    let object = kube_api::get(&kube_api::nodes(&clients.kube), node).await?.unwrap_or_default();
    Ok(judge(&object, &kube_api::pods_on_as(&clients.kube, node).await?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn only_the_first_line_of_a_log_is_read_and_only_4_kib_of_it() {
        assert_eq!(first_line(&b"a 192.0.2.1\nmore"[..]).await.unwrap(), "a 192.0.2.1");
        assert_eq!(first_line(&vec![b'x'; 1 << 20][..]).await.unwrap().len(), 4096);
    }
}
