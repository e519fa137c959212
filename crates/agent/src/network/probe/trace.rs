//! Runs `nft monitor trace`, which shows the rule that drops a packet.

use std::{process::Stdio, time::Duration};

use anyhow::{Context, Result};
use evenkeel_host::{binaries, child};
use evenkeel_plan::network::probe::trace::{TABLE, dropped_by};
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::Command,
    task::spawn_blocking,
    time::timeout,
};
use tracing::debug;

const TRACES_FOR: Duration = Duration::from_secs(3);

/// What drops the first of the packets that `table` marks. The caller sends them meanwhile.
pub async fn first_drop(table: String) -> Option<String> {
    // A task of its own removes the table even if the caller is cancelled.
    let traced = tokio::spawn(async {
        let found = trace(table).await;
        remove_table().await;
        found
    });
    traced.await.ok()?.inspect_err(|error| debug!("cannot trace the probe's packets: {error:#}")).ok()?
}

/// `nft` fails if there is no such table, which is as good.
pub async fn remove_table() {
    let _ = spawn_blocking(|| binaries::run("nft", &[&format!("delete table {TABLE}")])).await;
}

async fn trace(table: String) -> Result<Option<String>> {
    let mut command = Command::new(binaries::find("nft").context("there is no `nft`")?);
    command.args(["monitor", "trace"]).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null());
    child::end_with_this_thread(command.as_std_mut());
    spawn_blocking(move || binaries::feed("nft", &["-f", "-"], &table)).await??;
    let mut monitor = command.kill_on_drop(true).spawn()?;
    let mut lines = BufReader::new(monitor.stdout.take().context("`nft` has no output")?).lines();
    let first = async {
        loop {
            if let Some(culprit) = dropped_by(&lines.next_line().await.ok()??) {
                return Some(culprit);
            }
        }
    };
    Ok(timeout(TRACES_FOR, first).await.ok().flatten())
}
