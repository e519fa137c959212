//! What a restarted agent needs to take over the rules for NetworkPolicies with no controller in reach.
//!
//! Like the rules, it ends with the boot.

use std::{
    collections::BTreeSet,
    fs::{self, File, OpenOptions},
    io::{BufRead, BufReader, BufWriter, Write},
    path::Path,
};

use anyhow::Result;
use evenkeel_plan::network::policy_feed::follower::Update;

use crate::files;

/// An update on each line.
const JOURNAL: &str = "/run/evenkeel/agent/network-policies.jsonl";
const ADMITTED: &str = "/run/evenkeel/agent/network-policy-sandboxes.json";
const MODE: u32 = 0o600;

/// A line that the agent's end has cut short was never applied.
pub fn updates() -> impl Iterator<Item = Update> {
    let lines = File::open(JOURNAL).into_iter().flat_map(|file| BufReader::new(file).lines());
    lines.map_while(|line| serde_json::from_str(&line.ok()?).ok())
}

/// Returns the journal's size.
pub fn write(update: &Update) -> Result<u64> {
    let write_line = |file: &mut File| {
        let mut file = BufWriter::new(file);
        serde_json::to_writer(&mut file, update)?;
        writeln!(file)?;
        file.flush()
    };
    if update.is_snapshot {
        files::replace(Path::new(JOURNAL), MODE, write_line)?;
    } else {
        if !Path::new(JOURNAL).exists() {
            files::ensure_file(Path::new(JOURNAL), b"", MODE)?;
        }
        write_line(&mut OpenOptions::new().append(true).open(JOURNAL)?)?;
    }
    Ok(fs::metadata(JOURNAL)?.len())
}

pub fn remove_updates() -> Result<()> {
    files::remove_file(Path::new(JOURNAL)).map(drop)
}

/// The sandboxes that the rules know. Absent while there are no rules.
pub fn admitted() -> Option<BTreeSet<String>> {
    serde_json::from_slice(&fs::read(ADMITTED).ok()?).ok()
}

/// After a failure there is no list, which is better than an outdated one.
pub fn set_admitted(sandboxes: Option<&BTreeSet<String>>) -> Result<()> {
    let path = Path::new(ADMITTED);
    let Some(sandboxes) = sandboxes else { return files::remove_file(path).map(drop) };
    files::ensure_file(path, &serde_json::to_vec(sandboxes)?, MODE)
        .map(drop)
        .inspect_err(|_| drop(fs::remove_file(path)))
}
