//! Collects what is wrong with a config, so that all of it is reported together.

use crate::Problem;

#[derive(Default)]
pub struct Report {
    pub problems: Vec<Problem>,
    pub warnings: Vec<Problem>,
}

impl Report {
    pub fn refuse(&mut self, path: &str, message: impl Into<String>, hint: impl Into<String>) {
        self.problems.push(Problem::new(path, message).hint(hint));
    }

    /// The file `name`, which the config gives at `path`, cannot be used.
    pub fn refuse_file(&mut self, path: &str, name: &str, why: &str) {
        let message = format!("cannot use `{}`: {why}", name.escape_debug());
        self.refuse(path, message, "a relative name starts from the config file's directory");
    }

    pub fn warn(&mut self, path: &str, message: impl Into<String>, hint: impl Into<String>) {
        self.warnings.push(Problem::new(path, message).hint(hint));
    }

    /// Whether a mistake is known at or below `path`. A default stands in for a value that could not be read, and a
    /// rule that relates two values must not blame the operator for that.
    pub fn has_refused(&self, path: &str) -> bool {
        self.problems
            .iter()
            .filter_map(|problem| problem.path.strip_prefix(path))
            .any(|rest| rest.is_empty() || rest.starts_with('.'))
    }
}

pub fn join(path: &str, key: impl std::fmt::Display) -> String {
    if path.is_empty() { key.to_string() } else { format!("{path}.{key}") }
}

/// A hint that names the choice nearest to what was written, or lists all choices if none is near.
pub fn suggest(written: &str, choices: &[&str]) -> String {
    did_you_mean(written, choices).unwrap_or_else(|| format!("choose from {}", choices.join(", ")))
}

/// A hint that names the choice nearest to what was written, if one is near.
pub fn did_you_mean(written: &str, choices: &[&str]) -> Option<String> {
    let written = written.to_lowercase();
    let similarity = |choice: &str| {
        let choice = choice.to_lowercase();
        let edits = strsim::normalized_damerau_levenshtein(&written, &choice);
        let part = written.len() > 2 && (choice.contains(&written) || written.contains(&choice));
        if part { edits.max(0.6) } else { edits }
    };
    let nearest = choices.iter().max_by(|a, b| similarity(a).total_cmp(&similarity(b)))?;
    if similarity(nearest) < 0.5 {
        return None;
    }
    Some(format!("did you mean `{nearest}`?"))
}
