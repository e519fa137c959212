//! Deletes a tree without ever following a link or entering a mount.

use std::{
    ffi::{OsStr, OsString},
    os::{fd::OwnedFd, unix::ffi::OsStrExt},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use rustix::{
    fs::{AtFlags, Dir, Mode, OFlags, ResolveFlags, fstat, open, openat2, unlinkat},
    io::Errno,
};

const DIRECTORY: OFlags = OFlags::RDONLY.union(OFlags::DIRECTORY).union(OFlags::CLOEXEC);

/// A directory on the way down. Only the deepest is held open, so no depth that a container makes can exhaust us.
struct Level {
    inode: u64,
    left: Vec<OsString>,
}

/// Removes the entries of `directory` that `should_remove` accepts. Returns the mounts in the way, which stay with their parents.
///
/// `directory` itself may be a link or a mount point.
pub fn clear(directory: &Path, should_remove: impl Fn(&str) -> bool) -> Result<Vec<PathBuf>> {
    let mut path = directory.to_owned();
    let mut current = match open(directory, DIRECTORY, Mode::empty()) {
        Err(Errno::NOENT | Errno::NOTDIR) => return Ok(Vec::new()),
        opened => opened.with_context(|| cannot_remove(directory))?,
    };
    let mut top = read(&current).with_context(|| cannot_remove(directory))?;
    top.left.retain(|name| should_remove(&name.to_string_lossy()));
    let mut levels = vec![top];
    let mut mounts = Vec::new();
    while let Some(level) = levels.last_mut() {
        if let Some(name) = level.left.pop() {
            match remove(&current, &name) {
                Ok(()) | Err(Errno::NOENT) => {}
                Err(Errno::BUSY) => mounts.push(path.join(name)),
                Err(Errno::NOTEMPTY | Errno::EXIST) => {
                    path.push(&name);
                    current = enter(&current, &name).with_context(|| cannot_remove(&path))?;
                    levels.push(read(&current).with_context(|| cannot_remove(&path))?);
                }
                Err(error) => return Err(error).with_context(|| cannot_remove(&path.join(name))),
            }
            continue;
        }
        levels.pop();
        let Some(parent) = levels.last() else { break };
        current = leave(&current, parent).with_context(|| cannot_remove(&path))?;
        match remove(&current, path.file_name().unwrap_or_default()) {
            Err(Errno::NOTEMPTY | Errno::EXIST) if mounts.iter().any(|mount| mount.starts_with(&path)) => {}
            removed => removed.with_context(|| cannot_remove(&path))?,
        }
        path.pop();
    }
    Ok(mounts)
}

fn cannot_remove(path: &Path) -> String {
    format!("cannot remove {}", path.display())
}

/// The kernel answers "busy" for a mount point without asking the mounted file system, which may be a dead server's.
fn remove(directory: &OwnedFd, name: &OsStr) -> rustix::io::Result<()> {
    match unlinkat(directory, name, AtFlags::empty()) {
        Err(Errno::ISDIR) => unlinkat(directory, name, AtFlags::REMOVEDIR),
        other => other,
    }
}

/// Comparing device numbers would miss a bind mount of the same file system. `NO_XDEV` does not.
fn enter(directory: &OwnedFd, name: &OsStr) -> rustix::io::Result<OwnedFd> {
    openat2(directory, name, DIRECTORY, Mode::empty(), ResolveFlags::NO_XDEV | ResolveFlags::NO_SYMLINKS)
}

fn leave(directory: &OwnedFd, parent: &Level) -> Result<OwnedFd> {
    let above = enter(directory, "..".as_ref())?;
    ensure!(fstat(&above)?.st_ino == parent.inode, "it was moved meanwhile");
    Ok(above)
}

fn read(directory: &OwnedFd) -> rustix::io::Result<Level> {
    let names = Dir::read_from(directory)?.map(|entry| Ok(OsStr::from_bytes(entry?.file_name().to_bytes()).to_owned()));
    let mut left = names.collect::<rustix::io::Result<Vec<_>>>()?;
    left.retain(|name| name != "." && name != "..");
    Ok(Level { inode: fstat(directory)?.st_ino, left })
}

#[cfg(test)]
mod tests {
    use std::{fs, os::unix::fs::symlink};

    use rustix::fs::mkdirat;

    use super::*;

    #[test]
    fn chosen_entries_go_and_what_a_link_points_at_stays() {
        let dir = tempfile::tempdir().unwrap();
        let at = |name| dir.path().join(name);
        fs::create_dir_all(at("ours/inner")).unwrap();
        fs::create_dir(at("theirs")).unwrap();
        fs::write(at("theirs/data"), "kept").unwrap();
        fs::write(at("ours/inner").join(OsStr::from_bytes(b"\xff")), "").unwrap();
        symlink(at("theirs"), at("ours/inner/link")).unwrap();
        symlink(at("theirs"), at("ours-link")).unwrap();
        assert!(clear(dir.path(), |name| name.starts_with("ours")).unwrap().is_empty());
        assert_eq!(crate::facts::names_in(dir.path()), ["theirs".to_owned()].into());
        assert_eq!(fs::read(at("theirs/data")).unwrap(), b"kept");
    }

    #[test]
    fn a_tree_deeper_than_any_path_can_name_goes() {
        let dir = tempfile::tempdir().unwrap();
        let mut directory = open(dir.path(), DIRECTORY, Mode::empty()).unwrap();
        for _ in 0..3000 {
            mkdirat(&directory, "deep", Mode::RWXU).unwrap();
            directory = enter(&directory, "deep".as_ref()).unwrap();
        }
        drop(directory);
        clear(dir.path(), |_| true).unwrap();
        assert!(!dir.path().join("deep").exists());
    }
}
