//! Reads and changes a VXLAN device, and what leads through it.

use std::{collections::BTreeSet, io, net::IpAddr};

use evenkeel_plan::{
    host::{
        facts::{Interface, Route, Tunnel},
        mac::Mac,
    },
    network::tunnels::{DIRECT_ROUTE_PROTOCOL, Entry, OverlayStep, Table},
};
use rtnetlink::{
    packet_core::{NLM_F_ACK, NLM_F_CREATE, NLM_F_DUMP, NLM_F_EXCL, NLM_F_REPLACE},
    packet_route::{
        AddressFamily, RouteNetlinkMessage as Message,
        link::{InfoData, InfoKind, InfoVxlan, LinkAttribute, LinkInfo},
        neighbour::{NeighbourAddress, NeighbourAttribute, NeighbourFlags, NeighbourMessage, NeighbourState},
        route::{RouteAttribute, RouteFlags, RouteHeader, RouteMessage, RouteProtocol, RouteScope, RouteType},
    },
};

use super::{address_family, address_message, indexed, named, request, up};

const SET: u16 = NLM_F_CREATE | NLM_F_REPLACE;

pub(super) fn tunnel(details: &[LinkInfo]) -> Option<Tunnel> {
    let settings = details.iter().find_map(|detail| match detail {
        LinkInfo::Data(InfoData::Vxlan(settings)) => Some(settings),
        _ => None,
    })?;
    let mut tunnel = Tunnel::default();
    for setting in settings {
        match *setting {
            InfoVxlan::Id(vni) => tunnel.vni = vni,
            InfoVxlan::Port(port) => tunnel.port = port,
            InfoVxlan::Local(address) => tunnel.local = Some(address.into()),
            InfoVxlan::Local6(address) => tunnel.local = Some(address.into()),
            InfoVxlan::Link(index) => tunnel.link = Some(index),
            InfoVxlan::Learning(learning) => tunnel.learning = learning,
            _ => {}
        }
    }
    Some(tunnel)
}

pub fn entries(device: &Interface) -> io::Result<BTreeSet<Entry>> {
    let mut found = BTreeSet::new();
    for (table, family) in [(Table::Neighbours, AddressFamily::Unspec), (Table::Forwarding, AddressFamily::Bridge)] {
        let mut all = NeighbourMessage::default();
        all.header.family = family;
        for message in request(Message::GetNeighbour(all), NLM_F_DUMP)? {
            if let Message::NewNeighbour(message) = message
                && message.header.ifindex == device.index
            {
                found.extend(entry(table, message));
            }
        }
    }
    Ok(found)
}

fn entry(table: Table, message: NeighbourMessage) -> Option<Entry> {
    let mut address = None;
    let mut mac = None;
    for attribute in message.attributes {
        match attribute {
            NeighbourAttribute::Destination(NeighbourAddress::Inet(found)) => address = Some(found.into()),
            NeighbourAttribute::Destination(NeighbourAddress::Inet6(found)) => address = Some(found.into()),
            NeighbourAttribute::Destination(NeighbourAddress::Other(bytes)) => {
                let ipv4 = <[u8; 4]>::try_from(&bytes[..]).map(IpAddr::from);
                address = ipv4.or(<[u8; 16]>::try_from(&bytes[..]).map(IpAddr::from)).ok();
            }
            NeighbourAttribute::LinkLayerAddress(bytes) => mac = bytes.try_into().ok().map(Mac),
            _ => {}
        }
    }
    // The `bridge` command adds a second state to a permanent entry.
    let permanent = u16::from(message.header.state) & u16::from(NeighbourState::Permanent) != 0;
    Some(Entry { table, address: address?, mac: mac?, permanent })
}

/// Takes one step for the device called `device`. What is to be deleted may be gone already.
pub fn apply(step: &OverlayStep, device: &str, links: &[Interface]) -> io::Result<()> {
    let index_of = |name: &str| {
        let link = links.iter().find(|link| link.name == name);
        link.map(|link| link.index).ok_or(io::Error::from_raw_os_error(libc::ENODEV))
    };
    let route_index = |route: &Route| route.interface.as_deref().map(index_of).transpose();
    let (message, flags) = match step {
        OverlayStep::DeleteDevice => (Message::DelLink(indexed(index_of(device)?, [])), 0),
        OverlayStep::CreateDevice { tunnel, mac, mtu } => {
            let attributes = [LinkAttribute::Address(mac.0.into()), LinkAttribute::Mtu(*mtu), kind(tunnel)];
            (Message::NewLink(named(device, attributes)), NLM_F_CREATE | NLM_F_EXCL)
        }
        OverlayStep::SetDeviceUp { mac, mtu } => {
            let attributes = [LinkAttribute::Address(mac.0.into()), LinkAttribute::Mtu(*mtu)];
            (Message::SetLink(up(indexed(index_of(device)?, attributes))), 0)
        }
        OverlayStep::AddAddress(own) => (Message::NewAddress(address_message(index_of(device)?, *own)), SET),
        OverlayStep::DeleteAddress(own) => (Message::DelAddress(address_message(index_of(device)?, *own)), 0),
        OverlayStep::SetEntry(entry) => (Message::NewNeighbour(neighbour(index_of(device)?, entry)), SET),
        OverlayStep::DeleteEntry(entry) => (Message::DelNeighbour(neighbour(index_of(device)?, entry)), 0),
        OverlayStep::SetRoute(wanted) => {
            let mut message = route(route_index(wanted)?, wanted);
            message.header.kind = RouteType::Unicast;
            message.header.scope = RouteScope::Universe;
            if wanted.direct {
                message.header.protocol = DIRECT_ROUTE_PROTOCOL.into();
            } else {
                message.header.protocol = RouteProtocol::Boot;
                message.header.flags = RouteFlags::Onlink;
            }
            (Message::NewRoute(message), SET)
        }
        OverlayStep::DeleteRoute(stale) => (Message::DelRoute(route(route_index(stale)?, stale)), 0),
    };
    let is_gone = |error: &io::Error| matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ESRCH));
    match request(message, NLM_F_ACK | flags) {
        Err(error) if flags == 0 && is_gone(&error) => Ok(()),
        done => done.map(drop),
    }
}

fn kind(tunnel: &Tunnel) -> LinkAttribute {
    let mut settings =
        vec![InfoVxlan::Id(tunnel.vni), InfoVxlan::Port(tunnel.port), InfoVxlan::Learning(tunnel.learning)];
    // With an outer checksum, a card that cannot look into VXLAN still lets the receiver merge packets.
    settings.push(InfoVxlan::UDPCsum(true));
    settings.extend(tunnel.local.map(|local| match local {
        IpAddr::V4(local) => InfoVxlan::Local(local),
        IpAddr::V6(local) => InfoVxlan::Local6(local),
    }));
    settings.extend(tunnel.link.map(InfoVxlan::Link));
    LinkAttribute::LinkInfo(vec![LinkInfo::Kind(InfoKind::Vxlan), LinkInfo::Data(InfoData::Vxlan(settings))])
}

fn neighbour(index: u32, entry: &Entry) -> NeighbourMessage {
    let mut message = NeighbourMessage::default();
    message.header.family = address_family(entry.address);
    message.header.ifindex = index;
    message.header.state = NeighbourState::Permanent;
    if entry.table == Table::Forwarding {
        message.header.family = AddressFamily::Bridge;
        message.header.flags = NeighbourFlags::Own;
    }
    message.attributes = vec![
        NeighbourAttribute::Destination(entry.address.into()),
        NeighbourAttribute::LinkLayerAddress(entry.mac.0.into()),
    ];
    message
}

/// As it stands it matches the route whatever its scope, kind and protocol.
pub(super) fn route(index: Option<u32>, route: &Route) -> RouteMessage {
    let mut message = RouteMessage::default();
    message.header = RouteHeader {
        address_family: address_family(route.destination.addr()),
        destination_prefix_length: route.destination.prefix_len(),
        table: RouteHeader::RT_TABLE_MAIN,
        scope: RouteScope::NoWhere,
        ..RouteHeader::default()
    };
    message.attributes.push(RouteAttribute::Destination(route.destination.network().into()));
    message.attributes.push(RouteAttribute::Priority(route.metric));
    message.attributes.extend(route.gateway.map(|gateway| RouteAttribute::Gateway(gateway.into())));
    message.attributes.extend(index.map(RouteAttribute::Oif));
    message
}
