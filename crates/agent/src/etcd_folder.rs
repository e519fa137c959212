//! An etcd member's data folder. Change it only while that member is not running.

use std::{
    fs,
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

pub fn found(layout: &Layout, member: Component) -> Found {
    let folder = layout.etcd_folder(member);
    let mut logs = fs::read_dir(folder.join(MEMBER).join("wal")).into_iter().flatten().flatten();
    let log = logs.any(|entry| entry.path().extension().is_some_and(|ending| ending == "wal"));
    Found { member_folder: folder.join(MEMBER).exists(), log, unfinished: folder.join(UNFINISHED).exists() }
}

/// Makes the folder ready for a start.
pub fn prepare(layout: &Layout, member: Component, past: Past, keep: u32) -> Result<()> {
    let folder = layout.etcd_folder(member);
    if !folder.is_dir() {
        files::ensure_dir(&folder, 0o700)?;
    }
    let aside = folder.join(UNFINISHED);
    match etcd_data::prepare(past, found(layout, member)) {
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
    if !folder.join(MEMBER).exists() {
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
    if layout.etcd_folder(member).exists() {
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
