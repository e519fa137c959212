//! A place where scheduled backups are kept. It may hold anything else too.

use std::{
    fs,
    path::{Path, PathBuf},
};

use evenkeel_api::layout::Layout;
use evenkeel_assets::s3::Bucket;
use evenkeel_config::{Cluster, S3Url, SnapshotsInS3};
use evenkeel_host::files::absent_as_none;
use evenkeel_plan::recovery::backups::{self, Name};

use crate::{
    disk::intended_name,
    error::{Cannot, Error, Result},
};

/// Ends the name of an empty object, which says that the backup of that name was never read back. It is in the bucket,
/// so that it counts on every host.
const UNCHECKED: &str = ".unchecked";

pub enum BackupStore {
    Directory(PathBuf),
    S3(Box<Bucket>, S3Url),
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Kept {
    pub name: Name,
    pub size: u64,
}

impl BackupStore {
    pub fn configured(settings: &SnapshotsInS3) -> Result<Self> {
        Ok(Self::S3(Bucket::configured(settings)?.into(), settings.url.parse().map_err(Error::failed)?))
    }

    fn files(&self) -> Result<Vec<(String, u64)>> {
        match self {
            Self::Directory(directory) => files_in(directory),
            Self::S3(bucket, url) => {
                Ok(bucket.list(&url.join("").key)?.into_iter().map(|object| (object.name, object.size)).collect())
            }
        }
    }

    /// The oldest first, without those that are [`Self::unchecked`].
    pub fn list(&self) -> Result<Vec<Kept>> {
        Ok(kept_in(&self.files()?))
    }

    /// The uploads that [`Self::discard`] could not remove.
    pub fn unchecked(&self) -> Result<Vec<Name>> {
        Ok(unchecked_in(&self.files()?))
    }

    pub fn names(&self) -> Result<Vec<Name>> {
        Ok(self.list()?.into_iter().map(|kept| kept.name).collect())
    }

    /// The backup's path or URL, as `etcd restore` takes it.
    pub fn location(&self, name: &Name) -> String {
        match self {
            Self::Directory(directory) => directory.join(name.to_string()).display().to_string(),
            Self::S3(_, url) => url.join(&name.to_string()).to_string(),
        }
    }

    /// Applies the retention. Call only once `verified` is here and has been read back.
    pub fn prune(&self, verified: &Name, keep: u32) -> Result<()> {
        let files = self.files()?;
        let names: Vec<Name> = kept_in(&files).into_iter().map(|kept| kept.name).collect();
        let surplus = backups::surplus(&names, verified, keep).into_iter().map(|name| self.remove(&name.to_string()));
        // The marker goes last.
        let remove_unchecked = |name: Name| -> Result<()> {
            let backup = name.to_string();
            if files.iter().any(|(file, _)| *file == backup) {
                self.remove(&backup)?;
            }
            self.remove(&format!("{backup}{UNCHECKED}"))
        };
        let unchecked = unchecked_in(&files).into_iter().filter(|name| name.has_maker_of(verified));
        let mut outcome = Ok(());
        for removed in surplus.chain(unchecked.map(remove_unchecked)) {
            match removed {
                Err(error) if error.is_transient() => return Err(error),
                // One that the bucket has locked must not keep the later ones there.
                removed => outcome = outcome.and(removed),
            }
        }
        outcome
    }

    /// Removes an upload that was not read back. If the bucket has locked it, it is marked so that it does not count.
    pub fn discard(&self, name: &Name) -> Result<()> {
        match (self.remove(&name.to_string()), self) {
            (Err(error), Self::S3(bucket, url)) if !error.is_transient() => {
                let marker = url.join(&format!("{name}{UNCHECKED}"));
                bucket.upload(&marker.key).finish()?;
                Ok(())
            }
            (removed, _) => removed,
        }
    }

    fn remove(&self, file: &str) -> Result<()> {
        match self {
            Self::Directory(directory) => remove(&directory.join(file)),
            Self::S3(bucket, url) => Ok(bucket.delete(&url.join(file).key)?),
        }
    }

    /// Removes the unfinished files that the node which makes `next` left when it was killed.
    pub fn sweep(&self, next: &Name) -> Result<()> {
        let Self::Directory(directory) = self else { return Ok(()) };
        let is_own = |file: &str| intended_name(file).and_then(Name::parse).is_some_and(|name| name.has_maker_of(next));
        for (file, _) in files_in(directory)? {
            if is_own(&file) {
                remove(&directory.join(file))?;
            }
        }
        Ok(())
    }
}

fn kept_in(files: &[(String, u64)]) -> Vec<Kept> {
    let unchecked = unchecked_in(files);
    let all = files.iter().filter_map(|(file, size)| Some(Kept { name: Name::parse(file)?, size: *size }));
    let mut kept: Vec<Kept> = all.filter(|kept| !unchecked.contains(&kept.name)).collect();
    kept.sort();
    kept
}

fn unchecked_in(files: &[(String, u64)]) -> Vec<Name> {
    files.iter().filter_map(|(file, _)| Name::parse(file.strip_suffix(UNCHECKED)?)).collect()
}

fn files_in(directory: &Path) -> Result<Vec<(String, u64)>> {
    let entries = absent_as_none(fs::read_dir(directory)).cannot("read", directory.display())?;
    let describe = |entry: fs::DirEntry| {
        let found = entry.metadata().ok().filter(fs::Metadata::is_file)?;
        Some((entry.file_name().into_string().ok()?, found.len()))
    };
    Ok(entries.into_iter().flatten().flatten().filter_map(describe).collect())
}

fn remove(path: &Path) -> Result<()> {
    absent_as_none(fs::remove_file(path)).map(drop).cannot("remove", path.display())
}

/// This cluster's newest scheduled backup on this host.
pub fn newest(layout: &Layout, cluster: &Cluster) -> Option<PathBuf> {
    // A directory of the operator's may hold other clusters' backups, which advice must never name.
    let node: serde_json::Value = serde_json::from_slice(&fs::read(layout.node_file()).ok()?).ok()?;
    let cluster_id = node["clusterId"].as_str()?;
    let directory = backups::directory(layout, &cluster.etcd.snapshots);
    let name = BackupStore::Directory(directory.clone())
        .names()
        .ok()?
        .into_iter()
        .rfind(|name| name.is_of_cluster(cluster_id))?;
    Some(directory.join(name.to_string()))
}
