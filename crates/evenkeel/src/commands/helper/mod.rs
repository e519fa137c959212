//! `evenkeel helper`: what runs inside the helper image.

mod dns;

use std::{
    io::{BufRead, BufReader, Read, Write},
    net::{SocketAddr, TcpListener, TcpStream},
    path::PathBuf,
    process::ExitCode,
    thread,
    time::Duration,
};

use anyhow::Context;
use evenkeel_config::IpFamily;

use crate::{failure::Outcome, output};

const PORT: u16 = 8080;

#[derive(clap::Subcommand)]
pub enum Action {
    /// Print a name and its address, as soon as the pod's resolver knows it
    Resolve {
        name: String,
        #[arg(long, default_value = "30s", value_parser = humantime::parse_duration)]
        timeout: Duration,
    },
    /// Answer every HTTP request with the host name
    Serve {
        /// The address and port [default: port 8080, in both families]
        #[arg(long)]
        listen: Option<SocketAddr>,
    },
    /// Empty a directory
    Scrub { directory: PathBuf },
}

impl Action {
    pub fn run(self) -> Outcome {
        exit_on_termination()?;
        match self {
            Self::Resolve { name, timeout } => output::data(format!("{name} {}\n", dns::resolve(&name, timeout)?))?,
            Self::Scrub { directory } => evenkeel_host::volumes::clear(&directory, |_| true)?,
            Self::Serve { listen } => {
                let listener = bind(listen)?;
                output::note(format_args!(
                    "listening on {}",
                    listener.local_addr().context("the socket has no address")?
                ));
                for stream in listener.incoming().flatten() {
                    let _ = thread::Builder::new().spawn(move || answer(&stream));
                }
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}

fn bind(address: Option<SocketAddr>) -> anyhow::Result<TcpListener> {
    // A socket at `::` takes IPv4 too, but a kernel may have no IPv6.
    let defaults = [IpFamily::V6, IpFamily::V4].map(|family| SocketAddr::new(family.unspecified(), PORT));
    match address {
        Some(address) => TcpListener::bind(address).with_context(|| format!("cannot listen on {address}")),
        None => TcpListener::bind(&defaults[..]).with_context(|| format!("cannot listen on port {PORT}")),
    }
}

/// As process 1 of a container it would ignore the signal, and its pod would take the whole grace period to go.
fn exit_on_termination() -> anyhow::Result<()> {
    use tokio::signal::unix::{SignalKind, signal};
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
    let mut terminate = runtime.block_on(async { signal(SignalKind::terminate()) })?;
    thread::spawn(move || {
        runtime.block_on(terminate.recv());
        std::process::exit(143);
    });
    Ok(())
}

fn answer(mut stream: &TcpStream) -> std::io::Result<()> {
    stream.set_read_timeout(Some(Duration::from_secs(10)))?;
    let mut lines = BufReader::new(stream.take(64 * 1024)).lines().map_while(Result::ok);
    let Some(request) = lines.next() else { return Ok(()) };
    lines.find(String::is_empty);
    output::note(format_args!("{} {}", stream.peer_addr()?.ip().to_canonical(), request.escape_debug()));
    let body = format!("{}\n", rustix::system::uname().nodename().to_string_lossy());
    write!(stream, "HTTP/1.1 200 OK\r\ncontent-length: {}\r\nconnection: close\r\n\r\n{body}", body.len())
}
