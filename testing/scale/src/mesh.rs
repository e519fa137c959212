//! The real overlay on many hosts, against a real API server.

use std::{collections::BTreeSet, net::UdpSocket, time::Instant};

use anyhow::Result;

use crate::{
    ground::{Ground, until},
    overlay_host::{self, OverlayHost},
    place::Place,
    print,
};

const HOSTS: u16 = 200;
const PORT: u16 = 9;

pub fn measure(ground: &Ground) -> Result<()> {
    println!("The overlay on {HOSTS} hosts");
    // Each has the others as its peers, and the controller.
    let places = Vec::from_iter((1..=HOSTS).map(Place::host));
    let peers = usize::from(HOSTS);
    overlay_host::build(ground, &places)?;
    let start = Instant::now();
    let hosts = overlay_host::start(ground, &places)?;
    overlay_host::await_peers(ground, &hosts, peers)?;
    print("from the start of all at once until each has every route", start.elapsed().as_secs_f64(), "s");
    print("pairs of which one has heard the other through the tunnel", reach_all(ground, &hosts)? as f64, "");

    let newcomer = Place::object(0);
    let start = Instant::now();
    ground.in_crowd(ground.api.create(newcomer, true))?;
    overlay_host::await_peers(ground, &hosts, peers + 1)?;
    print("until all have the route to one more Node", start.elapsed().as_secs_f64(), "s");
    let cost = overlay_host::cost_of_a_change(ground, &hosts, peers + 1)?;
    print("a host's CPU time for one Node that comes or goes", cost.as_secs_f64() * 1e3, "ms");
    print("a host's PSS", overlay_host::usage(ground, &hosts)?.pss_mib, "MiB");
    overlay_host::stop(ground, hosts)
}

/// Sends a datagram from each host's end of the overlay to that of each other, and counts those that arrive.
fn reach_all(ground: &Ground, hosts: &[OverlayHost]) -> Result<usize> {
    let open = |host: &OverlayHost| {
        let end = (host.place.subnet().network(), PORT);
        let socket = ground.crowd.on_named_network(&host.place.name(), || UdpSocket::bind(end))??;
        socket.set_nonblocking(true)?;
        anyhow::Ok((socket.local_addr()?, socket))
    };
    let sockets = hosts.iter().map(open).collect::<Result<Vec<_>>>()?;
    let mut pairs = 0;
    for (address, receiver) in &sockets {
        let mut heard = BTreeSet::new();
        until(&format!("every host to reach {address}"), || {
            for (_, sender) in sockets.iter().filter(|(from, _)| from != address) {
                sender.send_to(b"", address)?;
                while let Ok((_, from)) = receiver.recv_from(&mut []) {
                    heard.insert(from);
                }
            }
            Ok(heard.len() == sockets.len() - 1)
        })?;
        pairs += heard.len();
    }
    Ok(pairs)
}
