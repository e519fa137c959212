//! How commands talk to the agent: one request, then replies, each a line of JSON on a socket that only root reaches.

use std::{
    collections::BTreeSet,
    fmt,
    io::{self, BufRead, BufReader, ErrorKind, Write},
    os::unix::net::UnixStream,
    time::Duration,
};

use evenkeel_api::{diagnosis::Diagnosis, layout::AGENT_SOCKET, status::Status};
use evenkeel_config::Component;
use serde::{Deserialize, Serialize};

/// A request for the node loop.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Request {
    /// The status now, and again at each change.
    Watch,
    /// Load the stored generation with this serial, and try everything again at once.
    Up(u64),
    /// Verify the node again now.
    Check,
    /// Wait for the add-ons. With `retry`, those that have failed get another chance.
    Addons {
        retry: bool,
    },
    Stop(BTreeSet<Component>),
    Start(BTreeSet<Component>),
    Restart(BTreeSet<Component>),
    /// Start what maintenance has left down, and then watch.
    Resume,
}

impl Request {
    /// A command cannot know which additional etcd members a node runs, so a request for every component includes them.
    pub(crate) fn widened(mut self, all: Vec<Component>) -> Self {
        if let Self::Stop(named) | Self::Start(named) | Self::Restart(named) = &mut self
            && Component::ALL.iter().all(|component| named.contains(component))
        {
            named.extend(all);
        }
        self
    }
}

/// A request that is served without the node loop, so that it works while the loop is stuck. An agent that is too old
/// for it closes the connection with no reply.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SetLogLevel {
    pub log_level: LogLevel,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum LogLevel {
    Info,
    Debug,
}

impl fmt::Display for LogLevel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Info => "info",
            Self::Debug => "debug",
        })
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Reply {
    Status(Box<Status>),
    /// The last reply.
    Verdict(Result<(), Diagnosis>),
}

pub struct Connection {
    reader: BufReader<UnixStream>,
    /// The start of a line whose read timed out.
    partial: Vec<u8>,
}

impl Connection {
    pub fn open(request: &impl Serialize) -> io::Result<Self> {
        let stream = UnixStream::connect(AGENT_SOCKET)?;
        send(&stream, request)?;
        Ok(Self { reader: BufReader::new(stream), partial: Vec::new() })
    }

    /// The next reply, or nothing if none comes in time. It fails when the agent is gone.
    pub fn next(&mut self, timeout: Duration) -> io::Result<Option<Reply>> {
        self.reader.get_ref().set_read_timeout(Some(timeout.max(Duration::from_millis(1))))?;
        match self.reader.read_until(b'\n', &mut self.partial) {
            Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::TimedOut) => Ok(None),
            Err(error) => Err(error),
            Ok(_) if !self.partial.ends_with(b"\n") => Err(ErrorKind::UnexpectedEof.into()),
            Ok(_) => Ok(Some(serde_json::from_slice(&std::mem::take(&mut self.partial))?)),
        }
    }
}

pub fn send(mut to: impl Write, message: &impl Serialize) -> io::Result<()> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    to.write_all(&line)
}
