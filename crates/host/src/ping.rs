//! Asks another host for an answer by ICMP.

use std::{
    io,
    net::{Ipv4Addr, UdpSocket},
    time::{Duration, Instant},
};

use rustix::net::{AddressFamily, SocketFlags, SocketType, ipproto, socket_with};

/// A packet can be lost, and the first large one can teach the kernel the path's MTU.
const ROUNDS: usize = 3;
const ROUND: Duration = Duration::from_millis(500);
const IP_HEADER: usize = 20;
const ECHO_HEADER: usize = 8;
const ECHO_REQUEST: u8 = 8;
const ECHO_REPLY: u8 = 0;

/// The largest of these IP packet sizes with which the address answers a ping. Needs root.
pub fn largest_answered(address: Ipv4Addr, sizes: &[u16]) -> io::Result<Option<u16>> {
    let raw = socket_with(AddressFamily::INET, SocketType::RAW, SocketFlags::CLOEXEC, Some(ipproto::ICMP))?;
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
            let _ = socket.send(&echo_request(id, *size));
        }
        let is_complete = listen(&socket, |packet| {
            if let Some(&[ECHO_REPLY, _, _, _, id_high, id_low, high, low]) = packet.get(IP_HEADER..IP_HEADER + 8)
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

/// Its sequence number is its size.
fn echo_request(id: [u8; 2], size: u16) -> Vec<u8> {
    let mut packet = [[ECHO_REQUEST, 0], [0, 0], id, size.to_be_bytes()].concat();
    let sum: u32 = packet.chunks(2).map(|pair| u32::from(u16::from_be_bytes([pair[0], pair[1]]))).sum();
    let folded = (sum & 0xffff) + (sum >> 16);
    packet[2..4].copy_from_slice(&(!((folded + (folded >> 16)) as u16)).to_be_bytes());
    packet.resize(usize::from(size).saturating_sub(IP_HEADER).max(ECHO_HEADER), 0);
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
        let packet = echo_request([0xff, 0xff], 1450);
        assert_eq!((&packet[..8], packet.len()), (&[8, 0, 0xf2, 0x55, 0xff, 0xff, 0x05, 0xaa][..], 1430));
    }
}
