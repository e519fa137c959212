//! Removes the rules of a kube-proxy that has been turned off.

use std::{
    path::{Path, PathBuf},
    process::Stdio,
    time::Duration,
};

use anyhow::{Context, Result, bail};
use evenkeel_api::{assets::Binary, layout::SYSTEM_PATH};
use evenkeel_config::Component;
use evenkeel_host::{binaries, files};
use evenkeel_plan::components::kube_proxy::{self, Rules};
use tokio::{process::Command, task::spawn_blocking, time::timeout};
use tracing::info;

use super::supervisor::Supervisor;
use crate::{
    node::local::Local,
    runtime::reconciler::{Fault, Reconciler, Report},
};

/// Exists while the kernel may have rules of our kube-proxy. Without it, such rules are another kube-proxy's, and stay.
const MARKER: &str = "/run/evenkeel/agent/kube-proxy-rules";
const CLEANS_UP_WITHIN: Duration = Duration::from_secs(120);

pub struct KubeProxyRules;

#[derive(Clone, PartialEq)]
pub struct Input {
    rules: Rules,
    binary: PathBuf,
}

impl Input {
    pub fn of(local: &Local, supervisor: &Supervisor) -> Option<Self> {
        let applied = local.applied.as_ref()?;
        let is_rendered = applied.specs.contains_key(&Component::KubeProxy);
        let rules = kube_proxy::rules(is_rendered, supervisor.is_running(Component::KubeProxy))?;
        let asset = applied.assets.binaries.get(&Binary::KubeProxy)?;
        Some(Self { rules, binary: local.layout.asset(asset.sha256, Binary::KubeProxy.name()) })
    }
}

impl Reconciler for KubeProxyRules {
    type Input = Input;
    type Output = ();
    const DOING: &'static str = "looking after kube-proxy's rules";
    const EVERY: Duration = Duration::from_secs(300);

    async fn run(&mut self, input: &Input, _: &Report<'_, ()>) -> Result<(), Fault> {
        let marker = Path::new(MARKER);
        if input.rules == Rules::InUse {
            spawn_blocking(|| files::ensure_file(marker, b"", 0o600)).await??;
        } else if spawn_blocking(|| files::exists(marker)).await?? {
            clean_up(&input.binary).await.context("cannot remove kube-proxy's rules")?;
            spawn_blocking(|| files::remove_file(marker)).await??;
            info!("removed kube-proxy's rules");
        }
        Ok(())
    }
}

/// Only kube-proxy knows the rules of all its modes.
async fn clean_up(binary: &Path) -> Result<()> {
    let mut command = Command::new(binary);
    command.arg("--cleanup").env_clear().env("PATH", SYSTEM_PATH).stdin(Stdio::null());
    // After a rollback it must not remove the rules of the new process.
    command.kill_on_drop(true);
    let output = timeout(CLEANS_UP_WITHIN, command.output()).await.context("`kube-proxy --cleanup` does not end")?;
    let output = output.with_context(|| format!("cannot run {}", binary.display()))?;
    // Before 1.34 it also fails if the host lacks a tool of a mode that it never ran in.
    if !output.status.success() && spawn_blocking(has_rules).await?? {
        let log = String::from_utf8_lossy(&output.stderr);
        bail!("`kube-proxy --cleanup` ended with {}: {}", output.status, log.lines().last().unwrap_or_default());
    }
    Ok(())
}

fn has_rules() -> Result<bool> {
    // Where this does not work, kube-proxy has written no such rules either.
    let iptables = binaries::run("iptables-save", &[]).unwrap_or_default();
    Ok(kube_proxy::has_rules(&binaries::run("nft", &["list", "tables"])?, &iptables))
}
