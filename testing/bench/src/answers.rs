//! Whether a Service answers, asked from a host's own network. It ends the measurements that no command ends.

use std::{
    io::{self, Read, Write},
    net::{Ipv4Addr, SocketAddr, TcpStream, UdpSocket},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use evenkeel_lab::{Host, Running};

use crate::TIMEOUT;

const CLUSTER_DNS: &str = "10.96.0.10:53";
const API_SERVICE: [u8; 4] = [10, 96, 0, 1];
/// Both the wait for an answer and the pause before the next question.
const INTERVAL: Duration = Duration::from_millis(50);

/// Asks until the answer is right. It fails if `command`, which should bring that about, fails.
pub fn await_answer(
    host: &Host,
    what: &str,
    command: &mut Option<Running>,
    ask: impl Fn() -> io::Result<bool> + Sync,
) -> Result<()> {
    let start = Instant::now();
    while !host.on_network(|| ask().unwrap_or(false))? {
        if let Some(ended) = command.take_if(|command| command.has_ended().unwrap_or(true)) {
            ended.wait()?.success()?;
        }
        ensure!(start.elapsed() < TIMEOUT, "{what} never answered {}", host.name());
        thread::sleep(INTERVAL);
    }
    Ok(())
}

pub fn await_dns(host: &Host, command: &mut Option<Running>) -> Result<()> {
    await_answer(host, "cluster DNS", command, dns)
}

/// Asks from a new port each time, so that no tracked connection from before kube-proxy's rules hides the answer.
fn dns() -> io::Result<bool> {
    let query = b"\0\x01\x01\0\0\x01\0\0\0\0\0\0\x0akubernetes\x07default\x03svc\x07cluster\x05local\0\0\x01\0\x01";
    let socket = UdpSocket::bind("0.0.0.0:0")?;
    socket.set_read_timeout(Some(INTERVAL))?;
    socket.connect(CLUSTER_DNS)?;
    socket.send(query)?;
    let mut answer = [0; 512];
    let length = socket.recv(&mut answer)?;
    Ok(answer[..length].ends_with(&API_SERVICE))
}

/// Whether the web server at that address serves this file.
pub fn http(address: Ipv4Addr, path: &str) -> io::Result<bool> {
    let mut stream = TcpStream::connect_timeout(&SocketAddr::from((address, 80)), INTERVAL)?;
    stream.set_read_timeout(Some(INTERVAL * 10))?;
    stream.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes())?;
    let mut status = *b"HTTP/1.x ???";
    stream.read_exact(&mut status)?;
    Ok(status.ends_with(b" 200"))
}
