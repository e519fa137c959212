//! Reads the outline and the counters of an nftables table, at a small part of the cost of running `nft`.

use std::{collections::BTreeMap, io};

use evenkeel_config::IpFamily;
use evenkeel_plan::components::kube_proxy_repair::{ObservedChain, ObservedTable};
use rtnetlink::packet_core::NLM_F_DUMP;

pub(super) use super::netfilter::message_type;
use super::netfilter::{Netfilter, attribute, attributes_of, text_attribute};

// The attributes of linux/netfilter/nf_tables.h. The first of each message names its table.
const TABLE: u16 = 1;
const TABLE_HANDLE: u16 = 4;
const CHAIN_NAME: u16 = 3;
const CHAIN_HOOK: u16 = 4;
const CHAIN_USE: u16 = 6;
const RULE_CHAIN: u16 = 2;
const OBJECT_NAME: u16 = 2;
const OBJECT_DATA: u16 = 4;
const COUNTER_PACKETS: u16 = 2;

/// The table of this name in the family `ip` or `ip6`, without its chains.
pub fn table(family: IpFamily, name: &str) -> io::Result<Option<ObservedTable>> {
    let mut found = None;
    dump(libc::NFT_MSG_GETTABLE, Some(family), name, |message| {
        found = Some(ObservedTable { handle: number(attributes_of(message), TABLE_HANDLE), ..Default::default() });
    })?;
    Ok(found)
}

/// Adds the table's chains. If it changes meanwhile, their numbers may not fit together.
pub fn read_chains(family: IpFamily, name: &str, table: &mut ObservedTable) -> io::Result<()> {
    dump(libc::NFT_MSG_GETCHAIN, Some(family), name, |message| {
        let has_hook = attribute(attributes_of(message), CHAIN_HOOK).is_some();
        let references = number(attributes_of(message), CHAIN_USE).try_into().unwrap_or(u32::MAX);
        table.chains.insert(text(message, CHAIN_NAME).into(), ObservedChain { has_hook, rules: 0, references });
    })?;
    dump(libc::NFT_MSG_GETRULE, Some(family), name, |message| {
        if let Some(chain) = table.chains.get_mut(text(message, RULE_CHAIN)) {
            chain.rules += 1;
            // The kernel counts a chain's own rules among its uses.
            chain.references = chain.references.saturating_sub(1);
        }
    })
}

/// In how many families there is a table of this name.
pub fn count_tables(name: &str) -> io::Result<usize> {
    let mut count = 0;
    dump(libc::NFT_MSG_GETTABLE, None, name, |_| count += 1)?;
    Ok(count)
}

/// The packets of each named counter, added up over the tables of this name in all families.
pub fn counters(table: &str) -> io::Result<BTreeMap<String, u64>> {
    let mut counters = BTreeMap::new();
    dump(libc::NFT_MSG_GETOBJ, None, table, |message| {
        let data = attribute(attributes_of(message), OBJECT_DATA).unwrap_or_default();
        *counters.entry(text(message, OBJECT_NAME).into()).or_default() += number(data, COUNTER_PACKETS);
    })?;
    Ok(counters)
}

/// Passes on each answer that is about this table.
fn dump(kind: i32, family: Option<IpFamily>, table: &str, mut each: impl FnMut(&[u8])) -> io::Result<()> {
    let family = match family {
        Some(IpFamily::V4) => libc::NFPROTO_IPV4,
        Some(IpFamily::V6) => libc::NFPROTO_IPV6,
        None => libc::NFPROTO_UNSPEC,
    };
    let mut nftables = Netfilter::open(libc::NFNL_SUBSYS_NFTABLES)?;
    nftables.request(kind, NLM_F_DUMP, family as u8, &text_attribute(TABLE, table), |message| {
        if table_of(message) == table {
            each(message);
        }
    })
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

fn text(message: &[u8], kind: u16) -> &str {
    let bytes = attribute(attributes_of(message), kind).unwrap_or_default();
    str::from_utf8(bytes).unwrap_or_default().trim_end_matches('\0')
}

fn number(attributes: &[u8], kind: u16) -> u64 {
    attribute(attributes, kind).unwrap_or_default().iter().fold(0, |number, byte| number << 8 | u64::from(*byte))
}
