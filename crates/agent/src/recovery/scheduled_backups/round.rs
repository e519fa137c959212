//! One round of the schedule: makes a backup if one is due, and sends the newest to S3 if it is not there. It blocks.

use std::{
    path::PathBuf,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use evenkeel_api::{layout::Layout, node_state::NodeState};
use evenkeel_assets::s3::Bucket;
use evenkeel_backup::BackupStore;
use evenkeel_config::{S3Url, Snapshots as Settings, SnapshotsInS3};
use evenkeel_host::files;
use evenkeel_plan::recovery::backups::{self, Name};
use tracing::{debug, info, warn};

use super::Input;
use crate::{clients::EtcdAccess, node::stored, recovery::backup::Source};

pub struct Round {
    pub layout: Layout,
    pub input: Input,
    pub access: Option<EtcdAccess>,
    pub state: ScheduleState,
}

#[derive(Clone, Default)]
pub struct ScheduleState {
    making: Attempts,
    sending: Attempts,
    /// The newest backup that S3 is known to have.
    sent: Option<Name>,
}

/// Making and uploading fail separately, so that an unreachable bucket stops no backup.
#[derive(Clone, Default)]
struct Attempts {
    warning: Option<String>,
    failures: u32,
    retry_at: Option<Instant>,
}

impl ScheduleState {
    pub fn warnings(&self) -> Vec<String> {
        [&self.making, &self.sending].into_iter().filter_map(|action| action.warning.clone()).collect()
    }
}

impl Attempts {
    /// The time left until it may be retried after a failure.
    fn backoff(&self) -> Option<Duration> {
        self.retry_at?.checked_duration_since(Instant::now())
    }

    /// Work that succeeds can still leave a warning.
    fn record(&mut self, outcome: Result<Option<String>>, every: Duration) {
        if outcome.is_ok() {
            self.failures = 0;
            self.retry_at = None;
        } else {
            self.failures = self.failures.saturating_add(1);
            self.retry_at = Some(Instant::now() + backups::retry_after(self.failures, every));
        }
        let warning = outcome.unwrap_or_else(|error| {
            let hint = error.downcast_ref().and_then(evenkeel_backup::Error::hint);
            Some(format!("{error:#}{}", hint.map(|hint| format!("; {hint}")).unwrap_or_default()))
        });
        if let Some(new) = &warning
            && warning != self.warning
        {
            warn!("{new}");
        }
        self.warning = warning;
    }
}

impl Round {
    /// Also returns how soon the next round is due.
    pub fn run(mut self) -> (ScheduleState, Duration) {
        let every = self.input.settings.every.0;
        let mut due_at = None;
        if self.state.making.backoff().is_none() {
            // A warning that came with the last backup stands until the next.
            let earlier = if self.state.making.failures == 0 { self.state.making.warning.clone() } else { None };
            let outcome = self
                .observe()
                .and_then(|observed| if self.wait(&observed).is_zero() { self.make(observed) } else { Ok(earlier) });
            self.state.making.record(outcome.context("the scheduled backup failed"), every);
        }
        if let Ok(observed) = self.observe() {
            due_at = Some(Instant::now() + self.wait(&observed));
            let unsent =
                backups::latest(&observed.found, &observed.next).filter(|name| self.state.sent.as_ref() != Some(name));
            if let (Some(s3), Some(name), None) = (&self.input.settings.s3, unsent, self.state.sending.backoff()) {
                let outcome = self.send(s3, name).context("the newest backup is not in S3");
                self.state.sent = if outcome.is_ok() { Some(name.clone()) } else { None };
                self.state.sending.record(outcome, every);
            }
        }
        let next = due_at.max(self.state.making.retry_at).map(|at| at.saturating_duration_since(Instant::now()));
        let pause = next.into_iter().chain(self.state.sending.backoff()).min().unwrap_or(every);
        debug!(next_round_in = ?pause, "the backup schedule has been checked");
        (self.state, pause)
    }

    fn directory(&self) -> PathBuf {
        backups::directory(&self.layout, &self.input.settings)
    }

    fn observe(&self) -> Result<ObservedBackups> {
        let node = stored::existing_node(&self.layout)?;
        let found = BackupStore::Directory(self.directory()).names()?;
        let next = Name::by(&node, crate::unix_time());
        Ok(ObservedBackups { node, found, next })
    }

    fn wait(&self, observed: &ObservedBackups) -> Duration {
        backups::wait(self.input.settings.every.0, &observed.found, &observed.next)
    }

    fn make(&self, ObservedBackups { node, next, .. }: ObservedBackups) -> Result<Option<String>> {
        let settings = &self.input.settings;
        let backup_store = BackupStore::Directory(self.directory());
        // Nothing is pruned during a rollout: if an upgrade halts, the backup from before it is the only way back.
        let keeps_all = node.cluster.is_rolling();
        let name = save(&self.layout, settings, next, |name| {
            backup_store.sweep(name)?;
            let access = self.access.as_ref().context("the agent has no way into etcd")?;
            Source::new(&self.layout, node, access, &self.input.addresses, name.at)
        })?;
        Ok(if keeps_all { None } else { prune(&backup_store, &name, settings.keep) })
    }

    fn send(&self, s3: &SnapshotsInS3, saved: &Name) -> Result<Option<String>> {
        let recipients = backups::recipients(&self.input.settings, true).map_err(anyhow::Error::msg)?;
        let name = saved.clone().encrypted(saved.is_encrypted || !recipients.is_empty());
        let backup_store = BackupStore::configured(s3)?;
        // This file names an object from the start of its upload until it has been read back. An encrypted object
        // cannot be checked later, as this host has no key for it.
        let unchecked = self.layout.node_directory().join("upload.unchecked");
        let suspect = files::read_if_present(&unchecked)?.and_then(|text| Name::parse(str::from_utf8(&text).ok()?));
        let found = backup_store.names()?;
        match suspect.filter(|suspect| found.contains(suspect)) {
            Some(suspect) => {
                backup_store.discard(&suspect).context("an upload that was not checked cannot be removed")?
            }
            None if found.contains(&name) => return Ok(None),
            None => {}
        }
        let is_locked = backup_store.unchecked()?.contains(&name);
        ensure!(!is_locked, "its upload was not checked, and the bucket keeps it; the next backup will be sent");
        files::ensure_file(&unchecked, name.to_string().as_bytes(), 0o600)?;
        let url = s3.url.parse::<S3Url>().map_err(anyhow::Error::msg)?.join(&name.to_string());
        let path = self.directory().join(saved.to_string());
        evenkeel_backup::upload_file(&Bucket::configured(s3)?, &url, &recipients, &path)?;
        files::remove_file(&unchecked)?;
        info!("sent the backup to {url}");
        Ok(prune(&backup_store, &name, s3.keep.unwrap_or(self.input.settings.keep)))
    }
}

/// Makes a backup beside the scheduled ones, also where the schedule is off, and says where it is.
pub fn make_now(layout: &Layout) -> Result<String> {
    let node = stored::existing_node(layout)?;
    let settings = node.generations.desired.config.cluster.etcd.snapshots.clone();
    let host = node.identity.name.clone();
    let next = Name::by(&node, crate::unix_time());
    let name = save(layout, &settings, next, |_| Source::as_stored(layout, node))?;
    Ok(format!("{} on {host}", backups::directory(layout, &settings).join(name.to_string()).display()))
}

/// Returns the final name, which says whether it is encrypted.
fn save(
    layout: &Layout,
    settings: &Settings,
    name: Name,
    source: impl FnOnce(&Name) -> Result<Source>,
) -> Result<Name> {
    let directory = backups::directory(layout, settings);
    if settings.directory.is_none() {
        files::ensure_dir(&directory, 0o700)?;
    }
    // It may be meant to be on a disk that is not mounted.
    ensure!(
        directory.is_dir(),
        "there is no directory {}; make it, or change etcd.snapshots.folder",
        directory.display()
    );
    let recipients = backups::recipients(settings, evenkeel_backup::is_on_network(&directory));
    let recipients =
        recipients.map_err(anyhow::Error::msg).with_context(|| format!("{} is on the network", directory.display()))?;
    let name = name.encrypted(!recipients.is_empty());
    let path = directory.join(name.to_string());
    let source = source(&name)?;
    let size = evenkeel_backup::save(&path, &recipients, &source.reserve(), |out| source.write(out))?;
    info!("saved the backup {} ({size} bytes)", path.display());
    Ok(name)
}

struct ObservedBackups {
    node: NodeState,
    /// Every backup in the directory, whoever made it.
    found: Vec<Name>,
    /// What one would be called that was made now.
    next: Name,
}

fn prune(backup_store: &BackupStore, verified: &Name, keep: u32) -> Option<String> {
    backup_store.prune(verified, keep).err().map(|error| format!("old backups are not being removed: {error}"))
}
