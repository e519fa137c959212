//! The asset store in which one bundle is put together. An interrupted run leaves it for the next run to resume.

use std::{
    env,
    fs::{self, File, TryLockError},
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, bail};
use evenkeel_host::files;

use crate::output;

pub struct WorkDirectory {
    pub path: PathBuf,
    _lock: File,
}

impl WorkDirectory {
    /// A killed run keeps its lock until it is gone, and so does a child that it was just starting.
    const RELEASED_WITHIN: Duration = Duration::from_secs(5);

    /// It is not beside the output, which is often on a USB stick that cannot run binaries.
    pub fn open(output: &Path) -> anyhow::Result<Self> {
        let cache = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
        let cache = cache.or_else(|| Some(env::home_dir()?.join(".cache"))).context("set HOME or XDG_CACHE_HOME")?;
        let key = BuildHasherDefault::<DefaultHasher>::new().hash_one(std::path::absolute(output)?);
        let directory = cache.join(format!("evenkeel-bundle-{key:016x}"));
        let began = Instant::now();
        loop {
            files::ensure_dir(&directory, 0o700)?;
            let lock = File::open(&directory).with_context(|| format!("cannot open {}", directory.display()))?;
            match lock.try_lock() {
                // A run that has just ended has taken its directory with it.
                Ok(()) if lock.metadata()?.nlink() == 0 => {}
                Ok(()) => return Ok(Self { path: directory.join("store"), _lock: lock }),
                Err(TryLockError::WouldBlock) if began.elapsed() < Self::RELEASED_WITHIN => {
                    thread::sleep(Duration::from_millis(20));
                }
                Err(TryLockError::WouldBlock) => bail!("another evenkeel is making {}", output.display()),
                Err(error) => return Err(error).with_context(|| format!("cannot lock {}", directory.display())),
            }
        }
    }
}

impl Drop for WorkDirectory {
    fn drop(&mut self) {
        if let Some(directory) = self.path.parent()
            && let Err(error) = fs::remove_dir_all(directory)
        {
            output::warn(format_args!("cannot remove {}: {error}", directory.display()));
        }
    }
}
