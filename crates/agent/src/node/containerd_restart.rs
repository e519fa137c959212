//! Finds what containerd sets up only at its start, and has lost since: its socket, and its watch of the CNI configs.

use std::{fs, os::unix::fs::MetadataExt, path::Path, time::Duration};

use evenkeel_api::layout::{CNI_CONFIG_DIR, CONTAINERD_SOCKET};
use evenkeel_host::files;
use evenkeel_plan::{
    host::containerd_restart::{DirectoryId, StartupFiles},
    node::repairs::Repair,
};
use tokio::task::spawn_blocking;

use super::repairs;
use crate::runtime::reconciler::{Fault, Reconciler, Report};

#[derive(Default)]
pub struct ContainerdRestart {
    /// As they were first seen with this process.
    first: Option<(u32, StartupFiles)>,
    restarted: Option<u32>,
}

impl Reconciler for ContainerdRestart {
    /// The PID of a healthy containerd. Open connections outlast the socket's name, so it stays healthy without one.
    type Input = u32;
    /// That PID, if the process must be restarted.
    type Output = Option<u32>;
    const DOING: &'static str = "looking at containerd's socket";
    const EVERY: Duration = Duration::from_secs(5);

    async fn run(&mut self, &pid: &u32, _: &Report<'_, Self::Output>) -> Result<Self::Output, Fault> {
        let now = spawn_blocking(observe).await??;
        self.first.take_if(|(known, _)| *known != pid);
        let (_, first) = self.first.get_or_insert((pid, now));
        if self.restarted != Some(pid)
            && let Some(loss) = now.lost_since(first)
        {
            repairs::report(Repair::Runtime, format!("restarting containerd, because {loss} was deleted"));
            self.restarted = Some(pid);
        }
        Ok(self.restarted.filter(|restarted| *restarted == pid))
    }
}

fn observe() -> anyhow::Result<StartupFiles> {
    let directory = files::absent_as_none(fs::metadata(CNI_CONFIG_DIR))?;
    Ok(StartupFiles {
        has_socket: files::exists(Path::new(CONTAINERD_SOCKET))?,
        cni_configs: directory.map(|found| DirectoryId { inode: found.ino(), created: found.created().ok() }),
    })
}
