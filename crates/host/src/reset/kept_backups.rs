//! Remembers the state folders in which a reset has left backups, as nothing else leads to a moved one afterwards.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
};

use anyhow::Result;
use evenkeel_plan::snapshots::DEFAULT_FOLDER;

use crate::{files, tree};

/// One state folder on each line.
const LIST: &str = "/var/lib/evenkeel-kept-backups";

pub fn state_folders() -> Result<BTreeSet<PathBuf>> {
    let listed = files::read_if_present(Path::new(LIST))?.unwrap_or_default();
    Ok(String::from_utf8_lossy(&listed).lines().map(PathBuf::from).filter(|folder| folder.is_absolute()).collect())
}

pub fn remember(state: &Path) -> Result<()> {
    let mut all = state_folders()?;
    all.insert(state.into());
    let text: String = all.iter().map(|folder| format!("{}\n", folder.display())).collect();
    files::ensure_file(Path::new(LIST), text.as_bytes(), 0o600).map(drop)
}

/// Deletes the backups alone: all else in those folders may be someone else's by now.
pub fn delete() -> Result<()> {
    for state in state_folders()?.iter().filter(|state| state.is_dir()) {
        tree::clear(state, |name| name == DEFAULT_FOLDER)?;
    }
    files::remove_file(Path::new(LIST)).map(drop)
}
