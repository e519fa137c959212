//! Collects what is wrong with a site, so that all of it is reported together.

use std::collections::BTreeSet;

use evenkeel_config::{Lines, Problem};

#[derive(Clone, Default)]
pub struct Findings {
    pub lines: Lines,
    pub problems: Vec<Problem>,
    pub warnings: Vec<Problem>,
    /// The keys that were written in the wrong case and reported as unknown. They are not reported as missing too.
    pub miscased_keys: BTreeSet<String>,
}

/// A mistake, on a line as [`Lines`] counts them.
#[derive(Debug)]
pub struct Fault {
    line: u64,
    message: String,
    hint: String,
}

impl Fault {
    pub fn new(line: u64, message: impl Into<String>, hint: impl Into<String>) -> Self {
        Self { line, message: message.into(), hint: hint.into() }
    }

    pub fn located(self, lines: &Lines) -> Problem {
        Problem { origin: Some(lines.origin(self.line)), ..Problem::new("", self.message).hint(self.hint) }
    }
}

impl Findings {
    pub fn refuse(&mut self, fault: Fault) {
        self.problems.push(fault.located(&self.lines));
    }

    pub fn warn(&mut self, fault: Fault) {
        self.warnings.push(fault.located(&self.lines));
    }

    /// A fault is only a warning if it may be caused by a source that was allowed to be missing.
    pub fn refuse_unless(&mut self, is_excused: bool, fault: Fault) {
        if is_excused { self.warn(fault) } else { self.refuse(fault) }
    }

    pub fn take<T>(&mut self, outcome: Result<T, Fault>) -> Option<T> {
        outcome.map_err(|fault| self.refuse(fault)).ok()
    }
}

pub fn in_file_order(mut problems: Vec<Problem>) -> Vec<Problem> {
    problems.sort_by(|one, other| (&one.origin, &one.message).cmp(&(&other.origin, &other.message)));
    problems.dedup();
    problems
}
