//! Requests to netfilter's subsystems, and the attributes of their messages.

use std::io;

use rtnetlink::{
    packet_core::{NLM_F_REQUEST, NlasIterator},
    sys::{Socket, protocols::NETLINK_NETFILTER},
};

use super::messages;

const NETLINK_HEADER: usize = 16;
/// Netlink's header, and then netfilter's, which begins with the family.
const HEADERS: usize = 20;

pub(super) struct Netfilter {
    socket: Socket,
    subsystem: i32,
    datagram: Vec<u8>,
}

impl Netfilter {
    pub fn open(subsystem: i32) -> io::Result<Self> {
        // The kernel walks a table from its start for each datagram, and fills as much as the last read could take.
        Ok(Self { socket: Socket::new(NETLINK_NETFILTER)?, subsystem, datagram: Vec::with_capacity(64 << 10) })
    }

    /// Passes on each answer. `flags` must ask for a dump or an acknowledgement, or the answers have no end.
    pub fn request(
        &mut self,
        kind: i32,
        flags: u16,
        family: u8,
        attributes: &[u8],
        mut each: impl FnMut(&[u8]),
    ) -> io::Result<()> {
        let request = [
            &((HEADERS + attributes.len()) as u32).to_ne_bytes()[..],
            &((self.subsystem << 8 | kind) as u16).to_ne_bytes(),
            &(NLM_F_REQUEST | flags).to_ne_bytes(),
            &[0; 8],
            &[family, 0, 0, 0],
            attributes,
        ];
        self.socket.send(&request.concat(), 0)?;
        loop {
            self.datagram.clear();
            self.socket.recv(&mut self.datagram, 0)?;
            for message in messages(&self.datagram) {
                if !matches!(message_type(message).map(i32::from), Some(libc::NLMSG_DONE | libc::NLMSG_ERROR)) {
                    each(message);
                    continue;
                }
                let code = message.get(NETLINK_HEADER..).and_then(|rest| rest.first_chunk());
                return match code.map_or(0, |code| i32::from_ne_bytes(*code)) {
                    0.. => Ok(()),
                    error => Err(io::Error::from_raw_os_error(error.saturating_neg())),
                };
            }
        }
    }
}

pub(super) fn message_type(message: &[u8]) -> Option<u16> {
    Some(u16::from_ne_bytes(*message.get(4..)?.first_chunk()?))
}

pub(super) fn family_of(message: &[u8]) -> u8 {
    message.get(NETLINK_HEADER).copied().unwrap_or_default()
}

pub(super) fn attributes_of(message: &[u8]) -> &[u8] {
    message.get(HEADERS..).unwrap_or_default()
}

/// One of a message's attributes, or of those that are nested in another.
pub(super) fn attribute(attributes: &[u8], kind: u16) -> Option<&[u8]> {
    let found = NlasIterator::new(attributes).map_while(Result::ok).find(|found| found.kind() == kind)?;
    let length = usize::from(found.length());
    found.into_inner().get(4..length)
}

pub(super) fn text_attribute(kind: u16, text: &str) -> Vec<u8> {
    let length = 4 + text.len() + 1;
    let mut attribute = [&(length as u16).to_ne_bytes(), &kind.to_ne_bytes(), text.as_bytes()].concat();
    attribute.resize(length.next_multiple_of(4), 0);
    attribute
}
