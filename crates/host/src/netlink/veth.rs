//! Connects a network namespace to a bridge, as the `bridge` plugin does for a pod.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    os::fd::{AsRawFd, BorrowedFd},
};

use evenkeel_plan::{
    host::{facts::Interface, mac::Mac},
    network::overlay::gateway,
};
use ipnet::IpNet;
use rtnetlink::{
    RouteMessageBuilder,
    packet_core::{NLM_F_ACK, NLM_F_CREATE, NLM_F_EXCL},
    packet_route::{
        RouteNetlinkMessage as Message,
        link::{InfoData, InfoKind, InfoVeth, LinkAttribute, LinkInfo},
    },
};

use super::{address_message, link_named, named, request, up};

const CREATE: u16 = NLM_F_ACK | NLM_F_CREATE | NLM_F_EXCL;
/// The end in the namespace.
const INNER: &str = "eth0";

/// Creates the pair. `name` is the end on the bridge, and `mac` is for the other.
pub fn create(name: &str, bridge: &Interface, namespace: BorrowedFd, mac: Mac, mtu: u32) -> io::Result<()> {
    let place = LinkAttribute::NetNsFd(namespace.as_raw_fd());
    let inner = named(INNER, [LinkAttribute::Mtu(mtu), LinkAttribute::Address(mac.0.into()), place]);
    let kind = vec![LinkInfo::Kind(InfoKind::Veth), LinkInfo::Data(InfoData::Veth(InfoVeth::Peer(inner)))];
    let settings = [LinkAttribute::Mtu(mtu), LinkAttribute::Controller(bridge.index), LinkAttribute::LinkInfo(kind)];
    request(Message::NewLink(up(named(name, settings))), CREATE).map(drop)
}

/// Gives the inner end its addresses, and a default route for each. Call it in the namespace.
pub fn configure(addresses: &[IpNet]) -> io::Result<()> {
    let index = link_named(INNER)?.ok_or(io::Error::from_raw_os_error(libc::ENODEV))?.index;
    for address in addresses {
        request(Message::NewAddress(address_message(index, *address)), CREATE)?;
    }
    request(Message::SetLink(up(named(INNER, []))), NLM_F_ACK)?;
    for address in addresses {
        let default = match gateway(address.trunc()) {
            IpAddr::V4(via) => RouteMessageBuilder::<Ipv4Addr>::new().gateway(via).output_interface(index).build(),
            IpAddr::V6(via) => RouteMessageBuilder::<Ipv6Addr>::new().gateway(via).output_interface(index).build(),
        };
        request(Message::NewRoute(default), CREATE)?;
    }
    Ok(())
}
