//! Mounting, and deleting without crossing a mount.

use std::{ffi::CString, fs, io::ErrorKind, path::Path};

use anyhow::{Context, Result, bail};
use rustix::mount::{MountFlags, MountPropagationFlags as Propagation, mount_bind, mount_change, mount_remount};

use crate::{DIRECTORY_VARIABLE, directory::make_dir};

/// From now on no mount reaches the machine. The caller must have a mount namespace of its own.
pub fn make_private() -> Result<()> {
    mount_change("/", Propagation::PRIVATE | Propagation::REC).context("cannot make the mounts private")
}

/// Mounts a new file system, and makes the directory for it.
pub fn mount(kind: &str, target: &Path, options: &str) -> Result<()> {
    make_dir(target)?;
    rustix::mount::mount(kind, target, kind, MountFlags::empty(), CString::new(options)?.as_c_str())
        .with_context(|| format!("cannot mount {kind} at {}", target.display()))
}

pub fn bind(source: &Path, target: &Path, writable: bool) -> Result<()> {
    mount_bind(source, target).with_context(|| format!("cannot mount at {}", target.display()))?;
    if writable { Ok(()) } else { make_read_only(target) }
}

pub fn make_read_only(target: &Path) -> Result<()> {
    mount_remount(target, MountFlags::BIND | MountFlags::RDONLY, "")
        .with_context(|| format!("cannot make {} read-only", target.display()))
}

/// The lab makes no such link, so what it leads to is someone else's.
pub fn refuse_link(path: &Path) -> Result<()> {
    if path.is_symlink() {
        bail!("{} is a link; remove it, and set {DIRECTORY_VARIABLE} to keep labs on another disk", path.display());
    }
    Ok(())
}

/// Deletes the directory, unless something is mounted in it. What a host mounts is never visible here.
pub fn remove_tree(path: &Path) -> Result<()> {
    refuse_link(path)?;
    let path = match path.canonicalize() {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        resolved => resolved?,
    };
    if let Some(mount) = evenkeel_host::mounts::list()?.iter().find(|mount| mount.point.starts_with(&path)) {
        bail!("something is mounted at {}; unmount it, and try again", mount.point.display());
    }
    match fs::remove_dir_all(&path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        removed => removed.with_context(|| format!("cannot remove {}", path.display())),
    }
}
