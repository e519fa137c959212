//! Faults in one host's network. The lab itself has partitions, and packet loss on the switch.

use std::net::IpAddr;

use anyhow::Result;
use evenkeel_lab::{Host, SWITCH, SWITCH_V6};

/// Drops the packets that match an nftables expression at a netfilter hook, in both families, until
/// [`unblock`] or a reboot.
pub fn block(host: &Host, hook: &str, packets: &str) -> Result<()> {
    let script = format!(
        "nft 'add table inet fault; add chain inet fault {hook} {{ type filter hook {hook} priority 0; }}'
        nft 'add rule inet fault {hook} {packets} drop'"
    );
    host.sh(&script)?.success().map(drop)
}

pub fn unblock(host: &Host) -> Result<()> {
    host.sh("nft delete table inet fault")?.success().map(drop)
}

/// Replaces the address of that family that the host booted with. The next boot restores that one.
pub fn change_address(host: &Host, new: impl Into<IpAddr>) -> Result<()> {
    let script = match new.into() {
        IpAddr::V4(new) => format!(
            "ip address del {}/24 dev eth0; ip address add {new}/24 dev eth0; ip route add default via {SWITCH}",
            host.ipv4_address()
        ),
        IpAddr::V6(new) => format!(
            "ip address del {}/64 dev eth0; ip address add {new}/64 dev eth0; ip route replace default via {SWITCH_V6}",
            host.ipv6_address()
        ),
    };
    host.sh(&script)?.success().map(drop)
}
