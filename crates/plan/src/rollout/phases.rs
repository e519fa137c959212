//! Splits a change into the steps that upstream supports, and makes a whole generation of each.

use evenkeel_api::{
    assets::Binary,
    record::generations::Spec,
    rollout::{Part, RolloutPhase},
};
use evenkeel_config::{Cluster, Config};
use evenkeel_pki::Keyring;

use super::settings;

/// The phases from `base` to `target`, numbered from `first`. `halted` is the part in which `base` has halted.
pub fn between(base: &Spec, target: &Spec, first: u64, halted: Option<Part>) -> Vec<RolloutPhase> {
    let mut parts = match () {
        () if base.keys != target.keys => Part::OF_A_ROTATION.to_vec(),
        () if base.assets == target.assets => Vec::new(),
        () => {
            let mut before = base.clone();
            let changes = |part: &Part| {
                let after = mix(base, target, *part, first);
                !runs_alike(&std::mem::replace(&mut before, after), &before)
            };
            Part::OF_AN_UPGRADE.into_iter().filter(changes).collect()
        }
    };
    if parts.is_empty() {
        parts.push(Part::Config);
    }
    // Some nodes still lack that part, and what follows it must not overtake them.
    if let Some(halted) = halted.filter(|halted| *halted < parts[0] && parts[0] <= Part::Nodes) {
        parts.insert(0, halted);
    }
    let version = |spec: &Spec, binary| spec.assets.as_ref()?.version_of(binary);
    let is_new_minor = |binary: &Binary| {
        version(base, *binary).zip(version(target, *binary)).is_some_and(|(from, to)| !from.same_minor(to))
    };
    let phase = |(part, generation)| {
        let mut one_way = [Binary::Etcd, Binary::KubeApiserver].into_iter().filter(is_new_minor);
        RolloutPhase {
            generation,
            part,
            one_way: one_way.find(|it| Part::of_binary(*it) == part),
            is_irreversible: false,
        }
    };
    parts.into_iter().zip(first..).map(phase).collect()
}

/// Where binaries come from is no reason for a phase of its own.
fn runs_alike(one: &Spec, other: &Spec) -> bool {
    let running = |spec: &Spec| {
        let cluster = spec.config.cluster.clone();
        let cluster = Cluster { kubernetes: Default::default(), assets: Default::default(), ..cluster };
        let binaries = spec.assets.clone().map(|set| (set.binaries, set.cni_plugins, set.extras));
        let mut nodes = spec.config.nodes.clone();
        nodes.sort_by(|one, other| one.name.cmp(&other.name));
        (Config { cluster, nodes }, binaries, spec.given.clone())
    };
    running(one) == running(other)
}

/// The generation of a phase that is not the last. A binary and its flags change together, as either may need the other.
pub fn mix(base: &Spec, target: &Spec, part: Part, generation: u64) -> Spec {
    let mut spec = Spec { made: target.made.clone(), replaced: target.replaced.clone(), ..base.clone() };
    match (part, base.keys.as_ref().zip(target.keys.as_ref())) {
        (Part::AcceptKey, Some((old, new))) => {
            let accepted = old.accepted.iter().chain([&new.active]).cloned().collect();
            spec.keys = Some(Keyring { active: old.active.clone(), accepted });
        }
        (Part::UseKey, Some((old, new))) => {
            spec.keys = Some(Keyring { active: new.active.clone(), accepted: old.all().cloned().collect() });
        }
        _ if part >= Part::Nodes => spec = target.clone(),
        _ => {
            if let Some((set, new)) = spec.assets.as_mut().zip(target.assets.as_ref()) {
                let has_moved = |binary: &Binary| Part::of_binary(*binary) <= part;
                set.binaries.retain(|binary, _| !has_moved(binary));
                set.binaries.extend(new.binaries.clone().into_iter().filter(|(binary, _)| has_moved(binary)));
            }
            settings::advance(&mut spec, target, |component| Part::of_component(component) <= part, generation);
        }
    }
    spec
}

/// Whether the API server has stored this value with the key of that name.
pub fn is_encrypted_with(stored: &[u8], key: &str) -> bool {
    stored.starts_with(format!("k8s:enc:secretbox:v1:{key}:").as_bytes())
}
