//! The mount table, and the file system under a path.

use std::{
    ffi::OsString,
    fs,
    os::unix::ffi::OsStringExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use evenkeel_plan::host::facts::Disk;
pub use evenkeel_plan::host::facts::Mount;
use rustix::{
    fs::{StatVfsMountFlags, statvfs},
    io::Errno,
    mount::{MountPropagationFlags, UnmountFlags, mount_change, unmount},
};

/// Every mount of the calling thread's namespace, in the kernel's order.
pub fn list() -> Result<Vec<Mount>> {
    let path = "/proc/thread-self/mountinfo";
    Ok(parse(&fs::read(path).with_context(|| format!("cannot read {path}"))?))
}

/// See proc_pid_mountinfo(5). Paths need not be UTF-8.
pub fn parse(mountinfo: &[u8]) -> Vec<Mount> {
    mountinfo.split(|byte| *byte == b'\n').filter_map(parse_line).collect()
}

fn parse_line(line: &[u8]) -> Option<Mount> {
    let fields: Vec<_> = line.split(|byte| *byte == b' ').collect();
    let text = |index: usize| Some(String::from_utf8_lossy(fields.get(index)?).into_owned());
    let dash = fields.iter().skip(6).position(|field| *field == b"-")? + 6;
    Some(Mount {
        device: text(2)?,
        root: unescape(fields[3]),
        point: unescape(fields[4]),
        shared: fields[6..dash].iter().any(|tag| tag.starts_with(b"shared:")),
        file_system: text(dash + 1)?,
        options: text(dash + 3)?,
    })
}

/// Spaces, tabs, newlines and backslashes are written as a backslash and three octal digits.
fn unescape(mut field: &[u8]) -> PathBuf {
    let mut bytes = Vec::new();
    while let Some((&first, rest)) = field.split_first() {
        if first == b'\\'
            && let Some((digits, after)) = rest.split_at_checked(3)
            && let Ok(byte) = u8::from_str_radix(&String::from_utf8_lossy(digits), 8)
        {
            bytes.push(byte);
            field = after;
        } else {
            bytes.push(first);
            field = rest;
        }
    }
    OsString::from_vec(bytes).into()
}

/// The path as the mount table would write it, with links followed as far as it exists.
pub fn resolve(path: &Path) -> PathBuf {
    let resolved = |known: &Path| {
        Some(known.canonicalize().ok()?.components().chain(path.strip_prefix(known).ok()?.components()).collect())
    };
    path.ancestors().find_map(resolved).unwrap_or_else(|| path.into())
}

/// The file system that holds `path`, or would if it were made.
pub fn disk(path: &Path, mounts: &[Mount]) -> Result<Disk> {
    let path = resolve(path);
    let existing = path.ancestors().find(|ancestor| ancestor.exists()).unwrap_or(&path);
    let usage = statvfs(existing).with_context(|| format!("cannot examine {}", existing.display()))?;
    let mount = Mount::containing(&path, mounts).cloned().unwrap_or_default();
    Ok(Disk {
        mount_point: mount.point,
        file_system: mount.file_system,
        free_bytes: usage.f_bavail.saturating_mul(usage.f_frsize),
        total_bytes: usage.f_blocks.saturating_mul(usage.f_frsize),
        read_only: usage.f_flag.contains(StatVfsMountFlags::RDONLY),
        no_exec: usage.f_flag.contains(StatVfsMountFlags::NOEXEC),
        shared: mount.shared,
    })
}

/// Unmounts it with all that is below it, also while it is in use.
pub fn detach(point: &Path, has_children: bool) -> Result<()> {
    let detach = || {
        // Otherwise the children's unmounting would propagate to the mounts that they are copies of.
        if has_children {
            mount_change(point, MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
        }
        unmount(point, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW)
    };
    match detach() {
        // It went with a peer.
        Err(Errno::INVAL | Errno::NOENT) => Ok(()),
        done => done.with_context(|| format!("cannot unmount {}", point.display())),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mount_is_read_with_its_escapes_and_tags() {
        let mount =
            parse_line(br"36 25 8:1 /data /mnt/my\040disk\134x rw shared:7 master:1 - ext4 /dev/sda1 rw").unwrap();
        assert_eq!((mount.point, mount.root), ("/mnt/my disk\\x".into(), "/data".into()));
        assert_eq!((mount.shared, mount.file_system.as_str()), (true, "ext4"));
        assert_eq!(parse(b"\n"), []);
    }
}
