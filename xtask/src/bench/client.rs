//! A client of the API on a worker, behind its balancer.

use std::{
    io::{self, Write},
    net::{SocketAddr, TcpStream},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use evenkeel_lab::{Host, Running};

use super::{eventually, kubeadm::KIT};

const BALANCER: &str = "https://127.0.0.1:6444";
const KUBECONFIG: &str = "/root/balancer.kubeconfig";
/// Between one client's requests.
pub const INTERVAL: Duration = Duration::from_millis(100);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(4);
const CREATE: &str = "POST /api/v1/namespaces/default/configmaps";
const CONFIG_MAP: &str = r#"{"metadata": {"generateName": "bench-"}}"#;

/// `kubectl proxy`, which sends every request over one HTTP/2 connection, as Kubernetes' own components do.
pub struct Client {
    address: SocketAddr,
    _process: Running,
}

impl Client {
    /// The balancer chooses the server, so clients are started until one has landed on each.
    pub fn one_for_each(controllers: &[Host], worker: &Host) -> Result<Vec<Self>> {
        worker.write(KUBECONFIG, controllers[0].run(["evenkeel", "kubeconfig", "--server", BALANCER])?.success()?)?;
        let landed_on = |controller: &Host| {
            let client = Self::start(worker)?;
            let server = worker.on_network(|| client.ask("GET /api", ""))??;
            ensure!(server.contains(&format!("\"{}:", controller.address())), "it landed elsewhere: {server}");
            worker.on_network(|| client.write())??;
            Ok(client)
        };
        controllers.iter().map(|host| eventually(&format!("a client of {}", host.name()), || landed_on(host))).collect()
    }

    fn start(worker: &Host) -> Result<Self> {
        let process = worker.spawn([&format!("{KIT}/bin/kubectl"), "--kubeconfig", KUBECONFIG, "proxy", "--port=0"])?;
        let address = eventually("kubectl proxy", || {
            let printed = process.stdout();
            let address = printed.strip_suffix('\n').and_then(|line| line.rsplit(' ').next()?.parse().ok());
            address.with_context(|| process.stderr())
        })?;
        Ok(Self { address, _process: process })
    }

    /// Only from the worker's network.
    pub fn write(&self) -> Result<()> {
        self.ask(CREATE, CONFIG_MAP).map(drop)
    }

    fn ask(&self, request: &str, body: &str) -> Result<String> {
        let mut stream = TcpStream::connect(self.address)?;
        stream.set_read_timeout(Some(REQUEST_TIMEOUT))?;
        let headers = format!("host: localhost\r\ncontent-type: application/json\r\ncontent-length: {}", body.len());
        stream.write_all(format!("{request} HTTP/1.0\r\n{headers}\r\n\r\n{body}").as_bytes())?;
        let answer = io::read_to_string(stream)?;
        ensure!(answer.starts_with("HTTP/1.0 20"), "the answer is: {answer}");
        Ok(answer)
    }
}
