//! Replaces etcd's data with a draft's. Once the handover is stored, each step can be repeated.

use std::{fs, path::PathBuf, time::Duration};

use anyhow::{Result, anyhow, bail};
use evenkeel_api::{
    layout::{self, Layout, RECOVERY},
    node_state::NodeState,
};
use evenkeel_config::Component;
use evenkeel_host::{facts::names_in, files, process};
use evenkeel_pki::Secrets;
use evenkeel_plan::recovery::handover;
use serde::{Deserialize, Serialize};

use super::draft::{NEW_MEMBER_DIRECTORY, remove_directory};
use crate::{etcd::data_directory, node::stored};

const FORMAT: u32 = 1;
/// Nothing that is stopped for a handover has state to save, and without a quorum some would take long to shut down.
pub const STOP_GRACE: Duration = Duration::from_secs(2);

#[derive(Serialize, Deserialize)]
pub struct Handover {
    pub node: NodeState,
    pub(super) secrets: Secrets,
    /// The members that have new data waiting.
    pub(super) replaced: Vec<Component>,
    /// The members that are to have none.
    pub(super) emptied: Vec<Component>,
}

#[derive(Serialize, Deserialize)]
struct Stored<T> {
    format: u32,
    #[serde(flatten)]
    content: T,
}

fn journal(layout: &Layout) -> PathBuf {
    layout.node_directory().join("handover.json")
}

/// An empty file, which exists from a handover until its command has seen the node work.
fn unverified(layout: &Layout) -> PathBuf {
    layout.node_directory().join("handover.unverified")
}

/// Also true if the file cannot be checked, because the new data must then be kept.
pub fn is_unfinished(layout: &Layout) -> bool {
    files::exists(&journal(layout)).unwrap_or(true)
}

/// Only a recent handover counts: if its command gave up waiting, nothing has removed the file.
pub fn is_unverified(layout: &Layout) -> bool {
    let made = fs::metadata(unverified(layout)).and_then(|file| file.modified());
    made.is_ok_and(|made| made.elapsed().is_ok_and(|age| age < Duration::from_hours(1)))
}

pub fn mark_verified(layout: &Layout) -> Result<()> {
    files::remove_file(&unverified(layout)).map(drop)
}

/// Stops those of the running components that are selected, in the reverse of their start order.
pub fn stop_components(is_selected: impl Fn(Component) -> bool) -> Result<()> {
    let records = layout::process_record(Component::Etcd).parent().map(names_in).unwrap_or_default();
    let mut components: Vec<Component> = records.iter().filter_map(|name| name.parse().ok()).collect();
    components.sort();
    for component in components.into_iter().rev().filter(|component| is_selected(*component)) {
        if let Some(process) = process::recorded(&layout::process_record(component))? {
            process.stop(STOP_GRACE)?;
        }
    }
    Ok(())
}

impl Handover {
    /// The point of no return. Call it with the agent stopped, and store the node afterwards. Returns where the
    /// old data was set aside.
    pub fn carry_out(&self, layout: &Layout) -> Result<Vec<PathBuf>> {
        files::ensure_file(&journal(layout), &serde_json::to_vec(&Stored { format: FORMAT, content: self })?, 0o600)?;
        self.swap(layout)
    }

    /// Whether the component must not run across the handover.
    pub fn disturbs(&self, component: Component) -> bool {
        handover::disturbs(&self.replaced, &self.emptied, component)
    }

    fn swap(&self, layout: &Layout) -> Result<Vec<PathBuf>> {
        mark_verified(layout)?;
        files::ensure_file(&unverified(layout), b"", 0o600)?;
        let mut set_aside = Vec::new();
        for &member in &self.emptied {
            set_aside.extend(data_directory::archive(layout, member, u32::MAX)?);
        }
        for &member in &self.replaced {
            let directory = layout.etcd_directory(member);
            let new_data = directory.join(RECOVERY).join(NEW_MEMBER_DIRECTORY);
            if files::exists(&new_data)? {
                set_aside.extend(data_directory::archive(layout, member, u32::MAX)?);
                data_directory::rename(&new_data, &directory.join("member"))?;
            }
            remove_directory(&directory.join(RECOVERY))?;
        }
        stored::save_secrets(layout, &self.secrets)?;
        Ok(set_aside)
    }
}

/// Completes a handover that is stored, if there is one. Call it while no other agent runs.
pub fn finish(layout: &Layout) -> Result<()> {
    let path = journal(layout);
    let Some(bytes) = files::read_if_present(&path)? else { return Ok(()) };
    // The parser's message is left out, because it can quote a key.
    let damaged = |_| anyhow!("{} cannot be read; move it away, and restore or recover again", path.display());
    let format = serde_json::from_slice::<Stored<serde_json::Value>>(&bytes).map_err(damaged)?.format;
    if format != FORMAT {
        bail!("{} was written by another evenkeel, in format {format}; use that one", path.display());
    }
    let handover = serde_json::from_slice::<Stored<Handover>>(&bytes).map_err(damaged)?.content;
    stop_components(|component| handover.disturbs(component))?;
    handover.swap(layout)?;
    stored::update_node(layout, |_| Ok(handover.node))?;
    // The removal is synced: if a power cut brought the file back, it would undo what the node has stored since.
    files::remove_file(&path)?;
    Ok(files::sync_parent(&path)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_newer_handover_is_refused_as_such_and_kept() {
        let directory = tempfile::tempdir().unwrap();
        let layout = Layout { state: directory.path().into(), etcd: directory.path().join("etcd") };
        fs::create_dir(layout.node_directory()).unwrap();
        fs::write(journal(&layout), r#"{"format": 2}"#).unwrap();
        let refusal = finish(&layout).unwrap_err().to_string();
        assert!(refusal.ends_with("was written by another evenkeel, in format 2; use that one"), "{refusal}");
        assert!(is_unfinished(&layout) && !is_unverified(&layout));
    }
}
