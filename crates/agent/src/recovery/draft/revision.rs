//! Raises the revision of a database whose etcd has no tool for that.
//!
//! A client that watches from a revision of the old cluster would otherwise silently miss every change up to it.
//! etcd starts at the revision of its last compaction if no key has a later one, so only that number has to change.

use std::{fs::OpenOptions, os::unix::fs::FileExt, path::Path};

use anyhow::{Context, Result};

/// In the database a value follows its key, and no checksum covers either.
const KEY: &[u8] = b"finishedCompactRev";
const CHUNK: usize = 1 << 20;

/// The database is a stopped member's, compacted at `from`. Pages that are no longer in use may be changed too.
pub fn bump(database: &Path, from: i64, to: i64) -> Result<()> {
    let [old, new] = [from, to].map(|revision| [KEY, &revision.to_be_bytes(), b"_", &[0; 8]].concat());
    let replace = || {
        let file = OpenOptions::new().read(true).write(true).open(database)?;
        let length = file.metadata()?.len();
        for start in (0..length).step_by(CHUNK) {
            let mut chunk = vec![0; (length - start).min((CHUNK + old.len()) as u64) as usize];
            file.read_exact_at(&mut chunk, start)?;
            for (offset, window) in (start..).zip(chunk.windows(old.len())) {
                if window[0] == old[0] && window == old {
                    file.write_all_at(&new, offset)?;
                }
            }
        }
        file.sync_all()
    };
    replace().with_context(|| format!("cannot raise the revision in {}", database.display()))
}
