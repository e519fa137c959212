//! One node's part in a rollout: what it reports, and the turn that it is given.

use evenkeel_config::Version;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Goal;
use crate::{assets::Binary, diagnosis::Diagnosis};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct RolloutProgress {
    pub report: RolloutReport,
    pub turn: Option<Turn>,
    /// Its agent has stopped answering. Its next heartbeat clears this.
    pub is_away: bool,
    /// Its Node object, from just before that is deleted until it has been created again.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub saved_node: Option<Box<Value>>,
}

impl RolloutProgress {
    pub fn is_at(&self, goal: Goal) -> bool {
        self.report.running == Some(goal.generation)
    }

    pub fn ready(&self, goal: Goal) -> Option<Ready> {
        self.report.ready.filter(|ready| ready.generation == goal.generation)
    }

    pub fn failure(&self, goal: Goal) -> Option<&Diagnosis> {
        self.report.failure.as_ref().filter(|failure| failure.counts(goal)).map(|failure| &failure.diagnosis)
    }

    /// Whether the leader is replacing its Node object. A restore ends the turn, but not that.
    pub fn is_registering(&self) -> bool {
        self.saved_node.is_some() || self.turn.is_some_and(|turn| turn.stage == Stage::Registering)
    }

    pub fn finish_registering(&mut self) {
        self.saved_node = None;
        if let Some(turn) = self.turn.as_mut().filter(|turn| turn.stage == Stage::Registering) {
            turn.stage = Stage::Changing;
        }
    }
}

/// What a node reports with its heartbeat.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct RolloutReport {
    /// The last generation that worked on it. Absent after a restore, until it has compared that with the record's.
    pub running: Option<u64>,
    pub kubelet: Option<Version>,
    pub ready: Option<Ready>,
    pub failure: Option<Failure>,
    /// The ID of the last turn that it has finished, with no restart left to do.
    pub through: Option<i64>,
    /// It has components that must restart for a renewed certificate, or is restarting them.
    pub renews: bool,
    /// The last generation that worked on it has a pod range of each family.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_dual_stack: bool,
}

/// The node has fetched the generation and its binaries.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ready {
    pub generation: u64,
    /// Absent: nothing on it differs.
    pub effect: Option<Effect>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Effect {
    pub restarts_etcd: bool,
    pub restarts_api: bool,
    /// The kubelet's minor version changes.
    pub needs_drain: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Failure {
    pub generation: u64,
    pub attempt: u64,
    pub diagnosis: Diagnosis,
}

impl Failure {
    /// Whether it is a failure of the present generation and attempt.
    pub fn counts(&self, goal: Goal) -> bool {
        (self.generation, self.attempt) == (goal.generation, goal.attempt)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Turn {
    pub id: i64,
    pub generation: u64,
    pub attempt: u64,
    pub stage: Stage,
    pub is_drained: bool,
    /// The generation differs on this node from what it ran.
    #[serde(rename = "isTrial")]
    pub is_change: bool,
    /// Once the new version of this binary has answered, the node must not roll back.
    pub one_way: Option<Binary>,
    /// The node runs the generation already, and its Node is registered again to get a second pod subnet.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub registers_again: bool,
}

impl Turn {
    /// Whether the turn was given for another generation or attempt than the present one.
    pub fn is_void(&self, goal: Goal) -> bool {
        (self.generation, self.attempt) != (goal.generation, goal.attempt)
    }

    pub fn stage_after_drain(&self) -> Stage {
        if self.registers_again { Stage::Registering } else { Stage::Changing }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Stage {
    Draining,
    Registering,
    Changing,
    Uncordoning,
}
