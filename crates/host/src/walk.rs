//! Walks a directory of ours without leaving it through a link or a mount.

use std::{
    fs,
    path::{Path, PathBuf},
};

use rustix::fs::{AtFlags, CWD, FileType, Statx, StatxAttributes, StatxFlags, statx};

pub struct Entry {
    pub path: PathBuf,
    pub is_directory: bool,
}

/// The files and directories below `root`, each directory before what is in it.
pub fn entries(root: &Path) -> Vec<Entry> {
    let mut found = Vec::new();
    if let Ok(top) = statx(CWD, root, AtFlags::empty(), StatxFlags::TYPE) {
        collect(root, &top, &mut found);
    }
    found
}

fn collect(directory: &Path, top: &Statx, found: &mut Vec<Entry>) {
    for path in fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path()) {
        let Ok(stat) = statx(CWD, &path, AtFlags::SYMLINK_NOFOLLOW, StatxFlags::TYPE) else { continue };
        let kind = FileType::from_raw_mode(stat.stx_mode.into());
        // On an overlay a file reports the device of its layer, so only directories are told by their device.
        let other_device =
            kind.is_dir() && (stat.stx_dev_major, stat.stx_dev_minor) != (top.stx_dev_major, top.stx_dev_minor);
        if other_device
            || stat.stx_attributes.contains(StatxAttributes::MOUNT_ROOT)
            || !(kind.is_dir() || kind.is_file())
        {
            continue;
        }
        found.push(Entry { path: path.clone(), is_directory: kind.is_dir() });
        if kind.is_dir() {
            collect(&path, top, found);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn links_are_neither_listed_nor_followed() {
        let ours = tempfile::tempdir().unwrap();
        let theirs = tempfile::tempdir().unwrap();
        fs::write(theirs.path().join("data"), "").unwrap();
        fs::create_dir(ours.path().join("a")).unwrap();
        fs::write(ours.path().join("a/b"), "").unwrap();
        std::os::unix::fs::symlink(theirs.path(), ours.path().join("link")).unwrap();
        let paths: Vec<_> = entries(ours.path()).into_iter().map(|entry| entry.path).collect();
        assert_eq!(paths, [ours.path().join("a"), ours.path().join("a/b")]);
    }
}
