//! `doctor`: turns the nodes' measurements into causes and fixes.

mod dns;
mod machine;
mod paths;
mod services;
#[cfg(test)]
mod tests;

use evenkeel_api::{diagnosis::printable, inspection::Examination, node_api::EtcdMemberInfo};
use serde::Serialize;

pub use self::{
    dns::{loop_in, named_resolvers},
    paths::{endpoints, peers_of},
};
use crate::host::checks::Finding;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Symptom {
    pub severity: Severity,
    pub topic: Topic,
    pub node: String,
    pub cause: String,
    pub fix: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    Failure,
    Warning,
}

/// Sorted so that a topic comes before those whose symptoms it can cause.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Topic {
    Host,
    Disk,
    Clock,
    Port,
    Mtu,
    Agent,
    Quorum,
    Certificate,
    Dns,
    Component,
    Addon,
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

/// A [`Symptom`] without its node.
struct NodeSymptom(Severity, Topic, String, String);

fn failure(topic: Topic, cause: impl Into<String>, fix: impl Into<String>) -> NodeSymptom {
    NodeSymptom(Severity::Failure, topic, cause.into(), fix.into())
}

fn warning(topic: Topic, cause: impl Into<String>, fix: impl Into<String>) -> NodeSymptom {
    NodeSymptom(Severity::Warning, topic, cause.into(), fix.into())
}

pub struct DoctorInput<'a> {
    /// The first is the host that runs `doctor`, and the preflight is its own.
    pub nodes: &'a [ExaminedNode],
    pub preflight: &'a [Finding],
    pub is_node: bool,
    /// Empty if no controller answered.
    pub etcd: &'a [EtcdMemberInfo],
}

/// Failures first.
pub fn judge(input: &DoctorInput) -> Vec<Symptom> {
    let Some(own) = input.nodes.first() else { return Vec::new() };
    let mut symptoms = Vec::new();
    let mut add = |node: &ExaminedNode, NodeSymptom(severity, topic, cause, fix): NodeSymptom| {
        symptoms.push(Symptom {
            severity,
            topic,
            node: node.name.clone(),
            cause: printable(&cause),
            fix: printable(&fix),
        });
    };
    for Finding { fatal, message, fix } in input.preflight {
        add(own, if *fatal { failure(Topic::Host, message, fix) } else { warning(Topic::Host, message, fix) });
    }
    if let Some(sign) = services::quorum(input) {
        add(own, sign);
    }
    for node in input.nodes {
        for sign in signs_of(node, input, &own.name) {
            add(node, sign);
        }
    }
    symptoms.sort();
    symptoms.dedup();
    symptoms
}

fn signs_of(node: &ExaminedNode, input: &DoctorInput, own_name: &str) -> Vec<NodeSymptom> {
    let name = &node.name;
    let found = match &node.examination {
        Ok(found) => found,
        Err(why) => {
            let fix = format!("run `evenkeel doctor` on {name}; if it is gone, `evenkeel node remove {name}`");
            return vec![failure(Topic::Agent, why, fix)];
        }
    };
    let now = found.clock_ms / 1000;
    let mut signs = Vec::from_iter(found.disks.iter().flat_map(machine::disk));
    signs.extend(machine::clock(found.clock_ms.saturating_sub(node.answered_ms), own_name));
    signs.extend(found.paths.iter().filter(|path| path.to != *name).flat_map(|path| paths::judge(name, path, input)));
    signs.extend(dns::judge(found));
    signs.extend(found.dates.certificates.iter().filter_map(|certificate| services::expiry(certificate, now)));
    signs.extend(services::backups(name, found, now));
    signs
        .extend(found.gaps.iter().map(|gap| warning(Topic::Host, gap, "repair that, and run `evenkeel doctor` again")));
    match &found.status {
        Some(status) => signs.extend(services::node(name, status)),
        None if input.is_node => signs.push(failure(
            Topic::Agent,
            "the agent does not run, so nothing is repaired",
            "`evenkeel logs agent` may say why, and `evenkeel up` starts it",
        )),
        None => {}
    }
    signs
}
