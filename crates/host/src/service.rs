//! The agent's systemd unit.

use std::{fs, os::unix::fs::symlink, path::Path};

use anyhow::{Context, Result};
use evenkeel_api::layout::{KUBELET_ROOT, LOGS, Layout, UNIT_FILE, UNIT_LINK, UNIT_NAME};

use crate::{
    binaries,
    facts::systemd_is_init,
    files::{self, Change},
};

/// Writes and enables the unit, and says whether anything had to change.
pub fn install_unit(layout: &Layout) -> Result<bool> {
    let link = Path::new(UNIT_LINK);
    if let Some(directory) = link.parent().filter(|directory| !directory.is_dir()) {
        files::ensure_dir(directory, 0o755)?;
    }
    let enabled = fs::read_link(link).is_ok_and(|target| target == Path::new(UNIT_FILE));
    if !enabled {
        files::remove_file(link)?;
        symlink(UNIT_FILE, link).and_then(|()| files::sync_parent(link)).context("cannot enable the unit")?;
    }
    let written = write_unit(layout)?;
    if !written && !enabled {
        binaries::run("systemctl", &["daemon-reload"])?;
    }
    Ok(written || !enabled)
}

/// Writes the unit file if it differs, and returns whether it did. Whether the unit is enabled is left to the operator.
pub fn write_unit(layout: &Layout) -> Result<bool> {
    let written = files::ensure_file(Path::new(UNIT_FILE), unit(layout).as_bytes(), 0o600)? == Change::Content;
    if written {
        binaries::run("systemctl", &["daemon-reload"])?;
    }
    Ok(written)
}

/// Returns once the agent has said that it is ready.
pub fn restart_unit() -> Result<()> {
    run_job("restart")
}

/// Stops the agent, and keeps systemd from starting it again, now or at boot.
pub fn disable_unit() -> Result<()> {
    files::remove_file(Path::new(UNIT_LINK))?;
    stop_unit()
}

/// Stops the agent until it is started again, or the host is.
pub fn stop_unit() -> Result<()> {
    // systemd may still run a unit whose file is gone, and refuses to stop one that it does not know.
    if systemd_is_init() && property("ActiveState")? != "inactive" {
        run_job("stop")?;
    }
    Ok(())
}

pub fn remove_unit() -> Result<()> {
    files::remove_file(Path::new(UNIT_FILE))?;
    files::remove_file(&files::temporary_beside(Path::new(UNIT_FILE)))?;
    if systemd_is_init() {
        // These fail unless something that a component started is left in the unit's cgroup, or the unit has failed.
        let _ = binaries::run("systemctl", &["kill", "--signal=KILL", UNIT_NAME]);
        let _ = binaries::run("systemctl", &["reset-failed", UNIT_NAME]);
        binaries::run("systemctl", &["daemon-reload"])?;
    }
    Ok(())
}

fn property(name: &str) -> Result<String> {
    Ok(binaries::run("systemctl", &["show", "--value", "--property", name, UNIT_NAME])?.trim().into())
}

fn run_job(verb: &str) -> Result<()> {
    // The dependencies are for boot. Now they hold, and a wait-online service can take minutes to agree.
    let done = binaries::run("systemctl", &[verb, "--job-mode=ignore-dependencies", UNIT_NAME]);
    done.map(drop).with_context(|| format!("systemd cannot {verb} the agent; see `journalctl -u {UNIT_NAME}`"))
}

/// The components stay in the unit's own cgroup while the agent restarts. That rules out `ExecStartPre`, before which
/// systemd may kill them, and child cgroups with controllers, after which cgroup v2 lets no new agent in.
fn unit(layout: &Layout) -> String {
    let binary = quote(&layout.agent_binary());
    let state = quote(&layout.state);
    let etcd = quote(&layout.etcd);
    format!(
        "# Written by `evenkeel up`. Put changes in a drop-in: systemctl edit {UNIT_NAME}
[Unit]
Description=evenkeel Kubernetes node
Wants=network-online.target
After=network-online.target
RequiresMountsFor={state} {etcd} {KUBELET_ROOT} {LOGS}
StartLimitIntervalSec=0

[Service]
Type=notify
ExecStart={binary} agent
Restart=always
RestartSec=1
WatchdogSec=60
TimeoutStopSec=30
# Only the soft limit is 0, so that the agent can lift it for containerd and the pods.
LimitCORE=0:infinity
# Components and pods outlive the agent, and the next one adopts them.
KillMode=process
Delegate=yes
OOMPolicy=continue
TasksMax=infinity
# Where systemd may not raise a limit this far, it takes the highest that it may.
LimitNOFILE=1048576
LimitNPROC=infinity

[Install]
WantedBy=multi-user.target
"
    )
}

fn quote(path: &Path) -> String {
    let text = path.to_string_lossy().replace('%', "%%");
    if text.contains([' ', '"', '\'', '\\']) {
        return format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\""));
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_moved_state_directory_is_quoted_and_waited_for() {
        let unit = unit(&Layout { state: "/my disk/100%".into(), etcd: "/fast".into() });
        assert!(unit.contains("\nExecStart=\"/my disk/100%%/agent/evenkeel\" agent\n"));
        assert!(unit.contains("\nRequiresMountsFor=\"/my disk/100%%\" /fast "));
    }
}
