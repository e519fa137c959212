//! Reads the outline of an nftables table, at a small part of the cost of running `nft`.

use std::io;

use evenkeel_plan::components::kube_proxy_repair::{ObservedChain, ObservedTable};
use rtnetlink::{
    packet_core::{NLM_F_DUMP, NLM_F_REQUEST, NlasIterator},
    sys::{Socket, protocols::NETLINK_NETFILTER},
};

use super::messages;

// The attributes of linux/netfilter/nf_tables.h. The first of each message names its table.
const TABLE: u16 = 1;
const TABLE_HANDLE: u16 = 4;
const CHAIN_NAME: u16 = 3;
const CHAIN_HOOK: u16 = 4;
const CHAIN_USE: u16 = 6;
const RULE_CHAIN: u16 = 2;
/// Netlink's header, and then netfilter's.
const HEADERS: usize = 20;

/// The table of this name in the `ip` family, without its chains.
pub fn table(name: &str) -> io::Result<Option<ObservedTable>> {
    let mut found = None;
    dump(libc::NFT_MSG_GETTABLE, name, |message| {
        found = Some(ObservedTable { handle: number(message, TABLE_HANDLE), ..ObservedTable::default() });
    })?;
    Ok(found)
}

/// Adds the table's chains. If it changes meanwhile, their numbers may not fit together.
pub fn read_chains(name: &str, table: &mut ObservedTable) -> io::Result<()> {
    dump(libc::NFT_MSG_GETCHAIN, name, |message| {
        let has_hook = attribute(message, CHAIN_HOOK).is_some();
        let references = number(message, CHAIN_USE).try_into().unwrap_or(u32::MAX);
        table.chains.insert(text(message, CHAIN_NAME).into(), ObservedChain { has_hook, rules: 0, references });
    })?;
    dump(libc::NFT_MSG_GETRULE, name, |message| {
        if let Some(chain) = table.chains.get_mut(text(message, RULE_CHAIN)) {
            chain.rules += 1;
            // The kernel counts a chain's own rules among its uses.
            chain.references = chain.references.saturating_sub(1);
        }
    })
}

/// Passes on each answer that is about this table.
fn dump(kind: i32, table: &str, mut each: impl FnMut(&[u8])) -> io::Result<()> {
    let name = format!("{table}\0");
    let attribute_length = 4 + name.len();
    let length = HEADERS + attribute_length.next_multiple_of(4);
    let mut request = [
        &(length as u32).to_ne_bytes()[..],
        &((libc::NFNL_SUBSYS_NFTABLES << 8 | kind) as u16).to_ne_bytes(),
        &(NLM_F_REQUEST | NLM_F_DUMP).to_ne_bytes(),
        &[0; 8],
        &[libc::NFPROTO_IPV4 as u8, 0, 0, 0],
        &(attribute_length as u16).to_ne_bytes(),
        &TABLE.to_ne_bytes(),
        name.as_bytes(),
    ]
    .concat();
    request.resize(length, 0);
    let socket = Socket::new(NETLINK_NETFILTER)?;
    socket.send(&request, 0)?;
    // The kernel walks the table from its start for each datagram, and fills as much as the last read could take.
    let mut datagram = Vec::with_capacity(64 << 10);
    loop {
        datagram.clear();
        socket.recv(&mut datagram, 0)?;
        for message in messages(&datagram) {
            match message_type(message).map(i32::from) {
                Some(libc::NLMSG_DONE) => return Ok(()),
                Some(libc::NLMSG_ERROR) => {
                    let code = message.get(16..).and_then(|rest| rest.first_chunk()).copied().unwrap_or_default();
                    return Err(io::Error::from_raw_os_error(i32::from_ne_bytes(code).saturating_neg()));
                }
                _ if table_of(message) == table => each(message),
                _ => {}
            }
        }
    }
}

pub(super) fn message_type(message: &[u8]) -> Option<u16> {
    Some(u16::from_ne_bytes(*message.get(4..)?.first_chunk()?))
}

pub(super) fn table_of(message: &[u8]) -> &str {
    text(message, TABLE)
}

/// The chain that an event adds, deletes or changes the rules of.
pub(super) fn chain_of(message: &[u8]) -> &str {
    match message_type(message).map(|kind| i32::from(kind & 0xff)) {
        Some(libc::NFT_MSG_NEWCHAIN | libc::NFT_MSG_DELCHAIN) => text(message, CHAIN_NAME),
        Some(libc::NFT_MSG_NEWRULE | libc::NFT_MSG_DELRULE) => text(message, RULE_CHAIN),
        _ => "",
    }
}

fn attribute(message: &[u8], kind: u16) -> Option<&[u8]> {
    let found = NlasIterator::new(message.get(HEADERS..)?).map_while(Result::ok).find(|found| found.kind() == kind)?;
    let length = usize::from(found.length());
    found.into_inner().get(4..length)
}

fn text(message: &[u8], kind: u16) -> &str {
    str::from_utf8(attribute(message, kind).unwrap_or_default()).unwrap_or_default().trim_end_matches('\0')
}

fn number(message: &[u8], kind: u16) -> u64 {
    attribute(message, kind).unwrap_or_default().iter().fold(0, |number, byte| number << 8 | u64::from(*byte))
}
