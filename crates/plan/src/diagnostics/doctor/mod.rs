//! `doctor`: turns the nodes' measurements and the cluster's objects into causes and fixes.

mod causes;
pub mod cluster;
mod dns;
mod machine;
mod paths;
mod services;
mod status;
#[cfg(test)]
mod tests;

use evenkeel_api::{inspection::Examination, network_probe::DnsPolicies, node_api::EtcdMemberInfo, status::FaultKind};
use serde::Serialize;

use self::{
    causes::{Kind, Located},
    cluster::ClusterObjects,
};
pub use self::{
    dns::{loop_in, named_resolvers, names_to_compare},
    paths::{endpoints, peers_of, pod_route},
    status::has_failing_disk,
};
use crate::host::{checks::Finding, resolv_conf::NO_POD_RESOLVER};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Symptom {
    pub severity: Severity,
    pub topic: Topic,
    pub node: String,
    pub cause: String,
    pub fix: String,
    /// What else is wrong and can follow from this cause, each as `NODE: SYMPTOM`.
    pub effects: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    Failure,
    Warning,
}

/// In the order of the report.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Topic {
    Host,
    Disk,
    Clock,
    Network,
    Port,
    Mtu,
    Agent,
    Quorum,
    Certificate,
    Dns,
    Component,
    Cluster,
    Addon,
    Pod,
    Backup,
}

evenkeel_api::shown_in_lower_case!(Severity, Topic);

/// One node's answer to the host that runs `doctor`.
#[derive(Clone, Debug)]
pub struct ExaminedNode {
    pub name: String,
    /// Unix time on that host, when the answer came.
    pub answered_ms: i64,
    pub examination: Result<Examination, String>,
}

/// A [`Symptom`] without its node and its effects.
#[derive(Debug)]
struct NodeSymptom {
    severity: Severity,
    topic: Topic,
    kind: Kind,
    /// The name of the node's condition that has reported it, and what that knows of it.
    condition: Option<String>,
    fault: Option<FaultKind>,
    cause: String,
    fix: String,
}

fn failure(topic: Topic, cause: impl Into<String>, fix: impl Into<String>) -> NodeSymptom {
    NodeSymptom {
        severity: Severity::Failure,
        topic,
        kind: Kind::Other,
        condition: None,
        fault: None,
        cause: cause.into(),
        fix: fix.into(),
    }
}

fn warning(topic: Topic, cause: impl Into<String>, fix: impl Into<String>) -> NodeSymptom {
    failure(topic, cause, fix).failure_if(false)
}

impl NodeSymptom {
    fn of(self, kind: Kind) -> Self {
        Self { kind, ..self }
    }

    fn is_of_condition(&self, name: &str) -> bool {
        self.condition.as_deref() == Some(name)
    }

    fn failure_if(self, is_failure: bool) -> Self {
        Self { severity: if is_failure { Severity::Failure } else { Severity::Warning }, ..self }
    }
}

#[derive(Default)]
pub struct DoctorInput<'a> {
    /// The first is the host that runs `doctor`, and the preflight is its own.
    pub nodes: &'a [ExaminedNode],
    pub preflight: &'a [Finding],
    pub is_node: bool,
    /// Empty if no controller answered.
    pub etcd: &'a [EtcdMemberInfo],
    /// Absent on a host that is no controller.
    pub objects: Option<&'a Result<ClusterObjects, String>>,
}

impl DoctorInput<'_> {
    fn examined(&self) -> impl Iterator<Item = (&ExaminedNode, &Examination)> {
        self.nodes.iter().filter_map(|node| Some((node, node.examination.as_ref().ok()?)))
    }

    /// A node's status can be a few seconds behind the objects.
    fn dns_policies(&self) -> DnsPolicies {
        if let Some(Ok(objects)) = self.objects {
            return objects.dns_policies.clone();
        }
        let mut reported = self.examined().filter_map(|(_, found)| Some(&found.status.as_ref()?.dns_policies));
        reported.find(|policies| !policies.is_empty()).cloned().unwrap_or_default()
    }
}

/// Failures first.
pub fn judge(input: &DoctorInput) -> Vec<Symptom> {
    let Some(own) = input.nodes.first() else { return Vec::new() };
    let mut of_own: Vec<_> = input.preflight.iter().map(of_preflight).collect();
    of_own.extend(paths::isolation(input));
    of_own.extend(services::quorum(input));
    of_own.extend(services::addons(input));
    of_own.extend(dns::cut_off(&input.dns_policies()));
    let mut all: Vec<Located> = Vec::new();
    match input.objects {
        Some(Ok(objects)) => {
            of_own.extend(cluster::judge(objects));
            all.extend(cluster::pods_on_dead_nodes(objects));
        }
        Some(Err(why)) => of_own.push(unmeasured(&format!("the cluster's objects are not examined: {why}"))),
        None => {}
    }
    all.extend(of_own.into_iter().map(|symptom| (own.name.clone(), symptom)));
    all.extend(machine::clocks(input));
    for node in input.nodes {
        all.extend(symptoms_of(node, input).into_iter().map(|symptom| (node.name.clone(), symptom)));
    }
    causes::fold(all)
}

fn of_preflight(Finding { fatal, message, fix }: &Finding) -> NodeSymptom {
    let kind = match fatal {
        false if message == NO_POD_RESOLVER => Kind::Resolver,
        false if fix.starts_with(machine::FREE_SPACE) => Kind::LowSpace,
        _ => Kind::Preflight,
    };
    failure(Topic::Host, message, fix).failure_if(*fatal).of(kind)
}

fn unmeasured(why: &str) -> NodeSymptom {
    warning(Topic::Host, why, "run `evenkeel doctor` again once that works").of(Kind::Background)
}

fn symptoms_of(node: &ExaminedNode, input: &DoctorInput) -> Vec<NodeSymptom> {
    let name = &node.name;
    let found = match &node.examination {
        Ok(found) => found,
        Err(why) => return vec![paths::no_answer(name, why, input)],
    };
    let now = found.clock_ms / 1000;
    let mut symptoms = Vec::from_iter(found.disks.iter().flat_map(machine::disk));
    let to_others = found.paths.iter().filter(|path| path.to != *name);
    symptoms.extend(to_others.flat_map(|path| paths::judge(name, path, input)));
    symptoms.extend(dns::judge(found, &input.dns_policies()));
    symptoms.extend(found.dates.certificates.iter().filter_map(|certificate| services::expiry(certificate, now)));
    symptoms.extend(services::backups(name, found, now));
    symptoms.extend(found.gaps.iter().map(|gap| unmeasured(gap)));
    match &found.status {
        Some(status) => symptoms.extend(status::judge(name, status)),
        None if input.is_node => {
            let fix = "`evenkeel logs agent` may say why, and `evenkeel up` starts it";
            symptoms
                .push(failure(Topic::Agent, "the agent does not run, so nothing is repaired", fix).of(Kind::NoAgent));
        }
        None => {}
    }
    symptoms
}

/// The first few, and how many more there are.
fn listed(names: &[String]) -> String {
    const SHOWN: usize = 4;
    match names.split_at_checked(SHOWN) {
        Some((shown, rest)) if !rest.is_empty() => format!("{} and {} more", shown.join(", "), rest.len()),
        _ => names.join(", "),
    }
}
