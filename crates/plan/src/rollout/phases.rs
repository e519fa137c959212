//! Splits a change into the phases that upstream supports, and makes a whole generation of each.

use std::collections::BTreeMap;

use evenkeel_api::{
    assets::{self, AssetSet, Binary},
    record::generations::Spec,
    rollout::{Part, RolloutPhase, Step},
};
use evenkeel_config::{Artifact, Version};
use evenkeel_pki::Keyring;

use super::{equivalence, ranges, settings};

/// The phases from `base` to `target`, numbered from `first`. `halted` is the part in which `base` has halted.
pub fn between(base: &Spec, target: &Spec, first: u64, mut halted: Option<Part>) -> Vec<RolloutPhase> {
    let mut phases = Vec::new();
    for step in (0..target.steps.len()).map(Some).chain([None]) {
        let [from, to] = ends_of_step(base, target, step);
        for part in parts_between(&from, &to, first, halted.take()) {
            phases.push(RolloutPhase {
                generation: first + phases.len() as u64,
                part,
                one_way: one_way_binary(&from, &to, part),
                is_irreversible: false,
                step,
                versions: if target.steps.is_empty() { BTreeMap::new() } else { new_versions(&from, &to, part) },
            });
        }
    }
    phases
}

/// The generation of each phase but the last, whose generation is `target`. Each comes with its number.
pub fn lay_out(base: &Spec, target: &Spec, phases: &[RolloutPhase]) -> impl Iterator<Item = (u64, Spec)> {
    phases.iter().zip(phases.iter().skip(1)).map(move |(phase, next)| {
        let [from, to] = ends_of_step(base, target, phase.step);
        let spec = if next.step == phase.step { mix(&from, &to, phase.part, phase.generation) } else { to };
        (phase.generation, spec)
    })
}

/// The generations before and after a step.
fn ends_of_step(base: &Spec, target: &Spec, step: Option<usize>) -> [Spec; 2] {
    let index = step.unwrap_or(target.steps.len());
    let after = |index: usize| Some(after_step(base, target, target.steps.get(index)?));
    let from = index.checked_sub(1).and_then(after).unwrap_or_else(|| base.clone());
    [from, after(index).unwrap_or_else(|| target.clone())]
}

/// An abort or a failure can leave the cluster here, so the config and the request must name what then runs.
fn after_step(base: &Spec, target: &Spec, Step { source, assets }: &Step) -> Spec {
    let mut spec = Spec {
        assets: Some(assets.clone()),
        made: target.made.clone(),
        replaced: target.replaced.clone(),
        steps: Vec::new(),
        ..base.clone()
    };
    let named = &mut spec.config.cluster.kubernetes.version;
    *named = named.map(|named| named.follow(assets.kubernetes));
    spec.request.kubernetes = spec.request.kubernetes.and(Some(assets.kubernetes.into()));
    spec.request.source = source.clone();
    spec
}

fn parts_between(base: &Spec, target: &Spec, first: u64, halted: Option<Part>) -> Vec<Part> {
    let [old, new] = [base, target].map(|spec| &spec.config.cluster.network);
    let mut parts = Vec::new();
    if base.keys != target.keys {
        parts.extend(Part::OF_A_ROTATION);
    } else if ranges::adds_family(old, new) {
        parts.push(Part::IpFamily);
    } else if base.assets != target.assets {
        let mut before = base.clone();
        for part in Part::OF_AN_UPGRADE {
            let after = mix(base, target, part, first);
            if !equivalence::same_in_cluster(&before, &after) {
                parts.push(part);
            }
            before = after;
        }
    }
    if parts.is_empty() {
        parts.push(Part::Config);
    }
    // Some nodes still lack the halted part, and must get it before any later one.
    if let Some(halted) = halted
        && halted < parts[0]
        && parts[0] <= Part::Nodes
    {
        parts.insert(0, halted);
    }
    let may_lack_subnets =
        matches!(halted, Some(Part::IpFamily | Part::PodSubnets)) && new.secondary_family().is_some();
    if ranges::new_pod_family(old, new).is_some() || (may_lack_subnets && base.keys == target.keys) {
        parts.push(Part::PodSubnets);
    }
    parts
}

/// The versions that tell this part's phase from those of the other steps.
fn new_versions(base: &Spec, target: &Spec, part: Part) -> BTreeMap<Binary, Version> {
    let main =
        [Binary::Etcd, Binary::KubeApiserver, Binary::KubeControllerManager, Binary::Containerd, Binary::Kubelet];
    let mut versions = BTreeMap::new();
    for binary in main.into_iter().filter(|binary| Part::of_binary(*binary) == part) {
        let [was, is] = [base, target].map(|spec| spec.assets.as_ref()?.version_of(binary));
        if let Some(version) = is
            && was != is
        {
            versions.insert(binary, version);
        }
    }
    versions
}

/// The binary of this part that cannot be downgraded once its new minor version or its new flags have run.
fn one_way_binary(base: &Spec, target: &Spec, part: Part) -> Option<Binary> {
    // An API server with both families adds the second to the ServiceCIDR `kubernetes`, which can never lose it.
    let [was, is] = [base, target].map(|spec| ranges::service_families(&spec.config.cluster.network));
    if part == Part::IpFamily && is > was {
        return Some(Binary::KubeApiserver);
    }
    let binary = [Binary::Etcd, Binary::KubeApiserver].into_iter().find(|binary| Part::of_binary(*binary) == part)?;
    let from = base.assets.as_ref()?.version_of(binary)?;
    let to = target.assets.as_ref()?.version_of(binary)?;
    if from.same_minor(to) { None } else { Some(binary) }
}

/// The generation of a phase within a step. A binary and its flags change together, as either may need the other.
fn mix(base: &Spec, target: &Spec, part: Part, generation: u64) -> Spec {
    // Without `..`, so that a new field must say whether a phase takes it from the base or from the target.
    let Spec { config, origins, given, request, assets, keys, made: _, replaced: _, steps: _ } = base.clone();
    let made = target.made.clone();
    let replaced = target.replaced.clone();
    let mut spec = Spec { config, origins, given, request, assets, keys, made, replaced, steps: Vec::new() };
    match (part, &base.keys, &target.keys) {
        (Part::AcceptKey, Some(old), Some(new)) => {
            let accepted = old.accepted.iter().chain([&new.active]).cloned().collect();
            spec.keys = Some(Keyring { active: old.active.clone(), accepted });
        }
        (Part::UseKey, Some(old), Some(new)) => {
            spec.keys = Some(Keyring { active: new.active.clone(), accepted: old.all().cloned().collect() });
        }
        (Part::Evenkeel | Part::Etcd | Part::ApiServers | Part::ControlPlane, ..) => {
            if let (Some(assets), Some(wanted)) = (&mut spec.assets, &target.assets) {
                move_binaries(assets, wanted, part);
            }
            settings::advance(&mut spec, target, |component| Part::of_component(component) <= part, generation);
        }
        (Part::Nodes | Part::Config | Part::AcceptKey | Part::UseKey | Part::DropKey, ..)
        | (Part::IpFamily | Part::PodSubnets, ..) => return target.clone(),
    }
    spec
}

/// Takes the binaries of `part` and of all earlier parts from `wanted`.
fn move_binaries(assets: &mut AssetSet, wanted: &AssetSet, part: Part) {
    // The other fields change in the last phase.
    let AssetSet { binaries, cni_plugins: _, extras: _, releases, kubernetes: _, arch: _ } = wanted;
    let has_moved = |binary: &Binary| Part::of_binary(*binary) <= part;
    assets.binaries.retain(|binary, _| !has_moved(binary));
    assets.binaries.extend(binaries.clone().into_iter().filter(|(binary, _)| has_moved(binary)));
    // A later change or a repair fetches the release that is recorded here.
    let is_moved = |artifact: &Artifact| assets::binaries(*artifact).iter().any(has_moved);
    assets.releases.retain(|artifact, _| !is_moved(artifact));
    assets.releases.extend(releases.clone().into_iter().filter(|(artifact, _)| is_moved(artifact)));
}

/// Whether the API server has stored this value with the key of that name.
pub fn is_encrypted_with(stored: &[u8], key: &str) -> bool {
    stored.starts_with(format!("k8s:enc:secretbox:v1:{key}:").as_bytes())
}
