//! One node's part in a rollout: what it reports, and the turn that it is given.

use evenkeel_config::Version;
use serde::{Deserialize, Serialize};

use super::Goal;
use crate::{assets::Binary, diagnosis::Diagnosis};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct RolloutProgress {
    pub report: RolloutReport,
    pub turn: Option<Turn>,
    /// Its agent has stopped answering. Its next heartbeat clears this.
    pub is_away: bool,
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
}

impl Turn {
    /// Whether the turn was given for another generation or attempt than the present one.
    pub fn is_void(&self, goal: Goal) -> bool {
        (self.generation, self.attempt) != (goal.generation, goal.attempt)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Stage {
    Draining,
    Changing,
    Uncordoning,
}
