//! The local volumes on this host's disks: plain directories, directories under a project quota, and images.

mod image;
mod quota;

use std::{
    collections::BTreeSet,
    fs::{self, File, TryLockError},
    path::{Path, PathBuf},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use evenkeel_api::{
    layout::{KUBELET_ROOT, Layout},
    volumes::{Location, Reply, Stored, is_valid_directory},
};
use evenkeel_plan::{host::facts::Mount, storage::node::DEFAULT_DIRECTORY};

use self::image::Image;
use crate::{
    binaries::{self, Output},
    facts::names_in,
    files, mounts, tree,
};

const WAITS_FOR_LOCK: Duration = Duration::from_secs(15);
const MOUNT_FAILURE: &str = "/run/evenkeel/agent/volume-mount-failure";
const MOUNT_AGAIN_AFTER: Duration = Duration::from_secs(120);
/// A check of a large file system can take hours, and would only begin again.
const BINARY_TIMEOUT: Duration = Duration::from_hours(24);

/// The right to change the volumes in one directory.
struct DirectoryLock(File);

impl DirectoryLock {
    fn take(directory: &Path) -> Result<Self> {
        let opened = File::open(directory).with_context(|| format!("cannot open {}", directory.display()))?;
        let began = Instant::now();
        loop {
            match opened.try_lock() {
                Ok(()) => return Ok(Self(opened)),
                Err(TryLockError::WouldBlock) if began.elapsed() < WAITS_FOR_LOCK => {
                    thread::sleep(Duration::from_millis(20));
                }
                Err(TryLockError::WouldBlock) => bail!("other work on the volumes in {} goes on", directory.display()),
                Err(TryLockError::Error(error)) => bail!("cannot lock {}: {error}", directory.display()),
            }
        }
    }

    /// The binary inherits the lock, so an agent that restarts cannot mount an image that `e2fsck` still writes to.
    fn run(&self, binary: &str, args: &[&str]) -> Result<Output> {
        binaries::attempt_with(binary, args, self.0.try_clone()?, BINARY_TIMEOUT)
            .with_context(|| format!("cannot run {binary}"))
    }
}

fn directories_file(layout: &Layout) -> PathBuf {
    layout.node_directory().join("volume-folders")
}

/// The directories that may hold volumes.
pub fn directories(layout: &Layout) -> BTreeSet<PathBuf> {
    // The controllers name them again if the list is lost.
    let listed = fs::read_to_string(directories_file(layout)).unwrap_or_default();
    listed.lines().chain([DEFAULT_DIRECTORY]).map(PathBuf::from).collect()
}

/// Has the images in this directory mounted after each boot, with no word from a controller.
pub fn remember(layout: &Layout, directory: &Path) -> Result<()> {
    ensure!(is_valid_directory(directory), "{directory:?} cannot hold volumes; give an absolute path");
    let _lock = DirectoryLock::take(&layout.node_directory())?;
    let mut all = directories(layout);
    if all.insert(directory.into()) {
        let text: String = all.iter().map(|directory| format!("{}\n", directory.display())).collect();
        files::ensure_file(&directories_file(layout), text.as_bytes(), 0o600)?;
    }
    Ok(())
}

/// The volumes that have data in these directories.
pub fn list(directories: &BTreeSet<PathBuf>) -> Vec<Stored> {
    let mut locations = BTreeSet::new();
    for directory in directories {
        locations.extend(names_in(directory).iter().filter_map(|name| Location::of_entry(&directory.join(name))));
    }
    let mut found = Vec::new();
    for at in locations {
        let is_image = at.image().is_file();
        if is_image || at.data().is_dir() {
            found.push(Stored { at, is_image });
        }
    }
    found
}

/// Without `bytes`, the volume is a plain directory.
pub fn create(layout: &Layout, at: &Location, bytes: Option<u64>) -> Result<()> {
    remember(layout, &at.directory)?;
    if !at.directory.is_dir() {
        files::ensure_dir(&at.directory, 0o755)?;
    }
    let lock = DirectoryLock::take(&at.directory)?;
    let image = Image { at, lock: &lock };
    if at.image().exists() {
        image.mount()?;
        return make_data(at);
    }
    let Some(bytes) = bytes else { return make_data(at) };
    if quota::is_enforced(&lock.0) {
        make_data(at)?;
        let project = match quota::project_of(at) {
            Some(project) => project,
            None => quota::assign_project(&at.data())?,
        };
        return quota::raise_limit(&lock.0, project, bytes);
    }
    // The claim had a plain directory before a restore, and an image would hide its data.
    if files::exists(&at.data())? {
        return make_data(at);
    }
    let advice = "fix that, or set the value `enforceSize: false` of the add-on local-storage";
    if let Some(lack) = image::missing_support() {
        bail!(
            "a volume cannot be held to its size here: {} has no project quotas, and {lack}; {advice}",
            at.directory.display()
        );
    }
    if let Some(failure) = recent_mount_failure() {
        bail!(failure);
    }
    image.create(layout, bytes)?;
    if let Err(error) = image.mount() {
        // It has never held data, and must not take up room for a claim that may be given up.
        files::remove_file(&at.image())?;
        let _ = fs::remove_dir(at.directory());
        let failure = format!("a volume cannot be held to its size here: {error:#}; {advice}");
        files::ensure_file(Path::new(MOUNT_FAILURE), failure.as_bytes(), 0o600)?;
        bail!(failure);
    }
    make_data(at)
}

/// The controllers ask again every few seconds, and each try would allocate and format a whole image.
fn recent_mount_failure() -> Option<String> {
    let age = fs::metadata(MOUNT_FAILURE).ok()?.modified().ok()?.elapsed().ok()?;
    fs::read_to_string(MOUNT_FAILURE).ok().filter(|_| age < MOUNT_AGAIN_AFTER)
}

fn make_data(at: &Location) -> Result<()> {
    let data = at.data();
    // Another controller may ask after the volume is in use, and its user may have set another mode.
    if !data.exists() {
        files::ensure_dir(&at.directory(), 0o700)?;
        // It appears with its mode, or not at all.
        let draft = files::temporary_beside(&data);
        files::ensure_dir(&draft, 0o777)?;
        File::open(&draft)?.sync_all()?;
        fs::rename(&draft, &data)?;
        files::sync_parent(&data)?;
    }
    Ok(File::open(&data)?.sync_all()?)
}

/// A plain directory has no limit to raise.
pub fn expand(layout: &Layout, at: &Location, bytes: u64) -> Result<Reply> {
    let lock = DirectoryLock::take(&at.directory)?;
    if at.image().exists() {
        return Image { at, lock: &lock }.expand(layout, bytes);
    }
    ensure!(at.data().is_dir(), "there is no {}", at.data().display());
    if let Some(project) = quota::project_of(at) {
        quota::raise_limit(&lock.0, project, bytes)?;
    }
    Ok(Reply::Done)
}

pub fn remove(at: &Location) -> Result<()> {
    if !at.directory.exists() {
        return Ok(());
    }
    let lock = DirectoryLock::take(&at.directory)?;
    if at.image().exists() {
        Image { at, lock: &lock }.unmount()?;
    } else if let Some(project) = quota::project_of(at).filter(|_| quota::is_enforced(&lock.0)) {
        quota::remove_limit(&lock.0, project)?;
    }
    files::remove_file(&at.image())?;
    files::remove_file(&at.resize_marker())?;
    // Deleting many files takes long, and must hold up no other volume.
    drop(lock);
    clear(&at.directory, |name| name == at.name)
}

/// Removes the entries that `doomed` accepts, and fails unless all of them are gone for good. It follows no link and
/// enters no mount.
pub fn clear(directory: &Path, doomed: impl Fn(&str) -> bool) -> Result<()> {
    ensure!(directory.is_dir(), "{} is no directory", directory.display());
    let mounts = tree::clear(directory, &doomed)?;
    if let Some(mount) = mounts.first() {
        bail!("{} is a mount point; unmount it", mount.display());
    }
    ensure!(!names_in(directory).iter().any(|name| doomed(name)), "something is still writing to the volume");
    Ok(rustix::fs::syncfs(File::open(directory)?)?)
}

/// Keeps the volume's image mounted, allocated and of its full size. It does nothing to one that is.
pub fn maintain(at: &Location, table: &[Mount]) -> Result<Reply> {
    let is_resizing = at.resize_marker().exists();
    if image::mount_of(at, table).is_some() && !image::has_holes(&at.image()) {
        if !is_resizing {
            return Ok(Reply::Done);
        }
        if image::resize_must_wait(at, table) {
            return Ok(Reply::InUse);
        }
    }
    let lock = DirectoryLock::take(&at.directory)?;
    // It may have been removed meanwhile.
    if !at.image().exists() {
        return Ok(Reply::Done);
    }
    let image = Image { at, lock: &lock };
    // A disk that is too full for the holes must not keep a pod from its data.
    let filled = image.fill_holes();
    image.mount()?;
    let resized = image.finish_resize()?;
    filled.context("its image is not protected from a full disk")?;
    Ok(resized)
}

/// Unmounts every image, also where the kubelet has mounted it for a pod. The data stays.
pub fn release_all() -> Result<()> {
    let table = mounts::list()?;
    let kubelet = mounts::resolve(Path::new(KUBELET_ROOT));
    for own in table.iter().filter(|mount| image::is_whole_loop_device(mount)) {
        let Some(at) = Location::of_entry(&own.point).filter(|at| at.image().is_file()) else { continue };
        for user in image::users(own, &table).filter(|user| user.point.starts_with(&kubelet)) {
            mounts::detach(&user.point, false)?;
        }
        let lock = DirectoryLock::take(&at.directory)?;
        Image { at: &at, lock: &lock }.unmount()?;
        // This also ends the copies of the mount in other mount namespaces.
        let _ = fs::remove_dir(at.directory());
    }
    Ok(())
}
