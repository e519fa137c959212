//! Files by digest. Each appears whole or not at all, so readers need no lock.

use std::{
    collections::BTreeMap,
    fs::{self, File, Permissions, TryLockError},
    io::{self, ErrorKind, Read, Write},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use evenkeel_api::{
    assets::{Asset, AssetRequest, AssetSet, STORE_MARKER},
    layout,
};
use evenkeel_config::Version;
use evenkeel_host::files;
use tempfile::{NamedTempFile, TempDir};

use crate::{
    bundle,
    digest::{BUFFER, Content, Hashing},
    error::{Cannot, Error, Result},
    index::{self, Index},
    job::{Job, TICK},
};

const INCOMING: &str = "incoming";
const BUILDING: &str = "building";
pub(crate) const DOWNLOADS: &str = "downloads";
const PRIVATE_MODE: u32 = 0o700;
const DIRECTORY_MODE: u32 = 0o755;
const BINARY_MODE: u32 = 0o755;

/// The operator's images and charts are no binaries, and may be private.
fn mode_of(name: &str) -> u32 {
    if name.ends_with(".tar") || name.ends_with(".tgz") { 0o600 } else { BINARY_MODE }
}

/// The modification time of a verified file. Any write changes it, so a file that still has it needs no hashing.
fn stamp() -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_secs(1_000_000_000)
}

/// Binaries by file name.
pub(crate) type Files = BTreeMap<String, Asset>;

#[derive(Clone, Debug)]
pub struct Store {
    root: PathBuf,
}

impl Store {
    /// Touches nothing: the directory is made when the first file goes in.
    pub fn new(path: PathBuf) -> Self {
        Self { root: std::path::absolute(&path).unwrap_or(path) }
    }

    pub fn path(&self, asset: &Asset, name: &str) -> PathBuf {
        self.path_of(asset.into(), name)
    }

    /// Whether every file of the set is there and right. Wrong modes are repaired; otherwise nothing is written.
    pub fn is_intact(&self, set: &AssetSet) -> bool {
        // These are no part of a set, and it is no fault if they are absent.
        for file in [Index::path(self), self.root.join(STORE_MARKER)] {
            let _ = files::ensure_mode(&file, index::MODE);
        }
        for directory in [INCOMING, BUILDING, DOWNLOADS] {
            let _ = files::ensure_mode(&self.root.join(directory), PRIVATE_MODE);
        }
        set.files().all(|(name, asset)| self.has_binary(name, asset))
    }

    /// Whether a built image's archive is still there. Its modes are repaired too.
    pub fn has_archive(&self, archive: &Path) -> bool {
        archive.is_file()
            && files::ensure_mode(archive, crate::images::ARCHIVE_MODE).is_ok()
            && self.directories_above(archive).all(|directory| files::ensure_mode(directory, DIRECTORY_MODE).is_ok())
    }

    /// What the request gave before, if that is intact and its bundle file has not been replaced by another.
    pub fn resolved(&self, request: &AssetRequest) -> Option<AssetSet> {
        let index = Index::read(self).ok()?;
        let known = index.sets.iter().find(|known| known.request == *request)?;
        (!bundle::is_replaced(&index, &request.source) && self.is_intact(&known.set)).then(|| known.set.clone())
    }

    /// The last request that was obtained, and what it gave.
    pub fn latest(&self) -> Option<(AssetRequest, AssetSet)> {
        Index::read(self).ok()?.sets.pop().map(|last| (last.request, last.set))
    }

    pub(crate) fn root(&self) -> &Path {
        &self.root
    }

    pub(crate) fn path_of(&self, content: Content, name: &str) -> PathBuf {
        layout::stored_asset(&self.root, content.sha256, name)
    }

    pub(crate) fn has_binary(&self, name: &str, asset: &Asset) -> bool {
        self.has(name, asset.into(), mode_of(name))
    }

    pub(crate) fn has(&self, name: &str, content: Content, mode: u32) -> bool {
        let path = self.path_of(content, name);
        let check = || -> anyhow::Result<bool> {
            let found = fs::symlink_metadata(&path)?;
            if !found.is_file() || found.len() != content.size {
                return Ok(false);
            }
            if found.modified()? != stamp() {
                if Content::of_file(&path)? != content {
                    return Ok(false);
                }
                File::open(&path)?.set_modified(stamp())?;
            }
            files::ensure_mode(&path, mode)?;
            for directory in self.directories_above(&path) {
                files::ensure_mode(directory, DIRECTORY_MODE)?;
            }
            Ok(true)
        };
        check().unwrap_or(false)
    }

    fn directories_above<'p>(&self, path: &'p Path) -> impl Iterator<Item = &'p Path> {
        path.ancestors().skip(1).take_while(|directory| directory.starts_with(&self.root))
    }

    /// Takes the fetch lock, waiting for any other process that holds it.
    pub(crate) fn intake(&self, job: &Job) -> Result<Intake<'_>> {
        let (path, lock) = self.open_directory(INCOMING)?;
        let mut announced = false;
        loop {
            match lock.try_lock() {
                Ok(()) => return Ok(Intake::new(self, path, lock)),
                Err(TryLockError::Error(error)) => return Err(error).cannot("lock", &path),
                Err(TryLockError::WouldBlock) if announced => job.sleep(TICK)?,
                Err(TryLockError::WouldBlock) => {
                    job.working(format!("waiting for another process that fetches into {}", self.root.display()));
                    announced = true;
                }
            }
        }
    }

    /// Takes the lock for building images. It is separate, because a fetch can hold the fetch lock forever.
    pub(crate) fn image_intake(&self) -> Result<Intake<'_>> {
        let (path, lock) = self.open_directory(BUILDING)?;
        lock.lock().cannot("lock", &path)?;
        Ok(Intake::new(self, path, lock))
    }

    /// Marks the directory as a store, unless it holds someone else's files: the state directory can be a shared one.
    fn claim(&self) -> Result<()> {
        let marker = self.root.join(STORE_MARKER);
        let first = fs::read_dir(&self.root).into_iter().flatten().flatten().next();
        if let Some(entry) = first
            && !marker.exists()
            && Index::read(self)?.sets.is_empty()
        {
            let root = self.root.display();
            let name = entry.file_name();
            return Err(Error::permanent(format!("{root} holds {}, and is not evenkeel's store", name.display()))
                .with_hint("move that directory away, or choose another directory for `paths.state`"));
        }
        files::ensure_dir(&self.root, DIRECTORY_MODE)?;
        if !marker.exists() {
            File::create(&marker).and_then(|_| files::sync_parent(&marker)).cannot("write", &marker)?;
        }
        files::ensure_mode(&marker, index::MODE)?;
        Ok(())
    }

    pub(crate) fn open_directory(&self, name: &str) -> Result<(PathBuf, File)> {
        let path = self.root.join(name);
        self.claim()?;
        files::ensure_dir(&path, PRIVATE_MODE)?;
        let directory = File::open(&path).cannot("open", &path)?;
        Ok((path, directory))
    }
}

/// Whether a name from outside is safe as a file name in the store and in the CNI directory.
pub(crate) fn is_plain_name(name: &str) -> bool {
    name.len() <= 100
        && name.starts_with(|first: char| first.is_ascii_alphanumeric())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}

/// A locked scratch directory on the store's file system, through which files go in.
pub(crate) struct Intake<'a> {
    pub store: &'a Store,
    directory: PathBuf,
    _lock: File,
}

impl<'a> Intake<'a> {
    fn new(store: &'a Store, directory: PathBuf, lock: File) -> Self {
        // Leftovers of a killed process are harmless, so a failure to remove them is ignored.
        for entry in fs::read_dir(&directory).into_iter().flatten().flatten() {
            let _ = fs::remove_file(entry.path()).or_else(|_| fs::remove_dir_all(entry.path()));
        }
        Self { store, directory, _lock: lock }
    }

    pub fn scratch_file(&self) -> Result<NamedTempFile> {
        NamedTempFile::new_in(&self.directory).cannot("write in", &self.directory)
    }

    pub fn scratch_directory(&self) -> Result<TempDir> {
        TempDir::new_in(&self.directory).cannot("write in", &self.directory)
    }

    /// Copies a stream to a scratch file. `unreadable` makes the error for a failure of the stream, as opposed to our
    /// disk.
    pub fn stage(&self, job: &Job, mut from: impl Read, unreadable: impl Fn(io::Error) -> Error) -> Result<Staged> {
        let mut file = self.scratch_file()?;
        let mut to = Hashing::new(file.as_file_mut());
        let mut buffer = vec![0; BUFFER];
        loop {
            job.check_cancelled()?;
            match from.read(&mut buffer) {
                Ok(0) => return Ok(Staged { content: to.finish(), file }),
                Ok(count) => to.write_all(&buffer[..count]).cannot("write in", &self.directory)?,
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => return Err(unreadable(error)),
            }
        }
    }

    pub fn add_binary(&self, staged: Staged, name: &str, version: Version) -> Result<Asset> {
        let Content { sha256, size } = self.add(staged, name, mode_of(name))?;
        Ok(Asset { sha256, size, version })
    }

    pub fn add(&self, Staged { file, content }: Staged, name: &str, mode: u32) -> Result<Content> {
        if self.store.has(name, content, mode) {
            return Ok(content);
        }
        let path = self.store.path_of(content, name);
        for directory in self.store.directories_above(&path).collect::<Vec<_>>().into_iter().rev() {
            if fs::symlink_metadata(directory).is_ok() && !directory.is_dir() {
                files::remove_file(directory)?;
            }
            files::ensure_dir(directory, DIRECTORY_MODE)?;
        }
        let place = || {
            // Closed before it has its name: a binary that is open for writing cannot be run.
            let (file, temporary) = file.into_parts();
            file.set_permissions(Permissions::from_mode(mode))?;
            file.set_modified(stamp())?;
            file.sync_all()?;
            drop(file);
            if fs::symlink_metadata(&path).is_ok_and(|found| found.is_dir()) {
                fs::remove_dir_all(&path)?;
            }
            temporary.persist(&path)?;
            files::sync_parent(&path)
        };
        place().cannot("write", &path)?;
        Ok(content)
    }
}

/// A hashed file that is not in the store yet. Dropping it removes it.
pub(crate) struct Staged {
    pub file: NamedTempFile,
    pub content: Content,
}
