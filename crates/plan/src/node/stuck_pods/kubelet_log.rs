//! What the kubelet has logged about a pod. A node may not read Events, so this is where it finds a cause.

use serde_json::Value;

const SYNC_ERROR: &str = "Error syncing pod, skipping";
const VOLUME_ERROR: &str = "No retries permitted until";
const LONGEST_CAUSE: usize = 300;

/// The lines that give an error for a whole pod or for one of its volumes, oldest first.
pub fn errors(log: &str) -> Vec<&str> {
    log.lines().filter(|line| line.contains(SYNC_ERROR) || line.contains(VOLUME_ERROR)).collect()
}

/// The innermost error of such a line, without the IDs, which say nothing to a reader.
pub fn cause(line: &str) -> String {
    // The operator may have set `--logging-format=json`.
    let fields: Value = serde_json::from_str(line).unwrap_or_default();
    let mut error = fields["err"].as_str().or(fields["msg"].as_str()).unwrap_or(line);
    for start in ["skipping\" err=\"", "). Error: ", "desc = "] {
        error = error.rsplit_once(start).map_or(error, |(_, rest)| rest);
    }
    error = error.split_once("\" pod=\"").map_or(error, |(error, _)| error);
    let plain = error.replace(|c: char| c == '\\' || c == '"' || c.is_control(), "");
    let is_id = |word: &str| word.len() == 64 && word.chars().all(|c| c.is_ascii_hexdigit());
    let mut words = plain.split(' ');
    let mut kept = Vec::new();
    while let Some(word) = words.next() {
        if ["(UniqueName:", "(UID:"].contains(&word) {
            words.next();
        } else if !is_id(word.trim_end_matches(':')) {
            kept.push(word);
        }
    }
    let text = kept.join(" ");
    let count = text.chars().count();
    if count <= LONGEST_CAUSE {
        return text;
    }
    // The start says what was tried, and the end why it failed.
    let start: String = text.chars().take(LONGEST_CAUSE / 3).collect();
    let end: String = text.chars().skip(count - 2 * LONGEST_CAUSE / 3).collect();
    format!("{start} ... {end}")
}
