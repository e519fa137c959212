//! Project quotas of XFS and ext4. No library wraps these calls.
#![allow(unsafe_code)]

use std::{fs::File, io, os::fd::AsRawFd, path::Path};

use anyhow::{Context, Result, bail};
use evenkeel_api::volumes::Location;
use evenkeel_plan::storage::size;

const PRJQUOTA: libc::c_int = 2;
const Q_XGETQSTATV: libc::c_int = 0x5808;
const FS_QUOTA_PDQ_ENFD: u16 = 1 << 5;
const FS_XFLAG_PROJINHERIT: u32 = 0x200;
const FS_IOC_FSGETXATTR: libc::Ioctl = libc::_IOR::<Attributes>(b'X' as u32, 31);
const FS_IOC_FSSETXATTR: libc::Ioctl = libc::_IOW::<Attributes>(b'X' as u32, 32);
/// `quotactl` counts limits in these.
const QUOTA_BLOCK: u64 = 1024;
/// Far above the projects of operators, and those of the kubelet, which begin at 2^20.
const PROJECTS: std::ops::Range<u32> = 1 << 30..1 << 31;

/// The kernel's `fsxattr`.
#[repr(C)]
#[derive(Default)]
struct Attributes {
    flags: u32,
    extent_size: u32,
    extents: u32,
    project: u32,
    rest: [u32; 3],
}

/// The kernel's `fs_quota_statv`.
#[repr(C)]
#[derive(Default)]
struct State {
    version: i8,
    padding: u8,
    flags: u16,
    cached: u32,
    rest: [u64; 19],
}

/// Whether the disk of this directory enforces project quotas, and the kernel (5.14 or later) lets us set them.
pub fn is_enforced(directory: &File) -> bool {
    let mut state = State { version: 1, ..State::default() };
    // SAFETY: the command takes an `fs_quota_statv`.
    let answer = unsafe { quotactl(directory, Q_XGETQSTATV, 0, &mut state) };
    answer.is_ok() && state.flags & FS_QUOTA_PDQ_ENFD != 0
}

/// The project that we have given the volume. One that it shares with its directory is the operator's.
pub fn project_of(location: &Location) -> Option<u32> {
    let own = attributes(&File::open(location.data()).ok()?).ok()?.project;
    let inherited = attributes(&File::open(location.directory()).ok()?).ok()?.project;
    (own != inherited && PROJECTS.contains(&own)).then_some(own)
}

/// Gives the empty directory a project that nothing else on its disk has.
pub fn assign_project(directory: &Path) -> Result<u32> {
    let opened = File::open(directory)?;
    for _ in 0..100 {
        let project = fastrand::u32(PROJECTS);
        let found = usage(&opened, project).context("cannot read a project's quota")?;
        if found.dqb_curinodes != 0 || found.dqb_bhardlimit != 0 {
            continue;
        }
        let before = attributes(&opened)?;
        let wanted = Attributes { project, flags: before.flags | FS_XFLAG_PROJINHERIT, ..before };
        // SAFETY: the request reads an `fsxattr`.
        checked(unsafe { libc::ioctl(opened.as_raw_fd(), FS_IOC_FSSETXATTR, &wanted) }.into())
            .with_context(|| format!("cannot give {} a project", directory.display()))?;
        return Ok(project);
    }
    bail!("the disk of {} has no free project", directory.display())
}

/// Raises the project's limits to those of a claim of this size. It never lowers them.
pub fn raise_limit(on_disk: &File, project: u32, bytes: u64) -> Result<()> {
    let before = usage(on_disk, project).context("cannot read the volume's quota")?;
    let blocks = bytes.div_ceil(QUOTA_BLOCK).max(before.dqb_bhardlimit);
    set_limits(on_disk, project, blocks, size::inode_limit(bytes).max(before.dqb_ihardlimit))
}

pub fn remove_limit(on_disk: &File, project: u32) -> Result<()> {
    set_limits(on_disk, project, 0, 0)
}

fn set_limits(on_disk: &File, project: u32, blocks: u64, inodes: u64) -> Result<()> {
    let mut limits = libc::dqblk { dqb_bhardlimit: blocks, dqb_ihardlimit: inodes, ..no_quota() };
    limits.dqb_valid = libc::QIF_LIMITS;
    // SAFETY: the command takes a `dqblk`.
    unsafe { quotactl(on_disk, libc::Q_SETQUOTA, project, &mut limits) }.context("cannot set the volume's quota")?;
    // A limit that a power cut loses would leave the volume with none.
    Ok(rustix::fs::syncfs(on_disk)?)
}

fn usage(on_disk: &File, project: u32) -> io::Result<libc::dqblk> {
    let mut found = no_quota();
    // SAFETY: the command takes a `dqblk`.
    let answer = unsafe { quotactl(on_disk, libc::Q_GETQUOTA, project, &mut found) };
    // XFS has no entry for a project that is not in use.
    crate::files::absent_as_none(answer)?;
    Ok(found)
}

fn no_quota() -> libc::dqblk {
    // SAFETY: it holds only integers.
    unsafe { std::mem::zeroed() }
}

fn attributes(file: &File) -> io::Result<Attributes> {
    let mut found = Attributes::default();
    // SAFETY: the request writes an `fsxattr`.
    checked(unsafe { libc::ioctl(file.as_raw_fd(), FS_IOC_FSGETXATTR, &mut found) }.into())?;
    Ok(found)
}

/// # Safety
///
/// `T` must have the layout that the command reads or writes.
unsafe fn quotactl<T>(on_disk: &File, command: libc::c_int, project: u32, data: &mut T) -> io::Result<()> {
    let command = libc::QCMD(command, PRJQUOTA);
    let data = std::ptr::from_mut(data);
    // SAFETY: the descriptor is open, and the caller vouches for the data.
    checked(unsafe { libc::syscall(libc::SYS_quotactl_fd, on_disk.as_raw_fd(), command, project, data) })
}

fn checked(result: libc::c_long) -> io::Result<()> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

const _: () = assert!(size_of::<Attributes>() == 28 && size_of::<State>() == 160);
