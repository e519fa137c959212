//! Connects a network namespace to a bridge, as the `bridge` plugin does for a pod.

use std::{
    io,
    net::Ipv4Addr,
    os::fd::{AsRawFd, BorrowedFd},
};

use evenkeel_plan::host::{facts::Interface, mac::Mac};
use ipnet::Ipv4Net;
use rtnetlink::{
    AddressMessageBuilder, RouteMessageBuilder,
    packet_core::{NLM_F_ACK, NLM_F_CREATE, NLM_F_EXCL},
    packet_route::{
        RouteNetlinkMessage as Message,
        link::{InfoData, InfoKind, InfoVeth, LinkAttribute, LinkFlags, LinkInfo, LinkMessage},
    },
};

use super::{interface, request};

const CREATE: u16 = NLM_F_ACK | NLM_F_CREATE | NLM_F_EXCL;
/// The end in the namespace.
const INNER: &str = "eth0";

/// One link, without its addresses. Unlike a list of all, it costs the same with any number of pods.
pub fn link_named(name: &str) -> io::Result<Option<Interface>> {
    match request(Message::GetLink(named(name, [])), NLM_F_ACK) {
        Err(error) if error.raw_os_error() == Some(libc::ENODEV) => Ok(None),
        answers => Ok(answers?.into_iter().find_map(interface)),
    }
}

/// Creates the pair. `name` is the end on the bridge, and `mac` is for the other.
pub fn create(name: &str, bridge: &Interface, namespace: BorrowedFd, mac: Mac, mtu: u32) -> io::Result<()> {
    let place = LinkAttribute::NetNsFd(namespace.as_raw_fd());
    let inner = named(INNER, [LinkAttribute::Mtu(mtu), LinkAttribute::Address(mac.0.into()), place]);
    let kind = vec![LinkInfo::Kind(InfoKind::Veth), LinkInfo::Data(InfoData::Veth(InfoVeth::Peer(inner)))];
    let settings = [LinkAttribute::Mtu(mtu), LinkAttribute::Controller(bridge.index), LinkAttribute::LinkInfo(kind)];
    request(Message::NewLink(up(named(name, settings))), CREATE).map(drop)
}

/// Gives the inner end its address and default route. Call it in the namespace.
pub fn configure(address: Ipv4Net, gateway: Ipv4Addr) -> io::Result<()> {
    let index = link_named(INNER)?.ok_or(io::Error::from_raw_os_error(libc::ENODEV))?.index;
    let own = AddressMessageBuilder::<Ipv4Addr>::new().index(index).address(address.addr(), address.prefix_len());
    request(Message::NewAddress(own.build()), CREATE)?;
    request(Message::SetLink(up(named(INNER, []))), NLM_F_ACK)?;
    let default = RouteMessageBuilder::<Ipv4Addr>::new().gateway(gateway).output_interface(index);
    request(Message::NewRoute(default.build()), CREATE).map(drop)
}

fn named<const N: usize>(name: &str, attributes: [LinkAttribute; N]) -> LinkMessage {
    let mut message = LinkMessage::default();
    message.attributes.push(LinkAttribute::IfName(name.into()));
    message.attributes.extend(attributes);
    message
}

fn up(mut link: LinkMessage) -> LinkMessage {
    link.header.flags = LinkFlags::Up;
    link.header.change_mask = LinkFlags::Up;
    link
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_link_is_found_by_its_name_or_is_absent() {
        assert_eq!(link_named("lo").unwrap().unwrap().index, 1);
        assert_eq!(link_named("no-such-link").unwrap(), None);
    }
}
