//! Rotates the logs, and keeps the modes in our private folders right.

use std::{path::PathBuf, time::Duration};

use anyhow::Result;
use evenkeel_config::Component;
use evenkeel_host::{
    files::{self, Change},
    logs, walk,
};
use evenkeel_plan::{
    layout::{self, Layout},
    render,
};
use tokio::task::spawn_blocking;
use tracing::info;

use crate::worker::{Fault, Report, Task};

const LOG_LIMIT: u64 = 10 << 20;
const OLD_LOGS: u32 = 3;

pub struct Housekeeping;

impl Task for Housekeeping {
    type Input = Layout;
    type Output = ();
    const DOING: &'static str = "rotating logs and checking modes";
    const EVERY: Duration = Duration::from_secs(5);

    async fn run(&mut self, layout: &Layout, _: &Report<'_, ()>) -> Result<(), Fault> {
        let layout = layout.clone();
        Ok(spawn_blocking(move || put_modes_right(&layout).and(rotate_logs())).await??)
    }
}

fn rotate_logs() -> Result<()> {
    let mut all = Component::ALL.map(layout::component_log).into_iter().chain([PathBuf::from(layout::AGENT_LOG)]);
    all.try_for_each(|log| logs::rotate(&log, LOG_LIMIT, OLD_LOGS).map(drop))
}

fn put_modes_right(layout: &Layout) -> Result<()> {
    for entry in render::private_trees(layout).iter().flat_map(|root| walk::entries(root)) {
        // Whatever is being written has its mode set by its writer.
        if entry.path.file_name().is_some_and(|name| name.as_encoded_bytes().ends_with(b".evenkeel-new")) {
            continue;
        }
        match files::ensure_mode(&entry.path, if entry.is_folder { 0o700 } else { 0o600 }) {
            Ok(Change::None) => {}
            Ok(_) => info!("put the mode of {} right", entry.path.display()),
            // etcd removes its old files at any time.
            Err(_) if !entry.path.exists() => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}
