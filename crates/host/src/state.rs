//! Locates the state directory, and holds the locks for commands and for the agent.

use std::{
    fs::{self, File, OpenOptions, TryLockError},
    io,
    os::unix::fs::{MetadataExt, OpenOptionsExt},
    path::Path,
};

use anyhow::{Context, Result, bail};
use evenkeel_api::layout::{self, Layout};
use evenkeel_config::Paths;
use serde::{Deserialize, Serialize};

use crate::{files, stored_format};

const FORMAT: u32 = 1;
const COMMAND_LOCK: &str = "/run/evenkeel.lock";

#[derive(Serialize, Deserialize)]
struct Location {
    format: u32,
    paths: Paths,
}

/// Where this node's state is, whether or not there is any.
pub fn locate() -> Result<Layout> {
    let Some(bytes) = files::read_if_present(Path::new(layout::LOCATION_FILE))? else {
        return Ok(Layout::new(&Paths::default()));
    };
    layout_in(&bytes)
}

fn layout_in(bytes: &[u8]) -> Result<Layout> {
    stored_format::refuse_newer(Path::new(layout::LOCATION_FILE), bytes, "format", FORMAT)?;
    let location: Location = serde_json::from_slice(bytes).with_context(|| {
        format!(
            "{} is damaged; remove it and run `evenkeel up -c FILE` with the config that names the directories",
            layout::LOCATION_FILE
        )
    })?;
    Ok(Layout::new(&location.paths))
}

/// Leaves the pointer that [`locate`] follows.
pub fn save_location(paths: &Paths) -> Result<()> {
    let file = Path::new(layout::LOCATION_FILE);
    if Layout::new(paths) == Layout::new(&Paths::default()) {
        return files::remove_file(file).map(drop);
    }
    files::ensure_dir(Path::new(layout::DEFAULT_STATE), 0o711)?;
    files::ensure_file(file, &serde_json::to_vec_pretty(&Location { format: FORMAT, paths: paths.clone() })?, 0o600)
        .map(drop)
}

/// Keeps other commands from changing the node until the result is dropped.
///
/// The file is outside our directories, so that `reset` cannot delete it from under its holder. It is removed on release.
pub fn lock_commands() -> Result<CommandLock> {
    let lock = || loop {
        let file = open_lock(COMMAND_LOCK)?;
        file.lock()?;
        if file.metadata()?.nlink() > 0 {
            return io::Result::Ok(CommandLock { _held: file });
        }
    };
    lock().with_context(|| format!("cannot lock {COMMAND_LOCK}"))
}

pub struct CommandLock {
    _held: File,
}

impl Drop for CommandLock {
    fn drop(&mut self) {
        let _ = fs::remove_file(COMMAND_LOCK);
    }
}

fn open_lock(path: &str) -> io::Result<File> {
    OpenOptions::new().append(true).create(true).mode(0o600).open(path)
}

/// Takes the lock that only one agent can hold.
pub fn lock_agent() -> Result<File> {
    let path = layout::AGENT_LOCK;
    let file = open_lock(path).with_context(|| format!("cannot open {path}"))?;
    match file.try_lock() {
        Ok(()) => Ok(file),
        Err(TryLockError::WouldBlock) => bail!("another agent is running on this node"),
        Err(TryLockError::Error(error)) => Err(error).with_context(|| format!("cannot lock {path}")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_location_of_format_1_opens_whole() {
        let layout = layout_in(include_bytes!("../../evenkeel/tests/formats/1/location.json")).unwrap();
        assert_eq!(layout, Layout { state: "/data/evenkeel".into(), etcd: "/fast/etcd".into() });
    }

    #[test]
    fn a_newer_location_is_not_taken_for_a_damaged_one() {
        let refusal = |text: &str| layout_in(text.as_bytes()).unwrap_err().to_string();
        assert_eq!(
            refusal(r#"{"format": 2}"#),
            "/var/lib/evenkeel/location.json was written by a newer evenkeel, in format 2; use that one"
        );
        assert!(refusal(r#"{"format": 1}"#).contains("is damaged"));
    }
}
