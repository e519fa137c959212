//! An etcd member's data folder. Change it only while that member is not running.

use std::{
    fs,
    io::ErrorKind,
    path::{Path, PathBuf},
    time::SystemTime,
};

use anyhow::{Context, Result};
use evenkeel_config::Component;
use evenkeel_host::{facts::names_in, files, tree};
use evenkeel_plan::{
    etcd_data::{self, Found, Past, Preparation, UNFINISHED},
    layout::Layout,
    set_aside,
};
use tracing::info;

const MEMBER: &str = "member";

pub fn found(layout: &Layout, member: Component) -> Result<Found> {
    let folder = layout.etcd_folder(member);
    Ok(Found {
        member_folder: files::exists(&folder.join(MEMBER))?,
        log: has_log(&folder)?,
        unfinished: files::exists(&folder.join(UNFINISHED))?,
    })
}

/// Whether the data folder has a write-ahead log. One that cannot be read, as when descriptors run out, is an error.
pub fn has_log(folder: &Path) -> Result<bool> {
    let logs = folder.join(MEMBER).join("wal");
    let names = fs::read_dir(&logs).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let paths: Vec<PathBuf> = match names {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(false),
        names => names.with_context(|| format!("cannot read {}", logs.display()))?,
    };
    Ok(paths.iter().any(|path| path.extension().is_some_and(|ending| ending == "wal")))
}

/// Makes the folder ready for a start.
pub fn prepare(layout: &Layout, member: Component, past: Past, keep: u32) -> Result<()> {
    let folder = layout.etcd_folder(member);
    if !folder.is_dir() {
        files::ensure_dir(&folder, 0o700)?;
    }
    let aside = folder.join(UNFINISHED);
    match etcd_data::prepare(past, found(layout, member)?) {
        Preparation::None => return Ok(()),
        Preparation::Refuse => anyhow::bail!("its data is gone"),
        Preparation::Shelve => return shelve(layout, member, keep).map(drop),
        Preparation::SetAside => rename(&folder.join(MEMBER), &aside)?,
        Preparation::Discard => drop(tree::clear(&folder, |name| name == MEMBER)?),
    }
    info!("{member} had not finished its first start and begins again; the first try is in {}", aside.display());
    Ok(())
}

/// Sets the member's data aside, if it has any, and gives its new place. Then only the newest `keep` copies stay.
pub fn shelve(layout: &Layout, member: Component, keep: u32) -> Result<Option<PathBuf>> {
    let folder = layout.etcd_folder(member);
    if !files::exists(&folder.join(MEMBER))? {
        return Ok(None);
    }
    let shelf = folder.join(set_aside::FOLDER);
    files::ensure_dir(&shelf, 0o700)?;
    let time = humantime::format_rfc3339_seconds(SystemTime::now().max(SystemTime::UNIX_EPOCH)).to_string();
    let place = shelf.join(set_aside::next_name(&names_in(&shelf), &time));
    rename(&folder.join(MEMBER), &place)?;
    info!("set the data of {member} aside, in {}", place.display());
    let names = names_in(&shelf);
    for old in set_aside::surplus(&names, keep) {
        tree::clear(&shelf, |name| name == old)?;
        info!("removed {}, as {keep} newer copies are kept", shelf.join(old).display());
    }
    Ok(Some(place))
}

/// Oldest first.
pub fn copies(layout: &Layout, member: Component) -> Vec<PathBuf> {
    let shelf = layout.etcd_folder(member).join(set_aside::FOLDER);
    set_aside::in_order(&names_in(&shelf)).into_iter().map(|name| shelf.join(name)).collect()
}

/// Removes all of an auxiliary member's folder.
pub fn remove(layout: &Layout, member: Component) -> Result<()> {
    if files::exists(&layout.etcd_folder(member))? {
        tree::clear(&layout.state, |name| name == member.to_string())?;
        info!("removed the data of {member}, which has retired");
    }
    Ok(())
}

/// A power cut must not bring the data back under a seat that was stored afterwards.
pub fn rename(from: &Path, to: &Path) -> Result<()> {
    let moved = fs::rename(from, to).and_then(|()| files::sync_parent(to)).and_then(|()| files::sync_parent(from));
    moved.with_context(|| format!("cannot move {} to {}", from.display(), to.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_log_that_cannot_be_read_is_not_taken_for_a_missing_one() {
        let folder = tempfile::tempdir().unwrap();
        let layout = Layout { state: folder.path().into(), etcd: folder.path().join("etcd") };
        let logs = layout.etcd.join("member/wal");
        fs::create_dir_all(logs.parent().unwrap()).unwrap();
        assert!(!found(&layout, Component::Etcd).unwrap().log);

        // Root can read whatever the mode is, but not through a link to itself.
        std::os::unix::fs::symlink("wal", &logs).unwrap();
        for past in [Past::None, Past::Superseded, Past::Learning, Past::Voting] {
            let error = prepare(&layout, Component::Etcd, past, 3).unwrap_err();
            assert_eq!(error.to_string(), format!("cannot read {}", logs.display()));
            assert!(logs.is_symlink());
        }
    }
}
