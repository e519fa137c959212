//! Listening TCP sockets and bound UDP ones, and the processes that hold them.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{BufRead, BufReader},
    net::{IpAddr, SocketAddr},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use evenkeel_plan::host::facts::Listener;

use crate::{files::absent_as_none, procfs};

/// Freeing a large process's memory takes a while, and its sockets close only after that.
const ENDING_TIMEOUT: Duration = Duration::from_secs(5);

/// Whether a connection to `address` would reach this process, or one in the session that it leads.
pub fn is_listener(pid: u32, address: SocketAddr) -> Result<bool> {
    let mut answering = answering(&listening()?, address);
    if answering.is_empty() {
        return Ok(false);
    }
    let in_session = |other: &u32| procfs::stat(*other).is_some_and(|stat| stat.holder.session == pid);
    let mut held = std::iter::once(pid).chain(procfs::pids().filter(in_session)).flat_map(sockets_of);
    Ok(held.any(|inode| {
        answering.retain(|other| *other != inode);
        answering.is_empty()
    }))
}

pub fn listeners() -> Result<Vec<Listener>> {
    let deadline = Instant::now() + ENDING_TIMEOUT;
    loop {
        let (mut found, mut unclaimed) = search(listening()?);
        // A process that is ending hides its sockets before it closes them.
        let one_is_ending = !unclaimed.is_empty() && procfs::pids().filter_map(procfs::stat).any(|stat| stat.ending);
        // A socket that has closed since has no holder either, and is no obstacle.
        let still = listening()?;
        unclaimed.retain(|inode, _| still.contains_key(inode));
        if unclaimed.is_empty() || !one_is_ending || Instant::now() > deadline {
            found.extend(unclaimed.into_values().map(|address| Listener { address, holder: None }));
            return Ok(found);
        }
        thread::sleep(Duration::from_millis(10));
    }
}

/// A tunnel's socket is the kernel's own, and has no holder.
pub fn udp_sockets() -> Result<Vec<Listener>> {
    let (mut found, unclaimed) = search(read_tables("udp", |_| true)?);
    found.extend(unclaimed.into_values().map(|address| Listener { address, holder: None }));
    Ok(found)
}

/// The listeners whose process was found, and the others by inode.
fn search(mut unclaimed: BTreeMap<u64, SocketAddr>) -> (Vec<Listener>, BTreeMap<u64, SocketAddr>) {
    let mut found = Vec::new();
    for stat in procfs::pids().filter_map(procfs::stat) {
        if unclaimed.is_empty() {
            break;
        }
        for address in sockets_of(stat.holder.pid).filter_map(|inode| unclaimed.remove(&inode)) {
            found.push(Listener { address, holder: Some(stat.holder.clone()) });
        }
    }
    (found, unclaimed)
}

/// The sockets that the kernel would choose from: those bound most exactly.
fn answering(listening: &BTreeMap<u64, SocketAddr>, address: SocketAddr) -> Vec<u64> {
    let target = address.ip().to_canonical();
    let exactness = |bound: &SocketAddr| match bound.ip().to_canonical() {
        _ if bound.port() != address.port() => None,
        ip if ip == target => Some(2),
        ip if ip.is_unspecified() && ip.is_ipv4() == target.is_ipv4() => Some(1),
        ip if ip.is_unspecified() && ip.is_ipv6() => Some(0),
        _ => None,
    };
    let best = listening.values().filter_map(exactness).max();
    listening.iter().filter(|(_, bound)| best.is_some() && exactness(bound) == best).map(|(inode, _)| *inode).collect()
}

/// Each listening socket's address, by inode.
fn listening() -> Result<BTreeMap<u64, SocketAddr>> {
    const LISTEN: &str = "0A";
    // Listeners come first, so a busy host's connections are never read.
    read_tables("tcp", |state| state == LISTEN)
}

/// Reads up to the first socket whose state is not `wanted`.
fn read_tables(protocol: &str, wanted: fn(&str) -> bool) -> Result<BTreeMap<u64, SocketAddr>> {
    let mut found = BTreeMap::new();
    for path in [format!("/proc/net/{protocol}"), format!("/proc/net/{protocol}6")] {
        let Some(file) = absent_as_none(File::open(&path)).with_context(|| format!("cannot read {path}"))? else {
            continue;
        };
        found.extend(BufReader::new(file).lines().skip(1).map_while(|line| parse_socket(&line.ok()?, wanted)));
    }
    Ok(found)
}

fn parse_socket(line: &str, wanted: fn(&str) -> bool) -> Option<(u64, SocketAddr)> {
    let fields: Vec<_> = line.split_whitespace().collect();
    if !wanted(fields.get(3)?) {
        return None;
    }
    let (ip, port) = fields.get(1)?.split_once(':')?;
    // The address is printed as 32-bit words in the machine's byte order.
    let word = |at: usize| u32::from_str_radix(ip.get(at..at + 8)?, 16).ok().map(u32::to_ne_bytes);
    let ip = match ip.len() {
        8 => IpAddr::from(word(0)?),
        _ => IpAddr::from(<[u8; 16]>::try_from([word(0)?, word(8)?, word(16)?, word(24)?].concat()).ok()?),
    };
    Some((fields.get(9)?.parse().ok()?, SocketAddr::new(ip, u16::from_str_radix(port, 16).ok()?)))
}

fn sockets_of(pid: u32) -> impl Iterator<Item = u64> {
    fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().filter_map(|entry| {
        let target = fs::read_link(entry.ok()?.path()).ok()?;
        target.to_str()?.strip_prefix("socket:[")?.strip_suffix(']')?.parse().ok()
    })
}

#[cfg(test)]
mod tests {
    use std::{net::TcpListener, process};

    use super::*;

    #[test]
    fn a_socket_belongs_to_the_process_that_opened_it() {
        let socket = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = socket.local_addr().unwrap();
        assert!(is_listener(process::id(), address).unwrap());
        assert!(!is_listener(u32::MAX, address).unwrap());
        assert!(!is_listener(process::id(), SocketAddr::from(([127, 0, 0, 2], address.port()))).unwrap());
    }

    #[test]
    fn an_exact_address_answers_before_a_wildcard() {
        let listening =
            [(1, "[::]:80"), (2, "127.0.0.1:80")].map(|(inode, bound)| (inode, bound.parse().unwrap())).into();
        assert_eq!(answering(&listening, "127.0.0.1:80".parse().unwrap()), [2]);
        assert_eq!(answering(&listening, "192.0.2.1:80".parse().unwrap()), [1]);
        assert!(answering(&listening, "192.0.2.1:81".parse().unwrap()).is_empty());
    }
}
