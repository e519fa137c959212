//! The files that tie our sandboxes to their networks: cached CNI results, and the built-in network's leases.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use anyhow::Result;
use evenkeel_api::layout::{CNI_BIN, SYSTEM_PATH};
use evenkeel_plan::{
    host::directories::CNI_RESULTS,
    network::host_ports::{CNI_NETWORK, leases_directory},
    node::runtime_files::cni::{self, ObservedCni, PluginCall},
};

use super::store::running_tasks;
use crate::{
    attachments::{self, Reading},
    binaries, files,
};

const PLUGIN_TIMEOUT: Duration = Duration::from_secs(10);
const DETACH_TIMEOUT: Duration = Duration::from_secs(120);

pub fn result(name: &str) -> PathBuf {
    Path::new(CNI_RESULTS).join(name)
}

pub fn write_result(name: &str, content: &[u8]) -> Result<()> {
    files::ensure_dir(Path::new(CNI_RESULTS), 0o700)?;
    files::ensure_file(&result(name), content, 0o600).map(drop)
}

pub(crate) fn leases() -> PathBuf {
    Path::new(&leases_directory()).join(CNI_NETWORK)
}

pub fn lease(address: IpAddr) -> PathBuf {
    leases().join(address.to_string())
}

pub fn write_lease(address: IpAddr, content: &str) -> Result<()> {
    files::ensure_dir(&leases(), 0o755)?;
    files::ensure_file(&lease(address), content.as_bytes(), 0o600).map(drop)
}

pub fn observe(reading: &Reading, sandboxes: &BTreeSet<String>) -> ObservedCni {
    ObservedCni { leases: reading.leases.clone(), results: our_results(reading, sandboxes), running: running_tasks() }
}

fn our_results(reading: &Reading, sandboxes: &BTreeSet<String>) -> BTreeMap<String, Vec<u8>> {
    let ours = reading.results.iter().filter(|(name, _)| cni::is_ours(name, sandboxes));
    ours.map(|(name, content)| (name.clone(), content.to_vec())).collect()
}

/// Has the plugins release each sandbox's addresses and host ports, for a containerd that no longer can.
///
/// A plugin that fails or hangs must not keep containerd from being repaired.
pub(super) fn detach(sandboxes: &BTreeSet<String>) {
    let deadline = Instant::now() + DETACH_TIMEOUT;
    let mut hanging = BTreeSet::new();
    for content in our_results(&attachments::read(), sandboxes).values() {
        for call in cni::delete_calls(content).unwrap_or_default() {
            if Instant::now() < deadline && !hanging.contains(&call.plugin) && run(&call).is_err() {
                hanging.insert(call.plugin);
            }
        }
    }
}

fn run(call: &PluginCall) -> Result<binaries::Output> {
    let ours = [format!("PATH={SYSTEM_PATH}"), format!("CNI_PATH={CNI_BIN}"), format!("{CNI_BIN}/{}", call.plugin)];
    let arguments = Vec::from_iter(call.variables.iter().chain(&ours).map(String::as_str));
    binaries::attempt("env", &arguments, &call.config.to_string(), PLUGIN_TIMEOUT)
}

/// Removes the results and leases of sandboxes that have ended.
pub(super) fn forget(sandboxes: &BTreeSet<String>) -> Result<()> {
    let observed = observe(&attachments::read(), sandboxes);
    let leases = observed.leases.iter().filter(|(_, lease)| sandboxes.contains(cni::holder(lease)));
    for path in observed.results.keys().map(|name| result(name)).chain(leases.map(|(address, _)| lease(*address))) {
        files::remove_file(&path)?;
    }
    Ok(())
}
