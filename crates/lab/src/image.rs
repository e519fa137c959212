//! A disk of a fixed size: an ext4 image on a loop device. It can fill up, and a power cut loses what was not synced.

use std::{
    fs::{self, File},
    os::unix::fs::MetadataExt,
    path::Path,
    process::Command,
    thread,
};

use anyhow::{Context, Result, ensure};
use rustix::{
    fs::{major, minor},
    thread::UnshareFlags,
};

use crate::{daemon, mounts, sys, wait};

/// Makes an image that holds a copy of the directory.
pub fn make(image: &Path, content: &Path, bytes: u64) -> Result<()> {
    File::create(image)?.set_len(bytes)?;
    // A new file reads as zeroes already. With no blocks kept for root, a full disk is full for everyone.
    let options = ["-q", "-F", "-m", "0", "-E", "lazy_journal_init=1,nodiscard", "-d"];
    run(daemon::command("mkfs.ext4").args(options).args([content, image])).map(drop)
}

/// Mounts it in the caller's mount namespace, which must be private. The loop device goes with the last user.
pub fn mount(image: &Path, target: &Path) -> Result<()> {
    // `mount` would share a loop device that is still there, and with it a file system that has lost its power.
    wait::until("the disk to be released", || Ok(devices(image)?.is_empty()))?;
    run(daemon::command("mount").args(["-n", "-t", "ext4", "-o", "loop,noinit_itable"]).args([image, target])).map(drop)
}

/// Does the work on a thread that alone sees the image at `target`. Files that it opens stay usable.
pub fn with_mounted<T: Send>(image: &Path, target: &Path, work: impl FnOnce() -> T + Send) -> Result<T> {
    let enter = || {
        sys::unshare(UnshareFlags::NEWNS).context("cannot make a mount namespace")?;
        mounts::make_private()?;
        mount(image, target).map(|()| work())
    };
    thread::scope(|scope| scope.spawn(enter).join()).unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// Makes the file system at `root` drop all that has not reached the image, and take no further write.
pub fn lose_power(image: &Path, root: &Path) -> Result<()> {
    let root = open_if_on_image(image, root)?;
    sys::shut_down_file_system(&root).context("cannot cut the disk's power")
}

/// Opens a directory after proving that it is on the image, and so on none of the machine's own file systems.
pub fn open_if_on_image(image: &Path, directory: &Path) -> Result<File> {
    let opened = File::open(directory).with_context(|| format!("cannot open {}", directory.display()))?;
    let device = opened.metadata()?.dev();
    let is_ours = devices(image)?.contains(&format!("{}:{}", major(device), minor(device)));
    ensure!(is_ours, "{} is not on the host's own disk", directory.display());
    Ok(opened)
}

/// The numbers of the loop devices that lead to the image.
fn devices(image: &Path) -> Result<Vec<String>> {
    fs::metadata(image).with_context(|| format!("cannot find {}", image.display()))?;
    let listed = run(daemon::command("losetup").args(["--noheadings", "--output=MAJ:MIN", "--associated"]).arg(image))?;
    Ok(listed.split_whitespace().map(String::from).collect())
}

fn run(command: &mut Command) -> Result<String> {
    let binary = command.get_program().display().to_string();
    let output = command.output().with_context(|| format!("cannot run {binary}"))?;
    ensure!(output.status.success(), "{binary} failed: {}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(String::from_utf8_lossy(&output.stdout).into())
}
