//! Checks that the overlay's device, port and file are free, and that it is wide enough for IPv6.

use std::net::IpAddr;

use evenkeel_config::{IpFamily, Network, Provider};

use super::Needs;
use crate::{
    host::{
        checks::Finding,
        facts::{Facts, Interface},
    },
    network::{
        overlay::{IPV6_MIN_MTU, SUBNET_ENV, SUBNET_ENV_DIRECTORY, device_name, overhead, pod_mtu, underlay},
        tunnels::too_narrow_for_ipv6,
    },
};

pub fn check(facts: &Facts, needs: &Needs) -> Vec<Finding> {
    if !needs.runs_pod_network() {
        return Vec::new();
    }
    let vxlan = &needs.network.vxlan;
    let narrow = check_mtu(facts, &needs.network, needs.identity.address, needs.overlay_interface.as_deref());
    let mut findings = Vec::from_iter(narrow);
    let device = device_name(vxlan);
    let port = vxlan.port;
    let claimed = needs.claims.as_ref().map(|claims| claims.overlay_devices.clone()).unwrap_or_default();
    let or_keep = "or set network.provider to none to keep that pod network";

    let in_the_way = |link: &&Interface| {
        let same_tunnel = link.tunnel.is_some_and(|tunnel| (tunnel.vni, tunnel.port) == (vxlan.vni, port));
        (link.name == device || same_tunnel) && !claimed.contains(&link.name)
    };
    for Interface { name, .. } in facts.interfaces.iter().filter(in_the_way) {
        findings.push(Finding::failure(
            format!("the link {name}, with the overlay's name or its VNI and port, belongs to another network"),
            format!("if nothing uses it, run `ip link delete {name}`; or set network.vxlan.vni, {or_keep}"),
        ));
    }
    if claimed.is_empty() && facts.names_in(SUBNET_ENV_DIRECTORY).any(|name| SUBNET_ENV.ends_with(&format!("/{name}")))
    {
        findings.push(Finding::failure(
            format!("{SUBNET_ENV} belongs to another flannel"),
            format!("if that no longer runs, delete the file; {or_keep}"),
        ));
    }

    // VXLAN links share the kernel's socket, but for one with no VNI of its own, such as Cilium's.
    let on_port = || facts.interfaces.iter().filter(|link| link.up && link.tunnel.is_some_and(|t| t.port == port));
    let exclusive = on_port().find(|link| link.tunnel.is_some_and(|tunnel| tunnel.vni == 0));
    let socket = facts.udp_sockets.iter().find(|socket| socket.address.port() == port);
    let holder = match (socket.map(|socket| &socket.holder), exclusive) {
        (_, Some(link)) => Some(format!("the link {}", link.name)),
        (Some(_), _) if on_port().next().is_some() => None,
        (Some(Some(holder)), _) => Some(holder.to_string()),
        (Some(None), _) => Some("the kernel, or a process in another container".into()),
        (None, _) => None,
    };
    if let Some(holder) = holder {
        findings.push(Finding::failure(
            format!("UDP port {port}, which the overlay needs, is held by {holder}"),
            "free the port, or set network.vxlan.port when the cluster is bootstrapped",
        ));
    }
    findings
}

pub(super) fn check_mtu(
    facts: &Facts,
    network: &Network,
    address: IpAddr,
    overlay_interface: Option<&str>,
) -> Option<Finding> {
    IpFamily::V6.first_range(&network.pod_cidrs).filter(|_| network.provider != Provider::None)?;
    let link = underlay(overlay_interface, address, &facts.interfaces).ok()?.link;
    let family = network.primary_family();
    let mtu = pod_mtu(&network.vxlan, link.mtu, family);
    if mtu >= IPV6_MIN_MTU {
        return None;
    }
    let needed = IPV6_MIN_MTU + overhead(family);
    let fix = format!("raise the MTU of {} to {needed}, or set `overlayInterface` to a link that has that", link.name);
    Some(Finding::failure(too_narrow_for_ipv6(&link.name, mtu), fix))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        host::facts::{Holder, Listener, Tunnel},
        node::{
            claims::record,
            preflight::{
                judge_with_recheck,
                tests::{good_host, names},
            },
        },
    };

    fn add_link(facts: &mut Facts, name: &str, vni: u32) {
        let tunnel = Some(Tunnel { vni, port: 8472, ..Tunnel::default() });
        facts.interfaces.push(Interface { name: name.into(), up: true, tunnel, ..Interface::default() });
        facts.udp_sockets.push(Listener { address: "0.0.0.0:8472".parse().unwrap(), holder: None });
    }

    fn messages(facts: &Facts, needs: &Needs) -> Vec<String> {
        check(facts, needs).into_iter().map(|finding| finding.message).collect()
    }

    #[test]
    fn another_flannel_is_refused_unless_it_is_the_provider_and_our_own_is_not() {
        let (mut facts, mut needs) = good_host();
        let claims = record(&facts, &needs);
        add_link(&mut facts, "flannel.1", 1);
        facts.entries.insert(SUBNET_ENV_DIRECTORY.into(), names(&["subnet.env"]));
        assert!(matches!(&messages(&facts, &needs)[..], [a, b] if a.contains("flannel.1") && b.contains(SUBNET_ENV)));
        assert!(messages(&facts, &Needs { claims: Some(claims), ..needs.clone() }).is_empty());
        needs.network.provider = Provider::None;
        assert!(messages(&facts, &needs).is_empty());
        assert!(record(&facts, &needs).overlay_devices.is_empty());
    }

    #[test]
    fn an_underlay_must_leave_ipv6_pods_1280_bytes() {
        let with_mtu = |mtu, has_ipv6| {
            let (mut facts, mut needs) = good_host();
            for link in &mut facts.interfaces {
                link.mtu = mtu;
            }
            if has_ipv6 {
                needs.network.pod_cidrs.push("fd00:244::/56".parse().unwrap());
            }
            messages(&facts, &needs).concat()
        };
        assert_eq!([with_mtu(1280, false), with_mtu(1330, true)], ["", ""]);
        assert!(with_mtu(1329, true).ends_with("leaves pods an MTU of 1279, and IPv6 needs 1280"));
    }

    #[test]
    fn a_device_that_our_agent_makes_between_two_facts_is_no_obstacle() {
        let (mut torn, mut needs) = good_host();
        needs.claims = Some(record(&torn, &needs));
        let mut whole = torn.clone();
        add_link(&mut whole, "flannel.1", 1);
        torn.udp_sockets.clone_from(&whole.udp_sockets);
        let fails = |again: &Facts| {
            let findings = judge_with_recheck(&torn, &needs, || Ok::<_, ()>(again.clone())).unwrap();
            findings.iter().any(|finding| finding.fatal)
        };
        assert_eq!([&whole, &torn].map(fails), [false, true]);
    }

    #[test]
    fn the_port_can_be_shared_only_with_a_link_of_another_vni() {
        let with_link = |vni| {
            let (mut facts, needs) = good_host();
            add_link(&mut facts, "vx", vni);
            messages(&facts, &needs).concat()
        };
        assert_eq!(with_link(7), "");
        assert!(with_link(1).starts_with("the link vx"));
        assert_eq!(with_link(0), "UDP port 8472, which the overlay needs, is held by the link vx");
        let (mut facts, needs) = good_host();
        let holder = Some(Holder { pid: 7, session: 7, name: "otv".into() });
        facts.udp_sockets.push(Listener { address: "[::]:8472".parse().unwrap(), holder });
        assert_eq!(messages(&facts, &needs), ["UDP port 8472, which the overlay needs, is held by otv (pid 7)"]);
    }
}
