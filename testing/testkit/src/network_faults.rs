//! Faults in one host's network. The lab itself has partitions, and packet loss on the switch.

use std::net::Ipv4Addr;

use anyhow::Result;
use evenkeel_lab::{Host, SWITCH};

/// Drops the packets that match an nftables expression at a netfilter hook, until [`unblock`] or a reboot.
pub fn block(host: &Host, hook: &str, packets: &str) -> Result<()> {
    let script = format!(
        "nft 'add table ip fault; add chain ip fault {hook} {{ type filter hook {hook} priority 0; }}'
        nft 'add rule ip fault {hook} {packets} drop'"
    );
    host.sh(&script)?.success().map(drop)
}

pub fn unblock(host: &Host) -> Result<()> {
    host.sh("nft delete table ip fault")?.success().map(drop)
}

/// Replaces the address that the host booted with. The next boot restores that one.
pub fn change_address(host: &Host, new: Ipv4Addr) -> Result<()> {
    let old = host.address();
    let script = format!(
        "ip address del {old}/24 dev eth0; ip address add {new}/24 dev eth0; ip route add default via {SWITCH}"
    );
    host.sh(&script)?.success().map(drop)
}
