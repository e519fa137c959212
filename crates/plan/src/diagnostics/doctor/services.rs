//! Findings about etcd's quorum, the add-ons, certificates and backups.

use evenkeel_api::{
    addons::State,
    inspection::{CertificateInfo, Examination},
    status::Status,
};
use evenkeel_config::COREDNS;

use super::{DoctorInput, Kind, NodeSymptom, Topic, failure, warning};
use crate::{addons, recovery::backups::timestamp};

fn statuses<'a>(input: &'a DoctorInput) -> impl Iterator<Item = &'a Status> {
    input.examined().filter_map(|(_, found)| found.status.as_ref())
}

/// Every controller reports them, and they are the cluster's.
pub(super) fn addons(input: &DoctorInput) -> Vec<NodeSymptom> {
    let Some(best) = addons::best_view(statuses(input)) else { return Vec::new() };
    let mut symptoms = Vec::new();
    for (name, addon) in &best.addons {
        let log = format!("`evenkeel logs agent --node {}` has more", best.node.name);
        let of_addon = Kind::Addon { was_ready: addon.state == State::Down, is_dns: name == COREDNS };
        let (fix, kind) = match addon.state {
            State::Ready | State::Gone => continue,
            State::Failed => (format!("{log}; it is tried again by itself, and at once by `evenkeel up`"), of_addon),
            State::Retrying => (format!("{log}; it is tried again by itself"), of_addon),
            State::Down => ("`evenkeel kubectl get pods -A` shows its pods; it recovers with them".into(), of_addon),
            State::Working => (format!("wait for it; if that lasts, {log}"), of_addon),
            State::Waiting => ("it is installed once that is ready".into(), Kind::WaitingAddon),
        };
        let is_failure = !matches!(addon.state, State::Working | State::Waiting);
        symptoms.push(failure(Topic::Addon, addons::describe(name, addon), fix).failure_if(is_failure).of(kind));
    }
    symptoms
}

pub(super) fn quorum(input: &DoctorInput) -> Vec<NodeSymptom> {
    let voters: Vec<_> = input.etcd.iter().filter(|member| member.voter).collect();
    let unhealthy: Vec<_> = voters.iter().filter(|voter| !voter.healthy).map(|voter| &voter.name).collect();
    if unhealthy.is_empty() || 2 * unhealthy.len() < voters.len() {
        let fix = "bring it back, or remove its node, before another voter fails";
        let without = |name: &String| {
            warning(Topic::Quorum, format!("etcd has a quorum, but without {name}"), fix).of(Kind::Voter(name.clone()))
        };
        return unhealthy.into_iter().map(without).collect();
    }
    // With all voters on this host there is no survivor to recover from, and its own fault is the cause.
    let is_sole_host = !input.nodes.iter().skip(1).any(|node| voters.iter().any(|voter| voter.name == node.name));
    let mut components = statuses(input).take(1).flat_map(|status| &status.components);
    if is_sole_host && components.any(|component| component.name.is_etcd() && !component.healthy) {
        return Vec::new();
    }
    // A member's own advice names the survivor to recover from.
    let members = statuses(input).flat_map(|status| &status.etcd);
    let advice =
        members.filter_map(|member| member.advice.as_ref()?.hint.as_deref()).find(|hint| hint.contains("etcd recover"));
    let fix = advice
        .unwrap_or("bring the controllers back; if they are gone for good, run `evenkeel etcd recover` on a survivor");
    let cause =
        format!("etcd has lost its quorum, which takes {} of its {} voters", voters.len() / 2 + 1, voters.len());
    vec![failure(Topic::Quorum, cause, fix).of(Kind::LostQuorum)]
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
        at if now > *expires_at => {
            Some(failure(Topic::Certificate, format!("{name} has expired, at {at}"), fix).of(Kind::Certificate))
        }
        at if now > from => {
            Some(warning(Topic::Certificate, format!("{name} expires soon, at {at}"), fix).of(Kind::Certificate))
        }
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
    Some(warning(Topic::Backup, cause, fix).of(Kind::StaleBackups))
}
