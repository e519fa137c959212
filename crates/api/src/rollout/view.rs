//! A rollout and the generations, as `rollout status` and `rollout history` show them.

use evenkeel_config::Version;
use serde::{Deserialize, Serialize};

use super::{RolloutPhase, State};
use crate::{diagnosis::Diagnosis, membership::Role, record::generations::Made};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct View {
    /// The newest generation that has passed on the whole cluster.
    pub generation: u64,
    /// The latest rollout, which may have ended.
    pub rollout: Option<RolloutInfo>,
    pub nodes: Vec<NodeRolloutInfo>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct RolloutInfo {
    pub id: String,
    pub from: u64,
    pub to: u64,
    pub state: State,
    pub paused: bool,
    pub phases: Vec<RolloutPhase>,
    /// The index of the present phase.
    pub phase: usize,
    pub backup: Option<String>,
    pub waiting: Option<String>,
    pub failure: Option<Diagnosis>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NodeRolloutInfo {
    pub name: String,
    pub role: Role,
    pub generation: Option<u64>,
    pub state: NodeProgress,
    pub reason: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum NodeProgress {
    Fetching,
    Ready,
    Draining,
    /// Its Node object is being replaced by one with a second pod subnet.
    Registering,
    Changing,
    Uncordoning,
    Done,
    /// It catches up when it is back in service.
    Skipped,
    Failed,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct GenerationInfo {
    pub number: u64,
    pub state: GenerationState,
    /// Absent for one that `up` made on a cluster of one node.
    pub made: Option<Made>,
    pub api_server: Option<Version>,
    pub kubelet: Option<Version>,
    pub etcd: Option<Version>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum GenerationState {
    Current,
    /// The cluster has run it, and can return to it.
    Earlier,
    Planned,
    Abandoned,
}

crate::shown_in_lower_case!(NodeProgress, GenerationState);
