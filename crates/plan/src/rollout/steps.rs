//! The steps of an upgrade that upstream does not allow in one.
//!
//! Kubernetes, etcd and containerd each have releases to go through. They do that side by side, one release in each
//! step. All other binaries and the config change in the last step, which is the rollout's target.

use std::{collections::VecDeque, fmt};

use evenkeel_api::{
    assets::{self, AssetRequest, AssetSet, Binary, Source},
    diagnosis::Diagnosis,
    record::generations::KEPT_GENERATIONS,
    rollout::{RolloutPhase, Step},
};
use evenkeel_config::{Artifact, Download, Version, VersionSpec};

use super::skew;

const KUBERNETES: [Artifact; 6] = [
    Artifact::KubeApiserver,
    Artifact::KubeControllerManager,
    Artifact::KubeScheduler,
    Artifact::Kubelet,
    Artifact::KubeProxy,
    Artifact::Kubectl,
];
/// containerd supports going from one of these long-term releases to the next, besides one minor version at a time.
const CONTAINERD_LTS: [Version; 2] = [Version::new(1, 7, 0), Version::new(2, 3, 0)];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Project {
    Kubernetes,
    Etcd,
    Containerd,
}

impl Project {
    fn version_in(self, set: &AssetSet) -> Option<Version> {
        set.version_of(match self {
            Self::Kubernetes => Binary::KubeApiserver,
            Self::Etcd => Binary::Etcd,
            Self::Containerd => Binary::Containerd,
        })
    }

    /// The downloads that move with it, its own first.
    fn artifacts(self) -> &'static [Artifact] {
        match self {
            Self::Kubernetes => &KUBERNETES,
            Self::Etcd => &[Artifact::Etcd],
            Self::Containerd => &[Artifact::Containerd, Artifact::Runc],
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::Kubernetes => "Kubernetes",
            Self::Etcd => "etcd",
            Self::Containerd => "containerd",
        }
    }
}

/// A release to go through: `oldest`, or a later patch of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Intermediate {
    pub project: Project,
    oldest: Version,
}

impl Intermediate {
    pub fn is_in(self, set: &AssetSet) -> bool {
        self.project.version_in(set).is_some_and(|version| version.same_minor(self.oldest) && version >= self.oldest)
    }

    /// The request that gets it from the source of `target`. Absent: that source has no choice of versions.
    pub fn request(self, target: &AssetRequest) -> Option<AssetRequest> {
        let artifact = *self.project.artifacts().first()?;
        let own = target.binaries.get(&artifact);
        let minor = VersionSpec::minor_of(self.oldest);
        let mut request = AssetRequest { extras: Vec::new(), ..target.clone() };
        // No step takes crictl, so a mirror need not have one for it.
        request.kept.remove(&Artifact::Crictl);
        match (self.project, &target.source, own) {
            (Project::Kubernetes, Source::Upstream | Source::Packages, None) => request.kubernetes = Some(minor),
            (Project::Kubernetes, ..) => return None,
            (_, Source::Upstream, None)
            | (_, Source::Upstream | Source::Packages, Some(Download { url: None, version: Some(_), .. })) => {
                request.binaries.insert(artifact, Download { version: Some(minor), ..Download::default() });
                request.kept.remove(&artifact);
            }
            _ => return None,
        }
        Some(request)
    }

    /// How the operator can supply it. `kubernetes` is the target's.
    fn remedy(self, source: &Source, kubernetes: Version) -> String {
        let minor = VersionSpec::minor_of(self.oldest);
        let name = self.project.name();
        // In a cluster's config, a minor version is satisfied by the patch that runs.
        let version = if self.oldest.patch == 0 { minor } else { self.oldest.into() };
        let config = format!("assets: {{programs: {{{name}: {{version: {version}}}}}}}");
        match (self.project, source) {
            (Project::Kubernetes, Source::Bundle { .. }) => {
                format!("evenkeel assets bundle --kubernetes {minor} --output kubernetes-{minor}.bundle")
            }
            (_, Source::Bundle { .. }) => format!(
                "echo '{config}' | evenkeel assets bundle -c - --kubernetes {kubernetes} --output {name}-{minor}.bundle"
            ),
            (Project::Kubernetes, _) => "first apply a config whose assets.programs have that version".into(),
            _ => format!("first apply a config with `{config}`"),
        }
    }
}

impl fmt::Display for Intermediate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let minor = VersionSpec::minor_of(self.oldest);
        match self.oldest.patch {
            0 => write!(f, "{} {minor}", self.project.name()),
            _ => write!(f, "{} {} or a later {minor}", self.project.name(), self.oldest),
        }
    }
}

/// Lets the source choose etcd, containerd and Helm anew where a new minor version of Kubernetes wants newer ones.
pub fn drop_outdated_releases(request: &mut AssetRequest, running: &AssetSet) {
    let Some(kubernetes) = request.kubernetes.map(VersionSpec::lowest) else { return };
    if kubernetes.same_minor(running.kubernetes) {
        return;
    }
    let kept = request.kept.clone();
    request.kept.retain(|artifact, _| {
        // runc moves with containerd.
        let judged = if *artifact == Artifact::Runc { Artifact::Containerd } else { *artifact };
        let is_outdated =
            kept.get(&judged).is_some_and(|release| !skew::is_recommended(judged, release.version, kubernetes));
        !is_outdated || request.binaries.contains_key(artifact) || request.binaries.contains_key(&judged)
    });
}

/// The releases that lie on the way, each project's in their order.
pub fn intermediates(from: &AssetSet, to: &AssetSet) -> Vec<Intermediate> {
    let mut all = Vec::new();
    for project in [Project::Kubernetes, Project::Etcd, Project::Containerd] {
        let Some((old, new)) = project.version_in(from).zip(project.version_in(to)) else { continue };
        if new <= old || old.same_minor(new) {
            continue;
        }
        let releases = match project {
            Project::Kubernetes => kubernetes_between(from, old, new),
            Project::Etcd => etcd_between(old, new),
            Project::Containerd => containerd_between(old, new),
        };
        all.extend(releases.into_iter().map(|oldest| Intermediate { project, oldest }));
    }
    all
}

fn next_minor(version: Version) -> Version {
    Version::new(version.major, version.minor.saturating_add(1), 0)
}

/// The first release of each minor version between the two. A rollout could not hold more than are given.
fn minors_between(old: Version, new: Version) -> Vec<Version> {
    if old.major != new.major {
        return Vec::new();
    }
    let minors = (next_minor(old).minor..new.minor).take(KEPT_GENERATIONS);
    minors.map(|minor| Version::new(old.major, minor, 0)).collect()
}

fn kubernetes_between(from: &AssetSet, old: Version, new: Version) -> Vec<Version> {
    let mut releases = minors_between(old, new);
    // An earlier upgrade has ended after the API servers, and the other components must catch up first.
    if skew::too_far_from(next_minor(old), from).next().is_some() {
        releases.insert(0, Version { patch: 0, ..old });
    }
    releases
}

fn etcd_between(old: Version, new: Version) -> Vec<Version> {
    let mut releases: Vec<_> = minors_between(old, new).into_iter().map(skew::etcd_before_next_minor).collect();
    if old < skew::etcd_before_next_minor(old) {
        releases.insert(0, skew::etcd_before_next_minor(old));
    }
    releases
}

fn containerd_between(old: Version, new: Version) -> Vec<Version> {
    let [older_lts, newer_lts] = CONTAINERD_LTS;
    let (mut releases, first_of_2) = match (old.major, new.major) {
        (1, 2) if new >= newer_lts => (minors_between(old, next_minor(older_lts)), newer_lts),
        (1, 2) => (Vec::new(), Version::new(2, 0, 0)),
        _ => return minors_between(old, new),
    };
    if !first_of_2.same_minor(new) {
        releases.push(first_of_2);
        releases.extend(minors_between(first_of_2, new));
    }
    releases
}

/// The steps from `from` to `to`, with binaries from `supplies`. Each of the two sets comes with its source.
pub fn arrange(
    (from_source, from): (&Source, &AssetSet),
    (to_source, to): (&Source, &AssetSet),
    supplies: &[Step],
) -> Result<Vec<Step>, Diagnosis> {
    let [mut kubernetes, mut etcd, mut containerd]: [VecDeque<&Step>; 3] = Default::default();
    let mut missing = Vec::new();
    for release in intermediates(from, to) {
        let offers = supplies.iter().filter(|supply| release.is_in(&supply.assets));
        match (release.project, offers.max_by_key(|supply| release.project.version_in(&supply.assets))) {
            (Project::Kubernetes, Some(supply)) => kubernetes.push_back(supply),
            (Project::Etcd, Some(supply)) => etcd.push_back(supply),
            (Project::Containerd, Some(supply)) => containerd.push_back(supply),
            // A distribution has only one containerd, and going back is possible. The plan warns of the jump.
            (Project::Containerd, None) => {}
            (_, None) => missing.push(release),
        }
    }
    if !missing.is_empty() {
        return Err(refuse_missing(&missing, to_source, to.kubernetes));
    }

    let take = |set: &mut AssetSet, project: Project, supply: &AssetSet| {
        for artifact in project.artifacts() {
            // What is the same at both ends may be the operator's own build, and stays.
            if binaries_of(*artifact).any(|binary| from.binaries.get(&binary) != to.binaries.get(&binary)) {
                replace(set, *artifact, supply);
            }
        }
    };
    let mut steps = Vec::new();
    let assets = from.clone().with_agent(to.binaries.get(&Binary::Evenkeel));
    let mut step = Step { source: from_source.clone(), assets };
    while !kubernetes.is_empty() || !etcd.is_empty() || !containerd.is_empty() {
        let next_containerd = containerd.pop_front();
        for (project, supply) in [(Project::Etcd, etcd.pop_front()), (Project::Containerd, next_containerd)] {
            match supply {
                Some(supply) => take(&mut step.assets, project, &supply.assets),
                // The next Kubernetes may need it.
                None if !kubernetes.is_empty() => take(&mut step.assets, project, to),
                None => {}
            }
        }
        if let Some(supply) = kubernetes.front() {
            let mut assets = AssetSet { kubernetes: supply.assets.kubernetes, ..step.assets.clone() };
            take(&mut assets, Project::Kubernetes, &supply.assets);
            let waits_for_containerd = next_containerd.is_some() && skew::of_containerd(&assets).is_some();
            if !waits_for_containerd {
                step = Step { source: supply.source.clone(), assets };
                kubernetes.pop_front();
            }
        }
        steps.push(step.clone());
    }
    Ok(steps)
}

fn binaries_of(artifact: Artifact) -> impl Iterator<Item = Binary> {
    let optional = if artifact == Artifact::Etcd { Some(Binary::Etcdutl) } else { None };
    assets::binaries(artifact).iter().copied().chain(optional)
}

fn replace(set: &mut AssetSet, artifact: Artifact, supply: &AssetSet) {
    for binary in binaries_of(artifact) {
        set.binaries.remove(&binary);
        set.binaries.extend(supply.binaries.get(&binary).map(|asset| (binary, asset.clone())));
    }
    set.releases.remove(&artifact);
    set.releases.extend(supply.releases.get(&artifact).map(|release| (artifact, *release)));
}

fn refuse_missing(missing: &[Intermediate], source: &Source, kubernetes: Version) -> Diagnosis {
    let details = missing.iter().map(|release| format!("{release}: {}", release.remedy(source, kubernetes))).collect();
    let (message, hint) = match source {
        Source::Bundle { .. } => (
            "this upgrade must go through releases that none of its bundles holds",
            "run that where downloads work, and give `evenkeel upgrade` a --bundle for each file",
        ),
        _ => ("this upgrade must go through releases that its source does not have", "then run the command again"),
    };
    Diagnosis { message: message.into(), details, hint: Some(hint.into()) }
}

/// The record must hold the generation of each phase, and the one that they begin from.
pub fn refuse_too_long(phases: &[RolloutPhase]) -> Option<Diagnosis> {
    let most = KEPT_GENERATIONS - 1;
    if phases.len() <= most {
        return None;
    }
    let refusal = Diagnosis::new(format!("this upgrade has {} phases, and a rollout at most {most}", phases.len()));
    Some(refusal.hint("upgrade to a minor version about half way first"))
}

/// What upstream advises against on this way, and evenkeel allows.
pub(super) fn warnings(from: &AssetSet, steps: &[Step], to: &AssetSet) -> Vec<String> {
    let mut warnings = Vec::new();
    let mut before = from;
    for after in steps.iter().map(|step| &step.assets).chain([to]) {
        let skipped = intermediates(before, after).into_iter().filter(|release| release.project == Project::Containerd);
        let skipped: Vec<_> = skipped.map(|release| release.to_string()).collect();
        if !skipped.is_empty() {
            let skipped = skipped.join(" and ");
            warnings.push(format!("This skips {skipped}, which its source lacks. containerd does not test that."));
        }
        before = after;
    }
    for (artifact, binary) in
        [(Artifact::Etcd, Binary::Etcd), (Artifact::Containerd, Binary::Containerd), (Artifact::Helm, Binary::Helm)]
    {
        let versions = |set: &AssetSet| set.version_of(binary).zip(set.version_of(Binary::KubeApiserver));
        if let Some((version, kubernetes)) = versions(to)
            && versions(from) != versions(to)
            && !skew::is_recommended(artifact, version, kubernetes)
        {
            warnings.push(format!(
                "Upstream recommends a newer {} than {version} for Kubernetes {kubernetes}.",
                binary.name()
            ));
        }
    }
    warnings
}
