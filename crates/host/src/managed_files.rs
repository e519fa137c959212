//! Files that we place in directories that are not ours: host files, static pods and tools.
//!
//! Each is listed from before it is placed until after it is removed, so that a crash loses track of none.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{self, ErrorKind, Read, Write},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow};
use evenkeel_plan::{
    components::render::{ManagedFile, TOOL_HEAD},
    host::checks::Finding,
    node::preflight::managed_files,
};
use serde::{Deserialize, Serialize};

use crate::{
    files::{self, Change},
    mounts, stored_format,
};

const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct List {
    version: u32,
    files: BTreeMap<PathBuf, Placed>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Placed {
    is_tool: bool,
    /// What was there before is kept beside it.
    has_original: bool,
}

pub struct ManagedFiles {
    path: PathBuf,
    list: List,
}

/// The dot hides it from the kubelet, and from most programs that read a whole directory.
fn original_of(path: &Path) -> PathBuf {
    path.with_file_name(format!(".{}.before-evenkeel", path.file_name().unwrap_or_default().display()))
}

/// A link is someone else's, whatever it leads to.
fn is_our_tool(path: &Path) -> bool {
    let mut head = vec![0; TOOL_HEAD.len()];
    fs::symlink_metadata(path).is_ok_and(|found| found.is_file())
        && File::open(path).and_then(|mut file| file.read_exact(&mut head)).is_ok()
        && head == TOOL_HEAD.as_bytes()
}

/// What stands in the way of these files, as far as that shows without a write.
pub fn preflight(wanted: &BTreeMap<PathBuf, ManagedFile>) -> Result<Vec<Finding>> {
    let mounts = mounts::list()?;
    let absent = wanted.keys().filter(|path| path.symlink_metadata().is_err());
    let disks = absent.map(|path| Ok((path.clone(), mounts::disk(path, &mounts)?))).collect::<Result<_>>()?;
    Ok(managed_files::check(wanted, &disks))
}

/// The cause of an error of [`ManagedFiles`], if no retry gets past it.
pub fn lasting_cause(error: &anyhow::Error) -> Option<&io::Error> {
    use ErrorKind::{AlreadyExists, IsADirectory, NotADirectory, PermissionDenied, ReadOnlyFilesystem};
    let cause = error.downcast_ref::<io::Error>()?;
    matches!(cause.kind(), ReadOnlyFilesystem | PermissionDenied | NotADirectory | IsADirectory | AlreadyExists)
        .then_some(cause)
}

impl ManagedFiles {
    pub fn load(path: PathBuf) -> Result<Self> {
        let Some(bytes) = files::read_if_present(&path)? else {
            return Ok(Self { path, list: List { version: VERSION, files: BTreeMap::new() } });
        };
        stored_format::refuse_newer(&path, &bytes, "version", VERSION)?;
        let list =
            serde_json::from_slice(&bytes).with_context(|| format!("{} is damaged; delete it", path.display()))?;
        Ok(Self { path, list })
    }

    pub fn paths(&self) -> Vec<PathBuf> {
        self.list.files.keys().cloned().collect()
    }

    fn save(&self) -> Result<()> {
        // As text, so that a fault of our own disk is not taken for one of the file's path.
        let saved = files::ensure_file(&self.path, &serde_json::to_vec_pretty(&self.list)?, 0o600);
        saved.map(drop).map_err(|error| anyhow!("{error:#}"))
    }

    /// `None` if the file is a tool, and someone else's program already has its name.
    pub fn place(
        &mut self,
        path: &Path,
        managed_file: ManagedFile,
        content: &str,
        mode: u32,
    ) -> Result<Option<Change>> {
        let found = fs::symlink_metadata(path).ok();
        let is_tool = managed_file == ManagedFile::Yields;
        if is_tool && found.is_some() && !is_our_tool(path) {
            return Ok(None);
        }
        if path.is_dir() {
            let error = io::Error::new(ErrorKind::IsADirectory, "it is a directory");
            return Err(error).with_context(|| format!("cannot write {}", path.display()));
        }
        if !self.list.files.contains_key(path) {
            let has_original = found.is_some() && !is_tool;
            if has_original && fs::symlink_metadata(original_of(path)).is_err() {
                (fs::hard_link(path, original_of(path)).and_then(|()| files::sync_parent(path)))
                    .with_context(|| format!("cannot keep what is in {}", path.display()))?;
            }
            self.list.files.insert(path.into(), Placed { is_tool, has_original });
            self.save()?;
        }
        // The original's mode and owner must not change through its other name.
        if let Some(found) = found
            && let Ok(original) = fs::symlink_metadata(original_of(path))
            && found.ino() == original.ino()
        {
            files::replace(path, mode, |file| file.write_all(content.as_bytes()))?;
            return Ok(Some(Change::Content));
        }
        if let Some(directory) = path.parent().filter(|directory| !directory.is_dir()) {
            files::ensure_dir(directory, 0o755)?;
        }
        files::ensure_file(path, content.as_bytes(), mode).map(Some)
    }

    /// Removes the file, or restores the one that it replaced.
    pub fn remove(&mut self, path: &Path) -> Result<()> {
        match self.list.files.get(path) {
            Some(Placed { has_original: true, .. }) => {
                // If the original is not there, it is back already.
                let back = fs::rename(original_of(path), path).and_then(|()| files::sync_parent(path));
                files::absent_as_none(back).with_context(|| format!("cannot put back {}", path.display()))?;
                // A rename between two hard links to one file does nothing.
                files::remove_file(&original_of(path))?;
            }
            Some(Placed { is_tool, .. }) if !is_tool || is_our_tool(path) => drop(files::remove_file(path)?),
            _ => {}
        }
        self.list.files.remove(path);
        self.save()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_a_file_has_replaced_comes_back_and_another_s_binary_is_never_touched() {
        let directory = tempfile::tempdir().unwrap();
        let [list, old, new, binary] = ["list", "old", "sub/new", "program"].map(|name| directory.path().join(name));
        for path in [&old, &binary] {
            fs::write(path, "theirs").unwrap();
        }
        let mut managed_files = ManagedFiles::load(list.clone()).unwrap();
        assert!(managed_files.place(&binary, ManagedFile::Yields, TOOL_HEAD, 0o700).unwrap().is_none());
        for path in [&old, &new, &old] {
            managed_files.place(path, ManagedFile::Replaces, "ours", 0o600).unwrap();
            assert_eq!(fs::read_to_string(path).unwrap(), "ours");
        }

        let mut managed_files = ManagedFiles::load(list).unwrap();
        for path in managed_files.paths() {
            managed_files.remove(&path).unwrap();
        }
        assert_eq!([&old, &binary].map(|path| fs::read_to_string(path).unwrap()), ["theirs"; 2]);
        assert!(!new.exists() && !original_of(&old).exists());
    }

    #[test]
    fn a_newer_list_is_refused_as_such() {
        let directory = tempfile::tempdir().unwrap();
        let list = directory.path().join("guests.json");
        fs::write(&list, r#"{"version": 2, "files": []}"#).unwrap();
        let refusal = ManagedFiles::load(list.clone()).err().unwrap().to_string();
        assert_eq!(refusal, format!("{} was written by a newer evenkeel, in format 2; use that one", list.display()));
    }
}
