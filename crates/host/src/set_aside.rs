//! Moves what is damaged out of the way, and keeps it for the operator.

use std::{
    fs::{self, File},
    io::{self, ErrorKind},
    path::{Path, PathBuf},
    sync::Mutex,
    time::SystemTime,
};

use anyhow::{Context, Result};
use evenkeel_api::layout::Layout;
use evenkeel_plan::host::set_aside::{self, Place};

use crate::{facts::names_in, files, tree};

/// Two repairs at once would give their copies the same number.
static LOCK: Mutex<()> = Mutex::new(());

/// Moves a damaged file or directory aside, and returns its new path. The oldest copies are then removed.
pub fn keep(layout: &Layout, path: &Path) -> Result<PathBuf> {
    let rename = |copy: &Path| match fs::rename(path, copy) {
        Err(error) if error.kind() == ErrorKind::CrossesDevices && path.is_file() => {
            copy_file(path, copy)?;
            fs::remove_file(path)
        }
        moved => moved,
    };
    match (add_copy(Place::of(layout, path), path, rename), Place::beside(path)) {
        // A directory is too large to copy, so it stays on its disk.
        (Err(_), Some(beside)) if path.is_dir() => add_copy(beside, path, rename),
        (outcome, _) => outcome,
    }
}

/// As [`keep`], but the file stays in place, for a caller that replaces it atomically.
pub fn keep_copy(layout: &Layout, path: &Path) -> Result<PathBuf> {
    add_copy(Place::of(layout, path), path, |copy| copy_file(path, copy))
}

fn add_copy(place: Place, path: &Path, fill: impl FnOnce(&Path) -> io::Result<()>) -> Result<PathBuf> {
    let _lock = LOCK.lock();
    let Place { copies, relative } = place;
    let name = set_aside::next_name(&names_in(&copies), SystemTime::now());
    let copy = copies.join(&name).join(&relative);
    let add = || {
        files::ensure_dir(&copies, 0o700)?;
        files::ensure_dir(copy.parent().unwrap_or(&copies), 0o700)?;
        fill(&copy)?;
        anyhow::Ok(())
    };
    if let Err(error) = add() {
        let _ = tree::clear(&copies, |found| found == name);
        return Err(error).with_context(|| format!("cannot set {} aside", path.display()));
    }
    // The move is done, so neither of these may fail the repair. The next one removes what stays.
    let _ = files::sync_parent(&copy).and_then(|()| files::sync_parent(path));
    let names = names_in(&copies);
    let has_same_path = |name: &str| copies.join(name).join(&relative).symlink_metadata().is_ok();
    let surplus = set_aside::surplus_of_repairs(&names, has_same_path);
    let _ = tree::clear(&copies, |found| surplus.iter().any(|old| *old == found));
    Ok(copy)
}

fn copy_file(from: &Path, to: &Path) -> io::Result<()> {
    fs::copy(from, to)?;
    File::open(to)?.sync_all()
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use super::*;

    fn layout(directory: &tempfile::TempDir) -> Layout {
        let layout = Layout { state: directory.path().into(), etcd: directory.path().join("etcd") };
        fs::create_dir_all(layout.containerd_root().join("store")).unwrap();
        layout
    }

    #[test]
    fn a_directory_is_renamed_into_a_private_one() {
        let directory = tempfile::tempdir().unwrap();
        let layout = layout(&directory);
        let damaged = layout.containerd_root().join("store");
        let inode = damaged.metadata().unwrap().ino();
        let copy = keep(&layout, &damaged).unwrap();
        assert!(!damaged.exists());
        assert_eq!(copy.metadata().unwrap().ino(), inode);
        let copies = layout.containerd_root().join(set_aside::COPIES);
        assert!(copy.starts_with(&copies));
        assert_eq!(copies.metadata().unwrap().mode() & 0o777, 0o700);
    }

    #[test]
    fn a_directory_that_cannot_go_to_the_usual_place_stays_beside_where_it_was() {
        let directory = tempfile::tempdir().unwrap();
        let layout = layout(&directory);
        let damaged = layout.containerd_root().join("store/snapshots");
        fs::create_dir(&damaged).unwrap();
        // A mount needs root, so a file is in the way instead.
        fs::write(layout.containerd_root().join(set_aside::COPIES), "").unwrap();
        let copy = keep(&layout, &damaged).unwrap();
        assert!(copy.is_dir() && !damaged.exists());
        assert!(copy.starts_with(damaged.with_file_name(set_aside::COPIES)));
    }

    #[test]
    fn a_repair_that_repeats_or_fails_does_not_push_out_the_copies_of_others() {
        let directory = tempfile::tempdir().unwrap();
        let layout = layout(&directory);
        let damage = |name: &str, content: &str| {
            let path = layout.state.join(name);
            fs::write(&path, content).unwrap();
            keep_copy(&layout, &path).unwrap()
        };
        let other = damage("other", "other");
        let repeated = ["1", "2", "3"].map(|content| damage("repeated", content));
        assert!(keep(&layout, &layout.state.join("missing")).is_err());
        assert_eq!(fs::read_to_string(other).unwrap(), "other");
        assert_eq!(repeated.map(|copy| fs::read_to_string(copy).ok()), [None, Some("2".into()), Some("3".into())]);
        assert_eq!(names_in(&layout.state.join(set_aside::COPIES)).len(), 3);
    }
}
