//! The rules that a config of the right shape must also keep.

mod addons;
mod components;
mod etcd;
mod host;
pub mod names;
mod network;
mod nodes;
mod paths;
mod snapshots;
mod sources;
mod static_pods;

use std::{net::IpAddr, ops::RangeInclusive, time::Duration};

use crate::{Cluster, Config, Span, report::Report};

/// The minor versions of Kubernetes 1 that flags and config files are rendered for.
const KUBERNETES_MINORS: RangeInclusive<u32> = 32..=37;
const LIFETIMES: RangeInclusive<Duration> = Duration::from_mins(1)..=Duration::from_hours(87_600);

pub fn config(config: &Config, has_cluster: bool, report: &mut Report) {
    let cluster = &config.cluster;
    if !names::is_label_value(&cluster.name) || cluster.name.is_empty() {
        report.refuse("name", names::is_not(&cluster.name, "a cluster name"), names::LABEL_RULE);
    }
    kubernetes(cluster, report);
    api_names(cluster, report);
    let ports =
        [("api.nodeAPIPort", Some(cluster.api.node_api_port)), ("agent.metricsPort", cluster.agent.metrics_port)];
    for (path, _) in ports.into_iter().filter(|(_, port)| *port == Some(0)) {
        report.refuse(path, "0 is not a port", "choose one from 1 to 65535");
    }
    lifetime(cluster.certificates.lifetime, report);
    cluster.keys.check(report);
    let ranges = network::check(&cluster.network, report);
    components::check(config, report);
    etcd::check(&cluster.etcd, ranges.services, report);
    sources::assets(&cluster.assets, report);
    sources::registries(&cluster.registries, report);
    snapshots::check(config, report);
    // Checking the add-ons unpacks each of them.
    if fits_in_etcd(config, report) {
        addons::check(cluster, report);
    }
    host::check(config, report);
    static_pods::check(config, report);
    // A file of Node documents alone is for a cluster of any family.
    let has_families = has_cluster && !ranges.pods.is_empty();
    nodes::check(&config.nodes, &ranges, has_families.then_some(&cluster.network), report);
}

fn fits_in_etcd(config: &Config, report: &mut Report) -> bool {
    const MAX_BYTES: usize = crate::stored::LARGEST_CONFIG;
    let size = serde_json::to_vec(config).map_or(0, |stored| stored.len());
    if size > MAX_BYTES {
        let message =
            format!("with the files that it names, the config takes {} KiB, and {} fit", size >> 10, MAX_BYTES >> 10);
        report.refuse("", message, "inline `manifests` count, and those under `manifestsFrom` do not");
    }
    size <= MAX_BYTES
}

fn kubernetes(cluster: &Cluster, report: &mut Report) {
    let Some(version) = cluster.kubernetes.version else { return };
    let known =
        format!("this version of evenkeel knows 1.{} to 1.{}", KUBERNETES_MINORS.start(), KUBERNETES_MINORS.end());
    if version.major != 1 || version.minor < *KUBERNETES_MINORS.start() {
        report.refuse("kubernetes.version", format!("Kubernetes {version} is not supported"), known);
    } else if version.minor > *KUBERNETES_MINORS.end() {
        report.warn("kubernetes.version", format!("Kubernetes {version} is untested"), known);
    }
}

fn api_names(cluster: &Cluster, report: &mut Report) {
    for (index, name) in cluster.api.extra_names.iter().enumerate() {
        let dns_name = name.strip_prefix("*.").unwrap_or(name).to_ascii_lowercase();
        if name.parse::<IpAddr>().is_err() && !names::is_host_name(&dns_name) {
            report.refuse(
                &format!("api.extraNames.{index}"),
                names::is_not(name, "a DNS name or an address"),
                "write it with no scheme or port, as in k8s.example.com or 192.0.2.10",
            );
        }
    }
}

fn lifetime(lifetime: Span, report: &mut Report) {
    let path = "certificates.lifetime";
    if !LIFETIMES.contains(&lifetime.0) || lifetime.0.subsec_nanos() != 0 {
        let hint = format!("give whole seconds, from {} to {}", Span(*LIFETIMES.start()), Span(*LIFETIMES.end()));
        report.refuse(path, format!("a certificate cannot last {}", humantime::format_duration(lifetime.0)), hint);
    } else if lifetime.0 < Duration::from_hours(24) {
        report.warn(path, format!("certificates last only {lifetime}"), "an exported kubeconfig expires as soon");
    }
}
