//! Findings about a node's components and conditions, etcd's quorum, certificates and backups.

use evenkeel_api::{
    diagnosis::Diagnosis,
    inspection::{CertificateInfo, Examination},
    status::{ComponentState, StageState, Status},
};

use super::{DoctorInput, NodeSymptom, Topic, failure, warning};
use crate::{addons, recovery::backups::timestamp};

pub(super) fn node(name: &str, status: &Status) -> Vec<NodeSymptom> {
    let log = |of: &dyn std::fmt::Display| format!("`evenkeel logs {of} --node {name}`");
    let mut signs = Vec::new();
    for component in status.components.iter().filter(|component| !component.healthy) {
        let process = component.name;
        let why = component.reason.as_deref().unwrap_or("no reason is known");
        let see_log = format!("remove the cause, and it is started again by itself; {} has more", log(&process));
        signs.push(match component.state {
            ComponentState::Stopped => failure(
                Topic::Component,
                format!("{process} is stopped: {why}"),
                format!("run `evenkeel start` on {name}"),
            ),
            ComponentState::Backoff => failure(Topic::Component, format!("{process} keeps crashing: {why}"), see_log),
            ComponentState::Unhealthy => failure(Topic::Component, format!("{process} is not healthy: {why}"), see_log),
            state => {
                failure(Topic::Component, format!("{process} is {state}: {why}"), "repair what it waits for, or wait")
            }
        });
    }
    for member in &status.etcd {
        let Some(Diagnosis { message, hint, .. }) = &member.advice else { continue };
        signs.push(failure(Topic::Quorum, format!("{}: {message}", member.name), hint.clone().unwrap_or_default()));
    }
    let unfinished = status.stages.iter().find(|stage| stage.state != StageState::Done);
    // A failed component explains its stage, and most of the conditions.
    if let Some(stage) = unfinished
        && signs.is_empty()
        && !status.healthy
    {
        let why = stage.reason.as_deref().unwrap_or("it has not begun");
        let fix = format!("{} has more", log(&"agent"));
        signs.push(failure(Topic::Component, format!("the {} stage is {}: {why}", stage.name, stage.state), &fix));
        for condition in status.conditions.iter().filter(|condition| condition.state.is_failing()) {
            if let Some(reason) = condition.reason.as_deref().filter(|reason| *reason != why) {
                signs.push(warning(Topic::Component, format!("{} is failing: {reason}", condition.name), &fix));
            }
        }
    }
    if status.awaits_cni {
        signs.push(failure(Topic::Addon, "it awaits a CNI", "install one, or set network.provider to vxlan"));
    }
    let correct = "correct it in the config, and run `evenkeel apply`";
    signs.extend(addons::unready(&status.addons).into_iter().map(|trouble| failure(Topic::Addon, trouble, correct)));
    signs
}

/// A member's own advice names the survivor to recover from, so it goes first where there is any.
pub(super) fn quorum(input: &DoctorInput) -> Option<NodeSymptom> {
    let voters: Vec<_> = input.etcd.iter().filter(|member| member.voter).collect();
    let unhealthy: Vec<_> = voters.iter().filter(|voter| !voter.healthy).map(|voter| voter.name.as_str()).collect();
    if unhealthy.is_empty() {
        return None;
    }
    Some(if 2 * unhealthy.len() < voters.len() {
        let cause = format!("etcd has a quorum, but without {}", unhealthy.join(", "));
        warning(Topic::Quorum, cause, "bring it back, or remove its node, before another voter fails")
    } else {
        failure(
            Topic::Quorum,
            format!("etcd has lost its quorum, which takes {} of its {} voters", voters.len() / 2 + 1, voters.len()),
            "bring the controllers back; if they are gone for good, run `evenkeel etcd recover` on a survivor",
        )
    })
}

pub(super) fn expiry(certificate: &CertificateInfo, now: i64) -> Option<NodeSymptom> {
    let CertificateInfo { name, expires_at, renews_at, warned_of_after, .. } = certificate;
    // A certificate is not warned of until half of the time for its renewal has passed.
    let (from, fix) = match renews_at {
        Some(renews_at) => (renews_at.midpoint(*expires_at), "check the clock, and run `evenkeel certs renew` there"),
        None => (
            warned_of_after.unwrap_or(*expires_at),
            "have its key certified again, and apply that under certificates.authorities",
        ),
    };
    match timestamp(*expires_at) {
        at if now > *expires_at => Some(failure(Topic::Certificate, format!("{name} has expired, at {at}"), fix)),
        at if now > from => Some(warning(Topic::Certificate, format!("{name} expires soon, at {at}"), fix)),
        _ => None,
    }
}

pub(super) fn backups(name: &str, examination: &Examination, now: i64) -> Option<NodeSymptom> {
    let backups = examination.dates.backups.filter(|backups| backups.are_stale(now))?;
    let cause = match backups.newest {
        Some(newest) => format!("its backups are stale: the newest is from {}", timestamp(newest)),
        None => "its backups are stale: it has made none".into(),
    };
    let fix = format!("`evenkeel status` on {name} says why; `evenkeel etcd snapshot save FILE` makes one now");
    Some(warning(Topic::Backup, cause, fix))
}
