//! Saves a backup in a file, which takes its name only once it has been read back.

use std::{
    fs::{self, File},
    io::{self, Seek, Write},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use evenkeel_config::Recipient;
use evenkeel_host::files;
use rustix::fs::{Advice, fadvise, statfs, statvfs};

use crate::{
    encryption,
    error::{Cannot, Error, Result},
    format::{MANIFEST, ZSTD_MAGIC},
    read::{open_regular, peek, verify},
};

/// An unfinished file is called `.NAME.RANDOM` and then this.
const UNFINISHED: &str = ".evenkeel-new";
/// Written between two syncs, so that etcd's own syncs never queue behind much.
const BATCH: u64 = 8 << 20;
/// NFS, SMB in three kinds, Ceph, 9P, AFS, Lustre, and FUSE, which is how buckets and SSH are mounted.
const NETWORK_FILE_SYSTEMS: [u32; 9] =
    [0x6969, 0x517b, 0xff53_4d42, 0xfe53_4d42, 0x00c3_6400, 0x0102_1997, 0x5346_414f, 0x0bd0_0bd0, 0x6573_5546];

/// Room that a backup must leave, if it goes to the disk of one of these directories.
#[derive(Clone, Debug, Default)]
pub struct Reserve {
    pub bytes: u64,
    pub beside: Vec<PathBuf>,
}

/// Returns the file's size. If anything fails, an earlier backup at `path` is left intact.
pub fn save(
    path: &Path,
    recipients: &[Recipient],
    reserve: &Reserve,
    fill: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> Result<u64> {
    let shown = path.display().to_string();
    let directory = path
        .parent()
        .map(|parent| if parent == "" { Path::new(".") } else { parent })
        .filter(|directory| directory.is_dir());
    let name = if shown.ends_with('/') { None } else { path.file_name() };
    let (Some(directory), Some(name)) = (directory, name) else {
        return Err(Error::bad_input(format!("{shown} cannot be a file"), "name a file in a directory that exists"));
    };
    if fs::symlink_metadata(path).is_ok() && !is_replaceable(path) {
        let hint = "name a new file; an encrypted one is replaced only if its name ends in .backup.age";
        return Err(Error::bad_input(format!("{shown} exists, and is not a backup"), hint));
    }
    // A repeated failure must give the same message each time, so it names neither this file nor the temporary one.
    let what = format!("a backup in {}", directory.display());
    let prefix = format!(".{}.", name.to_string_lossy());
    let new = tempfile::Builder::new().prefix(&prefix).suffix(UNFINISHED).tempfile_in(directory);
    let new = new.map_err(|error| error.kind().into()).cannot("write", &what)?;
    let mut file = new.as_file();
    let keys = encryption::encrypt(&mut BatchWriter::new(file, directory, reserve), recipients, fill)
        .cannot("write", &what)?;
    let size = file.sync_all().and_then(|()| file.stream_position()).cannot("write", &what)?;
    // Otherwise the check would read the kernel's cache, and not the disk.
    let _ = fadvise(file, 0, None, Advice::DontNeed);
    file.rewind().cannot("read", &shown)?;
    verify(file, &shown, &keys).map_err(Error::on_reading_back)?;
    new.persist(path)
        .map_err(io::Error::from)
        .and_then(|_| files::sync_parent(&directory.join(name)))
        .cannot("write", &shown)?;
    Ok(size)
}

/// Buffers a backup on the disk for a slower destination, because etcd's database cannot grow while it sends a
/// snapshot.
pub fn spool(directory: &Path, reserve: &Reserve, fill: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<File> {
    let filled = tempfile::tempfile_in(directory).and_then(|mut file| {
        fill(&mut BatchWriter::new(&file, directory, reserve))?;
        file.rewind().map(|()| file)
    });
    filled.cannot("write a backup in", directory.display())
}

/// An empty file, or one that begins as a backup does. Only its name can tell that an encrypted file is a backup.
fn is_replaceable(path: &Path) -> bool {
    let has_backup_name = [".backup", ".backup.age"].iter().any(|ending| path.to_string_lossy().ends_with(ending));
    let looks_like_backup = |file: File| {
        let (start, whole) = peek(file, encryption::MAGIC.len())?;
        let is_plain =
            start.starts_with(ZSTD_MAGIC) && peek(zstd::Decoder::new(whole)?, MANIFEST.len())?.0 == MANIFEST.as_bytes();
        io::Result::Ok(is_plain || start.is_empty() || (start == encryption::MAGIC && has_backup_name))
    };
    open_regular(path).is_ok_and(|file| looks_like_backup(file).unwrap_or(false))
}

/// The name that an unfinished file was to get.
pub(crate) fn intended_name(unfinished: &str) -> Option<&str> {
    Some(unfinished.strip_prefix('.')?.strip_suffix(UNFINISHED)?.rsplit_once('.')?.0)
}

pub(crate) fn free_bytes(directory: &Path) -> io::Result<u64> {
    Ok(statvfs(directory).map(|disk| disk.f_bavail.saturating_mul(disk.f_frsize))?)
}

/// Whether what is written there leaves the host.
pub fn is_on_network(directory: &Path) -> bool {
    statfs(directory).is_ok_and(|found| NETWORK_FILE_SYSTEMS.contains(&(found.f_type as u32)))
}

/// Writes in batches, and stops before it would touch the reserve.
struct BatchWriter<'a> {
    file: &'a File,
    directory: &'a Path,
    reserve: Option<u64>,
    unsynced: u64,
}

impl<'a> BatchWriter<'a> {
    fn new(file: &'a File, directory: &'a Path, reserve: &Reserve) -> Self {
        let device = |path: &Path| fs::metadata(path).map(|found| found.dev()).ok();
        let is_shared = reserve.beside.iter().any(|other| device(other) == device(directory));
        Self { file, directory, reserve: is_shared.then_some(reserve.bytes), unsynced: BATCH }
    }
}

impl Write for BatchWriter<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.unsynced >= BATCH {
            self.file.sync_data()?;
            self.unsynced = 0;
            if let Some(reserve) = self.reserve
                && free_bytes(self.directory)? < reserve.saturating_add(BATCH)
            {
                let directory = self.directory.display();
                let reserve = reserve >> 20;
                let message =
                    format!("the disk of {directory} is too full: a backup must leave {reserve} MiB for etcd");
                return Err(io::Error::other(Error::failed(message).with_hint("make room, or use another disk")));
            }
        }
        let written = self.file.write(bytes)?;
        self.unsynced += written as u64;
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
