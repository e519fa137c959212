//! The versions that may follow each other, and run side by side.

use evenkeel_api::{
    assets::{AssetSet, Binary},
    diagnosis::Diagnosis,
};
use evenkeel_config::Version;

/// etcd's upgrade guide names this as the oldest release from which to go to 3.6.
const ETCD_BEFORE_3_6: Version = Version::new(3, 5, 26);
/// By Kubernetes' version skew policy: how many minor versions each may be behind the API server.
const MAY_LAG: [(Binary, u32); 4] = [
    (Binary::KubeControllerManager, 1),
    (Binary::KubeScheduler, 1),
    (Binary::Kubelet, KUBELET_MAY_LAG),
    (Binary::KubeProxy, KUBELET_MAY_LAG),
];
const KUBELET_MAY_LAG: u32 = 3;

/// Why the cluster cannot go from `old` to `new`. `kubelets` are those that the nodes run now, by the nodes' names.
pub fn refusals<'a>(
    old: &AssetSet,
    new: &AssetSet,
    kubelets: impl Iterator<Item = (&'a str, Version)>,
) -> Vec<Diagnosis> {
    let both = |binary| old.version_of(binary).zip(new.version_of(binary));
    let mut found = Vec::from_iter(both(Binary::Etcd).and_then(|(from, to)| etcd_step(from, to)));
    let Some((from, api)) = both(Binary::KubeApiserver) else { return found };
    if let Some(refusal) = step("Kubernetes", from, api) {
        found.push(refusal);
        return found;
    }
    for (binary, most) in MAY_LAG {
        let Some((was, is)) = both(binary) else { continue };
        // The old one goes on running until its own phase.
        let outside = [is, was].into_iter().find(|version| !lags_at_most(*version, api, most));
        found.extend(outside.map(|version| {
            let name = binary.name();
            Diagnosis::new(format!("{name} {version} cannot run with the API server {api}"))
                .hint(format!("it may be up to {most} minor versions older, and never newer"))
        }));
    }
    let behind = kubelets.filter(|(_, version)| version.minor.saturating_add(KUBELET_MAY_LAG) < api.minor);
    found.extend(behind.map(|(node, version)| {
        Diagnosis::new(format!("{node} still runs the kubelet {version}, which is too old for the API server {api}"))
            .hint(format!("let it catch up first, or run `evenkeel node remove {node}`"))
    }));
    found
}

fn lags_at_most(version: Version, api: Version, minors: u32) -> bool {
    version.major == api.major && api.minor.checked_sub(version.minor).is_some_and(|lag| lag <= minors)
}

pub(super) fn step(name: &str, from: Version, to: Version) -> Option<Diagnosis> {
    if from.same_minor(to) || lags_at_most(from, to, 1) {
        None
    } else if to < from {
        Some(Diagnosis::new(format!("{name} cannot go back from {from} to {to}")).hint(format!(
            "stay with {}.{}; only `evenkeel etcd restore` of an earlier backup leads to an older minor version",
            from.major, from.minor
        )))
    } else {
        Some(Diagnosis::new(format!("{name} cannot skip a minor version, as from {from} to {to}")).hint(format!(
            "upgrade to {}.{} first",
            from.major,
            from.minor + 1
        )))
    }
}

fn etcd_step(from: Version, to: Version) -> Option<Diagnosis> {
    let refusal = step("etcd", from, to);
    if refusal.is_none() && from < ETCD_BEFORE_3_6 && to >= Version::new(3, 6, 0) {
        let hint = format!("upgrade etcd to {ETCD_BEFORE_3_6} or a later 3.5 first");
        return Some(Diagnosis::new(format!("etcd {from} is too old to go to {to}")).hint(hint));
    }
    refusal
}
