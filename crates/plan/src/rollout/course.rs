//! One member's part in a rollout: what it reports, and the turn that it is given.

use evenkeel_config::Version;
use serde::{Deserialize, Serialize};

use super::Goal;
use crate::{
    assets::Program,
    diagnose::Diagnosis,
    renewal,
    roster::{Member, Roster},
};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Course {
    pub report: Report,
    pub turn: Option<Turn>,
    /// Its agent has stopped answering. Its next word ends that.
    pub is_away: bool,
}

/// A node's own word.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Report {
    /// The last generation that worked on it. Absent after a restore, until it has compared that with the record's.
    pub running: Option<u64>,
    pub kubelet: Option<Version>,
    pub ready: Option<Ready>,
    pub failure: Option<Failure>,
    /// The ID of the last turn after which it has come to rest.
    pub through: Option<i64>,
    /// It has components that must restart for a renewed certificate, or is restarting them.
    pub renews: bool,
}

/// It has the generation and its programs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ready {
    pub generation: u64,
    /// Absent: nothing on it differs.
    pub effect: Option<Effect>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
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

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Turn {
    pub id: i64,
    pub generation: u64,
    pub attempt: u64,
    pub stage: Stage,
    pub is_drained: bool,
    /// The node tries something that differs from what it ran.
    pub is_trial: bool,
    /// Once the new version of this program has answered, the node must not go back.
    pub one_way: Option<Program>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Stage {
    Draining,
    Changing,
    Uncordoning,
}

impl Turn {
    pub fn is_void(&self, goal: Goal) -> bool {
        (self.generation, self.attempt) != (goal.generation, goal.attempt)
    }
}

impl Failure {
    pub fn counts(&self, goal: Goal) -> bool {
        (self.generation, self.attempt) == (goal.generation, goal.attempt)
    }
}

impl Course {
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

/// Whether `hear` would change the roster. `now` is in Unix seconds.
pub fn is_news(roster: &Roster, member: &Member, report: &Report, now: i64) -> bool {
    member.course.is_away || member.course.report != bounded(report) || renewal::is_overdue(roster, now)
}

pub fn hear(roster: &mut Roster, node_id: &str, report: &Report, now: i64) {
    if let Some(member) = roster.members.get_mut(node_id) {
        (member.course.report, member.course.is_away) = (bounded(report), false);
    }
    renewal::pass_on(roster, now);
}

/// A worker's words go into every controller's memory, and onto an administrator's terminal.
fn bounded(report: &Report) -> Report {
    let mut report = report.clone();
    if let Some(Failure { diagnosis: Diagnosis { message, details, hint }, .. }) = &mut report.failure {
        details.truncate(16);
        for text in details.iter_mut().chain([message]).chain(hint) {
            *text = text.chars().filter(|c| !c.is_control()).take(700).collect();
        }
    }
    report
}
