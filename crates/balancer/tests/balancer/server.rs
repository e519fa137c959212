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

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Mood {
    #[default]
    Ready,
    Unready,
    /// Ready, but it has no route that takes a POST.
    WithoutGateway,
    /// Takes connections and answers no check.
    Frozen,
    /// Like a host without power: it answers no check, takes no connection and resets none.
    Silent,
}

#[derive(Default)]
pub struct State {
    pub mood: Mood,
    /// The request line of each check.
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
                let (server, tls) = (accepting.clone(), tls.clone());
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
            let length = head.filter_map(|line| line.strip_prefix("content-length: ")?.parse::<usize>().ok()).sum();
            stream.read_exact(&mut vec![0; length])?;
            let is_post = request.starts_with("POST");
            let mood = self.state().mood;
            self.state().checks.push(request);
            let status = match mood {
                Mood::WithoutGateway if is_post => "404 Not Found",
                Mood::Ready | Mood::WithoutGateway => "200 OK",
                Mood::Unready => "503 Service Unavailable",
                Mood::Frozen | Mood::Silent => continue,
            };
            stream.get_mut().write_all(format!("HTTP/1.1 {status}\r\ncontent-length: 2\r\n\r\nok").as_bytes())?;
        }
    }
}
