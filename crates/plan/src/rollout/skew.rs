//! The versions that may follow each other, and run side by side.
//!
//! Each rule holds from some version on, so none refuses a release for being newer than this evenkeel.

use evenkeel_api::{
    assets::{AssetSet, Binary},
    diagnosis::Diagnosis,
    membership::Membership,
    rollout::Step,
};
use evenkeel_config::{Artifact, Version};

/// By etcd's upgrade guides: the oldest release of a minor version from which to go to the next.
const ETCD_BEFORE_NEXT_MINOR: [Version; 2] = [Version::new(3, 5, 32), Version::new(3, 6, 11)];
/// By Kubernetes' version skew policy: how many minor versions each may be behind the API server. kube-proxy is then
/// also within three of the kubelet.
const MAY_LAG: [(Binary, u32); 4] = [
    (Binary::KubeControllerManager, 1),
    (Binary::KubeScheduler, 1),
    (Binary::Kubelet, KUBELET_MAY_LAG),
    (Binary::KubeProxy, KUBELET_MAY_LAG),
];
const KUBELET_MAY_LAG: u32 = 3;
const KUBERNETES_1_35: Version = Version::new(1, 35, 0);
const KUBERNETES_1_36: Version = Version::new(1, 36, 0);
const CONTAINERD_2: Version = Version::new(2, 0, 0);

/// The kubelets that the nodes run now, by the nodes' names.
pub(super) fn kubelets(membership: &Membership) -> impl Iterator<Item = (&str, Version)> {
    let members = membership.members.values();
    members.filter_map(|member| Some((&*member.identity.name, member.rollout_progress.report.kubelet?)))
}

/// Why the cluster cannot go from `old` through each of `steps` to `new`.
pub fn refusal_on_the_way<'a>(
    old: &AssetSet,
    steps: &[Step],
    new: &AssetSet,
    mut kubelets: impl Iterator<Item = (&'a str, Version)>,
) -> Option<Diagnosis> {
    let mut from = old;
    for to in steps.iter().map(|step| &step.assets).chain([new]) {
        // The first step uses the kubelets up. They move with the later ones, and the rollout waits for one that does not.
        if from != to
            && let Some(refusal) = refusals(from, to, &mut kubelets).into_iter().next()
        {
            return Some(refusal);
        }
        from = to;
    }
    None
}

/// Why the cluster cannot go from `old` to `new`. `kubelets` are those that the nodes run now, by the nodes' names.
pub fn refusals<'a>(
    old: &AssetSet,
    new: &AssetSet,
    kubelets: impl Iterator<Item = (&'a str, Version)>,
) -> Vec<Diagnosis> {
    let both = |binary| old.version_of(binary).zip(new.version_of(binary));
    let mut found = Vec::from_iter(both(Binary::Etcd).and_then(|(from, to)| etcd_step(from, to)));
    let Some((from, api)) = both(Binary::KubeApiserver) else { return found };
    if let Some(refusal) = kubernetes_step(from, api) {
        found.push(refusal);
        return found;
    }
    found.extend(new_conflicts(Some(old), new));
    if !from.same_minor(api) {
        // The old binaries go on running until their own phases.
        let of_old: Vec<_> = too_far_from(api, old).filter(|refusal| !found.contains(refusal)).collect();
        found.extend(of_old);
    }
    found.extend(kubelets_left_behind(api, kubelets));
    found
}

/// The binaries of `new` that cannot run together. A pair that `old` runs already must not block every other change.
pub fn new_conflicts(old: Option<&AssetSet>, new: &AssetSet) -> Vec<Diagnosis> {
    let known = old.map(conflicts).unwrap_or_default();
    conflicts(new).into_iter().filter(|conflict| !known.contains(conflict)).collect()
}

fn conflicts(set: &AssetSet) -> Vec<Diagnosis> {
    let mut found = Vec::new();
    if let Some(api) = set.version_of(Binary::KubeApiserver) {
        found.extend(too_far_from(api, set));
        if let Some(kubectl) = set.version_of(Binary::Kubectl)
            && !lags_at_most(kubectl, api, 1)
            && !lags_at_most(api, kubectl, 1)
        {
            let refusal = Diagnosis::new(format!("kubectl {kubectl} cannot work with the API server {api}"));
            found.push(refusal.hint("it may be one minor version older or newer; correct assets.programs.kubectl"));
        }
    }
    found.extend(of_containerd(set));
    found
}

pub(super) fn of_containerd(set: &AssetSet) -> Option<Diagnosis> {
    let kubelet = set.version_of(Binary::Kubelet)?;
    let containerd = set.version_of(Binary::Containerd)?;
    if kubelet < KUBERNETES_1_36 || containerd >= CONTAINERD_2 {
        return None;
    }
    let refusal = Diagnosis::new(format!("Kubernetes {kubelet} needs containerd 2, and this is {containerd}"));
    Some(refusal.hint("set assets.programs.containerd.version to 2.3 or later, or use a source or bundle that has it"))
}

/// The binaries of `set` that cannot run with this API server.
pub(super) fn too_far_from(api: Version, set: &AssetSet) -> impl Iterator<Item = Diagnosis> {
    MAY_LAG.into_iter().filter_map(move |(binary, most)| {
        let version = set.version_of(binary).filter(|version| !lags_at_most(*version, api, most))?;
        let refusal = Diagnosis::new(format!("{} {version} cannot run with the API server {api}", binary.name()));
        Some(refusal.hint(format!("it may be up to {most} minor versions older, and never newer")))
    })
}

pub(super) fn kubelets_left_behind<'a>(
    api: Version,
    kubelets: impl Iterator<Item = (&'a str, Version)>,
) -> impl Iterator<Item = Diagnosis> {
    let behind = kubelets.filter(move |(_, version)| version.minor.saturating_add(KUBELET_MAY_LAG) < api.minor);
    behind.map(move |(node, version)| {
        Diagnosis::new(format!("{node} still runs the kubelet {version}, which is too old for the API server {api}"))
            .hint(format!("let it catch up first, or run `evenkeel node remove {node}`"))
    })
}

/// Whether upstream recommends this release for that Kubernetes: containerd and Helm in their own lists, and
/// kubeadm for etcd.
pub(super) fn is_recommended(artifact: Artifact, version: Version, kubernetes: Version) -> bool {
    match artifact {
        Artifact::Containerd if kubernetes >= KUBERNETES_1_36 => version >= Version::new(2, 2, 0),
        Artifact::Containerd if kubernetes >= KUBERNETES_1_35 => {
            version >= Version::new(2, 1, 5) || (Version::new(1, 7, 28)..CONTAINERD_2).contains(&version)
        }
        Artifact::Etcd if kubernetes >= KUBERNETES_1_35 => version >= Version::new(3, 5, 24),
        // Helm 3.18 knows Kubernetes up to 1.33, Helm 4.0 up to 1.34, and each later minor version one more.
        Artifact::Helm if version.major == 3 => version.minor.saturating_add(15) >= kubernetes.minor,
        Artifact::Helm if version < Version::new(4, 3, 0) && version.major == 4 => {
            version.minor + 34 >= kubernetes.minor
        }
        _ => true,
    }
}

fn lags_at_most(version: Version, api: Version, minors: u32) -> bool {
    version.major == api.major && api.minor.checked_sub(version.minor).is_some_and(|lag| lag <= minors)
}

fn skips_a_minor(from: Version, to: Version) -> bool {
    from < to && !lags_at_most(from, to, 1)
}

pub(super) fn going_back(name: &str, from: Version, to: Version) -> Option<Diagnosis> {
    if from <= to || from.same_minor(to) {
        return None;
    }
    Some(Diagnosis::new(format!("{name} cannot go back from {from} to {to}")).hint(format!(
        "stay with {}.{}; only `evenkeel etcd restore` of an earlier backup leads to an older minor version",
        from.major, from.minor
    )))
}

pub(super) fn kubernetes_step(from: Version, to: Version) -> Option<Diagnosis> {
    if !skips_a_minor(from, to) {
        return going_back("Kubernetes", from, to);
    }
    let refusal = Diagnosis::new(format!("Kubernetes cannot skip a minor version, as from {from} to {to}"));
    Some(refusal.hint("run `evenkeel upgrade` first, which goes through each in turn"))
}

/// The oldest release of this one's minor version from which etcd may go to the next.
pub(super) fn etcd_before_next_minor(version: Version) -> Version {
    let named = ETCD_BEFORE_NEXT_MINOR.into_iter().find(|oldest| oldest.same_minor(version));
    named.unwrap_or(Version { patch: 0, ..version })
}

fn etcd_step(from: Version, to: Version) -> Option<Diagnosis> {
    if to < from || from.same_minor(to) {
        return going_back("etcd", from, to);
    }
    if skips_a_minor(from, to) {
        let refusal = Diagnosis::new(format!("etcd cannot skip a minor version, as from {from} to {to}"));
        return Some(refusal.hint(format!("upgrade to {}.{} first", from.major, from.minor.saturating_add(1))));
    }
    let oldest = etcd_before_next_minor(from);
    if from >= oldest {
        return None;
    }
    let hint = format!("upgrade etcd to {oldest} or a later {}.{} first", oldest.major, oldest.minor);
    Some(Diagnosis::new(format!("etcd {from} is too old to go to {to}")).hint(hint))
}
