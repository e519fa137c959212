//! Remembers the state directories in which a reset has left backups, as nothing else leads to a moved one afterwards.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
};

use anyhow::Result;
use evenkeel_plan::recovery::backups::DEFAULT_DIRECTORY;

use crate::{files, tree};

/// One state directory on each line.
const LIST: &str = "/var/lib/evenkeel-kept-backups";

pub fn state_directories() -> Result<BTreeSet<PathBuf>> {
    let listed = files::read_if_present(Path::new(LIST))?.unwrap_or_default();
    Ok(String::from_utf8_lossy(&listed)
        .lines()
        .map(PathBuf::from)
        .filter(|directory| directory.is_absolute())
        .collect())
}

pub fn remember(state: &Path) -> Result<()> {
    let mut all = state_directories()?;
    all.insert(state.into());
    let text: String = all.iter().map(|directory| format!("{}\n", directory.display())).collect();
    files::ensure_file(Path::new(LIST), text.as_bytes(), 0o600).map(drop)
}

/// Deletes the backups alone: all else in those directories may be someone else's by now.
pub fn delete() -> Result<()> {
    for state in state_directories()?.iter().filter(|state| state.is_dir()) {
        tree::clear(state, |name| name == DEFAULT_DIRECTORY)?;
    }
    files::remove_file(Path::new(LIST)).map(drop)
}
