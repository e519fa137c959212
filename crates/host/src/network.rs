//! Keeps the host's side of the pod network in place.

use std::net::Ipv4Addr;

use anyhow::Result;
use evenkeel_api::layout::NFT_TABLE;
use evenkeel_plan::{
    network::{
        BRIDGE_FILTERING, DesiredNetwork, FORWARDING, LOOPBACK_ROUTING, open_chain, open_legacy_chain, replace_table,
        ruleset,
    },
    node::repairs::Repair,
};
use ipnet::Ipv4Net;

use crate::{attachments::Attachments, binaries, bridge::Bridge, firewall::ufw, netlink, overlay, procfs};

/// Hears of each change, and of its kind if it is a repair.
pub type Log = dyn Fn(Option<Repair>, String);

/// What may have been changed since the last check, by the kernel's events.
#[derive(Clone, Copy)]
pub struct Changed {
    pub rules: bool,
    pub links: bool,
}

#[derive(Debug, Default)]
pub struct PodNetwork {
    pub attachments: Attachments,
    bridge: Bridge,
    tried_module: bool,
    /// What was last in place.
    ensured: Option<DesiredNetwork>,
    /// The ruleset's generation when it was last found right, and for which table.
    checked: Option<(u32, Option<String>)>,
    /// The table that was last in place, and how this host's `nft` lists it.
    written: Option<(String, String)>,
}

impl PodNetwork {
    /// Repairs whatever differs. While nothing but kube-proxy changes the ruleset, it does not run `nft`.
    pub fn ensure(&mut self, wanted: &DesiredNetwork, address: Ipv4Addr, changed: Changed, log: &Log) -> Result<()> {
        let live = self.attachments.current();
        let table = wanted.table(&live.ports);
        let loopback_routing = if live.ports.is_empty() { "0" } else { "1" };
        let pods = if wanted.routed_range().is_some() { live.links.clone() } else { Vec::new() };
        // To a new agent, running pods show that it is not the first to set up the network since the host booted.
        let was_in_place = self.ensured.map_or(!pods.is_empty(), |ensured| ensured == *wanted);
        let repair = |kind| was_in_place.then_some(kind);

        for change in self.ensure_sysctls()? {
            log(repair(Repair::Network), change);
        }
        if wanted.routed_range().is_none()
            && let Some(device) = overlay::recorded_device()
        {
            overlay::remove(std::slice::from_ref(&device), &[wanted.pod_cidr])?;
            log(None, format!("removed {device}, because the pod network has another provider"));
        }
        // Its failure must not keep the rules from being right.
        let bridge = self.bridge.ensure(wanted, address, &pods, changed.links, &|it| log(Some(Repair::Network), it));

        let mut opened = Vec::new();
        if changed.rules || self.checked.as_ref().is_none_or(|(_, checked)| *checked != table) {
            // Read first, so that a change during the check is seen by the next.
            let now = netlink::ruleset_generation().map(|generation| (generation, table.clone()));
            if now.is_none() || now != self.checked {
                let chains = binaries::run("nft", &["list", "chains"])?;
                self.ensure_table(table, &chains, was_in_place, log)?;
                opened = open_forward_chains(&chains, wanted.routed_range())?;
                self.checked = now;
            }
        }
        // Only now, because the table is what keeps pods from the host's loopback.
        if wanted.routed_range().is_some()
            && let Some(change) = switch(LOOPBACK_ROUTING, loopback_routing)?
        {
            log(None, change);
        }
        opened.extend(open_legacy_forward_chain(wanted.routed_range())?);
        for change in opened {
            log(repair(Repair::Rules), change);
        }
        self.ensured = Some(*wanted);
        bridge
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

    fn ensure_table(&mut self, wanted: Option<String>, chains: &str, was_in_place: bool, log: &Log) -> Result<()> {
        let name = format!("ip {NFT_TABLE}");
        let list = || binaries::run("nft", &["list", "table", "ip", NFT_TABLE]);
        let found = ruleset::tables(chains).any(|table| table == name).then(list).transpose()?;
        let is_as_written = self
            .written
            .as_ref()
            .is_some_and(|(written, listed)| wanted.as_ref() == Some(written) && found.as_ref() == Some(listed));
        if found == wanted || is_as_written {
            self.written = wanted.zip(found);
            return Ok(());
        }
        if wanted.is_none() {
            switch(LOOPBACK_ROUTING, "0")?;
        }
        apply(&[replace_table(wanted.as_deref())])?;
        let earlier = self.written.take();
        let Some(wanted) = wanted else {
            log(None, format!("removed the nftables table {name}"));
            return Ok(());
        };
        // Another version of `nft` may word the same rules differently, which is no change.
        let listed = list()?;
        // A new agent cannot tell a changed table from one that an older evenkeel wrote.
        let is_damaged = earlier.map_or(found.is_none(), |(_, listed)| found.as_ref() != Some(&listed));
        if was_in_place && is_damaged {
            let damage = if found.is_some() { "changed" } else { "deleted" };
            log(Some(Repair::Rules), format!("wrote the nftables table {name} again, because it was {damage}"));
        } else if found.as_ref() != Some(&listed) {
            log(None, format!("wrote the nftables table {name}"));
        }
        self.written = Some((wanted, listed));
        Ok(())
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
