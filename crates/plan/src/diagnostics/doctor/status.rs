//! Findings about a node's components and conditions.

use std::collections::BTreeSet;

use evenkeel_api::{
    diagnosis::Diagnosis,
    status::{ComponentState, ComponentStatus, ConditionStatus, FaultKind, StageState, Status},
};

use super::{Kind, NodeSymptom, Topic, failure, warning};
use crate::{
    components::supervise::{Wait, needs},
    network::probe,
    node::conditions::{COMPONENTS, DISKS, PODS, PRESSURE, ROUTING},
};

/// The conditions whose work needs nothing outside the node.
const LOCAL_CONDITIONS: [&str; 7] =
    ["files", "images", "network", ROUTING, "firewall", "image-archives", "housekeeping"];

pub fn has_failing_disk(status: &Status) -> bool {
    status.failure_of(DISKS).is_some()
}

pub(super) fn judge(name: &str, status: &Status) -> Vec<NodeSymptom> {
    let unhealthy: Vec<_> = status.components.iter().filter(|component| !component.healthy).collect();
    let mut symptoms = Vec::from_iter(stopped(name, &unhealthy));
    symptoms.extend(unhealthy.iter().filter_map(|component| of_component(name, component)));
    for member in &status.etcd {
        let Some(Diagnosis { message, hint, .. }) = &member.advice else { continue };
        let fix = hint.clone().unwrap_or_else(|| see_log(name, member.name));
        symptoms.push(failure(Topic::Quorum, format!("{}: {message}", member.name), fix).of(Kind::EtcdAdvice));
    }
    // Each component has given its own reason, and the add-ons are the cluster's.
    let failing = status.conditions.iter().filter(|condition| condition.state.is_failing());
    let failing: Vec<_> = failing.filter(|found| found.name != COMPONENTS && !is_of_addon(found, status)).collect();
    let is_explained = !symptoms.is_empty() || failing.iter().any(|condition| condition.stage.is_some());
    symptoms.extend(failing.iter().map(|condition| of_condition(name, condition)));
    // These pods are held up by something of their own, so the node is healthy.
    for why in status.warnings.iter().filter(|why| why.starts_with("the pod ")) {
        let fix = if why.contains("finalizer") {
            "start the controller that has set the finalizer; if it is gone for good, remove the finalizer from the pod"
        } else {
            "`evenkeel kubectl describe pod` has more"
        };
        symptoms.push(warning(Topic::Pod, why, fix).of(Kind::StuckPod));
    }
    if status.awaits_cni {
        let fix = "install one, or set network.provider to vxlan";
        symptoms.push(failure(Topic::Addon, "it awaits a CNI", fix).of(Kind::AwaitsCni));
    } else if !status.healthy && !is_explained {
        symptoms.extend(unfinished_stage(name, status));
    }
    symptoms
}

fn see_log(node: &str, of: impl std::fmt::Display) -> String {
    format!("`evenkeel logs {of} --node {node}` has more")
}

fn is_of_addon(condition: &ConditionStatus, status: &Status) -> bool {
    condition.name.strip_prefix("addon/").is_some_and(|addon| status.addons.contains_key(addon))
}

/// One finding for all, because one command starts them.
fn stopped(name: &str, unhealthy: &[&ComponentStatus]) -> Option<NodeSymptom> {
    let stopped: Vec<_> = unhealthy.iter().filter(|component| component.state == ComponentState::Stopped).collect();
    let why = stopped.first()?.reason.as_deref().unwrap_or("no reason is known");
    let components: BTreeSet<_> = stopped.iter().map(|component| component.name).collect();
    let names = Vec::from_iter(components.iter().map(ToString::to_string)).join(", ");
    let verb = if components.len() == 1 { "is" } else { "are" };
    let fix = if why == Wait::Held.to_string() {
        format!("run `evenkeel start` on {name}")
    } else if why == Wait::Maintenance.to_string() {
        format!("run `evenkeel node maintenance off {name}` once the work on it is done")
    } else {
        format!("run `evenkeel doctor` on {name}")
    };
    Some(failure(Topic::Component, format!("{names} {verb} stopped: {why}"), fix).of(Kind::Stopped(components)))
}

fn of_component(name: &str, component: &ComponentStatus) -> Option<NodeSymptom> {
    let process = component.name;
    let why = component.reason.as_deref().unwrap_or("no reason is known");
    let broken = Kind::Component(needs(process).len(), process);
    let log = see_log(name, process);
    let (state, fix, kind) = match component.state {
        ComponentState::Stopped => return None,
        ComponentState::Backoff => ("keeps crashing".into(), format!("{log}; it is started again by itself"), broken),
        ComponentState::Unhealthy => ("is not healthy".into(), log, broken),
        ComponentState::Starting => ("is starting".into(), format!("wait for it; if that lasts, {log}"), broken),
        state => {
            let fix = format!("wait for it; if that lasts, {}", see_log(name, "agent"));
            (format!("is {state}"), fix, Kind::WaitingComponent)
        }
    };
    Some(failure(Topic::Component, format!("{process} {state}: {why}"), fix).of(kind))
}

fn of_condition(name: &str, condition: &ConditionStatus) -> NodeSymptom {
    let why = condition.reason.as_deref().unwrap_or("no reason is known");
    let mut symptom = match condition.name.as_str() {
        DISKS => failure(Topic::Disk, why, fix_for_disk(condition.kind)).of(Kind::FailingDisk),
        PRESSURE => {
            let fix = format!("free some of it; `evenkeel kubectl describe node {name}` shows the evictions");
            failure(Topic::Host, why, fix).of(Kind::Condition)
        }
        PODS => failure(Topic::Pod, why, see_log(name, "kubelet")).of(Kind::StuckPod),
        probe::CONDITION => failure(Topic::Network, why, probe::fix(condition.kind)).of(Kind::PodNetwork),
        other => {
            let kind = match condition.stage {
                _ if LOCAL_CONDITIONS.contains(&other) => Kind::LocalCondition,
                Some(_) => Kind::Condition,
                None => Kind::Background,
            };
            let fix = format!("{}; it is tried again by itself", see_log(name, "agent"));
            failure(Topic::Component, format!("the condition {other} is failing: {why}"), fix).of(kind)
        }
    };
    if let Some(hint) = &condition.hint {
        symptom.fix = hint.clone();
    }
    symptom.condition = Some(condition.name.clone());
    symptom.fault = condition.kind;
    symptom.failure_if(condition.stage.is_some())
}

fn fix_for_disk(kind: Option<FaultKind>) -> &'static str {
    match kind {
        Some(FaultKind::NoInodes) => {
            "delete some files there; `du --inodes -x DIRECTORY | sort -n` finds where they are"
        }
        Some(FaultKind::DiskFull) => "free some space there, or enlarge the disk",
        Some(FaultKind::NoExec) => {
            "`findmnt -T DIRECTORY` names the mount; run `mount -o remount,exec` on it, and change /etc/fstab"
        }
        Some(FaultKind::DiskHangs) => {
            "`dmesg` may show a device that hangs; `fsfreeze -u` thaws a file system that is frozen"
        }
        _ => "`dmesg` may say why; check the disk and its file system, and mount it writable again",
    }
}

/// Nothing has failed: some work is under way, the agent is stuck, or it is too old to report conditions.
fn unfinished_stage(name: &str, status: &Status) -> Option<NodeSymptom> {
    let stage = status.stages.iter().find(|stage| stage.state != StageState::Done)?;
    let why = stage.reason.as_deref().unwrap_or("it has not begun");
    let fix = format!("`evenkeel check` on {name} waits for it; if that lasts, {}", see_log(name, "agent"));
    let symptom = failure(Topic::Component, format!("the {} stage is {}: {why}", stage.name, stage.state), fix);
    let of_stage = status.conditions.iter().filter(|condition| condition.stage.as_ref() == Some(&stage.name));
    let condition = of_stage.min_by_key(|condition| condition.state).map(|worst| worst.name.clone());
    Some(NodeSymptom { condition, ..symptom.of(Kind::Condition) })
}
