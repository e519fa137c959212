//! A web server that misbehaves on request. The end-to-end tests use it too.

#![allow(dead_code, reason = "each of its two users needs only a part")]

use std::{
    collections::{BTreeMap, VecDeque},
    io::{self, BufRead, BufReader, Write},
    net::{SocketAddr, TcpListener, TcpStream},
    sync::{Arc, Mutex, MutexGuard, Weak},
    thread,
    time::Duration,
};

#[derive(Clone, Debug, PartialEq)]
pub enum Fault {
    Status(u16),
    HangUp,
    /// Answers nothing, until the client leaves.
    Silence,
    /// Sends this many bytes of the body, and then nothing until the client leaves.
    Stall(usize),
    Cut(usize),
    /// Cuts a body whose length was never told, which looks like its end.
    CutUnframed(usize),
    /// Cuts after bytes that are not the file's.
    CutGarbled(usize),
    /// Serves this many bytes as if they were the whole file.
    HalfUploaded(usize),
    /// Claims that the file has this many bytes.
    Claim(u64),
    IgnoreRange,
    WrongRange,
    Redirect(String),
}

#[derive(Clone, Debug)]
pub struct Request {
    pub path: String,
    /// The first byte asked for.
    pub from: Option<usize>,
    pub head: String,
}

#[derive(Default)]
struct State {
    files: BTreeMap<String, Arc<Vec<u8>>>,
    faults: BTreeMap<String, VecDeque<Fault>>,
    requests: Vec<Request>,
}

/// Stops when it is dropped.
pub struct Server {
    address: SocketAddr,
    state: Arc<Mutex<State>>,
}

impl Server {
    pub fn on_loopback() -> Self {
        Self::start(TcpListener::bind("127.0.0.1:0").unwrap())
    }

    pub fn start(listener: TcpListener) -> Self {
        let server = Self { address: listener.local_addr().unwrap(), state: Arc::default() };
        let state = Arc::downgrade(&server.state);
        // It polls, because a listener in a lab's network could not be woken from here.
        listener.set_nonblocking(true).unwrap();
        thread::spawn(move || {
            while state.strong_count() > 0 {
                let state = state.clone();
                match listener.accept() {
                    Ok((stream, _)) => drop(thread::spawn(move || answer(&stream, &state))),
                    Err(_) => thread::sleep(Duration::from_millis(2)),
                }
            }
        });
        server
    }

    /// Paths have no leading slash.
    pub fn url(&self, path: &str) -> String {
        format!("http://{}/{path}", self.address)
    }

    pub fn put(&self, path: &str, content: impl Into<Vec<u8>>) {
        self.state().files.insert(path.into(), Arc::new(content.into()));
    }

    /// The next requests for the path meet these faults, one each. They replace any that are left, and wait
    /// until there is a file.
    pub fn fail(&self, path: &str, faults: impl IntoIterator<Item = Fault>) {
        self.state().faults.insert(path.into(), faults.into_iter().collect());
    }

    pub fn faults_left(&self) -> usize {
        self.state().faults.values().map(VecDeque::len).sum()
    }

    pub fn requests(&self) -> Vec<Request> {
        self.state().requests.clone()
    }

    /// Where each request for the path asked to start.
    pub fn starts(&self, path: &str) -> Vec<Option<usize>> {
        self.requests().iter().filter(|request| request.path == path).map(|request| request.from).collect()
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }
}

fn answer(mut stream: &TcpStream, state: &Weak<Mutex<State>>) -> io::Result<()> {
    let lines = BufReader::new(stream).lines().map_while(Result::ok);
    let head = lines.take_while(|line| !line.is_empty()).collect::<Vec<_>>().join("\n");
    let path = head.split([' ', '?']).nth(1).unwrap_or_default().trim_start_matches('/').to_owned();
    let from = head.lines().find_map(|line| line.strip_prefix("range: bytes=")?.trim_end_matches('-').parse().ok());
    let Some((file, fault)) = state.upgrade().map(|state| {
        let mut state = state.lock().unwrap();
        state.requests.push(Request { path: path.clone(), from, head });
        let file = state.files.get(&path).cloned();
        let fault = file.as_ref().and_then(|_| state.faults.get_mut(&path)?.pop_front());
        (file, fault)
    }) else {
        return Ok(());
    };
    let await_leaving = |mut stream: &TcpStream| io::copy(&mut stream, &mut io::sink()).map(drop);
    let empty = |mut stream: &TcpStream, status: u16, header: &str| {
        write!(stream, "HTTP/1.1 {status} X\r\n{header}Content-Length: 0\r\nConnection: close\r\n\r\n")
    };
    let file = match (&fault, file) {
        (Some(Fault::HangUp), _) => return Ok(()),
        (Some(Fault::Silence), _) => return await_leaving(stream),
        (Some(Fault::Status(status)), _) => return empty(stream, *status, ""),
        (Some(Fault::Redirect(to)), _) => return empty(stream, 302, &format!("Location: {to}\r\n")),
        (_, None) => return empty(stream, 404, ""),
        (Some(Fault::HalfUploaded(count)), Some(file)) => Arc::new(file[..*count].into()),
        (_, Some(file)) => file,
    };
    let from = match fault {
        Some(Fault::IgnoreRange | Fault::CutUnframed(_)) => None,
        Some(Fault::WrongRange) => Some(from.unwrap_or(0) + 1),
        _ => from,
    };
    let size = file.len();
    let body = file.get(from.unwrap_or(0)..).unwrap_or_default();
    let mut head = match from {
        Some(from) if from >= size => return empty(stream, 416, ""),
        Some(from) => format!("HTTP/1.1 206 X\r\nContent-Range: bytes {from}-{}/{size}\r\n", size - 1),
        None => "HTTP/1.1 200 OK\r\n".into(),
    };
    match fault {
        Some(Fault::CutUnframed(_)) => {}
        Some(Fault::Claim(length)) => head += &format!("Content-Length: {length}\r\n"),
        _ => head += &format!("Content-Length: {}\r\n", body.len()),
    }
    write!(stream, "{head}Connection: close\r\n\r\n")?;
    let first = |count: usize| &body[..count.min(body.len())];
    match fault {
        Some(Fault::Cut(count) | Fault::CutUnframed(count)) => stream.write_all(first(count)),
        Some(Fault::CutGarbled(count)) => stream.write_all(&vec![0; count]),
        Some(Fault::Stall(count)) => stream.write_all(first(count)).and_then(|()| await_leaving(stream)),
        _ => stream.write_all(body),
    }
}
