//! Writes to the API from a worker, through its balancer, to show how long the API is away.

use std::{
    io::{self, Write},
    net::{SocketAddr, TcpStream},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use evenkeel_lab::{Host, Running};

use crate::wait::retry;

const BALANCER: &str = "https://127.0.0.1:6444";
const KUBECONFIG: &str = "/root/balancer.kubeconfig";
const REQUEST_TIMEOUT: Duration = Duration::from_secs(4);
const CREATE: &str = "POST /api/v1/namespaces/default/configmaps";
const CONFIG_MAP: &str = r#"{"metadata": {"generateName": "bench-"}}"#;

/// `kubectl proxy`, which sends every request over one HTTP/2 connection, as Kubernetes' own components do.
pub struct ApiWriter {
    address: SocketAddr,
    _process: Running,
}

impl ApiWriter {
    /// The balancer chooses the server, so clients are started until one has landed on each.
    /// `kubectl` is a path on the worker.
    pub fn one_for_each(controllers: &[Host], worker: &Host, kubectl: &str, timeout: Duration) -> Result<Vec<Self>> {
        worker.write(KUBECONFIG, controllers[0].run(["evenkeel", "kubeconfig", "--server", BALANCER])?.success()?)?;
        let landed_on = |controller: &Host| {
            let client = Self::start(worker, kubectl, timeout)?;
            let server = worker.on_network(|| client.request("GET /api", ""))??;
            let wanted = SocketAddr::new(controller.address(), 6443).to_string();
            ensure!(server.contains(&format!("\"{wanted}\"")), "it landed elsewhere: {server}");
            worker.on_network(|| client.write())??;
            Ok(client)
        };
        controllers
            .iter()
            .map(|host| retry(&format!("a client of {}", host.name()), timeout, || landed_on(host)))
            .collect()
    }

    fn start(worker: &Host, kubectl: &str, timeout: Duration) -> Result<Self> {
        let process = worker.spawn([kubectl, "--kubeconfig", KUBECONFIG, "proxy", "--port=0"])?;
        let address = retry("kubectl proxy", timeout, || {
            let printed = process.stdout();
            let address = printed.strip_suffix('\n').and_then(|line| line.rsplit(' ').next()?.parse().ok());
            address.with_context(|| process.stderr())
        })?;
        Ok(Self { address, _process: process })
    }

    /// Creates a ConfigMap. The calling thread must be in the worker's network.
    pub fn write(&self) -> Result<()> {
        self.request(CREATE, CONFIG_MAP).map(drop)
    }

    fn request(&self, request: &str, body: &str) -> Result<String> {
        let mut stream = TcpStream::connect(self.address)?;
        stream.set_read_timeout(Some(REQUEST_TIMEOUT))?;
        let headers = format!("host: localhost\r\ncontent-type: application/json\r\ncontent-length: {}", body.len());
        stream.write_all(format!("{request} HTTP/1.0\r\n{headers}\r\n\r\n{body}").as_bytes())?;
        let answer = io::read_to_string(stream)?;
        ensure!(answer.starts_with("HTTP/1.0 20"), "the answer is: {answer}");
        Ok(answer)
    }
}
