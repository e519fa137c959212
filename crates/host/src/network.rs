//! Keeps the host's side of the pod network in place.

use std::net::IpAddr;

use anyhow::Result;
use evenkeel_config::IpFamily;
use evenkeel_plan::{
    network::{
        BRIDGE_FILTERING, DesiredNetwork, LOOPBACK_ROUTING, has_own_reconciler, open_chain, open_legacy_chain,
        ruleset::{self, Chain},
        table_name,
    },
    node::repairs::Repair,
};
use ipnet::IpNet;

use crate::{
    attachments, binaries,
    bridge::Bridge,
    firewall::ufw,
    forwarding, netlink,
    nft::{self, ManagedTable},
    overlay, procfs,
};

/// Hears of each change, and of its kind if it is a repair.
pub type Log = dyn Fn(Option<Repair>, String);

/// What may have been changed since the last check, by the kernel's events.
#[derive(Clone, Copy)]
pub struct Changed {
    pub rules: bool,
    pub links: bool,
}

/// The text of our table in each of [`IpFamily::ALL`].
type Tables = [Option<String>; 2];

#[derive(Debug)]
pub struct PodNetwork {
    bridge: Bridge,
    tried_module: bool,
    /// What was last in place.
    ensured: Option<DesiredNetwork>,
    /// The ruleset's generation when it was last found right, and for which tables.
    checked: Option<(Option<u32>, Tables)>,
    ipv4_table: ManagedTable,
    ipv6_table: ManagedTable,
}

impl Default for PodNetwork {
    fn default() -> Self {
        Self {
            bridge: Bridge::default(),
            tried_module: false,
            ensured: None,
            checked: None,
            ipv4_table: ManagedTable::new(table_name(IpFamily::V4)),
            ipv6_table: ManagedTable::new(table_name(IpFamily::V6)),
        }
    }
}

impl PodNetwork {
    /// Repairs whatever differs. While nothing but kube-proxy changes the ruleset, it does not run `nft`.
    pub fn ensure(
        &mut self,
        wanted: &DesiredNetwork,
        addresses: &[IpAddr],
        mut changed: Changed,
        log: &Log,
    ) -> Result<()> {
        let live = attachments::live();
        let routed = wanted.routed_ranges();
        let tables = IpFamily::ALL.map(|family| wanted.table(family, &live.ports));
        let pods = if routed.is_empty() { &[][..] } else { &live.links[..] };
        // To a new agent, running pods show that it is not the first to set up the network since the host booted.
        let was_in_place = self.ensured.as_ref().map_or(!pods.is_empty(), |ensured| ensured == wanted);
        let repair = |kind| was_in_place.then_some(kind);
        if self.ensured.is_none() && was_in_place {
            self.ipv4_table.expect_present();
            self.ipv6_table.expect_present();
        }
        if self.ensured.as_ref().is_some_and(|ensured| ensured != wanted) {
            self.checked = None;
            changed.links = true;
        }

        if wanted.has_family(IpFamily::V6) {
            for change in forwarding::keep_router_advertisements(addresses, changed.links)? {
                log(None, change);
            }
        }
        for change in self.ensure_sysctls(wanted)? {
            log(repair(Repair::Network), change);
        }
        if routed.is_empty()
            && let Some(device) = overlay::recorded_device()
        {
            overlay::remove(std::slice::from_ref(&device), &wanted.pod_ranges)?;
            log(None, format!("removed {device}, because the pod network has another provider"));
        }
        // Its failure must not keep the rules from being right.
        let bridge = self.bridge.ensure(wanted, addresses, pods, changed.links, was_in_place, log);

        let has_ipv4_table = tables[0].is_some();
        let mut opened = Vec::new();
        if changed.rules || self.checked.as_ref().is_none_or(|(_, checked)| *checked != tables) {
            // Read first, so that a change during the check is seen by the next.
            let generation = netlink::ruleset_generation();
            let now = (generation, tables);
            if generation.is_none() || self.checked.as_ref() != Some(&now) {
                let chains = nft::list_chains()?;
                self.ensure_tables(&now.1, &chains, log)?;
                opened = open_forward_chains(&chains, &routed)?;
                self.checked = Some(now);
            }
        }
        // Only now, because the table is what keeps pods from the host's loopback.
        let has_ipv4_ports = live.ports.iter().any(|port| port.family() == IpFamily::V4);
        if has_ipv4_table && let Some(change) = switch(LOOPBACK_ROUTING, if has_ipv4_ports { "1" } else { "0" })? {
            log(None, change);
        }
        // A family that the cluster lacks is checked once, for rules from a time when it had it.
        for family in IpFamily::ALL {
            if wanted.has_family(family) || self.ensured.as_ref() != Some(wanted) {
                opened.extend(open_legacy_forward_chain(family, &routed)?);
            }
        }
        for change in opened {
            log(repair(Repair::Rules), change);
        }
        self.ensured = Some(wanted.clone());
        bridge
    }

    fn ensure_sysctls(&mut self, wanted: &DesiredNetwork) -> Result<Vec<String>> {
        let mut changes = Vec::new();
        if procfs::sysctl(BRIDGE_FILTERING).is_none() && !self.tried_module {
            self.tried_module = true;
            // Nothing loads this module on demand. Preflight reports a kernel that lacks it.
            if binaries::run("modprobe", &["br_netfilter"]).is_ok() {
                changes.push("loaded the br_netfilter module".into());
            }
        }
        for key in wanted.sysctls() {
            changes.extend(switch(key, "1")?);
        }
        Ok(changes)
    }

    fn ensure_tables(&mut self, [ipv4, ipv6]: &Tables, chains: &str, log: &Log) -> Result<()> {
        if ipv4.is_none() && self.ipv4_table.is_among(chains) {
            switch(LOOPBACK_ROUTING, "0")?;
        }
        for (table, wanted) in [(&mut self.ipv4_table, ipv4), (&mut self.ipv6_table, ipv6)] {
            if let Some(change) = table.ensure(wanted.as_deref(), chains)? {
                log(change.is_repair.then_some(Repair::Rules), change.to_string());
            }
        }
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

fn open_forward_chains(chains: &str, pods: &[IpNet]) -> Result<Vec<String>> {
    let mut changes = Vec::new();
    let may_drop =
        |chain: &Chain| chain.forwards() && !chain.is_firewallds() && !has_own_reconciler(chain.table_name());
    for outline in ruleset::parse(chains).into_iter().filter(may_drop) {
        let listing = binaries::run("nft", &["--handle", &format!("list chain {outline}")])?;
        for chain in ruleset::parse(&listing) {
            let commands = open_chain(&chain, unless_left_to_ufw(&listing, pods));
            nft::apply(&commands)?;
            changes.extend(describe(&commands, "add ", &chain.to_string()));
        }
    }
    Ok(changes)
}

/// Rules at the end of ufw's chain would let through what the operator's rules there do not.
fn unless_left_to_ufw<'a>(chain: &str, pods: &'a [IpNet]) -> &'a [IpNet] {
    let is_ufws = chain.contains("ufw-before-forward") || chain.contains("ufw6-before-forward");
    if is_ufws && ufw::forwards_pods() { &[] } else { pods }
}

/// The binary for legacy iptables, if the kernel has loaded that `table`. Running it any earlier would load it.
pub(crate) fn legacy_iptables(family: IpFamily, table: &str) -> Option<&'static str> {
    let (tables, candidates) = match family {
        IpFamily::V4 => ("/proc/net/ip_tables_names", ["iptables-legacy", "iptables"]),
        IpFamily::V6 => ("/proc/net/ip6_tables_names", ["ip6tables-legacy", "ip6tables"]),
    };
    let loaded = procfs::text(tables).lines().any(|name| name == table);
    candidates.into_iter().find(|name| loaded && binaries::find(name).is_some())
}

/// Of `pods`, only the range of this family counts.
pub(crate) fn open_legacy_forward_chain(family: IpFamily, pods: &[IpNet]) -> Result<Option<String>> {
    let Some(iptables) = legacy_iptables(family, "filter") else { return Ok(None) };
    // If it is the nftables front end, its rules have been handled already.
    if !iptables.ends_with("-legacy") && binaries::run(iptables, &["--version"])?.contains("nf_tables") {
        return Ok(None);
    }
    let listing = binaries::run(iptables, &["-w", "-S", "FORWARD"])?;
    let commands = open_legacy_chain(&listing, family.first_range(unless_left_to_ufw(&listing, pods)));
    for command in &commands {
        binaries::run(iptables, &["-w"].into_iter().chain(command.split(' ')).collect::<Vec<_>>())?;
    }
    Ok(describe(&commands, "-A ", &format!("FORWARD of legacy {}", iptables.trim_end_matches("-legacy"))))
}

fn describe(commands: &[String], addition: &str, chain: &str) -> Option<String> {
    Some(if commands.last()?.starts_with(addition) {
        format!("let pod traffic through the chain {chain}, whose policy is drop")
    } else {
        format!("removed our rules from the chain {chain}")
    })
}
