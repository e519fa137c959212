//! A DNS question for an address, asked until it is answered.
//!
//! The C library will not do: it waits whole seconds between tries, and older ones load modules that the image lacks.

use std::{
    net::{IpAddr, UdpSocket},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use evenkeel_config::IpFamily;
use evenkeel_plan::network::dns::{Reply, question};

const FIRST_TIMEOUT: Duration = Duration::from_millis(50);

pub fn resolve(name: &str, timeout: Duration) -> Result<IpAddr> {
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
    let mut names: Vec<_> = names.collect();
    // A short name is most likely a Service's, and asking for it as it is would go to the outside.
    if name.matches('.').count() < 2 {
        names.rotate_left(1);
    }
    // Cluster DNS has the cluster's primary family, as a Service does unless it asks for the other.
    let families = [IpFamily::of(server), IpFamily::of(server).other()];
    let questions: Vec<_> =
        names.iter().flat_map(|name| families.map(|family| question(name, family))).flatten().collect();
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
fn ask(server: IpAddr, question: &[u8], timeout: Duration) -> std::io::Result<Option<IpAddr>> {
    let socket = UdpSocket::bind((IpFamily::of(server).unspecified(), 0))?;
    socket.connect((server, 53))?;
    socket.set_read_timeout(Some(timeout))?;
    socket.send(question)?;
    let mut reply = [0; 1500];
    let length = socket.recv(&mut reply)?;
    Ok(Reply::read(&reply[..length], question).and_then(|reply| reply.addresses.first().copied()))
}
