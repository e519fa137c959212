//! Asks each server whether it is ready, and its host whether it is there at all.
//!
//! A server that dies silently is found gone after at most `INTERVAL`, `OVERDUE` and one knock: 1.9 s.

use std::{
    error::Error,
    fmt, io,
    net::SocketAddr,
    rc::Rc,
    time::{Duration, Instant},
};

use evenkeel_plan::balancing::Health;
use reqwest::{Client, RequestBuilder, StatusCode};
use tokio::time::{sleep, timeout};

use crate::{
    clock, dial,
    pool::{Pool, Server},
};

const INTERVAL: Duration = Duration::from_millis(500);
/// Added to the interval for a ready server that has no clients here.
const IDLE: Duration = Duration::from_millis(1500);
/// Only an answer that is this late leads to a knock, because servers log connections that stay silent.
const OVERDUE: Duration = Duration::from_millis(400);
const SLOW: Duration = Duration::from_secs(1);
const PATIENCE: Duration = Duration::from_secs(5);
/// A linearizable read, which needs a quorum and works when etcd is out of space.
const ETCD_READ: &str = r#"{"key": "AA==", "count_only": true}"#;

#[derive(Clone, Copy)]
pub enum Kind {
    Api,
    Etcd,
}

impl fmt::Display for Kind {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(match self {
            Self::Api => "API server",
            Self::Etcd => "etcd member",
        })
    }
}

pub async fn keep_checking(pool: Rc<Pool>, server: Rc<Server>) {
    while !pool.retire(&server) {
        let began = Instant::now();
        let health = match pool.client() {
            Some(client) => check(&pool, &server, &client, began).await,
            None if server.has_clients() => dial::knock(server.address).await.map_or(Health::Unchecked, Health::Gone),
            None => Health::Unchecked,
        };
        pool.observe(&server, health, began);
        sleep(INTERVAL).await;
        if server.is_ready() && !server.has_clients() {
            let _ = timeout(IDLE, server.got_client.notified()).await;
        }
    }
}

async fn check(pool: &Pool, server: &Server, client: &Client, began: Instant) -> Health {
    let ask = || ask(client, pool.kind, server.address);
    let answer = async {
        match ask().await {
            // The kept connection may have been closed just as it was used.
            Err(_) if server.is_ready() => ask().await,
            answer => answer,
        }
    };
    let gone = async {
        clock::wait(OVERDUE).await;
        loop {
            if let Some(why) = dial::knock(server.address).await {
                return why;
            }
            clock::wait(SLOW).await;
        }
    };
    let overdue = async {
        clock::wait(SLOW).await;
        if server.is_ready() {
            pool.observe(server, Health::Slow, began);
        }
        clock::wait(PATIENCE - SLOW).await;
    };
    tokio::select! {
        biased;
        answer = answer => answer.unwrap_or_else(|error| explain(&error)),
        why = gone => Health::Gone(why),
        () = overdue => Health::Unready(format!("it gave no answer within {} s", PATIENCE.as_secs())),
    }
}

async fn ask(client: &Client, kind: Kind, address: SocketAddr) -> reqwest::Result<Health> {
    let url = |path| format!("https://{address}{path}");
    let status = match kind {
        Kind::Api => send(client.get(url("/readyz"))).await?,
        // In etcd 3.4 each /health is a proposal, which every member writes to its disk. So that is only for a member
        // whose HTTP gateway is turned off.
        Kind::Etcd => match send(client.post(url("/v3/kv/range")).body(ETCD_READ)).await? {
            StatusCode::NOT_FOUND => send(client.get(url("/health?exclude=NOSPACE"))).await?,
            status => status,
        },
    };
    Ok(if status.is_success() { Health::Ready } else { Health::Unready(format!("its check says {status}")) })
}

async fn send(request: RequestBuilder) -> reqwest::Result<StatusCode> {
    let mut response = request.send().await?;
    // Only a connection that was read to the end is kept.
    while response.chunk().await?.is_some() {}
    Ok(response.status())
}

fn explain(error: &reqwest::Error) -> Health {
    let outermost: &(dyn Error + 'static) = error;
    let cause = std::iter::successors(Some(outermost), |&error| error.source()).last().unwrap_or(outermost);
    if error.is_connect() && cause.downcast_ref::<io::Error>().is_some_and(dial::means_gone) {
        Health::Gone(cause.to_string())
    } else {
        Health::Unready(cause.to_string())
    }
}
