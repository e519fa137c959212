//! Deletes tracked connections.

use std::{collections::BTreeSet, io, net::IpAddr};

use rtnetlink::packet_core::{NLM_F_ACK, NLM_F_DUMP};

use super::netfilter::{Netfilter, attribute, attributes_of, family_of};

// From linux/netfilter/nfnetlink_conntrack.h.
const GET: i32 = 1;
const DELETE: i32 = 2;
/// The original direction's, and the reply's.
const TUPLES: [u16; 2] = [1, 2];
const TUPLE_ADDRESSES: u16 = 1;
/// The source and the destination, in IPv4 and in IPv6.
const ADDRESSES: [u16; 4] = [1, 2, 3, 4];

/// Deletes every connection that has one of these addresses at either end, before or after NAT.
pub fn delete_connections(addresses: &BTreeSet<IpAddr>) -> io::Result<()> {
    if addresses.is_empty() {
        return Ok(());
    }
    let mut conntrack = Netfilter::open(libc::NFNL_SUBSYS_CTNETLINK)?;
    let mut found = Vec::new();
    conntrack.request(GET, NLM_F_DUMP, libc::NFPROTO_UNSPEC as u8, &[], |entry| {
        if addresses_of(entry).any(|address| addresses.contains(&address)) {
            found.push(entry.to_vec());
        }
    })?;
    for entry in found {
        // The entry's own attributes name it, with its zone and its ID.
        match conntrack.request(DELETE, NLM_F_ACK, family_of(&entry), attributes_of(&entry), |_| ()) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            deleted => deleted?,
        }
    }
    Ok(())
}

fn addresses_of(entry: &[u8]) -> impl Iterator<Item = IpAddr> {
    let tuples = TUPLES.into_iter().filter_map(move |kind| attribute(attributes_of(entry), kind));
    let ends = tuples.filter_map(|tuple| attribute(tuple, TUPLE_ADDRESSES));
    ends.flat_map(|ends| ADDRESSES.into_iter().filter_map(move |kind| address(attribute(ends, kind)?)))
}

fn address(bytes: &[u8]) -> Option<IpAddr> {
    <[u8; 4]>::try_from(bytes).map(IpAddr::from).or_else(|_| <[u8; 16]>::try_from(bytes).map(IpAddr::from)).ok()
}
