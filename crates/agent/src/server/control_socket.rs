//! The agent's end of the control socket.

use std::{path::Path, sync::mpsc::Sender, time::Duration};

use anyhow::{Context, Result};
use evenkeel_api::layout::AGENT_SOCKET;
use evenkeel_host::files;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{UnixListener, UnixStream},
    sync::mpsc::{UnboundedSender, unbounded_channel},
    time::{sleep, timeout},
};

use super::control::{self, Reply, Request};

const LONGEST_REQUEST: u64 = 64 * 1024;
/// A client that does not read for this long is dropped, so that replies cannot pile up.
const TIMEOUT: Duration = Duration::from_secs(30);

pub enum Event {
    /// A task or a process has news.
    Wake,
    Asked(Request, UnboundedSender<Reply>),
}

pub fn listen(events: Sender<Event>) -> Result<()> {
    let path = Path::new(AGENT_SOCKET);
    files::remove_file(path)?;
    let listener = UnixListener::bind(path).with_context(|| format!("cannot listen on {AGENT_SOCKET}"))?;
    files::ensure_mode(path, 0o600)?;
    tokio::spawn(async move {
        loop {
            match listener.accept().await {
                Ok((stream, _)) => drop(tokio::spawn(serve(stream, events.clone()))),
                Err(_) => sleep(Duration::from_millis(100)).await,
            }
        }
    });
    Ok(())
}

async fn serve(stream: UnixStream, events: Sender<Event>) -> Result<()> {
    let (reader, mut writer) = stream.into_split();
    let mut reader = BufReader::new(reader.take(LONGEST_REQUEST));
    let mut line = String::new();
    timeout(TIMEOUT, reader.read_line(&mut line)).await??;
    let (sender, mut replies) = unbounded_channel();
    events.send(Event::Asked(serde_json::from_str(&line)?, sender)).ok().context("the loop has ended")?;
    loop {
        let reply = tokio::select! {
            reply = replies.recv() => reply,
            _client_left = reader.read_u8() => None,
        };
        let Some(reply) = reply else { return Ok(()) };
        let mut bytes = Vec::new();
        control::send(&mut bytes, &reply)?;
        timeout(TIMEOUT, writer.write_all(&bytes)).await??;
    }
}
