//! The state of each add-on, as `status` shows it, and where large content is.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::status::Progress;

/// In a controller's asset store. It has a gzip file for each large chart or set of manifests, named by its digest.
pub const CONTENT_DIRECTORY: &str = "content";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct AddonStatus {
    pub state: State,
    pub reason: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Ready,
    /// It is being installed, upgraded, repaired or removed.
    Working,
    /// It waits for another add-on.
    Waiting,
    /// It has met a transient error.
    Retrying,
    /// It has been ready, and has a workload that does not run now.
    Down,
    Failed,
    /// It has been removed, and is not shown.
    Gone,
}

crate::shown_in_lower_case!(State);

/// By name.
pub type Statuses = BTreeMap<String, AddonStatus>;

impl State {
    pub fn because(self, reason: impl Into<String>) -> AddonStatus {
        AddonStatus { state: self, reason: Some(reason.into()) }
    }
}

impl From<State> for AddonStatus {
    fn from(state: State) -> Self {
        Self { state, reason: None }
    }
}

impl From<Progress<Self>> for AddonStatus {
    fn from(progress: Progress<Self>) -> Self {
        match progress {
            Progress::Done(status) => status,
            Progress::Pending => State::Working.because("waiting for the API"),
            Progress::Working(what) => State::Working.because(what),
            Progress::Retrying(why) => State::Retrying.because(why),
            Progress::Failed(diagnosis) => State::Failed.because(diagnosis.message),
        }
    }
}
