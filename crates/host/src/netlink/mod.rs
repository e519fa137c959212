//! Links, addresses and routes, over a blocking netlink socket.

pub mod bridge;
pub mod conntrack;
pub mod events;
mod netfilter;
pub mod nftables;
pub mod routing;
pub mod table_events;
pub mod veth;
pub mod vxlan;

use std::{io, net::IpAddr};

use anyhow::{Context, Result};
use evenkeel_plan::{
    host::{
        facts::{Interface, Route, Unusable},
        mac::Mac,
    },
    network::routing::MAIN_TABLE,
};
use ipnet::IpNet;
use rtnetlink::{
    packet_core::{NLM_F_ACK, NLM_F_DUMP, NLM_F_DUMP_INTR, NLM_F_REQUEST, NetlinkMessage, NetlinkPayload},
    packet_route::{
        AddressFamily, RouteNetlinkMessage as Message,
        address::{AddressAttribute, AddressHeaderFlags, AddressMessage},
        link::{InfoKind, LinkAttribute, LinkFlags, LinkInfo, LinkMessage},
    },
    sys::{
        Socket,
        protocols::{NETLINK_NETFILTER, NETLINK_ROUTE},
    },
};

pub fn interfaces() -> Result<Vec<Interface>> {
    interfaces_of(list_links()?)
}

/// One link, without its addresses. Unlike a list of all, it costs the same with any number of pods.
pub fn link_named(name: &str) -> io::Result<Option<Interface>> {
    match request(Message::GetLink(named(name, [])), NLM_F_ACK) {
        Err(error) if error.raw_os_error() == Some(libc::ENODEV) => Ok(None),
        answers => Ok(answers?.into_iter().find_map(interface)),
    }
}

fn list_links() -> Result<Vec<Message>> {
    request(Message::GetLink(LinkMessage::default()), NLM_F_DUMP).context("cannot list the links")
}

fn interfaces_of(links: Vec<Message>) -> Result<Vec<Interface>> {
    let mut interfaces: Vec<_> = links.into_iter().filter_map(interface).collect();
    let of_all_families = Message::GetAddress(AddressMessage::default());
    for message in request(of_all_families, NLM_F_DUMP).context("cannot list the addresses")? {
        let Message::NewAddress(address) = message else { continue };
        if let Some(interface) = interfaces.iter_mut().find(|interface| interface.index == address.header.index) {
            add_address(interface, address);
        }
    }
    Ok(interfaces)
}

fn add_address(interface: &mut Interface, AddressMessage { header, attributes, .. }: AddressMessage) {
    let mut local = None;
    let mut address = None;
    let mut is_floating = header.flags.contains(AddressHeaderFlags::Deprecated);
    for attribute in attributes {
        match attribute {
            AddressAttribute::Local(found) => local = Some(found),
            AddressAttribute::Address(found) => address = Some(found),
            AddressAttribute::Label(label) => is_floating |= label != interface.name,
            _ => {}
        }
    }
    // Where there are both, the second is that of the link's other end.
    let Some(Ok(address)) = local.or(address).map(|own| IpNet::new(own, header.prefix_len)) else { return };
    if let Some(why) = why_unusable(address.addr(), header.flags) {
        interface.unusable.push((address.addr(), why));
        return;
    }
    interface.addresses.push(address);
    if is_floating {
        interface.floating.push(address.addr());
    }
    if !header.flags.contains(AddressHeaderFlags::Permanent) {
        interface.expiring.push(address.addr());
    }
}

fn why_unusable(address: IpAddr, flags: AddressHeaderFlags) -> Option<Unusable> {
    let IpAddr::V6(address) = address else { return None };
    let reasons = [
        (address.is_unicast_link_local(), Unusable::LinkLocal),
        (flags.contains(AddressHeaderFlags::Dadfailed), Unusable::Duplicate),
        // For IPv6 this bit is `IFA_F_TEMPORARY`.
        (flags.contains(AddressHeaderFlags::Secondary), Unusable::Temporary),
        (flags.contains(AddressHeaderFlags::Tentative), Unusable::Tentative),
    ];
    reasons.into_iter().find(|(applies, _)| *applies).map(|(_, why)| why)
}

fn interface(message: Message) -> Option<Interface> {
    let Message::NewLink(link) = message else { return None };
    let up = link.header.flags.contains(LinkFlags::Up);
    let mut found = Interface { index: link.header.index, up, ..Interface::default() };
    for attribute in link.attributes {
        match attribute {
            LinkAttribute::IfName(name) => found.name = name,
            LinkAttribute::Mtu(mtu) => found.mtu = mtu,
            LinkAttribute::Address(bytes) => found.mac = bytes.try_into().ok().map(Mac),
            LinkAttribute::Controller(index) => found.bridge = Some(index),
            LinkAttribute::LinkInfo(details) => {
                let is = |kind| details.contains(&LinkInfo::Kind(kind));
                found.tunnel = vxlan::tunnel(&details);
                found.veth = is(InfoKind::Veth);
                found.dummy = is(InfoKind::Dummy);
                found.routes_for_others = is(InfoKind::Bridge) || is(InfoKind::Tun) || is(InfoKind::Wireguard);
            }
            _ => {}
        }
    }
    Some(found)
}

/// The main table's routes, without those to IPv6 link-local and multicast addresses, which every link has.
pub fn routes(interfaces: &[Interface]) -> Result<Vec<Route>> {
    let is_on_every_link = |route: &Route| match route.destination.addr() {
        IpAddr::V4(_) => false,
        IpAddr::V6(to) => to.is_unicast_link_local() || to.is_multicast(),
    };
    let main = routing::routes(interfaces)?.into_iter().filter(|found| found.table == MAIN_TABLE);
    Ok(main.map(|found| found.route).filter(|route| !is_on_every_link(route)).collect())
}

pub fn delete_link(interface: &Interface) -> Result<()> {
    match request(Message::DelLink(indexed(interface.index, [])), NLM_F_ACK) {
        Err(error) if error.raw_os_error() == Some(libc::ENODEV) => Ok(()),
        deleted => deleted.map(drop).with_context(|| format!("cannot delete the link {}", interface.name)),
    }
}

fn named(name: &str, attributes: impl IntoIterator<Item = LinkAttribute>) -> LinkMessage {
    indexed(0, [LinkAttribute::IfName(name.into())].into_iter().chain(attributes))
}

fn indexed(index: u32, attributes: impl IntoIterator<Item = LinkAttribute>) -> LinkMessage {
    let mut link = LinkMessage::default();
    link.header.index = index;
    link.attributes.extend(attributes);
    link
}

fn up(mut link: LinkMessage) -> LinkMessage {
    link.header.flags = LinkFlags::Up;
    link.header.change_mask = LinkFlags::Up;
    link
}

/// An IPv6 address is usable at once: we hand out the pods' addresses, so there is no duplicate to detect.
fn address_message(index: u32, own: IpNet) -> AddressMessage {
    let mut message = AddressMessage::default();
    message.header.family = address_family(own.addr());
    message.header.index = index;
    message.header.prefix_len = own.prefix_len();
    if own.addr().is_ipv6() {
        message.header.flags = AddressHeaderFlags::Nodad;
    }
    message.attributes = vec![AddressAttribute::Local(own.addr()), AddressAttribute::Address(own.addr())];
    message
}

fn address_family(address: IpAddr) -> AddressFamily {
    if address.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 }
}

/// A number that changes with every change to the nftables ruleset. Asking costs no process.
pub fn ruleset_generation() -> Option<u32> {
    const GET_GENERATION: u16 = (libc::NFNL_SUBSYS_NFTABLES << 8 | libc::NFT_MSG_GETGEN) as u16;
    const NEW_GENERATION: u16 = (libc::NFNL_SUBSYS_NFTABLES << 8 | libc::NFT_MSG_NEWGEN) as u16;
    // A netlink header of 16 bytes, then netfilter's of 4. The answer's first attribute is the number.
    let header = [&20u32.to_ne_bytes()[..], &GET_GENERATION.to_ne_bytes(), &NLM_F_REQUEST.to_ne_bytes(), &[0; 12]];
    let socket = Socket::new(NETLINK_NETFILTER).ok()?;
    socket.send(&header.concat(), 0).ok()?;
    let (answer, _) = socket.recv_from_full().ok()?;
    let number = answer.get(24..28)?;
    if answer[4..6] != NEW_GENERATION.to_ne_bytes() {
        return None;
    }
    Some(u32::from_be_bytes(number.try_into().ok()?))
}

fn request(message: Message, flags: u16) -> io::Result<Vec<Message>> {
    let mut request = NetlinkMessage::from(message);
    request.header.flags = NLM_F_REQUEST | flags;
    request.finalize();
    let mut bytes = vec![0; request.buffer_len()];
    request.serialize(&mut bytes);
    // A listing that a change cut into may lack entries, so it is asked for again, a few times.
    let mut retries = 5;
    loop {
        match exchange(&bytes)? {
            (_, true) if retries > 0 => retries -= 1,
            (answers, _) => return Ok(answers),
        }
    }
}

/// The answers, and whether a change interrupted them.
fn exchange(request: &[u8]) -> io::Result<(Vec<Message>, bool)> {
    let socket = Socket::new(NETLINK_ROUTE)?;
    socket.send(request, 0)?;
    let mut answers = Vec::new();
    let mut interrupted = false;
    loop {
        let (datagram, _) = socket.recv_from_full()?;
        for message in messages(&datagram) {
            // An exotic link that the library cannot read must not hide all the others.
            if let Ok(answer) = NetlinkMessage::<Message>::deserialize(message) {
                interrupted |= answer.header.flags & NLM_F_DUMP_INTR != 0;
                match answer.payload {
                    NetlinkPayload::InnerMessage(inner) => answers.push(inner),
                    NetlinkPayload::Error(error) if error.code.is_some() => return Err(error.to_io()),
                    NetlinkPayload::Error(_) | NetlinkPayload::Done(_) => return Ok((answers, interrupted)),
                    _ => {}
                }
            }
        }
    }
}

fn messages(mut datagram: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let length = u32::from_ne_bytes(*datagram.first_chunk()?) as usize;
        let message = datagram.get(..length)?;
        datagram = datagram.get(length.max(1).next_multiple_of(4)..).unwrap_or_default();
        Some(message)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn loopback_is_listed_with_its_address() {
        let interfaces = interfaces().unwrap();
        let loopback = interfaces.iter().find(|interface| interface.name == "lo").unwrap();
        assert!(loopback.addresses.contains(&"127.0.0.1/8".parse().unwrap()));
        assert!(routes(&interfaces).unwrap().iter().all(|route| route.destination.to_string() != "127.0.0.0/8"));
    }

    #[test]
    fn a_link_is_found_by_its_name_or_is_absent() {
        assert_eq!(link_named("lo").unwrap().unwrap().index, 1);
        assert_eq!(link_named("no-such-link").unwrap(), None);
    }

    #[test]
    fn only_an_ipv6_address_can_be_unusable() {
        let why = |address: &str, flags| why_unusable(address.parse().unwrap(), flags);
        assert_eq!(why("192.0.2.1", AddressHeaderFlags::Secondary), None);
        assert_eq!(why("2001:db8::1", AddressHeaderFlags::Permanent), None);
        assert_eq!(why("2001:db8::1", AddressHeaderFlags::Secondary), Some(Unusable::Temporary));
        let failed = AddressHeaderFlags::Tentative | AddressHeaderFlags::Dadfailed;
        assert_eq!(why("2001:db8::1", failed), Some(Unusable::Duplicate));
        assert_eq!(why("fe80::1", AddressHeaderFlags::Permanent), Some(Unusable::LinkLocal));
    }
}
