//! Checks each server's readiness, and whether its host is reachable at all.
//!
//! A server that dies silently is detected after at most `INTERVAL`, `OVERDUE` and one host check: 1.9 s.

use std::{
    io,
    rc::Rc,
    time::{Duration, Instant},
};

use evenkeel_plan::network::balancing::Health;
use tokio::time::{sleep, timeout};

use crate::{
    clock, dial,
    pool::{Pool, Server},
    probe::{Clients, Prober},
};

const INTERVAL: Duration = Duration::from_millis(500);
/// Added to the interval for a ready server that has no clients here.
const IDLE: Duration = Duration::from_millis(1500);
/// The host is only checked once a probe is this late, because servers log connections that stay silent.
const OVERDUE: Duration = Duration::from_millis(400);
const SLOW: Duration = Duration::from_secs(1);
const TIMEOUT: Duration = Duration::from_secs(5);

pub async fn keep_checking(pool: Rc<Pool>, server: Rc<Server>) {
    let prober = Prober::new(pool.kind, server.address);
    while !pool.retire(&server) {
        let began = Instant::now();
        let health = match pool.clients() {
            Some(clients) => check(&pool, &server, &prober, &clients, began).await,
            None if server.has_clients() => dial::check_host(server.address).await.unwrap_or(Health::Unchecked),
            None => Health::Unchecked,
        };
        pool.observe(&server, health, began);
        sleep(INTERVAL).await;
        if server.is_ready() && !server.has_clients() {
            let _ = timeout(IDLE, server.got_client.notified()).await;
        }
    }
}

async fn check(pool: &Pool, server: &Server, prober: &Prober, clients: &Clients, began: Instant) -> Health {
    let probe = || prober.probe(clients);
    let answer = async {
        match probe().await {
            // The kept connection may have been closed just as it was used.
            Err(_) if server.is_ready() => probe().await,
            answer => answer,
        }
    };
    let gone = async {
        clock::wait(OVERDUE).await;
        loop {
            if let Some(health) = dial::check_host(server.address).await {
                return health;
            }
            clock::wait(SLOW).await;
        }
    };
    let overdue = async {
        clock::wait(SLOW).await;
        if server.is_ready() {
            pool.observe(server, Health::Slow, began);
        }
        clock::wait(TIMEOUT - SLOW).await;
    };
    tokio::select! {
        biased;
        answer = answer => answer.unwrap_or_else(|error| explain(&error)),
        health = gone => health,
        () = overdue => Health::Unready(format!("it gave no answer within {} s", TIMEOUT.as_secs())),
    }
}

fn explain(error: &anyhow::Error) -> Health {
    let cause = error.root_cause();
    cause
        .downcast_ref::<io::Error>()
        .and_then(dial::health_from_error)
        .unwrap_or_else(|| Health::Unready(cause.to_string()))
}
