//! Asks before a change removes anything.

use crate::{confirm::Consent, failure::Failure};

/// The question names the removals itself, because `--quiet` hides the plan.
pub fn confirm(removed: &[String], consent: &Consent) -> Result<(), Failure> {
    if removed.is_empty() {
        return Ok(());
    }
    consent.ensure_possible("this change removes something", "apply").map_err(|failure| {
        let lines = removed.iter().map(|setting| format!("it removes {setting}"));
        failure.details(lines).details(["nothing was changed".into()]).hint(
            "if that is meant, run the command again with --yes; if not, keep it in the file (see `evenkeel config show`)",
        )
    })?;
    consent.ask(&format!("\nThis change removes:\n  {}", removed.join("\n  ")))
}
