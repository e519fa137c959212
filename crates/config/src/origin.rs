//! Where each value was written, so that an error can point at it.

use std::{collections::BTreeMap, fmt};

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Origin {
    pub file: String,
    pub line: u64,
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.file, self.line)
    }
}

/// Numbers the lines of several files consecutively, so that one number identifies both the file and the line.
#[derive(Clone, Debug, Default)]
pub struct Lines {
    /// Each file, with the offset of its line numbers.
    files: Vec<(u64, String)>,
    taken: u64,
}

impl Lines {
    /// Returns the offset to add to that file's line numbers.
    pub fn add(&mut self, file: &str, bytes: usize) -> u64 {
        let before = self.taken;
        self.files.push((before, file.into()));
        // No file has more lines than bytes, but the end of the input can be reported after its last line.
        self.taken += bytes as u64 + 2;
        before
    }

    pub fn origin(&self, line: u64) -> Origin {
        let index = self.files.partition_point(|(before, _)| *before < line).saturating_sub(1);
        let (before, file) = self.files.get(index).cloned().unwrap_or_default();
        Origin { file, line: line.saturating_sub(before) }
    }

    /// How a message about the line `from` refers to `line`.
    pub fn reference(&self, line: u64, from: u64) -> String {
        match self.origin(line) {
            origin if origin.file == self.origin(from).file => format!("on line {}", origin.line),
            origin => format!("at {origin}"),
        }
    }
}

/// The origin of every key, by its dotted path: `components.kubelet.args.--max-pods` in the cluster's document, and
/// `nodes.0.address` in the first node's. It is kept apart from the config, so that moving a line is no change.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Origins(pub BTreeMap<String, Origin>);

impl Origins {
    /// The origin of `path`, or else of its nearest ancestor that was written.
    pub fn nearest(&self, mut path: &str) -> Option<&Origin> {
        loop {
            if let Some(origin) = self.0.get(path) {
                return Some(origin);
            }
            path = path.rsplit_once('.')?.0;
        }
    }

    /// The origins of the Cluster document's keys.
    pub fn of_cluster(&self) -> Self {
        Self(self.0.clone().into_iter().filter(|(path, _)| !path.starts_with("nodes.")).collect())
    }

    /// Copies the origins of the Node document with index `from` in `other`, which here has the index `to`.
    pub fn take_node(&mut self, other: &Self, from: usize, to: usize) {
        let prefix = format!("nodes.{from}");
        for (path, origin) in &other.0 {
            if let Some(rest) = path.strip_prefix(&prefix).filter(|rest| rest.is_empty() || rest.starts_with('.')) {
                self.0.insert(format!("nodes.{to}{rest}"), origin.clone());
            }
        }
    }
}

/// One mistake in a config.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Problem {
    /// A path as in [`Origins`]. Empty for the file as a whole.
    pub path: String,
    pub message: String,
    pub hint: Option<String>,
    pub origin: Option<Origin>,
}

impl Problem {
    pub fn new(path: impl Into<String>, message: impl Into<String>) -> Self {
        Self { path: path.into(), message: message.into(), hint: None, origin: None }
    }

    pub fn hint(self, hint: impl Into<String>) -> Self {
        Self { hint: Some(hint.into()), ..self }
    }

    pub fn located(self, origins: &Origins) -> Self {
        let origin = self.origin.or_else(|| origins.nearest(&self.path).cloned());
        Self { origin, ..self }
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(origin) = &self.origin {
            write!(f, "{origin}: ")?;
        }
        if !self.path.is_empty() {
            write!(f, "{}: ", self.path)?;
        }
        f.write_str(&self.message)?;
        match &self.hint {
            Some(hint) => write!(f, "; {hint}"),
            None => Ok(()),
        }
    }
}
