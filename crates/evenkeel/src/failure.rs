//! How a command fails: a cause, a fix and an exit status.

use std::process::ExitCode;

use console::style;
use evenkeel_api::diagnosis::Diagnosis;
use evenkeel_config::Problem;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

pub type Outcome = Result<ExitCode, Failure>;

#[derive(Debug, Deserialize, Serialize)]
pub struct Failure {
    status: u8,
    message: String,
    details: Vec<String>,
    hint: Option<String>,
    /// The mistakes in a config, which `details` has as text.
    problems: Vec<Problem>,
}

impl Failure {
    /// The work was tried and failed: status 1.
    pub fn new(message: impl Into<String>) -> Self {
        Self { status: 1, message: message.into(), details: Vec::new(), hint: None, problems: Vec::new() }
    }

    /// Bad usage or bad input, with nothing changed: status 2.
    pub fn bad_input(message: impl Into<String>) -> Self {
        Self { status: 2, ..Self::new(message) }
    }

    /// The same failure, with status 2.
    pub fn into_bad_input(self) -> Self {
        Self { status: 2, ..self }
    }

    pub fn bad_config(problems: &[Problem]) -> Self {
        let count = match problems.len() {
            1 => "a mistake".into(),
            count => format!("{count} mistakes"),
        };
        let failure = Self::bad_input(format!("the config has {count}; nothing was changed"));
        Self { problems: problems.into(), ..failure }.details(problems.iter().map(Problem::to_string))
    }

    pub fn details(mut self, lines: impl IntoIterator<Item = String>) -> Self {
        self.details.extend(lines);
        self
    }

    pub fn hint(self, hint: impl Into<String>) -> Self {
        Self { hint: Some(hint.into()), ..self }
    }

    /// One failure for those of several hosts. Its status is 2 only if all of theirs are.
    pub fn of_hosts(message: String, each: Vec<(String, Self)>) -> Self {
        let status = each.iter().map(|(_, failure)| failure.status).min().unwrap_or(1);
        let lines = each.into_iter().flat_map(|(host, Self { message, details, hint, .. })| {
            let rest = details.into_iter().chain(hint.map(|hint| format!("fix: {hint}")));
            [format!("{host}: {message}")]
                .into_iter()
                .chain(rest.map(|line| format!("  {}", line.replace('\n', "\n  "))))
        });
        Self { status, ..Self::new(message).details(lines) }
    }

    /// The same failure, with status 1, as something has been changed before it.
    pub fn after_changes(self) -> Self {
        Self { status: 1, ..self }
    }

    pub fn message(&self) -> &str {
        &self.message
    }

    pub fn as_json(&self) -> Value {
        json!({"ok": false, "error": self.message, "details": self.details, "hint": self.hint, "problems": self.problems})
    }

    pub fn report(self) -> ExitCode {
        let message = printable(&self.message);
        crate::output::alert(format_args!("{} {message}", style("error:").for_stderr().red().bold()));
        for line in self.details.iter().flat_map(|detail| detail.lines()) {
            crate::output::alert(format_args!("  {}", printable(line)));
        }
        if let Some(hint) = self.hint.as_deref().map(printable) {
            crate::output::alert(format_args!("{} {hint}", style("hint:").for_stderr().cyan().bold()));
        }
        ExitCode::from(self.status.clamp(1, 2))
    }
}

/// A failure can quote a log or come from another host, and must not send escape sequences to the terminal.
fn printable(text: &str) -> String {
    text.replace(|c: char| c.is_control() && !['\n', '\t'].contains(&c), "")
}

impl From<anyhow::Error> for Failure {
    fn from(error: anyhow::Error) -> Self {
        Self::new(error.to_string()).details(error.chain().skip(1).map(|cause| format!("because: {cause}")))
    }
}

impl From<evenkeel_backup::Error> for Failure {
    fn from(error: evenkeel_backup::Error) -> Self {
        Self { status: if error.is_bad_input() { 2 } else { 1 }, ..Diagnosis::from(error).into() }
    }
}

impl From<Diagnosis> for Failure {
    fn from(Diagnosis { message, details, hint }: Diagnosis) -> Self {
        Self { hint, ..Self::new(message).details(details) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn another_hosts_failure_is_no_success_and_loses_its_control_characters() {
        let sent: Failure =
            serde_json::from_value(json!({"status": 0, "message": "", "details": [], "problems": []})).unwrap();
        assert_eq!(sent.report(), ExitCode::from(1));
        assert_eq!(printable("a\x1b[2J\r\n\tb"), "a[2J\n\tb");
    }
}
