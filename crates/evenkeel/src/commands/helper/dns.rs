//! One kind of DNS question, asked until it is answered.
//!
//! The C library will not do: it waits whole seconds between tries, and older ones load modules that the image lacks.

use std::{
    net::{IpAddr, Ipv4Addr, UdpSocket},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};

const TYPE_A_CLASS_IN: [u8; 4] = [0, 1, 0, 1];
const FIRST_TIMEOUT: Duration = Duration::from_millis(50);

pub fn resolve(name: &str, timeout: Duration) -> Result<Ipv4Addr> {
    if let Ok(address) = name.parse() {
        return Ok(address);
    }
    let settings = std::fs::read_to_string("/etc/resolv.conf").context("cannot read /etc/resolv.conf")?;
    let values = |key: &'static str| {
        settings.lines().filter_map(move |line| line.strip_prefix(key)).flat_map(str::split_whitespace)
    };
    let server: IpAddr =
        values("nameserver").find_map(|text| text.parse().ok()).context("/etc/resolv.conf names no server")?;
    let names = std::iter::once(name.to_owned()).chain(values("search").map(|domain| format!("{name}.{domain}")));
    let mut questions: Vec<_> = names.filter_map(|name| question(&name)).collect();
    // A short name is most likely a Service's, and asking for it as it is would go to the outside.
    if name.matches('.').count() < 2 && !questions.is_empty() {
        questions.rotate_left(1);
    }
    let began = Instant::now();
    loop {
        let tried = Instant::now();
        let try_timeout = (began.elapsed() / 10).max(FIRST_TIMEOUT);
        let mut reason = "it is not a DNS name".to_owned();
        for question in &questions {
            match ask(server, question, try_timeout) {
                Ok(Some(address)) => return Ok(address),
                Ok(None) => reason = "it knows no such name".into(),
                Err(error) => {
                    reason = format!("it does not answer ({})", error.kind());
                    break;
                }
            }
        }
        if began.elapsed() >= timeout || questions.is_empty() {
            bail!("cannot resolve {name} at {server}: {reason}");
        }
        thread::sleep(try_timeout.saturating_sub(tried.elapsed()));
    }
}

/// Each try has its own port: connection tracking would send a reused one where it went before the Service had a pod.
fn ask(server: IpAddr, question: &[u8], timeout: Duration) -> std::io::Result<Option<Ipv4Addr>> {
    let socket = UdpSocket::bind(if server.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" })?;
    socket.connect((server, 53))?;
    socket.set_read_timeout(Some(timeout))?;
    socket.send(question)?;
    let mut reply = [0; 1500];
    let length = socket.recv(&mut reply)?;
    Ok(first_address(&reply[..length], question.len()))
}

/// A message with one question, which asks for recursion. See RFC 1035, section 4.1.
fn question(name: &str) -> Option<Vec<u8>> {
    let mut message = vec![0, 1, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0];
    for label in name.trim_end_matches('.').split('.') {
        message.push(u8::try_from(label.len()).ok().filter(|length| (1..64).contains(length))?);
        message.extend(label.bytes());
    }
    message.push(0);
    message.extend(TYPE_A_CLASS_IN);
    Some(message)
}

/// A reply repeats the question, so its answers begin where that ended.
fn first_address(reply: &[u8], mut at: usize) -> Option<Ipv4Addr> {
    let number = |at: usize| Some(usize::from(u16::from_be_bytes(*reply.get(at..)?.first_chunk()?)));
    for _ in 0..number(6)? {
        while let length @ 1..64 = *reply.get(at)? {
            at += usize::from(length) + 1;
        }
        // A name ends with a zero, or with a pointer of two bytes.
        at += if *reply.get(at)? == 0 { 1 } else { 2 };
        let data = reply.get(at + 10..at + 10 + number(at + 8)?)?;
        if reply.get(at..at + 4)? == TYPE_A_CLASS_IN {
            return <[u8; 4]>::try_from(data).ok().map(Ipv4Addr::from);
        }
        at += 10 + data.len();
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_is_found_behind_an_alias_and_a_cut_reply_gives_none() {
        let asked = question("web.test").unwrap();
        let mut reply = asked.clone();
        reply[7] = 2;
        reply.extend([0xc0, 12, 0, 5, 0, 1, 0, 0, 0, 9, 0, 3, 1, b'a', 0]);
        reply.extend([1, b'a', 0, 0, 1, 0, 1, 0, 0, 0, 9, 0, 4, 10, 96, 0, 1]);
        assert_eq!(first_address(&reply, asked.len()), Some(Ipv4Addr::new(10, 96, 0, 1)));
        assert!((0..reply.len()).all(|length| first_address(&reply[..length], asked.len()).is_none()));
        assert_eq!(question("a..b"), None);
    }
}
