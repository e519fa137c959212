//! A DNS question for the IPv4 or IPv6 addresses of a name, and its reply. See RFC 1035, section 4.1.

use std::{fmt, net::IpAddr};

use evenkeel_config::IpFamily;

const TYPE_A_CLASS_IN: [u8; 4] = [0, 1, 0, 1];
const TYPE_AAAA_CLASS_IN: [u8; 4] = [0, 28, 0, 1];

/// A message with one question, which asks for recursion. Absent if that is no DNS name.
pub fn question(name: &str, family: IpFamily) -> Option<Vec<u8>> {
    let mut message = vec![0, 1, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0];
    for label in name.trim_end_matches('.').split('.') {
        message.push(u8::try_from(label.len()).ok().filter(|length| (1..64).contains(length))?);
        message.extend(label.bytes());
    }
    message.push(0);
    message.extend(if family == IpFamily::V4 { TYPE_A_CLASS_IN } else { TYPE_AAAA_CLASS_IN });
    Some(message)
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reply {
    /// The RCODE, which is 0 if there is no error.
    pub code: u8,
    pub addresses: Vec<IpAddr>,
}

impl Reply {
    /// Absent if the message is cut short.
    pub fn read(message: &[u8], question: &[u8]) -> Option<Self> {
        let number = |at: usize| Some(usize::from(u16::from_be_bytes(*message.get(at..)?.first_chunk()?)));
        let mut reply = Self { code: message.get(3)? & 0xf, addresses: Vec::new() };
        // A reply repeats the question, so its answers begin where that ended.
        let mut at = question.len();
        for _ in 0..number(6)? {
            while let length @ 1..64 = *message.get(at)? {
                at += usize::from(length) + 1;
            }
            // A name ends with a zero, or with a pointer of two bytes.
            at += if *message.get(at)? == 0 { 1 } else { 2 };
            let data = message.get(at + 10..at + 10 + number(at + 8)?)?;
            // The question ends with its type and class.
            if question.ends_with(message.get(at..at + 4)?) {
                let ipv4 = <[u8; 4]>::try_from(data).map(IpAddr::from);
                reply.addresses.extend(ipv4.or_else(|_| <[u8; 16]>::try_from(data).map(IpAddr::from)).ok());
            }
            at += 10 + data.len();
        }
        Some(reply)
    }
}

impl fmt::Display for Reply {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.code {
            0 if self.addresses.is_empty() => f.write_str("no address"),
            0 => f.write_str(&Vec::from_iter(self.addresses.iter().map(IpAddr::to_string)).join(", ")),
            2 => f.write_str("SERVFAIL"),
            3 => f.write_str("NXDOMAIN"),
            5 => f.write_str("REFUSED"),
            code => write!(f, "the error {code}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_is_found_behind_an_alias_and_a_cut_reply_gives_none() {
        let asked = question("web.test", IpFamily::V4).unwrap();
        let mut reply = asked.clone();
        reply[7] = 2;
        reply.extend([0xc0, 12, 0, 5, 0, 1, 0, 0, 0, 9, 0, 3, 1, b'a', 0]);
        reply.extend([1, b'a', 0, 0, 1, 0, 1, 0, 0, 0, 9, 0, 4, 10, 96, 0, 1]);
        assert_eq!(Reply::read(&reply, &asked).unwrap().to_string(), "10.96.0.1");
        assert!((0..reply.len()).all(|length| Reply::read(&reply[..length], &asked).is_none()));
        assert_eq!(question("a..b", IpFamily::V4), None);
    }

    #[test]
    fn only_addresses_of_the_family_that_was_asked_for_count() {
        let asked = question("web.test", IpFamily::V6).unwrap();
        assert!(asked.ends_with(&[0, 0, 28, 0, 1]));
        let mut reply = asked.clone();
        reply[7] = 2;
        reply.extend([0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 9, 0, 4, 10, 96, 0, 1]);
        reply.extend([0xc0, 12, 0, 28, 0, 1, 0, 0, 0, 9, 0, 16]);
        reply.extend("fd00:96::1".parse::<std::net::Ipv6Addr>().unwrap().octets());
        assert_eq!(Reply::read(&reply, &asked).unwrap().to_string(), "fd00:96::1");
    }

    #[test]
    fn an_error_has_its_name() {
        let asked = question("web.test", IpFamily::V4).unwrap();
        let mut reply = asked.clone();
        reply[3] = 0x82;
        assert_eq!(Reply::read(&reply, &asked).unwrap().to_string(), "SERVFAIL");
    }
}
