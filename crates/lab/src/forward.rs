//! The port on the machine's loopback that leads to an API server in the lab.

use std::{
    fs, io,
    net::{Shutdown, TcpListener, TcpStream},
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::Duration,
};

use anyhow::{Context, Result};

use crate::{directory::Directory, lab};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const LOOK_INTERVAL: Duration = Duration::from_millis(500);

pub fn forward(listener: &TcpListener, directory: &Directory) -> ! {
    loop {
        match listener.accept() {
            Ok((client, _)) => {
                let directory = directory.clone();
                // A client that cannot be served sees its connection close.
                let _ = thread::Builder::new().spawn(move || relay(&client, &directory));
            }
            // Out of files, most likely: give the open connections time to end.
            Err(_) => thread::sleep(Duration::from_millis(100)),
        }
    }
}

fn relay(client: &TcpStream, directory: &Directory) -> Result<()> {
    let port = fs::read_to_string(directory.api_target())?.parse()?;
    let (host, server) = lab::hosts(directory, &directory.record()?)
        .into_iter()
        .filter(|host| host.is_reachable())
        .find_map(|host| {
            let server = TcpStream::connect_timeout(&(host.address(), port).into(), CONNECT_TIMEOUT).ok()?;
            Some((host, server))
        })
        .context("no host has an API server")?;
    let (pumping, pumps) = mpsc::channel::<()>();
    thread::scope(|scope| {
        let started = [(client, &server), (&server, client)].into_iter().try_for_each(|(from, to)| {
            let pumping = pumping.clone();
            let work = move || {
                pump(from, to);
                drop(pumping);
            };
            thread::Builder::new().spawn_scoped(scope, work).map(drop)
        });
        drop(pumping);
        // A host that is cut off tells no one, and its clients would wait for ever.
        while started.is_ok()
            && pumps.recv_timeout(LOOK_INTERVAL) == Err(RecvTimeoutError::Timeout)
            && host.is_reachable()
        {}
        let _ = (client.shutdown(Shutdown::Both), server.shutdown(Shutdown::Both));
        Ok(started?)
    })
}

fn pump(mut from: &TcpStream, mut to: &TcpStream) {
    let _ = to.set_nodelay(true);
    let _ = to.shutdown(if io::copy(&mut from, &mut to).is_ok() { Shutdown::Write } else { Shutdown::Both });
}
