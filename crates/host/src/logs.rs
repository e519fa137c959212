//! Log files that other processes append to.

use std::{
    fs::{self, File, OpenOptions},
    io::{self, Read, Seek, SeekFrom},
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};

use crate::files;

/// For appending.
pub fn open(log: &Path) -> io::Result<File> {
    OpenOptions::new().append(true).create(true).mode(0o600).open(log)
}

/// The name of the log's `age`th predecessor.
pub fn rotated(log: &Path, age: u32) -> PathBuf {
    let mut name = log.as_os_str().to_owned();
    name.push(format!(".{age}"));
    name.into()
}

/// Copies a log that has passed `limit` aside and empties it. Its writer keeps the file open, so it cannot be renamed.
pub fn rotate(log: &Path, limit: u64, keep: u32) -> Result<bool> {
    if !fs::metadata(log).is_ok_and(|found| found.len() > limit) {
        return Ok(false);
    }
    let context = || format!("cannot rotate {}", log.display());
    let mut live = OpenOptions::new().read(true).write(true).open(log).with_context(context)?;
    // Only when the newest copy exists: on a full disk, each failed try would push out one more.
    if rotated(log, 1).exists() {
        for age in (1..keep).rev() {
            files::absent_as_none(fs::rename(rotated(log, age), rotated(log, age + 1))).with_context(context)?;
        }
    }
    files::replace(&rotated(log, 1), 0o600, |copy| {
        io::copy(&mut live, copy)?;
        copy.sync_data()?;
        // The sync is slow. Taking what came meanwhile leaves only an instant in which a line can be lost.
        io::copy(&mut live, copy)?;
        live.set_len(0)
    })?;
    Ok(true)
}

/// At most the first `limit` bytes written since `offset`. Nothing if the log has been emptied since then.
pub fn head(log: &Path, offset: u64, limit: u64) -> io::Result<String> {
    read_from(File::open(log)?, offset, limit)
}

/// At most the last `limit` bytes written since `offset`.
pub fn tail(log: &Path, offset: u64, limit: u64) -> io::Result<String> {
    let file = File::open(log)?;
    let length = file.metadata()?.len();
    let offset = if offset > length { 0 } else { offset };
    read_from(file, offset.max(length.saturating_sub(limit)), limit)
}

fn read_from(mut file: File, offset: u64, limit: u64) -> io::Result<String> {
    file.seek(SeekFrom::Start(offset))?;
    let mut bytes = Vec::new();
    file.take(limit).read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn a_writer_carries_on_through_rotation_and_old_copies_are_bounded() {
        let dir = tempfile::tempdir().unwrap();
        let log = dir.path().join("a.log");
        let mut writer = OpenOptions::new().append(true).create(true).open(&log).unwrap();
        for text in ["first", "second", "third"] {
            write!(writer, "{text}").unwrap();
            assert!(rotate(&log, 4, 2).unwrap());
        }
        write!(writer, "now").unwrap();
        assert!(!rotate(&log, 4, 2).unwrap());
        let read = |path: PathBuf| fs::read_to_string(path).ok();
        let found = [read(log.clone()), read(rotated(&log, 1)), read(rotated(&log, 2)), read(rotated(&log, 3))];
        assert_eq!(found, [Some("now".into()), Some("third".into()), Some("second".into()), None]);
    }

    #[test]
    fn a_tail_starts_at_the_offset_unless_the_log_was_emptied() {
        let dir = tempfile::tempdir().unwrap();
        let log = dir.path().join("a.log");
        fs::write(&log, "old new").unwrap();
        assert_eq!(tail(&log, 4, 100).unwrap(), "new");
        assert_eq!(tail(&log, 4, 2).unwrap(), "ew");
        assert_eq!(tail(&log, 99, 100).unwrap(), "old new");
    }
}
