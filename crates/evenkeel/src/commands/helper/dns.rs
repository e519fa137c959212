//! One kind of DNS question, asked until it is answered.
//!
//! The C library will not do: it waits whole seconds between tries, and older ones load modules that the image lacks.

use std::{
    net::{IpAddr, Ipv4Addr, UdpSocket},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use evenkeel_plan::network::dns::{Reply, question};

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
    Ok(Reply::read(&reply[..length], question).and_then(|reply| reply.addresses.first().copied()))
}
