//! Turns `ipBlock`s into ranges of addresses that do not overlap, as nftables wants them.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use evenkeel_api::network_policy::IpBlock;
use evenkeel_config::IpFamily;
use ipnet::{IpNet, Ipv4Net};

/// The first and the last of some addresses or ports.
pub(super) type Span = (u128, u128);

/// Reads a CIDR as the API server does: numbers may have leading zeros, and an IPv4 range may be written as IPv6.
pub(super) fn parse_cidr(text: &str) -> Option<IpNet> {
    let mut plain = String::new();
    for part in text.split_inclusive(['.', ':', '/']) {
        let rest = part.trim_start_matches('0');
        if rest.len() < part.len() && !rest.starts_with(|c: char| c.is_ascii_hexdigit()) {
            plain.push('0');
        }
        plain.push_str(rest);
    }
    let (address, length) = plain.split_once('/')?;
    let range = IpNet::new(address.parse().ok()?, length.parse().ok()?).ok()?.trunc();
    match range.addr().to_canonical() {
        IpAddr::V4(mapped) if range.addr().is_ipv6() => {
            Ipv4Net::new(mapped, range.prefix_len().checked_sub(96)?).ok().map(IpNet::V4)
        }
        _ => Some(range),
    }
}

/// The addresses of one family in any of the blocks. A block that cannot be read has none.
pub(super) fn addresses<'a>(blocks: impl Iterator<Item = &'a IpBlock>, family: IpFamily) -> Vec<Span> {
    merge(blocks.filter_map(|block| without_exceptions(block, family)).flatten().collect())
}

fn without_exceptions(block: &IpBlock, family: IpFamily) -> Option<Vec<Span>> {
    let is_of_family = |range: &IpNet| IpFamily::of_range(*range) == family;
    let (mut first, last) = parse_cidr(&block.cidr).filter(is_of_family).map(span)?;
    let exceptions = block.except.iter().map(|text| parse_cidr(text)).collect::<Option<Vec<_>>>()?;
    let mut left = Vec::new();
    for (from, to) in merge(exceptions.into_iter().filter(is_of_family).map(span).collect()) {
        if to < first || from > last {
            continue;
        }
        if from > first {
            left.push((first, from - 1));
        }
        if to >= last {
            return Some(left);
        }
        first = to + 1;
    }
    left.push((first, last));
    Some(left)
}

/// Sorts the spans, and joins those that overlap or touch.
pub(super) fn merge(mut spans: Vec<Span>) -> Vec<Span> {
    spans.sort_unstable();
    let mut merged = Vec::<Span>::new();
    for (first, last) in spans {
        match merged.last_mut() {
            Some((_, end)) if first <= end.saturating_add(1) => *end = last.max(*end),
            _ => merged.push((first, last)),
        }
    }
    merged
}

fn span(range: IpNet) -> Span {
    match range {
        IpNet::V4(range) => (range.network().to_bits().into(), range.broadcast().to_bits().into()),
        IpNet::V6(range) => (range.network().to_bits(), range.broadcast().to_bits()),
    }
}

/// An address as `nft` reads it.
pub(super) fn address_text(family: IpFamily, bits: u128) -> String {
    let address = Ipv6Addr::from_bits(bits);
    match family {
        IpFamily::V4 => Ipv4Addr::from_bits(bits as u32).to_string(),
        // Rust would end it with dotted numbers.
        IpFamily::V6 if address.to_ipv4_mapped().is_some() => {
            address.segments().map(|segment| format!("{segment:x}")).join(":")
        }
        IpFamily::V6 => address.to_string(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ranges(family: IpFamily, blocks: &[(&str, &[&str])]) -> Vec<String> {
        let block = |(cidr, except): &(&str, &[&str])| IpBlock {
            cidr: (*cidr).into(),
            except: except.iter().map(ToString::to_string).collect(),
        };
        let blocks = Vec::from_iter(blocks.iter().map(block));
        let text = |(first, last)| format!("{}-{}", address_text(family, first), address_text(family, last));
        addresses(blocks.iter(), family).into_iter().map(text).collect()
    }

    #[test]
    fn a_cidr_is_read_as_the_api_server_reads_it() {
        for (text, expected) in [
            ("010.000.0.0001/08", "10.0.0.0/8"),
            ("0.0.0.0/0", "0.0.0.0/0"),
            ("::/0", "::/0"),
            ("FD00:0a:00::1/64", "fd00:a::/64"),
            ("::ffff:192.0.2.7/120", "192.0.2.0/24"),
        ] {
            assert_eq!(parse_cidr(text), Some(expected.parse().unwrap()), "{text}");
        }
        for text in ["", "/", "10.0.0.0", "10.0.0.0/33", "10..0.0/8", "10.0.0.0/8; flush ruleset", "é/0"] {
            assert_eq!(parse_cidr(text), None, "{text}");
        }
    }

    #[test]
    fn exceptions_may_overlap_and_hold_only_for_their_own_block() {
        let outer = ("10.0.0.0/8", &["10.1.0.0/16", "10.1.2.0/24", "10.0.0.0/16", "10.255.0.0/16"][..]);
        assert_eq!(ranges(IpFamily::V4, &[outer]), ["10.2.0.0-10.254.255.255"]);
        assert_eq!(
            ranges(IpFamily::V4, &[outer, ("10.1.2.0/25", &[]), ("10.255.0.0/24", &[]), ("::/0", &[])]),
            ["10.1.2.0-10.1.2.127", "10.2.0.0-10.255.0.255"]
        );
    }

    #[test]
    fn the_ends_of_the_address_space_do_not_overflow() {
        assert_eq!(
            ranges(IpFamily::V6, &[("::/0", &["::/1"]), ("ffff::/16", &[])]),
            ["8000::-ffff:ffff:ffff:ffff:ffff:ffff:ffff:ffff"]
        );
        assert!(ranges(IpFamily::V6, &[("::/0", &["::/1", "8000::/1"])]).is_empty());
        assert_eq!(address_text(IpFamily::V6, 0xffff_0000_0001), "0:0:0:0:0:ffff:0:1");
    }

    #[test]
    fn a_block_with_an_unreadable_exception_allows_nothing() {
        assert!(ranges(IpFamily::V4, &[("10.0.0.0/8", &["nonsense"])]).is_empty());
    }
}
