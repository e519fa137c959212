//! The agent's end of the control socket.

use std::{path::Path, sync::mpsc::Sender, time::Duration};

use anyhow::{Context, Result};
use evenkeel_api::{diagnosis::Diagnosis, layout::AGENT_SOCKET};
use evenkeel_host::files;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{UnixListener, UnixStream},
    sync::mpsc::{UnboundedSender, unbounded_channel},
    time::{sleep, timeout},
};

use super::control::{self, Reply, Request, SetLogLevel};
use crate::runtime::logging;

const LONGEST_REQUEST: u64 = 64 * 1024;
/// A client that does not read for this long is dropped, so that replies cannot pile up.
const TIMEOUT: Duration = Duration::from_secs(30);

pub enum Event {
    /// A reconciler or a process has changed its state.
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
    if let Ok(SetLogLevel { log_level }) = serde_json::from_str(&line) {
        let verdict = logging::set_level(log_level).map_err(|error| Diagnosis::new(format!("{error:#}")));
        sender.send(Reply::Verdict(verdict))?;
    } else {
        events.send(Event::Asked(serde_json::from_str(&line)?, sender)).ok().context("the loop has ended")?;
    }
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

#[cfg(test)]
mod tests {
    use super::*;

    /// Sends the line, and returns the first reply and the events for the node loop.
    async fn exchange(line: &str) -> (String, Vec<Event>) {
        let (mut client, server) = UnixStream::pair().unwrap();
        let (sender, events) = std::sync::mpsc::channel();
        tokio::spawn(serve(server, sender));
        client.write_all(format!("{line}\n").as_bytes()).await.unwrap();
        let mut reply = String::new();
        BufReader::new(client).read_line(&mut reply).await.unwrap();
        (reply, events.try_iter().collect())
    }

    #[tokio::test]
    async fn a_log_level_is_answered_without_the_node_loop() {
        let (reply, events) = exchange(r#"{"logLevel": "debug"}"#).await;
        assert!(matches!(serde_json::from_str(&reply).unwrap(), Reply::Verdict(_)) && events.is_empty(), "{reply}");
    }

    #[tokio::test]
    async fn an_unknown_request_closes_the_connection_with_no_reply() {
        let (reply, events) = exchange(r#"{"logLevel": "trace"}"#).await;
        assert!(reply.is_empty() && events.is_empty(), "{reply}");
    }
}
