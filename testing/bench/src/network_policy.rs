//! What 1,000 NetworkPolicies and 10,000 pods cost, between two real pods on a worker and a controller.

use std::{
    net::{SocketAddr, TcpListener, TcpStream, UdpSocket},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use evenkeel_lab::Host;
use evenkeel_testkit::usage::{self, Usage};

use crate::{
    Setup, TIMEOUT, cluster, eventually,
    policy_load::Api,
    report::{Limit, Row, highest, median},
    throughput::{End, gigabits},
};

/// iperf3's, and that of our own sockets.
const PORTS: [u16; 2] = [5201, 5202];
const LABEL_CHANGES: usize = 20;
const CONNECTIONS: u32 = 10_000;
/// Of throughput and of new connections, on each side of each run.
const SAMPLES: usize = 3;

pub fn measure(setup: &Setup) -> Result<Vec<Row>> {
    let lab = setup.fresh_lab(2)?;
    let (controller, worker) = (lab.host(1)?, lab.host(2)?);
    cluster::form(&controller, &[], Some(&worker))?;
    let pods = [End::pod(&controller, &worker)?, End::pod(&controller, &controller)?];
    let sockets = Sockets::open(&pods)?;
    let api = Api::of(&controller)?;
    let client = worker.name();
    let memory = || anyhow::Ok([agent(&controller)?.pss_mib, agent(&worker)?.pss_mib]);
    let memory_before = memory()?;

    // Returns the seconds that each change took, and the milliseconds of CPU that one cost the worker's agent.
    let change_labels = || {
        let cpu_before = agent(&worker)?.cpu;
        let mut seconds = Vec::new();
        for is_allowed in [false, true].into_iter().cycle().take(LABEL_CHANGES) {
            let began = Instant::now();
            api.set_role(&client, if is_allowed { "client" } else { "other" })?;
            sockets.await_path(is_allowed)?;
            seconds.push(began.elapsed().as_secs_f64());
        }
        let cpu = agent(&worker)?.cpu.saturating_sub(cpu_before);
        anyhow::Ok((seconds, cpu.as_secs_f64() * 1e3 / LABEL_CHANGES as f64))
    };
    // The feed keeps the order of changes, so all earlier policies are in force once this one is.
    let enforce = || {
        api.set_role(&client, "other")?;
        api.create_measured_policy(PORTS)?;
        sockets.await_path(false)?;
        api.set_role(&client, "client")?;
        sockets.await_path(true)
    };
    let stop_enforcing = || {
        api.delete_policies()?;
        [&controller, &worker].into_iter().try_for_each(await_no_tables)
    };

    eprintln!("network policy: one policy and two pods");
    enforce()?;
    let (_, cpu_when_small) = change_labels()?;
    stop_enforcing()?;
    eprintln!("network policy: creating 10,000 pods");
    api.create_pods()?;

    let [mut without, mut with] = [Rates::default(), Rates::default()];
    let (mut seconds, mut cpu, mut growth) = (Vec::new(), Vec::new(), [Vec::new(), Vec::new()]);
    for run in 1..=setup.runs_or(3) {
        eprintln!("network policy, run {run}");
        api.create_other_policies()?;
        enforce()?;
        let changes = change_labels()?;
        seconds.extend(changes.0);
        cpu.push(changes.1);
        with.sample(&pods, &sockets)?;
        for (index, now) in memory()?.into_iter().enumerate() {
            growth[index].push(now - memory_before[index]);
        }
        stop_enforcing()?;
        without.sample(&pods, &sockets)?;
    }
    let against = |with: &[f64], without: &[f64]| {
        Row::goal("  against no policy", median(with) / median(without), "", Limit::AtLeast(0.9))
    };
    Ok(vec![
        Row::median("a label change is in force after", &seconds, " s"),
        Row::goal("  at worst", highest(&seconds), " s", Limit::AtMost(1.0)),
        Row::median("CPU for it, of the worker's agent and its nft", &cpu, " ms"),
        Row::median("  with one policy and two pods", &[cpu_when_small], " ms"),
        Row::median("throughput with no policy", &without.gigabits, " Gbit/s"),
        Row::median("throughput with policies", &with.gigabits, " Gbit/s"),
        against(&with.gigabits, &without.gigabits),
        Row::median("new connections with no policy", &without.connections, "/s"),
        Row::median("new connections with policies", &with.connections, "/s"),
        against(&with.connections, &without.connections),
        Row::worst("more memory for the controller's agent", &growth[0], " MiB").held_to(Limit::AtMost(40.0)),
        Row::worst("more memory for the worker's agent", &growth[1], " MiB").held_to(Limit::AtMost(40.0)),
    ])
}

#[derive(Default)]
struct Rates {
    gigabits: Vec<f64>,
    connections: Vec<f64>,
}

impl Rates {
    fn sample(&mut self, pods: &[End; 2], sockets: &Sockets) -> Result<()> {
        for _ in 0..SAMPLES {
            self.gigabits.push(gigabits(pods)?);
            self.connections.push(pods[0].on_network(|| sockets.connections_per_second())??);
        }
        Ok(())
    }
}

struct Sockets {
    server: SocketAddr,
    listener: TcpListener,
    receiver: UdpSocket,
    sender: UdpSocket,
}

impl Sockets {
    fn open([client, server_pod]: &[End; 2]) -> Result<Self> {
        let server = SocketAddr::new(server_pod.address.parse()?, PORTS[1]);
        let listener = server_pod.on_network(|| TcpListener::bind(server))??;
        let receiver = server_pod.on_network(|| UdpSocket::bind(server))??;
        receiver.set_read_timeout(Some(Duration::from_millis(10)))?;
        let sender = client.on_network(|| UdpSocket::bind((client.address.as_str(), 0)))??;
        Ok(Self { server, listener, receiver, sender })
    }

    /// Waits until the client's packets arrive, or no longer do.
    fn await_path(&self, is_open: bool) -> Result<()> {
        let began = Instant::now();
        loop {
            self.sender.send_to(&[0], self.server)?;
            if self.receiver.recv(&mut [0]).is_ok() == is_open {
                return Ok(());
            }
            ensure!(began.elapsed() < TIMEOUT, "the path was never {}", if is_open { "opened" } else { "closed" });
            std::thread::sleep(Duration::from_millis(5));
        }
    }

    /// Call it in the client's namespace.
    fn connections_per_second(&self) -> Result<f64> {
        let began = Instant::now();
        for _ in 0..CONNECTIONS {
            let stream = TcpStream::connect_timeout(&self.server, Duration::from_secs(10))?;
            // It ends with a reset, or the ports would run out.
            rustix::net::sockopt::set_socket_linger(&stream, Some(Duration::ZERO))?;
            let accepted = self.listener.accept()?;
            drop(stream);
            drop(accepted);
        }
        Ok(f64::from(CONNECTIONS) / began.elapsed().as_secs_f64())
    }
}

fn agent(host: &Host) -> Result<Usage> {
    let status: serde_json::Value = serde_json::from_str(&host.sh("evenkeel status --local -o json")?.stdout)?;
    let pid = u32::try_from(status["agent"]["pid"].as_u64().context("`status` names no agent")?)?;
    Ok(usage::processes(host)?.get(&pid).context("the agent is gone")?.usage)
}

fn await_no_tables(host: &Host) -> Result<()> {
    eventually("the policies' tables to go", || {
        ensure!(!host.sh("nft list tables")?.success()?.contains("evenkeel-policy"), "they are still there");
        Ok(())
    })
}
