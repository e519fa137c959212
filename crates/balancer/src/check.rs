//! Asks each server whether it is ready, and its host whether it is there at all.
//!
//! A server that dies silently is found gone after at most `INTERVAL`, `OVERDUE` and one knock: 1.9 s.

use std::{
    io,
    rc::Rc,
    time::{Duration, Instant},
};

use evenkeel_plan::network::balancing::Health;
use tokio::time::{sleep, timeout};

use crate::{
    ask::{Asker, Clients},
    clock, dial,
    pool::{Pool, Server},
};

const INTERVAL: Duration = Duration::from_millis(500);
/// Added to the interval for a ready server that has no clients here.
const IDLE: Duration = Duration::from_millis(1500);
/// Only an answer that is this late leads to a knock, because servers log connections that stay silent.
const OVERDUE: Duration = Duration::from_millis(400);
const SLOW: Duration = Duration::from_secs(1);
const TIMEOUT: Duration = Duration::from_secs(5);

pub async fn keep_checking(pool: Rc<Pool>, server: Rc<Server>) {
    let asker = Asker::new(pool.kind, server.address);
    while !pool.retire(&server) {
        let began = Instant::now();
        let health = match pool.clients() {
            Some(clients) => check(&pool, &server, &asker, &clients, began).await,
            None if server.has_clients() => dial::knock(server.address).await.unwrap_or(Health::Unchecked),
            None => Health::Unchecked,
        };
        pool.observe(&server, health, began);
        sleep(INTERVAL).await;
        if server.is_ready() && !server.has_clients() {
            let _ = timeout(IDLE, server.got_client.notified()).await;
        }
    }
}

async fn check(pool: &Pool, server: &Server, asker: &Asker, clients: &Clients, began: Instant) -> Health {
    let ask = || asker.ask(clients);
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
            if let Some(absence) = dial::knock(server.address).await {
                return absence;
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
        absence = gone => absence,
        () = overdue => Health::Unready(format!("it gave no answer within {} s", TIMEOUT.as_secs())),
    }
}

fn explain(error: &anyhow::Error) -> Health {
    let cause = error.root_cause();
    cause.downcast_ref::<io::Error>().and_then(dial::absence).unwrap_or_else(|| Health::Unready(cause.to_string()))
}
