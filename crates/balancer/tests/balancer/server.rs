//! A server on loopback that answers checks over TLS, and echoes every other connection.

use std::{
    io::{self, BufRead, BufReader, Read, Write},
    net::{SocketAddr, TcpListener, TcpStream},
    sync::{Arc, Mutex, MutexGuard},
    thread,
    time::Duration,
};

use rustls::{ServerConfig, ServerConnection, StreamOwned};

use crate::fixture::eventually;

const TLS_HANDSHAKE: u8 = 22;
const DATA: u8 = 0;
const HEADERS: u8 = 1;
const SETTINGS: u8 = 4;
const END_STREAM: u8 = 1;
const END_HEADERS: u8 = 4;

type Tls = BufReader<StreamOwned<ServerConnection, TcpStream>>;

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Mood {
    #[default]
    Ready,
    Unready,
    /// Takes connections and answers no check.
    Frozen,
    /// Like a host without power: it answers no check, takes no connection and resets none.
    Silent,
}

#[derive(Default)]
pub struct State {
    pub mood: Mood,
    /// The request line of each HTTP check, and "gRPC" for each other.
    pub checks: Vec<String>,
    pub handshakes: usize,
    has_stopped_accepting: bool,
    backlog: Vec<TcpStream>,
}

#[derive(Clone)]
pub struct Server {
    pub address: SocketAddr,
    name: u8,
    listener: Arc<TcpListener>,
    state: Arc<Mutex<State>>,
}

impl Server {
    pub fn start(name: char, listener: TcpListener, tls: Arc<ServerConfig>) -> Self {
        let address = listener.local_addr().unwrap();
        let server = Self { address, name: name as u8, listener: Arc::new(listener), state: Arc::default() };
        let accepting = server.clone();
        thread::spawn(move || {
            while let Ok((stream, _)) = accepting.listener.accept() {
                if accepting.state().mood == Mood::Silent {
                    accepting.state().has_stopped_accepting = true;
                    return;
                }
                let server = accepting.clone();
                let tls = tls.clone();
                thread::spawn(move || server.serve(stream, tls));
            }
        });
        server
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub fn turn(&self, mood: Mood) {
        self.state().mood = mood;
        if mood == Mood::Silent {
            let _waker = TcpStream::connect(self.address).unwrap();
            eventually("the server stopped accepting", || self.state().has_stopped_accepting);
            // The kernel drops every SYN while the backlog is full.
            rustix::net::listen(&*self.listener, 0).unwrap();
            for _ in 0..4 {
                let filler = TcpStream::connect_timeout(&self.address, Duration::from_millis(100));
                self.state().backlog.extend(filler);
            }
        }
    }

    /// Greets a client with the server's name, echoes it, and says "bye" after its end.
    fn serve(&self, mut stream: TcpStream, tls: Arc<ServerConfig>) -> io::Result<()> {
        let mut first = [0];
        match (stream.peek(&mut first)?, first) {
            (0, _) => Ok(()),
            (_, [TLS_HANDSHAKE]) => self.answer_checks(stream, tls),
            _ => {
                stream.write_all(&[self.name])?;
                io::copy(&mut &stream, &mut &stream)?;
                stream.write_all(b"bye")
            }
        }
    }

    fn answer_checks(&self, stream: TcpStream, tls: Arc<ServerConfig>) -> io::Result<()> {
        self.state().handshakes += 1;
        let mut stream = BufReader::new(StreamOwned::new(ServerConnection::new(tls).unwrap(), stream));
        loop {
            let mut head = stream.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty());
            let Some(request) = head.next() else { return Ok(()) };
            head.for_each(drop);
            if request == "PRI * HTTP/2.0" {
                return self.answer_grpc(stream);
            }
            if let Some(is_ready) = self.verdict(&request) {
                let status = if is_ready { "200 OK" } else { "503 Service Unavailable" };
                stream.get_mut().write_all(format!("HTTP/1.1 {status}\r\ncontent-length: 2\r\n\r\nok").as_bytes())?;
            }
        }
    }

    /// Just enough HTTP/2 to give every call an empty message and a status.
    fn answer_grpc(&self, mut stream: Tls) -> io::Result<()> {
        let frame =
            |kind, flags, id: &[u8], body: &[u8]| [&[0, 0, body.len() as u8, kind, flags][..], id, body].concat();
        stream.read_exact(&mut [0; b"SM\r\n\r\n".len()])?;
        stream.get_mut().write_all(&frame(SETTINGS, 0, &[0; 4], &[]))?;
        loop {
            let mut head = [0; 9];
            stream.read_exact(&mut head)?;
            let [_, high, low, kind, flags, id @ ..] = head;
            stream.read_exact(&mut vec![0; u16::from_be_bytes([high, low]).into()])?;
            if (kind, flags) == (DATA, END_STREAM)
                && let Some(is_ready) = self.verdict("gRPC")
            {
                let status: &[u8] = if is_ready { b"\0\x0bgrpc-status\x010" } else { b"\0\x0bgrpc-status\x0214" };
                let answer = [
                    frame(HEADERS, END_HEADERS, &id, b"\x88"),
                    frame(DATA, 0, &id, &[0; 5]),
                    frame(HEADERS, END_HEADERS | END_STREAM, &id, status),
                ];
                stream.get_mut().write_all(&answer.concat())?;
            }
        }
    }

    /// Counts a check, and says whether the server is ready, if it answers at all.
    fn verdict(&self, check: &str) -> Option<bool> {
        let mut state = self.state();
        state.checks.push(check.into());
        matches!(state.mood, Mood::Ready | Mood::Unready).then_some(state.mood == Mood::Ready)
    }
}
