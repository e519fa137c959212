//! Files that appear whole or not at all, with modes that no umask changes.

use std::{
    fs::{self, DirBuilder, File, OpenOptions, Permissions},
    io::{self, ErrorKind, Write},
    os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};

/// What had to be done to make a path match.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    None,
    Mode,
    Content,
}

/// Unlike `Path::exists`, it does not take a path that cannot be looked at for a missing one.
pub fn exists(path: &Path) -> Result<bool> {
    fs::exists(path).with_context(|| format!("cannot read {}", path.display()))
}

/// The file's content, or `None` if there is no such file.
pub fn read_if_present(path: &Path) -> Result<Option<Vec<u8>>> {
    absent_as_none(fs::read(path)).with_context(|| format!("cannot read {}", path.display()))
}

pub fn absent_as_none<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

/// Gives the file this content and mode, and touches nothing that is already right.
pub fn ensure_file(path: &Path, content: &[u8], mode: u32) -> Result<Change> {
    ensure_file_with(path, content, mode, || ())
}

/// As [`ensure_file`], and calls `before_write` if the content differs.
pub fn ensure_file_with(path: &Path, content: &[u8], mode: u32, before_write: impl FnOnce()) -> Result<Change> {
    let is_file = fs::symlink_metadata(path).is_ok_and(|found| found.is_file());
    if is_file && fs::read(path).is_ok_and(|found| found == content) {
        return ensure_mode(path, mode);
    }
    before_write();
    // One long write is cached in folios of up to 2 MiB, and a binary that runs from those keeps each one resident.
    replace(path, mode, |file| content.chunks(32 << 10).try_for_each(|part| file.write_all(part)))?;
    Ok(Change::Content)
}

/// Replaces the file with what `fill` writes: write, sync, rename, sync the directory.
pub fn replace(path: &Path, mode: u32, fill: impl FnOnce(&mut File) -> io::Result<()>) -> Result<()> {
    let temporary = temporary_beside(path);
    let write = || {
        absent_as_none(fs::remove_file(&temporary))?;
        let mut file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(&temporary)?;
        fill(&mut file)?;
        file.set_permissions(Permissions::from_mode(mode))?;
        file.sync_all()?;
        fs::rename(&temporary, path)?;
        sync_parent(path)
    };
    write()
        .inspect_err(|_| drop(fs::remove_file(&temporary)))
        .with_context(|| format!("cannot write {}", path.display()))
}

/// A fixed name, so that a power cut leaves at most one stray file, which the next write reuses.
pub fn temporary_beside(path: &Path) -> PathBuf {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    path.with_file_name(format!(".{name}.evenkeel-new"))
}

pub fn sync_parent(path: &Path) -> io::Result<()> {
    match path.parent() {
        Some(parent) if !parent.as_os_str().is_empty() => File::open(parent)?.sync_all(),
        _ => Ok(()),
    }
}

/// Makes the directory with this mode. Missing parents get 0755, and existing ones are left as they are.
pub fn ensure_dir(path: &Path, mode: u32) -> Result<Change> {
    if path.is_dir() {
        return ensure_mode(path, mode);
    }
    if let Some(parent) = path.parent().filter(|parent| !parent.as_os_str().is_empty() && !parent.is_dir()) {
        ensure_dir(parent, 0o755)?;
    }
    match DirBuilder::new().mode(0o700).create(path) {
        Err(_) if path.is_dir() => Ok(()),
        created => created.and_then(|()| sync_parent(path)),
    }
    .with_context(|| format!("cannot make the directory {}", path.display()))?;
    ensure_mode(path, mode)?;
    Ok(Change::Content)
}

/// Sets the mode, and makes the caller the owner: a private mode protects nothing under another owner.
pub fn ensure_mode(path: &Path, mode: u32) -> Result<Change> {
    let set = || -> io::Result<Change> {
        let found = fs::metadata(path)?;
        let owner = rustix::process::geteuid().as_raw();
        if found.mode() & 0o7777 == mode && found.uid() == owner {
            return Ok(Change::None);
        }
        if found.uid() != owner {
            std::os::unix::fs::chown(path, Some(owner), Some(rustix::process::getegid().as_raw()))?;
        }
        fs::set_permissions(path, Permissions::from_mode(mode))?;
        Ok(Change::Mode)
    };
    set().with_context(|| format!("cannot set the mode of {}", path.display()))
}

/// Removes the file, and says whether there was one.
pub fn remove_file(path: &Path) -> Result<bool> {
    // On a read-only disk the removal fails, and on a frozen one it hangs, even if there is no such file.
    if fs::symlink_metadata(path).is_err_and(|error| error.kind() == ErrorKind::NotFound) {
        return Ok(false);
    }
    let removed = absent_as_none(fs::remove_file(path)).with_context(|| format!("cannot remove {}", path.display()))?;
    Ok(removed.is_some())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_is_written_only_when_it_differs() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("file");
        assert_eq!(ensure_file(&path, b"one", 0o640).unwrap(), Change::Content);
        let inode = fs::metadata(&path).unwrap().ino();
        assert_eq!(ensure_file(&path, b"one", 0o640).unwrap(), Change::None);
        assert_eq!(ensure_file(&path, b"one", 0o600).unwrap(), Change::Mode);
        assert_eq!(fs::metadata(&path).unwrap().ino(), inode);
        assert_eq!(ensure_file(&path, b"two", 0o600).unwrap(), Change::Content);
        assert_eq!(fs::read(&path).unwrap(), b"two");
    }

    #[test]
    fn a_failed_write_leaves_the_old_file_and_nothing_else() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("file");
        fs::write(&path, "old").unwrap();
        let error = replace(&path, 0o600, |file| file.write_all(b"half").and(Err(io::Error::other("disk full"))));
        assert!(format!("{:#}", error.unwrap_err()).ends_with("file: disk full"));
        assert_eq!(fs::read(&path).unwrap(), b"old");
        assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 1);
    }

    #[test]
    fn a_link_in_the_way_is_replaced_and_not_followed() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("file");
        let target = dir.path().join("target");
        fs::write(&target, "same").unwrap();
        std::os::unix::fs::symlink(&target, &path).unwrap();
        assert_eq!(ensure_file(&path, b"same", 0o600).unwrap(), Change::Content);
        assert!(fs::symlink_metadata(&path).unwrap().is_file());
    }

    #[test]
    fn missing_parents_are_open_and_the_directory_has_its_own_mode() {
        let dir = tempfile::tempdir().unwrap();
        ensure_dir(&dir.path().join("a/b"), 0o700).unwrap();
        let mode = |name| fs::metadata(dir.path().join(name)).unwrap().mode() & 0o777;
        assert_eq!((mode("a"), mode("a/b")), (0o755, 0o700));
    }
}
