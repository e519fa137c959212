//! A node's status.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
    time::Duration,
};

use evenkeel_config::Component;
use serde::{Deserialize, Serialize};

use crate::{
    addons::Statuses,
    diagnosis::Diagnosis,
    etcd::Rebuild,
    membership::{Identity, Role},
    network_probe::DnsPolicies,
    node_state::generations::Rejection,
};

/// A change that has not passed verification in this time is rolled back. It is less than `up` waits by default.
pub const CONFIRM_TIMEOUT: Duration = Duration::from_secs(240);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Status {
    pub healthy: bool,
    pub node: Identity,
    pub role: Role,
    pub agent: Agent,
    pub generation: u64,
    /// Counts the configs that this node has tried, which can be several within one generation.
    pub serial: u64,
    /// A certificate is being issued again, or a component waits for its turn to restart with one.
    pub renewing: bool,
    /// It is applying a change, so its components may be restarting as planned.
    #[serde(default)]
    pub changing: bool,
    /// The newest generation, if it was rolled back.
    pub rejected: Option<Rejection>,
    pub kubernetes: Option<String>,
    /// The API server's URL.
    pub api: Option<String>,
    pub images: Option<Images>,
    /// Everything works that can work before the operator installs a CNI.
    pub awaits_cni: bool,
    /// What a verification that is under way is waiting for.
    pub verifying: Option<String>,
    pub stages: Vec<Stage>,
    /// What the stages are made of, and the agent's other work. An older agent reports none.
    #[serde(default)]
    pub conditions: Vec<ConditionStatus>,
    pub components: Vec<ComponentStatus>,
    /// The etcd members that the node runs.
    pub etcd: Vec<MemberStatus>,
    /// As this controller sees them. They are the cluster's, so they have no part in `healthy`.
    pub addons: Statuses,
    pub warnings: Vec<String>,
    /// The NetworkPolicies that limit CoreDNS's traffic.
    #[serde(default, skip_serializing_if = "DnsPolicies::is_empty")]
    pub dns_policies: DnsPolicies,
}

impl Status {
    /// The reason, if the condition of this name is failing.
    pub fn failure_of(&self, condition: &str) -> Option<&str> {
        self.conditions.iter().find(|found| found.name == condition && found.state.is_failing())?.reason.as_deref()
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct MemberStatus {
    pub name: Component,
    pub condition: String,
    /// What the operator must do, where no repair is possible.
    pub advice: Option<Diagnosis>,
    /// Both oldest first.
    pub rebuilds: Vec<Rebuild>,
    pub set_aside: Vec<PathBuf>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Agent {
    pub pid: u32,
    pub version: String,
    /// The version of the node API that it speaks.
    pub node_api: u32,
    /// How many repairs it has made, by kind.
    pub repairs: BTreeMap<String, u32>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Images {
    pub pause: String,
    pub helper: String,
    pub coredns: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stage {
    pub name: String,
    pub state: StageState,
    pub reason: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum StageState {
    Pending,
    Working,
    Done,
    Failed,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ConditionStatus {
    pub name: String,
    /// Absent: the node's health does not depend on it.
    pub stage: Option<String>,
    pub state: ConditionState,
    pub reason: Option<String>,
    /// What the operator can do about a failure.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hint: Option<String>,
    /// What kind of fault it is failing with, where `doctor` needs to know.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kind: Option<FaultKind>,
}

/// The faults that `doctor` tells apart within one condition.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum FaultKind {
    DiskFull,
    NoInodes,
    NoExec,
    DiskHangs,
    /// Packets as large as the pods' MTU are lost.
    LargePackets,
    /// Nothing passes between two nodes' pods, although both nodes run.
    NoPodTraffic,
    /// CoreDNS itself fails, and not the way to it.
    CoreDns,
    /// A trace has found the nftables rule that drops the pods' packets.
    DroppedByRule,
    /// Also one that only a newer evenkeel knows.
    #[serde(other)]
    Other,
}

/// The states of [`Progress`], the worst first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ConditionState {
    Failed,
    Retrying,
    Working,
    Pending,
    Done,
}

impl ConditionState {
    pub fn is_failing(self) -> bool {
        matches!(self, Self::Failed | Self::Retrying)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ComponentStatus {
    pub name: Component,
    pub state: ComponentState,
    pub healthy: bool,
    pub pid: Option<u32>,
    /// How often this agent has restarted it.
    pub restarts: u32,
    pub reason: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ComponentState {
    Waiting,
    Starting,
    Running,
    Unhealthy,
    Stopping,
    Backoff,
    Stopped,
}

/// Shows a state as it is serialized.
#[macro_export]
macro_rules! shown_in_lower_case {
    ($($type:ty),+) => {$(
        impl std::fmt::Display for $type {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(&format!("{self:?}").to_lowercase())
            }
        }
    )+};
}

shown_in_lower_case!(StageState, ComponentState);

/// How far one piece of work has come.
#[derive(Clone, Debug, PartialEq)]
pub enum Progress<T = ()> {
    /// Something that it needs is not there yet.
    Pending,
    Working(String),
    /// A try failed, and another will follow.
    Retrying(String),
    /// No retry can fix it.
    Failed(Diagnosis),
    Done(T),
}

impl<T> Progress<T> {
    pub fn done(&self) -> Option<&T> {
        if let Self::Done(value) = self { Some(value) } else { None }
    }

    pub fn and_then<U>(&self, next: impl FnOnce(&T) -> Progress<U>) -> Progress<U> {
        match self {
            Self::Pending => Progress::Pending,
            Self::Working(what) => Progress::Working(what.clone()),
            Self::Retrying(why) => Progress::Retrying(why.clone()),
            Self::Failed(diagnosis) => Progress::Failed(diagnosis.clone()),
            Self::Done(value) => next(value),
        }
    }

    pub fn reason(&self) -> Option<&str> {
        match self {
            Self::Working(reason) | Self::Retrying(reason) | Self::Failed(Diagnosis { message: reason, .. }) => {
                Some(reason)
            }
            Self::Pending | Self::Done(_) => None,
        }
    }

    /// Without its value.
    pub fn bare(&self) -> Progress {
        self.and_then(|_| Progress::Done(()))
    }
}

/// What a command waits for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Goal {
    /// The generation with this serial is verified, however many tries that takes.
    Up(u64),
    /// The node is verified at the first try.
    Check,
    /// Every add-on is ready, or has come as far as it can.
    Addons,
    Stopped(BTreeSet<Component>),
    /// These run. Unless others are stopped, the node is verified too.
    Running(BTreeSet<Component>),
}
