//! Keeps the images of the operator's archives in containerd.

use std::{
    collections::BTreeMap,
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use anyhow::Result;
use evenkeel_api::{layout::IMAGES, status::Progress};
use evenkeel_host::files;
use serde::{Deserialize, Serialize};
use tokio::task::spawn_blocking;
use tracing::warn;

use super::importing::{Runtime, import, is_present};
use crate::{
    clients::SharedClients,
    runtime::reconciler::{Fault, Reconciler, Report},
};

/// What was imported since the host booted, so that a restarted agent need not do it again.
const IMPORTS_FILE: &str = "/run/evenkeel/agent/imports.json";
const EXTENSIONS: [&str; 5] = [".tar", ".tar.gz", ".tgz", ".tar.zst", ".tzst"];
/// The backoff after a failed import grows to this. It starts short, because containerd may be at fault.
const MAX_BACKOFF: Duration = Duration::from_secs(300);

pub struct Archives {
    clients: SharedClients,
    imported: BTreeMap<PathBuf, Imported>,
    failed: BTreeMap<PathBuf, FailedImport>,
}

struct FailedImport {
    stamp: Stamp,
    at: Instant,
    backoff: Duration,
    message: String,
}

/// A file's size and modification time.
type Stamp = (u64, i64, i64);

#[derive(Serialize, Deserialize)]
struct Imported {
    stamp: Stamp,
    names: Vec<String>,
}

impl Archives {
    pub fn new(clients: SharedClients) -> Self {
        let imported =
            fs::read(IMPORTS_FILE).ok().and_then(|bytes| serde_json::from_slice(&bytes).ok()).unwrap_or_default();
        Self { clients, imported, failed: BTreeMap::new() }
    }

    async fn needs_no_import(&self, path: &Path, stamp: Stamp) -> Result<bool> {
        if self.failed.get(path).is_some_and(|last| last.stamp == stamp && last.at.elapsed() < last.backoff) {
            return Ok(true);
        }
        let Some(imported) = self.imported.get(path).filter(|imported| imported.stamp == stamp) else {
            return Ok(false);
        };
        for name in &imported.names {
            if !is_present(&self.clients, name).await? {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

impl Reconciler for Archives {
    /// containerd, and the archives that the config names.
    type Input = (Runtime, Vec<PathBuf>);
    /// A warning for each archive that cannot be imported. One bad file must not make the node unhealthy.
    type Output = Vec<String>;
    const DOING: &'static str = "importing the images directory";
    const EVERY: Duration = Duration::from_secs(3);

    async fn run(
        &mut self,
        (runtime, named): &Self::Input,
        report: &Report<'_, Vec<String>>,
    ) -> Result<Vec<String>, Fault> {
        let named = named.clone();
        let archives = spawn_blocking(move || list_archives(&named)).await?;
        self.failed.retain(|path, _| archives.contains_key(path));
        self.imported.retain(|path, _| archives.contains_key(path));
        for (path, stamp) in archives {
            if self.needs_no_import(&path, stamp).await? {
                continue;
            }
            report(Progress::Working(format!("importing {}", path.display())));
            match import(&self.clients, runtime, &path, None).await {
                Ok(names) => {
                    self.failed.remove(&path);
                    self.imported.insert(path, Imported { stamp, names });
                    let json = serde_json::to_vec(&self.imported)?;
                    spawn_blocking(move || files::ensure_file(Path::new(IMPORTS_FILE), &json, 0o600)).await??;
                }
                Err(error) => {
                    let message = format!("{error:#}");
                    let last = self.failed.remove(&path);
                    if last.as_ref().is_none_or(|last| last.message != message) {
                        warn!("{message}");
                    }
                    let backoff = last.map_or(Self::EVERY, |last| (last.backoff * 2).min(MAX_BACKOFF));
                    self.failed.insert(path, FailedImport { stamp, at: Instant::now(), backoff, message });
                }
            }
        }
        Ok(self.failed.values().map(|failed| failed.message.clone()).collect())
    }
}

fn list_archives(named: &[PathBuf]) -> BTreeMap<PathBuf, Stamp> {
    let stamped = |path: PathBuf| {
        let name = path.file_name()?.to_str()?;
        let found = fs::metadata(&path).ok().filter(fs::Metadata::is_file)?;
        let is_archive = !name.starts_with('.') && EXTENSIONS.iter().any(|ending| name.ends_with(ending));
        is_archive.then(|| (path.clone(), (found.len(), found.mtime(), found.mtime_nsec())))
    };
    let placed = fs::read_dir(IMAGES).into_iter().flatten().flatten().map(|entry| entry.path());
    placed.chain(named.iter().cloned()).filter_map(stamped).collect()
}
