//! Writes secrets to a file of the operator's, such as a kubeconfig.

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
    let owner = if rustix::process::geteuid().is_root() { fs::metadata(&target).ok() } else { None };
    files::replace(&target, 0o600, |file| {
        if let Some(owner) = &owner {
            fchown(&*file, Some(owner.uid()), Some(owner.gid()))?;
        }
        file.write_all(content)
    })
}
