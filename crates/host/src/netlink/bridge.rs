//! Reads and changes the pods' bridge and its ports.

use std::io;

use anyhow::Result;
use evenkeel_api::layout::BRIDGE;
use evenkeel_plan::{
    host::facts::Interface,
    network::{
        bridge::{BridgeStep, ObservedBridge},
        tunnels::OverlayStep,
    },
};
use rtnetlink::{
    packet_core::{NLM_F_ACK, NLM_F_CREATE, NLM_F_EXCL},
    packet_route::{
        RouteNetlinkMessage as Message,
        link::{InfoBridgePort, InfoKind, InfoPortData, InfoPortKind, LinkAttribute, LinkFlags, LinkInfo},
    },
};

use super::{indexed, interfaces_of, list_links, named, request, routes, up, vxlan};

pub fn observe() -> Result<ObservedBridge> {
    let messages = list_links()?;
    let mut observed = ObservedBridge::default();
    for message in &messages {
        let Message::NewLink(link) = message else { continue };
        if link.attributes.contains(&LinkAttribute::IfName(BRIDGE.into())) {
            observed.is_running = link.header.flags.contains(LinkFlags::Running);
        }
        if link.attributes.iter().any(is_hairpin) {
            observed.hairpins.insert(link.header.index);
        }
    }
    observed.links = interfaces_of(messages)?;
    let to_bridge = routes(&observed.links)?.into_iter().filter(|route| route.interface.as_deref() == Some(BRIDGE));
    observed.routes = to_bridge.map(|route| route.destination).collect();
    Ok(observed)
}

fn is_hairpin(attribute: &LinkAttribute) -> bool {
    let LinkAttribute::LinkInfo(details) = attribute else { return false };
    details.iter().any(|detail| match detail {
        LinkInfo::PortData(InfoPortData::BridgePort(port)) => port.contains(&InfoBridgePort::HairpinMode(true)),
        _ => false,
    })
}

pub fn apply(step: &BridgeStep, observed: &ObservedBridge) -> io::Result<()> {
    let bridge = observed.bridge().map_or(0, |bridge| bridge.index);
    let change_address = |step| vxlan::apply(&step, BRIDGE, &observed.links);
    match *step {
        BridgeStep::Create(mac) => {
            let kind = LinkAttribute::LinkInfo(vec![LinkInfo::Kind(InfoKind::Bridge)]);
            let link = named(BRIDGE, [kind].into_iter().chain(mac.map(|mac| LinkAttribute::Address(mac.0.into()))));
            request(Message::NewLink(link), NLM_F_ACK | NLM_F_CREATE | NLM_F_EXCL).map(drop)
        }
        BridgeStep::SetUp => set_up(bridge, Vec::new()),
        BridgeStep::SetMtu(mtu) => set_up(bridge, vec![LinkAttribute::Mtu(mtu)]),
        BridgeStep::AddAddress(gateway) => change_address(OverlayStep::AddAddress(gateway)),
        BridgeStep::DeleteAddress(stray) => change_address(OverlayStep::DeleteAddress(stray)),
        BridgeStep::RestoreRoute(gateway) => {
            change_address(OverlayStep::DeleteAddress(gateway))?;
            change_address(OverlayStep::AddAddress(gateway))
        }
        BridgeStep::Attach(veth) => {
            set_up(veth, vec![LinkAttribute::Controller(bridge)])?;
            let hairpin = InfoPortData::BridgePort(vec![InfoBridgePort::HairpinMode(true)]);
            let port = vec![LinkInfo::PortKind(InfoPortKind::Bridge), LinkInfo::PortData(hairpin)];
            set_up(veth, vec![LinkAttribute::LinkInfo(port)])
        }
    }
}

/// The kernel then drops the link's neighbour entries, and with `arp_notify` and `ndisc_notify` it announces its addresses.
pub fn set_same_mac(link: &Interface) -> io::Result<()> {
    set_up(link.index, Vec::from_iter(link.mac.map(|mac| LinkAttribute::Address(mac.0.into()))))
}

fn set_up(index: u32, attributes: Vec<LinkAttribute>) -> io::Result<()> {
    request(Message::NewLink(up(indexed(index, attributes))), NLM_F_ACK).map(drop)
}
