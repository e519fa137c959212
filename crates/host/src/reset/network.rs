//! Removes the pod network: rules, routes, links and kernel settings.

use std::path::Path;

use anyhow::Result;
use evenkeel_api::layout::CNI_CONFIG;
use evenkeel_config::IpFamily;
use evenkeel_plan::{
    network::ruleset,
    node::{
        claims::Claims,
        reset::{self, Setting, rules},
    },
};

use super::Reset;
use crate::{
    binaries, firewall, forwarding, netlink,
    network::{legacy_iptables, open_legacy_forward_chain},
    nft, overlay, procfs,
};

/// The whole ruleset. Without `nft` no node ever started here, or none of its rules can be reached.
fn ruleset() -> Result<String> {
    binaries::find("nft").map_or(Ok(String::new()), |_| binaries::run("nft", &["--handle", "list", "ruleset"]))
}

/// Removes the host ports that portmap has put into iptables or ip6tables.
fn remove_host_ports(family: IpFamily, claims: &Claims) -> Result<()> {
    let is_portmaps =
        |chain: &ruleset::Chain| chain.sees(family) && chain.name.starts_with(rules::PORTMAP_CHAIN_PREFIX);
    let has_portmap = ruleset::parse(&ruleset()?).iter().any(is_portmaps);
    let names = if family == IpFamily::V4 { ["iptables-nft", "iptables"] } else { ["ip6tables-nft", "ip6tables"] };
    let modern = names.into_iter().find(|name| has_portmap && binaries::find(name).is_some());
    for iptables in modern.into_iter().chain(legacy_iptables(family, "nat")) {
        if let Some(script) = rules::portmap_script(&binaries::run(iptables, &["-w", "-t", "nat", "-S"])?, claims) {
            binaries::feed(&format!("{iptables}-restore"), &["-w", "--noflush"], &script)?;
        }
    }
    Ok(())
}

impl Reset<'_> {
    pub(super) fn close_firewall(&mut self) -> Result<()> {
        firewall::close()
    }

    pub(super) fn remove_rules(&mut self) -> Result<()> {
        if let Some(claims) = self.shared_claims {
            for family in IpFamily::ALL.into_iter().filter(|family| claims.has_family(*family)) {
                remove_host_ports(family, claims)?;
            }
        }
        if binaries::find("nft").is_none() && self.node.claims.is_some() {
            self.report_kept("any nftables rules, until the next boot: `nft` is not installed".into());
        }
        nft::apply(&rules::nft_commands(&ruleset()?, self.shared_claims))?;
        IpFamily::ALL.into_iter().try_for_each(|family| open_legacy_forward_chain(family, &[]).map(drop))
    }

    pub(super) fn remove_links(&mut self) -> Result<()> {
        let Some(claims) = self.shared_claims else { return Ok(()) };
        netlink::routing::delete_ours()?;
        // After a change to `provider: none`, the same names may be a real flannel's.
        let mut devices = Vec::from_iter(overlay::recorded_device());
        if Path::new(CNI_CONFIG).exists() {
            devices.extend(claims.overlay_devices.iter().cloned());
        }
        if !devices.is_empty() {
            overlay::remove(&devices, &Vec::from_iter(claims.pod_ranges.iter().copied()))?;
        }
        reset::links(claims, &netlink::interfaces()?).into_iter().try_for_each(netlink::delete_link)
    }

    pub(super) fn restore_settings(&mut self) -> Result<()> {
        let Some(claims) = self.shared_claims else { return Ok(()) };
        let router = netlink::interfaces()?.into_iter().find(|link| link.routes_for_others).map(|link| link.name);
        let translates =
            |chain: &ruleset::Chain| chain.rules.iter().any(|rule| rule.text.to_lowercase().contains("masquerade"));
        let chains = ruleset::parse(&ruleset()?);
        let user =
            router.or_else(|| chains.iter().find(|chain| translates(chain)).map(|chain| format!("the chain {chain}")));
        for setting in reset::settings(claims, procfs::sysctl, user.is_some()) {
            match setting {
                // Where the setting cannot be written, as in a container, it was not we who changed it.
                Setting::Restore { key, value } => {
                    if let Err(error) = procfs::set_sysctl(key, value) {
                        self.report_kept(format!("{key}: {error:#}"));
                    }
                }
                Setting::StillNeeded { key } => {
                    self.report_kept(format!("{key} at 1, which {} may rely on", user.as_deref().unwrap_or_default()));
                }
            }
        }
        forwarding::restore_router_advertisements()
    }
}
