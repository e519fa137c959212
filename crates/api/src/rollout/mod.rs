//! A rollout, as the cluster record stores it.

pub mod messages;
pub mod progress;
pub mod view;

use std::{collections::BTreeMap, fmt};

use evenkeel_config::{Component, Version};
use evenkeel_pki::{Keyring, SymmetricKey};
use serde::{Deserialize, Serialize};

use crate::{
    assets::{self, AssetSet, Binary, Source},
    diagnosis::Diagnosis,
    membership::Membership,
};

/// The changes to the running cluster that are coordinated through the membership.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Changes {
    /// The highest number that a rollout has taken. None is used twice.
    pub newest: u64,
    /// Raised whenever a rollout begins, rolls back or is retried. Turns and failures count only within one.
    pub attempt: u64,
    /// The latest rollout, which may have ended.
    pub rollout: Option<Rollout>,
    pub renewal: Option<Renewal>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub regression: Option<Regression>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Rollout {
    /// Chosen by the command, so that it can repeat its request.
    pub id: String,
    pub from: u64,
    /// There is at least one, and the last is the target.
    #[serde(rename = "legs")]
    pub phases: Vec<RolloutPhase>,
    /// The index of the phase that is under way, or at which the rollout ended.
    #[serde(rename = "leg")]
    pub phase: usize,
    pub state: State,
    pub is_paused: bool,
    /// The record has a generation for each phase.
    pub is_laid_out: bool,
    pub backup: Backup,
    /// Every Secret has been written with the new key.
    pub is_rewritten: bool,
    /// Whether a controller, and whether a worker, has changed in this phase and passed verification.
    pub is_proven_on_controller: bool,
    pub is_proven_on_worker: bool,
    #[serde(rename = "manner")]
    pub options: RolloutOptions,
    /// Why it was rolled back or halted.
    pub failure: Option<Diagnosis>,
    pub waiting: Option<String>,
}

impl Rollout {
    pub fn present(&self) -> Option<&RolloutPhase> {
        self.phases.get(self.phase)
    }

    pub fn target(&self) -> u64 {
        self.phases.last().map_or(self.from, |phase| phase.generation)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum State {
    Running,
    /// It is being rolled back.
    #[serde(rename = "returning")]
    RollingBack,
    /// It failed past a point of no return.
    Halted,
    Done,
    RolledBack,
}

impl State {
    pub fn has_ended(self) -> bool {
        matches!(self, Self::Done | Self::RolledBack)
    }
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Running => "under way",
            Self::RollingBack => "being rolled back",
            Self::Halted => "halted",
            Self::Done => "done",
            Self::RolledBack => "rolled back",
        })
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Backup {
    Needless,
    Due,
    /// Where it is, with the node's name.
    Made(String),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct RolloutOptions {
    /// How many workers change at once. Absent: a fifth of them.
    pub batch: Option<u16>,
    pub skips_drains: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct RolloutPhase {
    pub generation: u64,
    pub part: Part,
    /// The binary whose new minor version, or whose new IP family, makes this phase a point of no return.
    pub one_way: Option<Binary>,
    #[serde(rename = "isCrossed")]
    pub is_irreversible: bool,
    /// The index of its [`Step`]. Absent: it is in the last step, which leads to the target.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub step: Option<usize>,
    /// The main binaries that it changes, with their new versions. Only an upgrade in several steps has them.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub versions: BTreeMap<Binary, Version>,
}

impl fmt::Display for RolloutPhase {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let describe = |(binary, version): (&Binary, &Version)| match self.part {
            Part::Nodes => format!("{} {version}", binary.name()),
            _ => version.to_string(),
        };
        let versions: Vec<_> = self.versions.iter().map(describe).collect();
        if versions.is_empty() {
            write!(f, "{}", self.part)
        } else {
            write!(f, "{} ({})", self.part, versions.join(", "))
        }
    }
}

/// Binaries that an upgrade goes through before those of its target. A step has phases, as a whole upgrade has.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Step {
    /// Where its Kubernetes is from.
    pub source: Source,
    pub assets: AssetSet,
}

impl RolloutPhase {
    /// When this phase can no longer be rolled back, as the end of a sentence.
    pub fn point_of_no_return(&self) -> Option<&'static str> {
        match (self.part, self.one_way) {
            (Part::PodSubnets, _) => Some("from its start"),
            (_, None) => None,
            (Part::IpFamily, Some(_)) => Some("once one API server has answered with both families"),
            (_, Some(Binary::Etcd)) => Some("once every etcd member runs the new minor version"),
            (_, Some(_)) => Some("once one API server of the new minor version has answered"),
        }
    }
}

/// What a phase changes. The parts of an upgrade are declared in the order in which they roll out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Part {
    Evenkeel,
    Etcd,
    ApiServers,
    ControlPlane,
    /// The kubelets, and everything that no earlier part has changed.
    Nodes,
    /// A change in which every binary stays.
    Config,
    AcceptKey,
    UseKey,
    DropKey,
    /// A change that gives the pods or the Services their second family. No Node has a subnet in it yet.
    IpFamily,
    /// Each Node is registered again, with a pod subnet of each family. The config stays as it is.
    PodSubnets,
}

impl Part {
    pub const OF_AN_UPGRADE: [Self; 5] =
        [Self::Evenkeel, Self::Etcd, Self::ApiServers, Self::ControlPlane, Self::Nodes];
    pub const OF_A_ROTATION: [Self; 3] = [Self::AcceptKey, Self::UseKey, Self::DropKey];

    pub fn of_binary(binary: Binary) -> Self {
        match binary {
            Binary::Evenkeel => Self::Evenkeel,
            Binary::Etcd | Binary::Etcdctl | Binary::Etcdutl => Self::Etcd,
            Binary::KubeApiserver => Self::ApiServers,
            Binary::KubeControllerManager | Binary::KubeScheduler | Binary::Kubectl | Binary::Helm => {
                Self::ControlPlane
            }
            Binary::Containerd
            | Binary::ContainerdShimRuncV2
            | Binary::Ctr
            | Binary::Crictl
            | Binary::Runc
            | Binary::Coredns
            | Binary::Kubelet
            | Binary::KubeProxy => Self::Nodes,
        }
    }

    pub fn of_component(component: Component) -> Self {
        assets::binary_of(component).map_or(Self::Nodes, Self::of_binary)
    }

    /// Whether the next phase is safe only once every controller has it.
    pub fn needs_every_controller(self) -> bool {
        !matches!(self, Self::Evenkeel | Self::Nodes | Self::Config | Self::PodSubnets)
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
            Self::IpFamily => "add the IP family to the control plane",
            Self::PodSubnets => "register each node again",
        })
    }
}

/// What every node is told of rollouts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Goal {
    /// What every node is to run, each in its turn.
    pub generation: u64,
    pub attempt: u64,
    /// The newest generation that has passed on the whole cluster.
    pub settled: u64,
    pub newest: u64,
    pub is_rolling: bool,
    pub is_halted: bool,
}

/// The keys that encrypt Kubernetes Secrets.
pub type Keys = Keyring<SymmetricKey>;

/// The node whose turn it is to restart components for renewed certificates.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Renewal {
    pub node: String,
    /// In Unix seconds.
    pub since: i64,
}

/// etcd's revision has gone back. This is stored from its discovery until the next epoch.
/// No API server runs meanwhile.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Regression {
    /// The name of a controller that joined after this data was written. The real cluster may live on there.
    pub newer_controller: Option<String>,
    /// The ID of the controller that begins the next epoch.
    pub recovered_by: Option<String>,
}

impl Regression {
    /// Why no API server may run.
    pub fn reason(&self, membership: &Membership) -> String {
        const CAUSE: &str = "etcd's revision has gone back, as after a boot from an older disk";
        if let Some(name) = &self.newer_controller {
            return format!(
                "{CAUSE}, to before the controller {name} joined; this node follows that one when it answers, and \
                 if it is gone for good, run `evenkeel etcd restore` with a backup"
            );
        }
        match self.recovered_by.as_ref().and_then(|id| membership.members.get(id)) {
            Some(controller) => format!("{CAUSE}; {} is beginning a new epoch", controller.identity.name),
            None => format!("{CAUSE}; a controller is about to begin a new epoch"),
        }
    }
}
