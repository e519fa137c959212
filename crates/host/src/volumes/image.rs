//! A volume that is an ext4 image on a loop device.
//!
//! The whole image is allocated, so that a full disk cannot fail a write that the file system in it has accepted. `mount`
//! makes a loop device that goes with its last user, and reuses one that the image has already.

use std::{
    fs::{self, File, OpenOptions},
    os::unix::fs::{MetadataExt, OpenOptionsExt},
    path::Path,
    thread,
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use evenkeel_api::{
    layout::{KUBELET_ROOT, Layout},
    volumes::{Location, Reply},
};
use evenkeel_plan::{
    host::facts::Mount,
    storage::size::{self, BLOCK_BYTES, Geometry, INODE_BYTES},
};
use rustix::{
    fs::{FallocateFlags, IFlags, fallocate, ioctl_getflags, ioctl_setflags},
    thread::{CapabilitySet, capabilities},
};

use super::DirectoryLock;
use crate::{binaries, facts::names_in, files, mounts};

/// From this exit status on, `e2fsck` has left errors or has not run.
const FSCK_FAILED: i32 = 4;
const LOOP_MAJOR: &str = "7:";

pub struct Image<'a> {
    pub location: &'a Location,
    pub lock: &'a DirectoryLock,
}

/// The mount of the volume's image, if it has one.
pub fn mount_of<'a>(location: &Location, table: &'a [Mount]) -> Option<&'a Mount> {
    let directory = mounts::resolve(&location.directory).join(&location.name);
    table.iter().rfind(|mount| mount.point == directory && is_whole_loop_device(mount))
}

pub fn is_whole_loop_device(mount: &Mount) -> bool {
    mount.device.starts_with(LOOP_MAJOR) && mount.root == Path::new("/")
}

/// The mounts of the volume's data, which the kubelet makes for pods.
pub fn users<'a>(own: &'a Mount, table: &'a [Mount]) -> impl Iterator<Item = &'a Mount> {
    table.iter().filter(|mount| mount.device == own.device && mount.root != Path::new("/"))
}

/// `fstrim` makes them, and so does a copy of the image.
pub fn has_holes(image: &Path) -> bool {
    fs::metadata(image).is_ok_and(|found| found.blocks() * 512 < found.len())
}

/// Whether the file system must wait for its pods to end before it can be resized.
pub fn resize_must_wait(location: &Location, table: &[Mount]) -> bool {
    !can_resize_online() && mount_of(location, table).is_some_and(|own| users(own, table).next().is_some())
}

/// ext4 asks for this capability, which a host that is a container may lack.
fn can_resize_online() -> bool {
    capabilities(None).is_ok_and(|own| own.effective.contains(CapabilitySet::SYS_RESOURCE))
}

/// What this host lacks for images.
pub fn missing_support() -> Option<String> {
    if !Path::new("/dev/loop-control").exists() {
        return Some("there is no /dev/loop-control (run `modprobe loop`)".into());
    }
    let needs =
        [("mkfs.ext4", "e2fsprogs"), ("e2fsck", "e2fsprogs"), ("resize2fs", "e2fsprogs"), ("losetup", "util-linux")];
    let (binary, package) = needs.into_iter().find(|(binary, _)| binaries::find(binary).is_none())?;
    Some(format!("there is no {binary} (install {package})"))
}

impl Image<'_> {
    /// The image appears whole or not at all.
    pub fn create(&self, layout: &Layout, bytes: u64) -> Result<()> {
        let image = self.location.image();
        let temporary = files::temporary_beside(&image);
        let geometry = Geometry::of(bytes);
        self.remove_temporary_images()?;
        self.check_free_space(layout, geometry.image_bytes)?;
        if let Err(error) = self.format(&temporary, geometry) {
            files::remove_file(&temporary)?;
            return Err(error);
        }
        fs::rename(&temporary, &image)?;
        Ok(files::sync_parent(&image)?)
    }

    /// Under the lock, any temporary image was left by a killed agent, perhaps for a claim that no longer exists.
    fn remove_temporary_images(&self) -> Result<()> {
        for name in names_in(&self.location.directory) {
            let path = self.location.directory.join(&name);
            let intended = self.location.directory.join(name.trim_start_matches('.')).with_extension("");
            if Location::of_entry(&intended).is_some_and(|location| files::temporary_beside(&location.image()) == path)
            {
                files::remove_file(&path)?;
            }
        }
        Ok(())
    }

    fn format(&self, temporary: &Path, geometry: Geometry) -> Result<()> {
        let file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(temporary);
        let file = file.with_context(|| format!("cannot write {}", temporary.display()))?;
        // On Btrfs, each write would otherwise need new room. Other file systems refuse the flag, and need none.
        let _ = ioctl_getflags(&file).and_then(|flags| ioctl_setflags(&file, flags | IFlags::NOCOW));
        allocate(temporary, geometry.image_bytes)?;
        let Geometry { journal_mib, inodes, .. } = geometry;
        // A new file reads as zeroes already, and a discard would give its room back.
        let options = format!(
            "-q -F -T default -b {BLOCK_BYTES} -I {INODE_BYTES} -N {inodes} -J size={journal_mib} -m 0 -e remount-ro \
             -E nodiscard,lazy_itable_init=1,lazy_journal_init=1"
        );
        self.run("mkfs.ext4", &options, temporary)?;
        allocate(temporary, geometry.image_bytes)
    }

    fn check_free_space(&self, layout: &Layout, needed: u64) -> Result<()> {
        let table = mounts::list()?;
        let device = |path: &Path| Mount::containing(&mounts::resolve(path), &table).map(|mount| &mount.device);
        let of_node = [Path::new(KUBELET_ROOT), &layout.containerd_root(), &layout.etcd].map(device);
        let disk = mounts::disk(&self.location.directory, &table)?;
        let headroom =
            if of_node.contains(&device(&self.location.directory)) { size::headroom(disk.total_bytes) } else { 0 };
        // The free bytes are left out, because each new wording would be a new Event.
        ensure!(
            disk.free_bytes >= needed.saturating_add(headroom),
            "the disk of {} has no room for {} MiB beside the {} MiB that the node needs; free some, or ask for less",
            self.location.directory.display(),
            needed.div_ceil(1 << 20),
            headroom >> 20,
        );
        Ok(())
    }

    pub fn fill_holes(&self) -> Result<()> {
        let image = self.location.image();
        if has_holes(&image) {
            allocate(&image, fs::metadata(&image)?.len())?;
            ensure!(
                !has_holes(&image),
                "the file system of {} reserves no room for a file",
                self.location.directory.display()
            );
        }
        Ok(())
    }

    /// Does nothing if it is mounted.
    pub fn mount(&self) -> Result<()> {
        if mount_of(self.location, &mounts::list()?).is_some() {
            return Ok(());
        }
        // With a loop device, the file system is live: a pod still has it, or the operator has mounted it.
        if self.device()?.is_none() {
            self.check("-p")?;
        }
        let directory = self.location.directory();
        files::ensure_dir(&directory, 0o700)?;
        let image = self.location.image();
        // The kernel would zero inode tables by punching holes in the image.
        let args = ["-t", "ext4", "-o", "loop,noinit_itable", &image.to_string_lossy(), &directory.to_string_lossy()];
        self.lock.run("mount", &args)?.success().context("`mount` failed").map(drop)
    }

    /// Does nothing if it is not mounted. The loop device stays for as long as anything else uses the file system.
    pub fn unmount(&self) -> Result<()> {
        if let Some(mount) = mount_of(self.location, &mounts::list()?) {
            mounts::detach(&mount.point, false)?;
        }
        Ok(())
    }

    /// Replays the journal, and repairs what is safe to repair unattended.
    fn check(&self, options: &str) -> Result<()> {
        let image = self.location.image();
        let output = self.lock.run("e2fsck", &[options, &image.to_string_lossy()])?;
        if output.status.code().is_some_and(|status| status < FSCK_FAILED) {
            return Ok(());
        }
        let message = format!("{} {}", output.stderr, output.stdout).replace(&*image.to_string_lossy(), "");
        let words = Vec::from_iter(message.split_whitespace().filter(|word| *word != ":").take(20));
        bail!(
            "it cannot be mounted safely ({} ...); copy the image, and run `e2fsck {}`",
            words.join(" "),
            image.display()
        )
    }

    pub fn expand(&self, layout: &Layout, bytes: u64) -> Result<Reply> {
        let image = self.location.image();
        let length = fs::metadata(&image)?.len();
        let wanted = Geometry::of(bytes).image_bytes;
        if wanted > length {
            self.check_free_space(layout, wanted - length)?;
            files::ensure_file(&self.location.resize_marker(), b"", 0o600)?;
            if let Err(error) = allocate(&image, wanted) {
                // The file system has not grown into that part yet.
                OpenOptions::new().write(true).open(&image)?.set_len(length)?;
                return Err(error);
            }
        }
        self.finish_resize()
    }

    /// Lets the file system fill its image, if that has been made longer.
    pub fn finish_resize(&self) -> Result<Reply> {
        if !self.location.resize_marker().exists() {
            return Ok(Reply::Done);
        }
        if resize_must_wait(self.location, &mounts::list()?) {
            return Ok(Reply::InUse);
        }
        if can_resize_online() {
            self.resize_online()?;
        } else {
            self.unmount()?;
            let resized = self.resize_offline();
            self.mount()?;
            resized?;
        }
        allocate(&self.location.image(), fs::metadata(self.location.image())?.len())?;
        files::remove_file(&self.location.resize_marker())?;
        Ok(Reply::Done)
    }

    fn resize_online(&self) -> Result<()> {
        self.mount()?;
        let device = self.device()?.context("the image has no loop device")?;
        self.run("losetup", "--set-capacity", Path::new(&device))?;
        self.run("resize2fs", "", Path::new(&device))?;
        Ok(rustix::fs::syncfs(File::open(self.location.directory())?)?)
    }

    fn resize_offline(&self) -> Result<()> {
        // udev can hold the device open for a moment.
        for _ in 0..20 {
            if self.device()?.is_none() {
                let image = self.location.image();
                let length = fs::metadata(&image)?.len();
                self.check("-fp")?;
                self.run("resize2fs", "", &image)?;
                // It cuts off an end that is too short for a block group.
                return allocate(&image, length);
            }
            thread::sleep(Duration::from_millis(50));
        }
        bail!("it cannot be resized while another mount namespace has it mounted")
    }

    /// The loop device that the image is attached to, in whichever mount namespace.
    fn device(&self) -> Result<Option<String>> {
        let listed = self.run("losetup", "--noheadings --output=NAME --associated", &self.location.image())?;
        Ok(listed.split_whitespace().next().map(String::from))
    }

    fn run(&self, binary: &str, options: &str, path: &Path) -> Result<String> {
        let path = path.to_string_lossy();
        let args = Vec::from_iter(options.split_whitespace().chain([path.as_ref()]));
        self.lock.run(binary, &args)?.success().with_context(|| format!("`{binary}` failed"))
    }
}

/// Makes the file at least this long, with all of that reserved on its disk. No byte of it changes.
fn allocate(image: &Path, bytes: u64) -> Result<()> {
    let reserve = || -> std::io::Result<()> {
        let file = OpenOptions::new().write(true).open(image)?;
        fallocate(&file, FallocateFlags::empty(), 0, bytes)?;
        file.sync_all()
    };
    reserve().with_context(|| format!("cannot reserve {} MiB for {}", bytes.div_ceil(1 << 20), image.display()))
}
