//! Keeps the host's side of the pod network in place.

use anyhow::Result;
use evenkeel_api::layout::NFT_TABLE;
use evenkeel_plan::network::{
    BRIDGE_FILTERING, DesiredNetwork, FORWARDING, LOOPBACK_ROUTING, open_chain, open_legacy_chain, replace_table,
    ruleset,
};
use ipnet::Ipv4Net;

use crate::{binaries, firewall::ufw, host_ports::HostPorts, netlink, overlay, procfs};

#[derive(Debug, Default)]
pub struct PodNetwork {
    pub host_ports: HostPorts,
    tried_module: bool,
    /// The ruleset's generation when it was last found right, and for which table.
    checked: Option<(u32, Option<String>)>,
    /// The table that we last wrote, and how this host's `nft` lists it.
    written: Option<(String, String)>,
}

impl PodNetwork {
    /// Repairs whatever differs, and says what that was. While the ruleset is unchanged it does not run `nft`.
    pub fn ensure(&mut self, wanted: &DesiredNetwork) -> Result<Vec<String>> {
        let mut changes = self.ensure_sysctls()?;
        if let (None, Some(device)) = (wanted.routed_range(), overlay::recorded_device()) {
            changes.push(format!("removed {device}, because the pod network has another provider"));
            overlay::remove(&[device], &[wanted.pod_cidr])?;
        }
        let host_ports = self.host_ports.current();
        let table = wanted.table(host_ports);
        let loopback_routing = if host_ports.is_empty() { "0" } else { "1" };
        // Read first, so that a change during the check is seen by the next.
        let now = netlink::ruleset_generation().map(|generation| (generation, table.clone()));
        if now.is_none() || now != self.checked {
            let chains = binaries::run("nft", &["list", "chains"])?;
            changes.extend(self.ensure_table(table, &chains)?);
            changes.extend(open_forward_chains(&chains, wanted.routed_range())?);
            self.checked = now;
        }
        // Only now, because the table is what keeps pods from the host's loopback.
        if wanted.routed_range().is_some() {
            changes.extend(switch(LOOPBACK_ROUTING, loopback_routing)?);
        }
        changes.extend(open_legacy_forward_chain(wanted.routed_range())?);
        Ok(changes)
    }

    fn ensure_sysctls(&mut self) -> Result<Vec<String>> {
        let mut changes = Vec::new();
        if procfs::sysctl(BRIDGE_FILTERING).is_none() && !self.tried_module {
            self.tried_module = true;
            // Nothing loads this module on demand. Preflight reports a kernel that lacks it.
            if binaries::run("modprobe", &["br_netfilter"]).is_ok() {
                changes.push("loaded the br_netfilter module".into());
            }
        }
        for key in [FORWARDING, BRIDGE_FILTERING] {
            changes.extend(switch(key, "1")?);
        }
        Ok(changes)
    }

    fn ensure_table(&mut self, wanted: Option<String>, chains: &str) -> Result<Option<String>> {
        let name = format!("ip {NFT_TABLE}");
        let list = || binaries::run("nft", &["list", "table", "ip", NFT_TABLE]);
        let found = ruleset::tables(chains).any(|table| table == name).then(list).transpose()?;
        let is_as_written = self
            .written
            .as_ref()
            .is_some_and(|(written, listed)| wanted.as_ref() == Some(written) && found.as_ref() == Some(listed));
        if found == wanted || is_as_written {
            return Ok(None);
        }
        if wanted.is_none() {
            switch(LOOPBACK_ROUTING, "0")?;
        }
        apply(&[replace_table(wanted.as_deref())])?;
        let Some(wanted) = wanted else { return Ok(Some(format!("removed the nftables table {name}"))) };
        // Another version of `nft` may word the same rules differently, which is no change.
        let listed = list()?;
        let changed = found.as_ref() != Some(&listed);
        self.written = Some((wanted, listed));
        Ok(changed.then(|| format!("wrote the nftables table {name}")))
    }
}

/// Gives a kernel setting this value if it exists and has another, and then says so.
fn switch(key: &str, value: &str) -> Result<Option<String>> {
    if procfs::sysctl(key).is_none_or(|found| found == value) {
        return Ok(None);
    }
    procfs::set_sysctl(key, value)?;
    Ok(Some(format!("set {key} to {value}")))
}

/// Runs the commands as one transaction.
pub(crate) fn apply(commands: &[String]) -> Result<()> {
    if !commands.is_empty() {
        binaries::feed("nft", &["-f", "-"], &(commands.join("\n") + "\n"))?;
    }
    Ok(())
}

fn open_forward_chains(chains: &str, pods: Option<Ipv4Net>) -> Result<Vec<String>> {
    let mut changes = Vec::new();
    for outline in ruleset::parse(chains).into_iter().filter(|chain| chain.forwards_ipv4() && !chain.is_firewallds()) {
        let listing = binaries::run("nft", &["--handle", &format!("list chain {outline}")])?;
        for chain in ruleset::parse(&listing) {
            let commands = open_chain(&chain, unless_left_to_ufw(&listing, pods));
            apply(&commands)?;
            changes.extend(describe(&commands, "add ", &chain.to_string()));
        }
    }
    Ok(changes)
}

/// Rules at the end of ufw's chain would let through what the operator's rules there do not.
fn unless_left_to_ufw(chain: &str, pods: Option<Ipv4Net>) -> Option<Ipv4Net> {
    pods.filter(|_| !(chain.contains("ufw-before-forward") && ufw::forwards_pods()))
}

/// The binary for legacy iptables, if the kernel has loaded that `table`. Running it any earlier would load it.
pub(crate) fn legacy_iptables(table: &str) -> Option<&'static str> {
    let loaded = procfs::text("/proc/net/ip_tables_names").lines().any(|name| name == table);
    ["iptables-legacy", "iptables"].into_iter().find(|name| loaded && binaries::find(name).is_some())
}

pub(crate) fn open_legacy_forward_chain(pods: Option<Ipv4Net>) -> Result<Option<String>> {
    let Some(iptables) = legacy_iptables("filter") else { return Ok(None) };
    // If `iptables` is the nftables front end, its rules have been handled already.
    if iptables == "iptables" && binaries::run(iptables, &["--version"])?.contains("nf_tables") {
        return Ok(None);
    }
    let listing = binaries::run(iptables, &["-w", "-S", "FORWARD"])?;
    let commands = open_legacy_chain(&listing, unless_left_to_ufw(&listing, pods));
    for command in &commands {
        binaries::run(iptables, &["-w"].into_iter().chain(command.split(' ')).collect::<Vec<_>>())?;
    }
    Ok(describe(&commands, "-A ", "FORWARD of legacy iptables"))
}

fn describe(commands: &[String], addition: &str, chain: &str) -> Option<String> {
    Some(if commands.last()?.starts_with(addition) {
        format!("let pod traffic through the chain {chain}, whose policy is drop")
    } else {
        format!("removed our rules from the chain {chain}")
    })
}
