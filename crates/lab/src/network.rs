//! The switch, the hosts' cables and the uplink. None of it is in the machine's own network namespace.

use std::{
    fs::File,
    io::{Read, Write},
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    os::fd::AsFd,
    path::Path,
    process::{self, Child, Stdio},
    thread,
};

use anyhow::{Context, Result, ensure};
use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space};

use crate::{Families, Spec, daemon, directory::write, sys};

/// The switch's own address, which is the hosts' gateway.
pub const SWITCH: Ipv4Addr = ipv4_address(SWITCH_NUMBER);
/// The same, in a lab with IPv6.
pub const SWITCH_V6: Ipv6Addr = ipv6_address(SWITCH_NUMBER);
const SWITCH_NUMBER: u8 = 254;
/// With an uplink, the address at which the hosts reach the machine's loopback.
pub const MACHINE: Ipv4Addr = Ipv4Addr::new(10, 78, 0, 2);
const UPLINK_RANGE: &str = "10.78.0.0/24";
const UPLINK_RESOLVER: Ipv4Addr = Ipv4Addr::new(10, 78, 0, 3);

pub const fn ipv4_address(number: u8) -> Ipv4Addr {
    Ipv4Addr::new(10, 77, 0, number)
}

pub const fn ipv6_address(number: u8) -> Ipv6Addr {
    Ipv6Addr::new(0xfd00, 0x77, 0, 0, 0, 0, 0, number as u16)
}

pub fn addresses(families: Families, number: u8) -> Vec<IpAddr> {
    families.select(ipv4_address(number).into(), ipv6_address(number).into())
}

/// The commands of `ip` that give a link its addresses. Duplicate address detection would hold up each boot.
fn add_addresses(families: Families, number: u8, link: &str) -> String {
    let ipv4 = format!("address add {}/24 dev {link}", ipv4_address(number));
    let ipv6 = format!("address add {}/64 dev {link} nodad", ipv6_address(number));
    families.select(ipv4, ipv6).join("\n")
}

fn set_forwarding(families: Families, value: &str) -> Result<()> {
    write("/proc/sys/net/ipv4/ip_forward".as_ref(), value)?;
    if families.has_ipv6() {
        write("/proc/sys/net/ipv6/conf/all/forwarding".as_ref(), value)?;
    }
    Ok(())
}

/// The same at every boot, so that no neighbour remembers a wrong one.
fn hardware_address(number: u8) -> String {
    format!("02:00:0a:4d:00:{number:02x}")
}

/// In a sealed lab nothing listens there, so a query fails at once.
pub fn resolver(spec: &Spec) -> IpAddr {
    if spec.uplink { UPLINK_RESOLVER.into() } else { addresses(spec.families, SWITCH_NUMBER)[0] }
}

/// Does the work on a thread in that network namespace. Its sockets and children stay there.
pub fn within<T: Send>(namespace: &Path, work: impl FnOnce() -> T + Send) -> Result<T> {
    let namespace = File::open(namespace).with_context(|| format!("cannot open {}", namespace.display()))?;
    let enter = || move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network)).map(|()| work());
    let result = thread::scope(|scope| scope.spawn(enter).join());
    result.unwrap_or_else(|panic| std::panic::resume_unwind(panic)).context("cannot enter the lab's network")
}

/// Moves the caller to a new network that holds the switch. The uplink, if any, runs until its input is closed.
pub fn become_switch(spec: &Spec) -> Result<Option<Child>> {
    let machine = File::open("/proc/self/ns/net")?;
    sys::unshare(UnshareFlags::NEWNET).context("cannot make a network namespace")?;
    ip(&format!(
        "link set lo up
         link add switch address {} mtu {} up type bridge
         {}",
        hardware_address(SWITCH_NUMBER),
        spec.mtu,
        add_addresses(spec.families, SWITCH_NUMBER, "switch"),
    ))?;
    // A router with no route says so, where anything else would leave the hosts to time out.
    set_forwarding(spec.families, "1")?;
    if !spec.uplink {
        return Ok(None);
    }
    let machine = format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&machine));
    let uplink = within(machine.as_ref(), start_uplink)??;
    let masquerade = "add table ip uplink
        add chain ip uplink out { type nat hook postrouting priority 100; }
        add rule ip uplink out oifname uplink masquerade";
    feed("nft", &["-f", "-"], masquerade)?;
    Ok(Some(uplink))
}

/// slirp4netns turns packets into ordinary sockets, so the machine needs no forwarding and no firewall rule.
fn start_uplink() -> Result<Child> {
    let mut child = daemon::command("slirp4netns")
        .args(["--configure", "--cidr", UPLINK_RANGE, "--exit-fd=0", "--ready-fd=1"])
        .args([&process::id().to_string(), "uplink"])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .context("cannot run slirp4netns")?;
    child.stdout.as_mut().context("no pipe")?.read_exact(&mut [0]).context("slirp4netns did not start")?;
    Ok(child)
}

/// Sets up the caller's new network as that of a freshly booted host, with a cable to the switch.
pub fn plug_in(switch: &Path, number: u8, spec: &Spec, partitioned: bool) -> Result<()> {
    let Spec { mtu, families, .. } = *spec;
    // A new namespace inherits the machine's setting.
    set_forwarding(families, "0")?;
    let gateways = addresses(families, SWITCH_NUMBER);
    let routes: String = gateways.iter().map(|gateway| format!("route add default via {gateway}\n")).collect();
    ip(&format!(
        "link set lo up
         link add eth0 address {} mtu {mtu} type veth peer name n{number} mtu {mtu} netns {}
         {}
         link set eth0 up
         {routes}",
        hardware_address(number),
        switch.display(),
        add_addresses(families, number, "eth0"),
    ))?;
    connect(switch, number, !partitioned)
}

/// A partitioned host keeps its carrier: its packets are lost, and nothing tells it so.
pub fn connect(switch: &Path, number: u8, connected: bool) -> Result<()> {
    let port = if connected { "master switch" } else { "nomaster" };
    let forget = |address: IpAddr| format!("neighbour flush to {address}\n");
    let forget: String = addresses(Families::Dual, number).into_iter().map(forget).collect();
    within(switch, || ip(&format!("link set n{number} up {port}\n{forget}")))?
}

/// Packets that the switch loses, in one direction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Loss {
    /// A host's number, or any host.
    pub from: Option<u8>,
    pub to: Option<u8>,
    pub percent: u8,
}

/// Replaces the switch's losses, all at once.
pub fn lose(switch: &Path, losses: &[Loss]) -> Result<()> {
    let rule = |loss: &Loss| {
        let port = |side: &str, host: Option<u8>| host.map(|host| format!("{side} n{host} ")).unwrap_or_default();
        let from = port("iifname", loss.from);
        let to = port("oifname", loss.to);
        let share = if loss.percent < 100 { format!("numgen random mod 100 < {} ", loss.percent) } else { "".into() };
        format!("add rule bridge losses forward {from}{to}{share}drop\n")
    };
    let table = "add table bridge losses
        flush table bridge losses
        add chain bridge losses forward { type filter hook forward priority 0; }";
    let rules: String = losses.iter().map(rule).collect();
    within(switch, || feed("nft", &["-f", "-"], &format!("{table}\n{rules}")))?
}

/// Removes the cable if there still is one.
pub fn unplug(switch: &Path, number: u8) {
    let _ = within(switch, || ip(&format!("link delete n{number}")));
}

fn ip(commands: &str) -> Result<()> {
    feed("ip", &["-batch", "-"], commands)
}

fn feed(binary: &str, args: &[&str], input: &str) -> Result<()> {
    let mut command = daemon::command(binary);
    command.args(args).stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped());
    let mut child = command.spawn().with_context(|| format!("cannot run {binary}"))?;
    writeln!(child.stdin.take().context("no pipe")?, "{input}")?;
    let output = child.wait_with_output()?;
    ensure!(output.status.success(), "{binary} failed: {}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(())
}
