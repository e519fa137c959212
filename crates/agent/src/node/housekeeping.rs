//! Rotates the logs, repairs the modes in our private directories, and restores the agent's binary and unit.

use std::{collections::BTreeSet, fs, path::PathBuf, time::Duration};

use anyhow::Result;
use evenkeel_api::layout::{self, Layout};
use evenkeel_config::Component;
use evenkeel_host::{
    claims, facts,
    files::{self, Change},
    logs, service, walk,
};
use evenkeel_plan::{host::directories, node::repairs::Repair};
use tokio::task::spawn_blocking;

use super::repairs;
use crate::{
    node,
    rollout::agent_upgrade,
    runtime::reconciler::{Fault, Reconciler, Report},
};

const LOG_LIMIT: u64 = 10 << 20;
const OLD_LOGS: u32 = 3;

pub struct Housekeeping;

impl Reconciler for Housekeeping {
    type Input = Layout;
    type Output = ();
    const DOING: &'static str = "tidying logs, modes and the unit";
    const EVERY: Duration = Duration::from_secs(5);

    async fn run(&mut self, layout: &Layout, _: &Report<'_, ()>) -> Result<(), Fault> {
        let layout = layout.clone();
        let tidy = move || {
            // `up` reports damaged claims. They must not stop the rest of this.
            let mut members = claims::load(&layout).ok().flatten().unwrap_or_default().etcd_members;
            members.insert(Component::Etcd);
            repair_modes(&layout, &members)
                .and(rotate_logs(&members))
                .and(keep_bootable(&layout))
                .and(restore_claims(&layout))
        };
        Ok(spawn_blocking(tidy).await??)
    }
}

fn restore_claims(layout: &Layout) -> Result<()> {
    if let Some(path) = claims::restore_damaged_copy(layout)? {
        repairs::report(Repair::File, format!("restored {} from its other copy", path.display()));
    }
    Ok(())
}

fn keep_bootable(layout: &Layout) -> Result<()> {
    // Different content is not drift: `up` puts a newer agent there before it stops this one.
    let binary = layout.agent_binary();
    if fs::metadata(&binary).is_ok_and(|found| found.len() > 0) {
        files::ensure_mode(&binary, 0o700)?;
    } else {
        agent_upgrade::install(&binary)?;
        repairs::report(Repair::File, format!("restored {}", binary.display()));
    }
    if facts::systemd_is_init() && service::write_unit(layout)? {
        repairs::report(Repair::File, format!("restored {}", layout::UNIT_FILE));
    }
    Ok(())
}

fn rotate_logs(etcd_members: &BTreeSet<Component>) -> Result<()> {
    let components = etcd_members | &Component::ALL.into();
    for log in components.into_iter().map(layout::component_log).chain([PathBuf::from(layout::AGENT_LOG)]) {
        logs::rotate(&log, LOG_LIMIT, OLD_LOGS)?;
    }
    Ok(())
}

fn repair_modes(layout: &Layout, etcd_members: &BTreeSet<Component>) -> Result<()> {
    // These are neither in a private tree nor among the directories that the agent makes.
    let others = directories::of_etcd(layout, etcd_members).into_iter().map(|directory| (directory, true));
    let others = others.chain([(layout.claims_file(), false)]);
    for entry in directories::private_trees(layout, etcd_members)
        .iter()
        .filter(|root| !node::files::is_shared(layout, root))
        .flat_map(|root| walk::entries(root))
        .chain(others.map(|(path, is_directory)| walk::Entry { path, is_directory }))
    {
        // A temporary file gets its mode from its writer.
        if entry.path.file_name().is_some_and(|name| name.as_encoded_bytes().ends_with(b".evenkeel-new")) {
            continue;
        }
        match files::ensure_mode(&entry.path, if entry.is_directory { 0o700 } else { 0o600 }) {
            Ok(Change::None) => {}
            Ok(_) => node::files::tell(&entry.path, Change::Mode, true),
            // etcd removes its old files at any time.
            Err(_) if !entry.path.exists() => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}
