//! Asks another host for an answer by ICMP.

use std::{
    io,
    net::{IpAddr, UdpSocket},
    time::{Duration, Instant},
};

use rustix::net::{AddressFamily, Protocol, SocketFlags, SocketType, ipproto, socket_with};

/// A packet can be lost, and the first large one can teach the kernel the path's MTU.
const ROUNDS: usize = 3;
const ROUND: Duration = Duration::from_millis(500);
const ECHO_HEADER: usize = 8;

/// How the two families' pings differ.
struct Icmp {
    family: AddressFamily,
    protocol: Protocol,
    ip_header: usize,
    /// Only IPv4's raw sockets deliver the IP header.
    begins_at: usize,
    echo_request: u8,
    echo_reply: u8,
}

const V4: Icmp = Icmp {
    family: AddressFamily::INET,
    protocol: ipproto::ICMP,
    ip_header: 20,
    begins_at: 20,
    echo_request: 8,
    echo_reply: 0,
};
const V6: Icmp = Icmp {
    family: AddressFamily::INET6,
    protocol: ipproto::ICMPV6,
    ip_header: 40,
    begins_at: 0,
    echo_request: 128,
    echo_reply: 129,
};

/// The largest of these IP packet sizes with which the address answers a ping. Needs root.
pub fn largest_answered(address: IpAddr, sizes: &[u16]) -> io::Result<Option<u16>> {
    let icmp = if address.is_ipv4() { V4 } else { V6 };
    let raw = socket_with(icmp.family, SocketType::RAW, SocketFlags::CLOEXEC, Some(icmp.protocol))?;
    let socket = UdpSocket::from(raw);
    let id = fastrand::u16(..).to_be_bytes();
    let wanted = sizes.iter().max().copied();
    let mut largest = None;
    if socket.connect((address, 0)).is_err() {
        return Ok(None);
    }
    for _ in 0..ROUNDS {
        for size in sizes.iter().filter(|size| Some(**size) > largest) {
            // An error here is about an earlier packet, or about the route.
            let _ = socket.send(&echo_request(&icmp, id, *size));
        }
        let is_complete = listen(&socket, |packet| {
            if let Some(&[kind, _, _, _, id_high, id_low, high, low, ..]) = packet.get(icmp.begins_at..)
                && kind == icmp.echo_reply
                && [id_high, id_low] == id
            {
                largest = largest.max(Some(u16::from_be_bytes([high, low])));
            }
            largest == wanted
        })?;
        if is_complete {
            break;
        }
    }
    Ok(largest)
}

/// Its sequence number is its size. In IPv6 the kernel replaces the checksum.
fn echo_request(icmp: &Icmp, id: [u8; 2], size: u16) -> Vec<u8> {
    let mut packet = [[icmp.echo_request, 0], [0, 0], id, size.to_be_bytes()].concat();
    let sum: u32 = packet.chunks(2).map(|pair| u32::from(u16::from_be_bytes([pair[0], pair[1]]))).sum();
    let folded = (sum & 0xffff) + (sum >> 16);
    packet[2..4].copy_from_slice(&(!((folded + (folded >> 16)) as u16)).to_be_bytes());
    packet.resize(usize::from(size).saturating_sub(icmp.ip_header).max(ECHO_HEADER), 0);
    packet
}

/// For one round, or until `is_enough` says so of the beginning of a packet.
fn listen(socket: &UdpSocket, mut is_enough: impl FnMut(&[u8]) -> bool) -> io::Result<bool> {
    let start = Instant::now();
    let mut packet = [0; 64];
    while let Some(left) = ROUND.checked_sub(start.elapsed()).filter(|left| !left.is_zero()) {
        socket.set_read_timeout(Some(left))?;
        if socket.recv(&mut packet).is_ok_and(|length| is_enough(&packet[..length])) {
            return Ok(true);
        }
    }
    Ok(false)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_has_its_size_and_a_checksum_with_the_carry() {
        let packet = echo_request(&V4, [0xff, 0xff], 1450);
        assert_eq!((&packet[..8], packet.len()), (&[8, 0, 0xf2, 0x55, 0xff, 0xff, 0x05, 0xaa][..], 1430));
        assert_eq!(echo_request(&V6, [0, 1], 1450).len(), 1410);
    }
}
