//! The mount table, mounting, and deleting without crossing a mount.

use std::{
    ffi::{CString, OsString},
    fs,
    io::ErrorKind,
    os::unix::ffi::OsStringExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};
use rustix::mount::{MountFlags, MountPropagationFlags as Propagation, mount_bind, mount_change, mount_remount};

use crate::{DIRECTORY_VARIABLE, directory::make_dir};

#[derive(Debug, PartialEq, Eq)]
pub struct Mount {
    /// The part of the file system that is mounted.
    pub root: PathBuf,
    pub point: PathBuf,
    pub kind: String,
    pub options: Vec<String>,
}

pub fn table() -> Result<Vec<Mount>> {
    Ok(parse(&fs::read("/proc/thread-self/mountinfo").context("cannot read the mount table")?))
}

pub fn parse(mountinfo: &[u8]) -> Vec<Mount> {
    let mount = |line: &[u8]| {
        let fields: Vec<_> = line.split(|byte| *byte == b' ').collect();
        let separator = fields.iter().position(|field| field == b"-")?;
        let text = |index: usize| fields.get(separator + index).map(|field| String::from_utf8_lossy(field));
        Some(Mount {
            root: unescape(fields.get(3)?),
            point: unescape(fields.get(4)?),
            kind: text(1)?.into(),
            options: text(3)?.split(',').map(String::from).collect(),
        })
    };
    mountinfo.split(|byte| *byte == b'\n').filter_map(mount).collect()
}

/// The kernel writes blanks and backslashes as a backslash and three octal digits.
fn unescape(field: &[u8]) -> PathBuf {
    let mut pieces = field.split(|byte| *byte == b'\\');
    let mut bytes = pieces.next().unwrap_or_default().to_vec();
    for (digits, rest) in pieces.filter_map(|piece| piece.split_at_checked(3)) {
        bytes.push(digits.iter().fold(0, |byte: u8, digit| byte << 3 | digit & 7));
        bytes.extend(rest);
    }
    OsString::from_vec(bytes).into()
}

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
    if let Some(mount) = table()?.iter().find(|mount| mount.point.starts_with(&path)) {
        bail!("something is mounted at {}; unmount it, and try again", mount.point.display());
    }
    match fs::remove_dir_all(&path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        removed => removed.with_context(|| format!("cannot remove {}", path.display())),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escaped_paths_and_optional_fields_are_understood() {
        let found = parse(b"40 3 0:36 /a /mnt/my\\040disk\\134x rw shared:1 master:2 - cgroup none rw,cpu\n\n");
        let options = vec!["rw".into(), "cpu".into()];
        assert_eq!(
            found,
            [Mount { root: "/a".into(), point: "/mnt/my disk\\x".into(), kind: "cgroup".into(), options }]
        );
    }
}
