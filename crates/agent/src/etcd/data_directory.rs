//! An etcd member's data directory. Change it only while that member is not running.

use std::{
    fs,
    io::ErrorKind,
    path::{Path, PathBuf},
    time::SystemTime,
};

use anyhow::{Context, Result};
use evenkeel_api::{
    etcd::local_member::DataHistory,
    layout::{Layout, SET_ASIDE, UNFINISHED},
};
use evenkeel_config::Component;
use evenkeel_host::{facts::names_in, files, tree};
use evenkeel_plan::{
    etcd::data_directory::{self, ObservedDataDirectory, Preparation},
    host::set_aside,
};
use tracing::info;

const MEMBER: &str = "member";

pub fn found(layout: &Layout, member: Component) -> Result<ObservedDataDirectory> {
    let directory = layout.etcd_directory(member);
    Ok(ObservedDataDirectory {
        member_directory: files::exists(&directory.join(MEMBER))?,
        log: has_log(&directory)?,
        unfinished: files::exists(&directory.join(UNFINISHED))?,
    })
}

/// Whether the data directory has a write-ahead log. One that cannot be read, as when descriptors run out, is an error.
pub fn has_log(directory: &Path) -> Result<bool> {
    let logs = directory.join(MEMBER).join("wal");
    let names = fs::read_dir(&logs).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let paths: Vec<PathBuf> = match names {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(false),
        names => names.with_context(|| format!("cannot read {}", logs.display()))?,
    };
    Ok(paths.iter().any(|path| path.extension().is_some_and(|extension| extension == "wal")))
}

/// Makes the directory ready for a start.
pub fn prepare(layout: &Layout, member: Component, past: DataHistory, keep: u32) -> Result<()> {
    let directory = layout.etcd_directory(member);
    if !directory.is_dir() {
        files::ensure_dir(&directory, 0o700)?;
    }
    let aside = directory.join(UNFINISHED);
    match data_directory::prepare(past, found(layout, member)?) {
        Preparation::None => return Ok(()),
        Preparation::Refuse => anyhow::bail!("its data is gone"),
        Preparation::Archive => return archive(layout, member, keep).map(drop),
        Preparation::SetAside => rename(&directory.join(MEMBER), &aside)?,
        Preparation::Discard => drop(tree::clear(&directory, |name| name == MEMBER)?),
    }
    info!("{member} had not finished its first start and begins again; the first try is in {}", aside.display());
    Ok(())
}

/// Sets the member's data aside, if it has any, and returns its new path. Then only the newest `keep` copies stay.
pub fn archive(layout: &Layout, member: Component, keep: u32) -> Result<Option<PathBuf>> {
    let directory = layout.etcd_directory(member);
    if !files::exists(&directory.join(MEMBER))? {
        return Ok(None);
    }
    let copies = directory.join(SET_ASIDE);
    files::ensure_dir(&copies, 0o700)?;
    let place = copies.join(set_aside::next_name(&names_in(&copies), SystemTime::now()));
    rename(&directory.join(MEMBER), &place)?;
    info!("set the data of {member} aside, in {}", place.display());
    let names = names_in(&copies);
    for old in set_aside::surplus(&names, keep) {
        tree::clear(&copies, |name| name == old)?;
        info!("removed {}, as {keep} newer copies are kept", copies.join(old).display());
    }
    Ok(Some(place))
}

/// Oldest first.
pub fn copies(layout: &Layout, member: Component) -> Vec<PathBuf> {
    let copies = layout.etcd_directory(member).join(SET_ASIDE);
    set_aside::in_order(&names_in(&copies)).into_iter().map(|name| copies.join(name)).collect()
}

/// Removes all of an auxiliary member's directory.
pub fn remove(layout: &Layout, member: Component) -> Result<()> {
    if files::exists(&layout.etcd_directory(member))? {
        tree::clear(&layout.state, |name| name == member.to_string())?;
        info!("removed the data of {member}, which has retired");
    }
    Ok(())
}

/// A power cut must not bring the data back under a member ID that was stored afterwards.
pub fn rename(from: &Path, to: &Path) -> Result<()> {
    let moved = fs::rename(from, to).and_then(|()| files::sync_parent(to)).and_then(|()| files::sync_parent(from));
    moved.with_context(|| format!("cannot move {} to {}", from.display(), to.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_log_that_cannot_be_read_is_not_taken_for_a_missing_one() {
        let directory = tempfile::tempdir().unwrap();
        let layout = Layout { state: directory.path().into(), etcd: directory.path().join("etcd") };
        let logs = layout.etcd.join("member/wal");
        fs::create_dir_all(logs.parent().unwrap()).unwrap();
        assert!(!found(&layout, Component::Etcd).unwrap().log);

        // Root can read whatever the mode is, but not through a link to itself.
        std::os::unix::fs::symlink("wal", &logs).unwrap();
        for past in [DataHistory::None, DataHistory::Superseded, DataHistory::Learning, DataHistory::Voting] {
            let error = prepare(&layout, Component::Etcd, past, 3).unwrap_err();
            assert_eq!(error.to_string(), format!("cannot read {}", logs.display()));
            assert!(logs.is_symlink());
        }
    }
}
