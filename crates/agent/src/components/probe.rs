//! Asks a component itself whether it is healthy.

use std::{error::Error, net::SocketAddr, time::Duration};

use evenkeel_config::EtcdCluster;
use evenkeel_host::sockets;
use evenkeel_plan::components::{probing, render::Probe, supervise::Health};
use tokio::time::timeout;

use crate::clients::{
    Clients,
    cri::{VersionRequest, runtime_service_client::RuntimeServiceClient},
    root_cause,
};

const TIMEOUT: Duration = Duration::from_secs(5);

pub async fn ask(clients: &Clients, probe: Probe) -> Health {
    let asked = async {
        match probe {
            Probe::Etcd(cluster, address) => etcd(clients, cluster, address).await,
            Probe::Cri => RuntimeServiceClient::new(clients.cri.clone())
                .version(VersionRequest {})
                .await
                .map_or_else(refusal, |_| Health::Healthy),
            Probe::Http(address, path) => http(clients, format!("http://{address}{path}")).await,
            Probe::Https(address, path) => http(clients, format!("https://{address}{path}")).await,
        }
    };
    timeout(TIMEOUT, asked)
        .await
        .unwrap_or_else(|_| Health::Silent(format!("it gave no answer within {} s", TIMEOUT.as_secs())))
}

/// As [`ask`], but a good answer counts only if it comes from the process `pid`.
pub async fn ask_process(clients: &Clients, probe: Probe, pid: u32) -> Health {
    match (ask(clients, probe).await, probe.address()) {
        (Health::Healthy, Some(address)) if !sockets::is_listener(pid, address).unwrap_or(false) => {
            Health::Silent(format!("another process answers at {address}"))
        }
        (health, _) => health,
    }
}

async fn etcd(clients: &Clients, cluster: EtcdCluster, address: SocketAddr) -> Health {
    let member = match clients.member_of(cluster, address) {
        Ok(member) => member,
        Err(error) => return Health::Silent(format!("it cannot be asked: {error:#}")),
    };
    match member.status().await {
        Ok(status) => probing::of_etcd(status.leader != 0, &status.errors),
        Err(status) => refusal(status),
    }
}

/// A status with a cause was made on our side, by a connection that failed.
fn refusal(status: tonic::Status) -> Health {
    if status.source().is_some() { silence(&status) } else { Health::Unhealthy(status.message().into()) }
}

fn silence(error: &(dyn Error + 'static)) -> Health {
    Health::Silent(format!("it does not answer: {}", root_cause(error)))
}

async fn http(clients: &Clients, url: String) -> Health {
    let response = match clients.http.get(url).send().await {
        Ok(response) => response,
        Err(error) => return silence(&error),
    };
    let status = response.status();
    let body = response.text().await.unwrap_or_default();
    if status.is_success() { Health::Healthy } else { probing::of_failed_check(&status.to_string(), &body) }
}
