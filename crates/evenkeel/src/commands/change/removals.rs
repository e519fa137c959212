//! Asks before a change removes anything.

use evenkeel_plan::rollout::removed_apis;

use crate::{confirm::Consent, failure::Failure};

/// The question names the removals itself, because `--quiet` hides the plan.
pub fn confirm(removed: &[String], consent: &Consent) -> Result<(), Failure> {
    if removed.is_empty() {
        return Ok(());
    }
    consent.ensure_possible("this change removes something", "apply").map_err(|failure| {
        let lines = removed.iter().map(|setting| format!("it removes {setting}"));
        let hint = if removed.iter().all(|removal| removed_apis::is_api(removal)) {
            "move its clients and manifests to a newer API version, and then run the command again with --yes"
        } else {
            "if that is meant, run the command again with --yes; if not, keep it in the file (see `evenkeel config show`)"
        };
        failure.details(lines).details(["nothing was changed".into()]).hint(hint)
    })?;
    consent.ask(&format!("\nThis change removes:\n  {}", removed.join("\n  ")))
}
