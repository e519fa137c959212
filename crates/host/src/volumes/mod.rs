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

const LOCK_TIMEOUT: Duration = Duration::from_secs(15);
const MOUNT_FAILURE: &str = "/run/evenkeel/agent/volume-mount-failure";
const MOUNT_AGAIN_AFTER: Duration = Duration::from_secs(120);
/// A check of a large file system can take hours, and would only begin again.
const BINARY_TIMEOUT: Duration = Duration::from_hours(24);

/// Must be held to change the volumes in one directory.
struct DirectoryLock(File);

impl DirectoryLock {
    fn take(directory: &Path) -> Result<Self> {
        let opened = File::open(directory).with_context(|| format!("cannot open {}", directory.display()))?;
        let began = Instant::now();
        loop {
            match opened.try_lock() {
                Ok(()) => return Ok(Self(opened)),
                Err(TryLockError::WouldBlock) if began.elapsed() < LOCK_TIMEOUT => {
                    thread::sleep(Duration::from_millis(20));
                }
                Err(TryLockError::WouldBlock) => bail!("other work on the volumes in {} goes on", directory.display()),
                Err(TryLockError::Error(error)) => {
                    return Err(error).with_context(|| format!("cannot lock {}", directory.display()));
                }
            }
        }
    }

    /// The command inherits the lock, so an agent that restarts cannot mount an image that `e2fsck` still writes to.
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

/// Records the directory, so that its images are mounted after each boot without waiting for a controller.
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
    for location in locations {
        let is_image = location.image().is_file();
        if is_image || location.data().is_dir() {
            found.push(Stored { at: location, is_image });
        }
    }
    found
}

/// Without `bytes`, the volume is a plain directory.
pub fn create(layout: &Layout, location: &Location, bytes: Option<u64>) -> Result<()> {
    remember(layout, &location.directory)?;
    if !location.directory.is_dir() {
        files::ensure_dir(&location.directory, 0o755)?;
    }
    let lock = DirectoryLock::take(&location.directory)?;
    let image = Image { location, lock: &lock };
    if location.image().exists() {
        image.mount()?;
        return make_data(location);
    }
    let Some(bytes) = bytes else { return make_data(location) };
    if quota::is_enforced(&lock.0) {
        make_data(location)?;
        let project = match quota::project_of(location) {
            Some(project) => project,
            None => quota::assign_project(&location.data())?,
        };
        return quota::raise_limit(&lock.0, project, bytes);
    }
    // The claim had a plain directory before a restore, and an image would hide its data.
    if files::exists(&location.data())? {
        return make_data(location);
    }
    let advice = "fix that, or set the value `enforceSize: false` of the add-on local-storage";
    if let Some(missing) = image::missing_support() {
        bail!(
            "a volume cannot be held to its size here: {} has no project quotas, and {missing}; {advice}",
            location.directory.display()
        );
    }
    if let Some(failure) = recent_mount_failure() {
        bail!(failure);
    }
    image.create(layout, bytes)?;
    if let Err(error) = image.mount() {
        // It has never held data, and must not take up room for a claim that may be given up.
        files::remove_file(&location.image())?;
        let _ = fs::remove_dir(location.directory());
        let failure = format!("a volume cannot be held to its size here: {error:#}; {advice}");
        files::ensure_file(Path::new(MOUNT_FAILURE), failure.as_bytes(), 0o600)?;
        bail!(failure);
    }
    make_data(location)
}

/// The controllers ask again every few seconds, and each try would allocate and format a whole image.
fn recent_mount_failure() -> Option<String> {
    let age = fs::metadata(MOUNT_FAILURE).ok()?.modified().ok()?.elapsed().ok()?;
    if age < MOUNT_AGAIN_AFTER { fs::read_to_string(MOUNT_FAILURE).ok() } else { None }
}

fn make_data(location: &Location) -> Result<()> {
    let data = location.data();
    // Another controller may ask after the volume is in use, and its user may have set another mode.
    if !data.exists() {
        files::ensure_dir(&location.directory(), 0o700)?;
        // It appears with its mode, or not at all.
        let temporary = files::temporary_beside(&data);
        files::ensure_dir(&temporary, 0o777)?;
        File::open(&temporary)?.sync_all()?;
        fs::rename(&temporary, &data)?;
        files::sync_parent(&data)?;
    }
    Ok(File::open(&data)?.sync_all()?)
}

/// A plain directory has no limit to raise.
pub fn expand(layout: &Layout, location: &Location, bytes: u64) -> Result<Reply> {
    let lock = DirectoryLock::take(&location.directory)?;
    if location.image().exists() {
        return Image { location, lock: &lock }.expand(layout, bytes);
    }
    ensure!(location.data().is_dir(), "there is no {}", location.data().display());
    if let Some(project) = quota::project_of(location) {
        quota::raise_limit(&lock.0, project, bytes)?;
    }
    Ok(Reply::Done)
}

pub fn remove(location: &Location) -> Result<()> {
    if !location.directory.exists() {
        return Ok(());
    }
    let lock = DirectoryLock::take(&location.directory)?;
    if location.image().exists() {
        Image { location, lock: &lock }.unmount()?;
    } else if let Some(project) = quota::project_of(location)
        && quota::is_enforced(&lock.0)
    {
        quota::remove_limit(&lock.0, project)?;
    }
    files::remove_file(&location.image())?;
    files::remove_file(&location.resize_marker())?;
    // Deleting many files takes long, and must hold up no other volume.
    drop(lock);
    clear(&location.directory, |name| name == location.name)
}

/// Removes the entries that `should_remove` accepts, and fails unless all of them are gone for good. It follows no link and
/// enters no mount.
pub fn clear(directory: &Path, should_remove: impl Fn(&str) -> bool) -> Result<()> {
    ensure!(directory.is_dir(), "{} is no directory", directory.display());
    let mounts = tree::clear(directory, &should_remove)?;
    if let Some(mount) = mounts.first() {
        bail!("{} is a mount point; unmount it", mount.display());
    }
    ensure!(!names_in(directory).iter().any(|name| should_remove(name)), "something is still writing to the volume");
    Ok(rustix::fs::syncfs(File::open(directory)?)?)
}

/// Keeps the volume's image mounted, allocated and of its full size. It does nothing to one that is.
pub fn maintain(location: &Location, table: &[Mount]) -> Result<Reply> {
    let is_resizing = location.resize_marker().exists();
    if image::mount_of(location, table).is_some() && !image::has_holes(&location.image()) {
        if !is_resizing {
            return Ok(Reply::Done);
        }
        if image::resize_must_wait(location, table) {
            return Ok(Reply::InUse);
        }
    }
    let lock = DirectoryLock::take(&location.directory)?;
    // It may have been removed meanwhile.
    if !location.image().exists() {
        return Ok(Reply::Done);
    }
    let image = Image { location, lock: &lock };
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
        let Some(location) = Location::of_entry(&own.point).filter(|location| location.image().is_file()) else {
            continue;
        };
        for user in image::users(own, &table).filter(|user| user.point.starts_with(&kubelet)) {
            mounts::detach(&user.point, false)?;
        }
        let lock = DirectoryLock::take(&location.directory)?;
        Image { location: &location, lock: &lock }.unmount()?;
        // This also ends the copies of the mount in other mount namespaces.
        let _ = fs::remove_dir(location.directory());
    }
    Ok(())
}
