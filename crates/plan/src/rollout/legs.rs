//! Splits a change into the steps that upstream supports, and makes a whole generation of each.

use std::fmt;

use evenkeel_config::{Cluster, Component, Config};
use evenkeel_pki::Keyring;
use serde::{Deserialize, Serialize};

use super::settings;
use crate::{assets::Program, record::generations::Spec};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Leg {
    pub generation: u64,
    pub part: Part,
    /// The program whose new minor version makes this leg a point of no return.
    pub one_way: Option<Program>,
    pub is_crossed: bool,
}

/// Those of an upgrade are in their order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Part {
    Evenkeel,
    Etcd,
    ApiServers,
    ControlPlane,
    /// With all that no earlier part has.
    Nodes,
    /// A change in which every program stays.
    Config,
    AcceptKey,
    UseKey,
    DropKey,
}

impl Part {
    const OF_AN_UPGRADE: [Self; 5] = [Self::Evenkeel, Self::Etcd, Self::ApiServers, Self::ControlPlane, Self::Nodes];
    const OF_A_ROTATION: [Self; 3] = [Self::AcceptKey, Self::UseKey, Self::DropKey];

    fn of_program(program: Program) -> Self {
        match program {
            Program::Evenkeel => Self::Evenkeel,
            Program::Etcd | Program::Etcdctl | Program::Etcdutl => Self::Etcd,
            Program::KubeApiserver => Self::ApiServers,
            Program::KubeControllerManager | Program::KubeScheduler | Program::Kubectl | Program::Helm => {
                Self::ControlPlane
            }
            _ => Self::Nodes,
        }
    }

    fn of_component(component: Component) -> Self {
        crate::render::program_of(component).map_or(Self::Nodes, Self::of_program)
    }

    /// Whether what follows it is safe only once every controller has it.
    pub fn needs_every_controller(self) -> bool {
        !matches!(self, Self::Evenkeel | Self::Nodes | Self::Config)
    }
}

/// The legs from `base` to `target`, numbered from `first`. `halted` is the part in which `base` has halted.
pub fn between(base: &Spec, target: &Spec, first: u64, halted: Option<Part>) -> Vec<Leg> {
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
    let version = |spec: &Spec, program| spec.assets.as_ref()?.version_of(program);
    let is_new_minor = |program: &Program| {
        version(base, *program).zip(version(target, *program)).is_some_and(|(from, to)| !from.same_minor(to))
    };
    let leg = |(part, generation)| {
        let mut one_way = [Program::Etcd, Program::KubeApiserver].into_iter().filter(is_new_minor);
        Leg { generation, part, one_way: one_way.find(|it| Part::of_program(*it) == part), is_crossed: false }
    };
    parts.into_iter().zip(first..).map(leg).collect()
}

/// Where programs come from is no reason for a leg of its own.
fn runs_alike(one: &Spec, other: &Spec) -> bool {
    let running = |spec: &Spec| {
        let cluster = spec.config.cluster.clone();
        let cluster = Cluster { kubernetes: Default::default(), assets: Default::default(), ..cluster };
        let programs = spec.assets.clone().map(|set| (set.programs, set.cni_plugins, set.extras));
        let mut nodes = spec.config.nodes.clone();
        nodes.sort_by(|one, other| one.name.cmp(&other.name));
        (Config { cluster, nodes }, programs, spec.given.clone())
    };
    running(one) == running(other)
}

/// The generation of a leg that is not the last. A program and its flags change together, as either may need the other.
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
                let has_moved = |program: &Program| Part::of_program(*program) <= part;
                set.programs.retain(|program, _| !has_moved(program));
                set.programs.extend(new.programs.clone().into_iter().filter(|(program, _)| has_moved(program)));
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

impl Leg {
    /// From when on there is no way back.
    pub fn point_of_no_return(&self) -> Option<&'static str> {
        self.one_way.map(|program| match program {
            Program::Etcd => "once every etcd member runs the new minor version",
            _ => "once one API server of the new minor version has answered",
        })
    }
}

impl fmt::Display for Part {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Evenkeel => "evenkeel",
            Self::Etcd => "etcd",
            Self::ApiServers => "API servers",
            Self::ControlPlane => "controller managers and schedulers",
            Self::Nodes => "kubelets and all else",
            Self::Config => "config",
            Self::AcceptKey => "accept the new key",
            Self::UseKey => "encrypt with the new key",
            Self::DropKey => "rewrite the Secrets and drop the old key",
        })
    }
}
