//! The operator's own files that get secrets of ours.

use std::{
    fs,
    io::Write,
    os::unix::fs::{MetadataExt, fchown},
    path::Path,
};

use evenkeel_host::files;

/// Replaces the file as a whole, with mode 0600. A link stays a link, and under sudo the file stays its owner's.
pub fn write(path: &Path, content: &[u8]) -> anyhow::Result<()> {
    let target = fs::canonicalize(path).unwrap_or(path.into());
    let owner = fs::metadata(&target).ok().filter(|_| rustix::process::geteuid().is_root());
    files::replace(&target, 0o600, |file| {
        owner.iter().try_for_each(|owner| fchown(&*file, Some(owner.uid()), Some(owner.gid())))?;
        file.write_all(content)
    })
}
