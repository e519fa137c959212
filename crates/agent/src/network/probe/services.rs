//! Tests the Services of the API and of cluster DNS.

use std::{
    io,
    net::{IpAddr, SocketAddr},
};

use evenkeel_config::IpFamily;
use evenkeel_plan::{
    components::{render::Probe, supervise::Health},
    network::{
        dns::question,
        probe::{
            DNS_PORT,
            faults::{self, Answer, DnsAnswers, DnsTarget, ProbeFault},
        },
    },
};
use tokio::{
    join,
    time::{Instant, timeout},
};

use super::flows::{ANSWERS_WITHIN, Origin, best_answer, connects};
use crate::{
    clients::SharedClients,
    components::probe,
    network::dns_relay::{read_message, write_message},
};

const HOST: Origin = Origin::Host(None);

/// `failing_since` is kept from round to round.
pub async fn api_fault(
    pod: Origin<'_>,
    address: IpAddr,
    clients: &SharedClients,
    failing_since: &mut Option<Instant>,
) -> Option<ProbeFault> {
    let service = (address, 443).into();
    let (from_pod, from_host) = join!(connects(pod, service), connects(HOST, service));
    // An API server that is away is no fault of the pod network, and has its own conditions.
    if (from_pod.is_right() && from_host.is_right()) || !api_is_ready(clients).await {
        *failing_since = None;
        return None;
    }
    faults::of_service(address, &from_pod, &from_host, failing_since.get_or_insert_with(Instant::now).elapsed())
}

async fn api_is_ready(clients: &SharedClients) -> bool {
    let Ok(clients) = clients.get() else { return false };
    let readiness = timeout(ANSWERS_WITHIN, probe::ask(&clients, Probe::Https(clients.access.api, "/readyz"))).await;
    readiness == Ok(Health::Healthy)
}

pub async fn dns_fault(pod: Origin<'_>, target: &DnsTarget) -> Option<ProbeFault> {
    let question = question(&target.name, IpFamily::of(target.address))?;
    let server = (target.server, DNS_PORT).into();
    let from_pod = ask(pod, server, &question, target.address).await;
    if from_pod.are_right() {
        return None;
    }
    let (from_host, connection) = join!(ask(HOST, server, &question, target.address), connects(pod, server));
    Some(faults::of_dns(target, &from_pod, &from_host, connection.is_right()))
}

async fn ask(origin: Origin<'_>, server: SocketAddr, question: &[u8], wanted: IpAddr) -> DnsAnswers {
    let judge = |reply: Vec<u8>| Answer::of_dns(&reply, question, wanted);
    let (udp, tcp) = join!(
        best_answer(|| async move { origin.exchange(server, question).await.map(judge) }),
        best_answer(|| async move { ask_over_tcp(origin, server, question).await.map(judge) }),
    );
    DnsAnswers { udp, tcp }
}

async fn ask_over_tcp(origin: Origin<'_>, server: SocketAddr, question: &[u8]) -> io::Result<Vec<u8>> {
    let mut stream = origin.connect(server).await?;
    write_message(&mut stream, question).await?;
    read_message(&mut stream).await
}
