//! Auxiliary members, repair and datastores. Ports that collide are found by rendering, which knows them all.

use std::{net::IpAddr, ops::RangeInclusive, time::Duration};

use ipnet::IpNet;

use super::{components, network};
use crate::{Datastore, DatastoreName, Etcd, EtcdRepair, IpFamily, Span, nth_address, report::Report};

/// With the two auxiliaries, seven controllers already make nine voters.
const PERMANENT_MEMBERS: RangeInclusive<u8> = 2..=7;
const CHECK_INTERVALS: RangeInclusive<Duration> = Duration::from_millis(100)..=Duration::from_hours(1);

/// `services` are the Service ranges, if they are valid.
pub fn check(etcd: &Etcd, services: &[IpNet], report: &mut Report) {
    if let Some(until) = etcd.auxiliaries_until {
        auxiliaries(until, report);
    }
    repair(&etcd.repair, report);
    network::source_ranges(&etcd.allowed_source_ranges, "etcd.allowedSourceRanges", report);
    for (name, datastore) in &etcd.datastores {
        let at = name.path();
        for (key, port) in [("clientPort", datastore.client_port), ("peerPort", datastore.peer_port)] {
            if port == 0 {
                report.refuse(&format!("{at}.{key}"), "0 is not a port", "choose one from 1 to 65535");
            }
        }
        if datastore.client_port == datastore.peer_port {
            report.refuse(&format!("{at}.peerPort"), "it is the client port too", "give each its own");
        }
        components::args(&datastore.overrides(), &at, report);
        components::env(&datastore.overrides(), &at, report);
        events(etcd, *name, datastore, report);
        if let Some(service) = datastore.service {
            service_address(etcd, *name, service.address, services, report);
        }
    }
}

fn auxiliaries(until: u8, report: &mut Report) {
    let path = "etcd.auxiliariesUntil";
    if !PERMANENT_MEMBERS.contains(&until) {
        let (min, max) = PERMANENT_MEMBERS.into_inner();
        let hint = format!("give the number of controllers to come, from {min} to {max}, or remove the key");
        report.refuse(path, format!("auxiliary members cannot retire at {until}"), hint);
    } else if until == 2 {
        report.warn(path, "two controllers alone survive the loss of neither", "3 is the least that does");
    }
}

fn repair(repair: &EtcdRepair, report: &mut Report) {
    if !CHECK_INTERVALS.contains(&repair.check_every.0) {
        let (min, max) = CHECK_INTERVALS.into_inner();
        report.refuse(
            "etcd.repair.checkEvery",
            format!("a member cannot be checked every {}", humantime::format_duration(repair.check_every.0)),
            format!("give {} to {}", humantime::format_duration(min), Span(max)),
        );
    }
    if repair.failed_checks == 0 {
        let hint = "give at least 1; `rebuild: false` turns rebuilding off";
        report.refuse("etcd.repair.failedChecks", "a member must fail a check before it counts as broken", hint);
    }
    if repair.keep_set_aside == 0 {
        report.refuse("etcd.repair.keepSetAside", "the newest copy is always kept", "give at least 1");
    }
}

fn events(etcd: &Etcd, name: DatastoreName, datastore: &Datastore, report: &mut Report) {
    let Some(first) = etcd.events_datastore() else { return };
    if !datastore.kubernetes_events {
        return;
    }
    let at = name.path();
    if first != name {
        let message = format!("the datastore `{first}` holds the events too");
        report.refuse(&format!("{at}.kubernetesEvents"), message, "keep one of the two");
    } else if datastore.service.is_some() {
        let message = "the Secret would let its readers change Kubernetes' events past every check";
        report.refuse(&format!("{at}.service"), message, "give the events a datastore of their own");
    }
}

fn service_address(etcd: &Etcd, name: DatastoreName, address: IpAddr, services: &[IpNet], report: &mut Report) {
    let Some(&first) = services.first() else { return };
    if report.has_refused("network.serviceCIDRs") {
        return;
    }
    let nth = |number| nth_address(first, number);
    // The members listen in the primary family alone.
    let ranges: Vec<_> =
        services.iter().filter(|range| IpFamily::of_range(**range) == IpFamily::of_range(first)).collect();
    let is_in_range = ranges.iter().any(|range| range.network() < address && address < range.broadcast());
    let mut earlier = etcd.datastores.range(..name);
    let duplicate = earlier.find(|(_, other)| other.service.is_some_and(|service| service.address == address));
    let why = match duplicate {
        _ if !is_in_range => {
            let ranges: Vec<_> = ranges.iter().map(ToString::to_string).collect();
            format!("is not an address for a Service in {}", ranges.join(" or "))
        }
        _ if address == nth(1) => "belongs to the `kubernetes` Service".into(),
        _ if address == nth(10) => "belongs to cluster DNS".into(),
        Some((other, _)) => format!("belongs to the datastore `{other}`"),
        None => return,
    };
    let hint = format!("choose a free one near the start of the range, such as {}", nth(11));
    report.refuse(&format!("{}.service.address", name.path()), format!("{address} {why}"), hint);
}
