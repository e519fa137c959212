//! A balancer on a thread of its own, with its files, and clients for it.

use std::{
    fs,
    io::{self, ErrorKind, Read, Write},
    net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream},
    path::PathBuf,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use evenkeel_api::balancer::{Backends, FORMAT, Pool};
use evenkeel_balancer::{Balancer, Ports};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};
use rustix::net::{AddressFamily, SocketType};
use rustls::{RootCertStore, ServerConfig, pki_types::PrivateKeyDer, server::WebPkiClientVerifier};
use tempfile::TempDir;

use crate::server::Server;

const TIMEOUT: Duration = Duration::from_secs(60);

pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let began = Instant::now();
    while !holds() {
        assert!(began.elapsed() < TIMEOUT, "it never happened that {what}");
        thread::sleep(Duration::from_millis(50));
    }
}

/// Waits until the balancer has checked the server so many more times. Checks are at least half a second apart.
pub fn await_checks(server: &Server, count: usize) {
    let before = server.state().checks.len();
    eventually("the server was checked", || server.state().checks.len() >= before + count);
}

/// A port that is ours, and refuses connections until it is opened.
pub struct ClosedPort(TcpListener);

impl ClosedPort {
    pub fn new() -> Self {
        let socket = rustix::net::socket(AddressFamily::INET, SocketType::STREAM, None).unwrap();
        rustix::net::bind(&socket, &SocketAddr::from((Ipv4Addr::LOCALHOST, 0))).unwrap();
        Self(socket.into())
    }

    pub fn address(&self) -> SocketAddr {
        self.0.local_addr().unwrap()
    }
}

/// A CA, and one certificate that serves both ends.
pub struct Keys {
    pub files: [(&'static str, String); 3],
    tls: Arc<ServerConfig>,
}

impl Keys {
    pub fn new() -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let ca = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
        let key = KeyPair::generate().unwrap();
        let certificate = CertificateParams::new(["127.0.0.1".into()]).unwrap().signed_by(&key, &ca).unwrap();
        let mut roots = RootCertStore::empty();
        roots.add(ca.der().clone()).unwrap();
        #[allow(deprecated, reason = "the binary's own choice")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let clients = WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone()).build().unwrap();
        let tls = ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions().unwrap();
        let der = PrivateKeyDer::try_from(key.serialize_der()).unwrap();
        let mut tls =
            tls.with_client_cert_verifier(clients).with_single_cert(vec![certificate.der().clone()], der).unwrap();
        tls.alpn_protocols = vec![b"h2".to_vec()];
        Self {
            files: [("ca", ca.pem()), ("certificate", certificate.pem()), ("key", key.serialize_pem())],
            tls: tls.into(),
        }
    }

    pub fn server(&self, name: char) -> Server {
        self.server_at(name, ClosedPort::new())
    }

    pub fn server_at(&self, name: char, port: ClosedPort) -> Server {
        rustix::net::listen(&port.0, 128).unwrap();
        Server::start(name, port.0, self.tls.clone())
    }
}

pub struct Fixture {
    pub ports: Ports,
    directory: TempDir,
}

impl Fixture {
    /// A balancer that has no file at all yet.
    pub fn bare() -> Self {
        let balancer = Balancer::listen(Ports { api: 0, etcd: Some(0), events: Some(0), health: 0 }).unwrap();
        let fixture = Self { ports: balancer.ports().unwrap(), directory: TempDir::new().unwrap() };
        let file = fixture.path("backends");
        thread::spawn(move || balancer.run(&file));
        fixture
    }

    /// A balancer for two ready API servers, of which 'a' is local and 'b' is not.
    pub fn with_two() -> (Self, Server, Server) {
        let fixture = Self::bare();
        let keys = Keys::new();
        let a = keys.server('a');
        let b = keys.server('b');
        fixture.install(&keys);
        fixture.list(&[a.address, b.address], Some(a.address));
        eventually("both were checked", || [&a, &b].iter().all(|server| !server.state().checks.is_empty()));
        (fixture, a, b)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    pub fn install(&self, keys: &Keys) {
        for (name, pem) in &keys.files {
            fs::write(self.path(name), pem).unwrap();
        }
    }

    pub fn pool(&self, servers: &[SocketAddr], local: Option<SocketAddr>) -> Pool {
        let [ca, certificate, key] = ["ca", "certificate", "key"].map(|name| self.path(name));
        Pool { servers: servers.into(), local, ca, certificate, key }
    }

    pub fn write(&self, api: Pool, etcd: Option<Pool>) {
        self.write_all(&Backends { format: FORMAT, api, etcd, events: None });
    }

    pub fn write_all(&self, backends: &Backends) {
        fs::write(self.path("backends"), serde_json::to_vec(backends).unwrap()).unwrap();
    }

    pub fn list(&self, servers: &[SocketAddr], local: Option<SocketAddr>) {
        self.write(self.pool(servers, local), None);
    }

    pub fn connect(&self) -> io::Result<Client> {
        Client::connect(self.ports.api)
    }

    /// Connects until the connection leads to the server of that name.
    pub fn reach(&self, name: char) -> Client {
        Client::reach(self.ports.api, name)
    }
}

pub fn dial(port: u16) -> io::Result<TcpStream> {
    let stream = TcpStream::connect((Ipv4Addr::LOCALHOST, port))?;
    stream.set_read_timeout(Some(TIMEOUT))?;
    Ok(stream)
}

#[derive(Debug)]
pub struct Client {
    pub stream: TcpStream,
    pub server: char,
}

impl Client {
    fn connect(port: u16) -> io::Result<Self> {
        let mut stream = dial(port)?;
        let mut greeting = [0; 2];
        stream.write_all(b"?")?;
        stream.read_exact(&mut greeting)?;
        Ok(Self { stream, server: greeting[0].into() })
    }

    pub fn reach(port: u16, name: char) -> Self {
        let mut client = None;
        eventually(&format!("a connection led to {name}"), || {
            client = Self::connect(port).ok().filter(|client| client.server == name);
            client.is_some()
        });
        client.unwrap()
    }

    pub fn assert_works(&mut self) {
        let mut echo = [0; 4];
        self.stream.write_all(b"ping").unwrap();
        self.stream.read_exact(&mut echo).unwrap();
        assert_eq!(&echo, b"ping");
    }

    /// Waits as a watch does, without sending anything.
    pub fn assert_gets_cut(&mut self) {
        assert_eq!(self.stream.read(&mut [0]).map_err(|error| error.kind()), Err(ErrorKind::ConnectionReset));
    }
}
