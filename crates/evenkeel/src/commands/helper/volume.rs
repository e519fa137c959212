//! Makes, empties and removes the folders of volumes. Nothing here follows a link or enters a mount.

use std::path::Path;

use anyhow::{Result, ensure};
use evenkeel_host::{facts::names_in, files, tree};
use evenkeel_plan::volumes::local::DATA;

pub fn make(folder: &Path, name: &str) -> Result<()> {
    let (outer, data) = (folder.join(name), folder.join(name).join(DATA));
    // Another controller's pod may come after the volume is in use, and its user may have set another mode.
    if !data.exists() {
        files::ensure_dir(&outer, 0o700)?;
        files::ensure_dir(&data, 0o777)?;
    }
    Ok(files::sync_parent(&data).and_then(|()| files::sync_parent(&outer))?)
}

/// Removes the entries that `doomed` accepts, and fails unless all of them are gone for good.
pub fn clear(folder: &Path, doomed: impl Fn(&str) -> bool) -> Result<()> {
    ensure!(folder.is_dir(), "{} is no folder", folder.display());
    let mounts = tree::clear(folder, &doomed)?;
    if let Some(mount) = mounts.first() {
        anyhow::bail!("{} is a mount point; unmount it", mount.display());
    }
    ensure!(!names_in(folder).iter().any(|name| doomed(name)), "something is still writing to the volume");
    Ok(rustix::fs::syncfs(std::fs::File::open(folder)?)?)
}
