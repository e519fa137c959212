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
use tracing::warn;

use super::importing::{Runtime, import, is_present};
use crate::{
    clients::SharedClients,
    runtime::reconciler::{Fault, Reconciler, Report},
};

/// What was imported since the host booted, so that a restarted agent need not do it again.
const LEDGER: &str = "/run/evenkeel/agent/imports.json";
const ENDINGS: [&str; 5] = [".tar", ".tar.gz", ".tgz", ".tar.zst", ".tzst"];
/// The pause before a failed import is tried again grows to this. It starts short, as the fault may be containerd's.
const LONGEST_PAUSE: Duration = Duration::from_secs(300);

pub struct Archives {
    clients: SharedClients,
    imported: BTreeMap<PathBuf, Imported>,
    refused: BTreeMap<PathBuf, Refused>,
}

struct Refused {
    stamp: Stamp,
    at: Instant,
    pause: Duration,
    message: String,
}

/// Size and time of change.
type Stamp = (u64, i64, i64);

#[derive(Serialize, Deserialize)]
struct Imported {
    stamp: Stamp,
    names: Vec<String>,
}

impl Archives {
    pub fn new(clients: SharedClients) -> Self {
        let imported = fs::read(LEDGER).ok().and_then(|bytes| serde_json::from_slice(&bytes).ok()).unwrap_or_default();
        Self { clients, imported, refused: BTreeMap::new() }
    }

    async fn is_settled(&self, path: &Path, stamp: Stamp) -> Result<bool> {
        if self.refused.get(path).is_some_and(|last| last.stamp == stamp && last.at.elapsed() < last.pause) {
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
    /// With the archives that the config names.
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
        let archives = list_archives(named);
        self.refused.retain(|path, _| archives.contains_key(path));
        self.imported.retain(|path, _| archives.contains_key(path));
        for (path, stamp) in archives {
            if self.is_settled(&path, stamp).await? {
                continue;
            }
            report(Progress::Working(format!("importing {}", path.display())));
            match import(&self.clients, runtime, &path, None).await {
                Ok(names) => {
                    self.refused.remove(&path);
                    self.imported.insert(path, Imported { stamp, names });
                    files::ensure_file(Path::new(LEDGER), &serde_json::to_vec(&self.imported)?, 0o600)?;
                }
                Err(error) => {
                    let message = format!("{error:#}");
                    let last = self.refused.remove(&path);
                    if last.as_ref().is_none_or(|last| last.message != message) {
                        warn!("{message}");
                    }
                    let pause = last.map_or(Self::EVERY, |last| (last.pause * 2).min(LONGEST_PAUSE));
                    self.refused.insert(path, Refused { stamp, at: Instant::now(), pause, message });
                }
            }
        }
        Ok(self.refused.values().map(|refused| refused.message.clone()).collect())
    }
}

fn list_archives(named: &[PathBuf]) -> BTreeMap<PathBuf, Stamp> {
    let stamped = |path: PathBuf| {
        let name = path.file_name()?.to_str()?;
        let found = fs::metadata(&path).ok().filter(fs::Metadata::is_file)?;
        let is_archive = !name.starts_with('.') && ENDINGS.iter().any(|ending| name.ends_with(ending));
        is_archive.then(|| (path.clone(), (found.len(), found.mtime(), found.mtime_nsec())))
    };
    let placed = fs::read_dir(IMAGES).into_iter().flatten().flatten().map(|entry| entry.path());
    placed.chain(named.iter().cloned()).filter_map(stamped).collect()
}
