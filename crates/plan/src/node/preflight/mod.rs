//! Whether a host can be a node: every reason why not, each with its fix.

mod firewall;
mod machine;
pub mod managed_files;
mod neighbours;
mod networking;
mod overlay;
mod ranges;
mod selinux;
#[cfg(test)]
pub(crate) mod tests;

use evenkeel_api::{layout::Layout, membership::Identity};
use evenkeel_config::{Component, Network, Provider};

pub use self::{machine::HOST_BINARIES, neighbours::is_foreign, ranges::of_new_ranges};
use super::claims::Claims;
use crate::host::{
    checks::{Finding, Port},
    facts::Facts,
};

/// What the node asks of its host.
#[derive(Clone, Debug)]
pub struct Needs {
    pub identity: Identity,
    pub ports: Vec<Port>,
    pub network: Network,
    pub overlay_interface: Option<String>,
    pub layout: Layout,
    pub etcd_members: Vec<Component>,
    /// Absent on a fresh host.
    pub claims: Option<Claims>,
    /// Our running components, whose ports are no obstacle.
    pub own_pids: Vec<u32>,
}

impl Needs {
    pub(crate) fn runs_pod_network(&self) -> bool {
        self.network.provider != Provider::None
    }
}

/// Everything that is wrong with the host, failures first.
pub fn judge(facts: &Facts, needs: &Needs) -> Vec<Finding> {
    // Without privileges the other facts are incomplete, and would mislead.
    if !facts.privileged {
        return vec![Finding::failure(
            "evenkeel needs root, with the capabilities to mount file systems and change the network",
            "run it with sudo; in a container, make the container privileged",
        )];
    }
    let checks = [
        machine::kernel,
        machine::cgroups,
        machine::binaries,
        machine::disks,
        machine::memory,
        selinux::check,
        firewall::check,
        networking::address,
        networking::ports,
        ranges::check,
        overlay::check,
        neighbours::kubelet,
        neighbours::cni,
        neighbours::directories,
    ];
    let mut findings: Vec<_> = checks.iter().flat_map(|check| check(facts, needs)).collect();
    findings.sort_by_key(|finding| !finding.fatal);
    findings
}

/// As [`judge`], but on a host that is already ours a failure counts only if freshly gathered facts show it too. Facts
/// are read one after another, so a device or process that our own agent creates meanwhile can look foreign.
pub fn judge_with_recheck<E>(
    facts: &Facts,
    needs: &Needs,
    gather_again: impl FnOnce() -> Result<Facts, E>,
) -> Result<Vec<Finding>, E> {
    let findings = judge(facts, needs);
    let is_in_doubt = needs.claims.is_some() && findings.iter().any(|finding| finding.fatal);
    Ok(if is_in_doubt { judge(&gather_again()?, needs) } else { findings })
}

fn list<'a>(names: impl IntoIterator<Item = &'a str>) -> String {
    const SHOWN: usize = 5;
    let names: Vec<_> = names.into_iter().collect();
    match names.split_at_checked(SHOWN) {
        Some((shown, rest)) if !rest.is_empty() => format!("{} and {} more", shown.join(", "), rest.len()),
        _ => names.join(", "),
    }
}
