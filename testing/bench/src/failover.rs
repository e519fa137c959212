//! How long writes through a worker's balancer fail after a controller loses power.

use std::{thread, time::Duration};

use anyhow::Result;
use evenkeel_lab::Host;
use evenkeel_testkit::api_writer::ApiWriter;

use crate::{
    Setup, cluster, eventually,
    report::{Limit, Row, highest},
    start_clock,
};

/// Between one client's requests.
const INTERVAL: Duration = Duration::from_millis(100);
/// Ten seconds of them: long enough to show a relapse.
const REQUESTS: u32 = 100;

pub fn measure(setup: &Setup) -> Result<Vec<Row>> {
    let lab = setup.fresh_lab(4)?;
    let controllers = [lab.host(1)?, lab.host(2)?, lab.host(3)?];
    let worker = lab.host(4)?;
    cluster::form(&controllers[0], &controllers[1..], Some(&worker))?;
    let mut leaders = Vec::new();
    let mut followers = Vec::new();
    for run in 1..=setup.runs_or(2) {
        for (is_leader, worst) in [(true, &mut leaders), (false, &mut followers)] {
            for host in &controllers {
                host.power_on()?;
                eventually("a healthy cluster", || host.run(["evenkeel", "status"])?.success())?;
            }
            let clients = cluster::api_writers(&controllers, &worker)?;
            let victim = cluster::choose(&controllers, is_leader)?;
            let outages = cut_power(victim, &worker, &clients)?;
            let role = if is_leader { "the leader" } else { "a follower" };
            eprintln!("failover, run {run}: {}, {role}: {outages:.2?} s for the clients of n1 to n3", victim.name());
            worst.push(highest(&outages));
        }
    }
    let worst = highest(&leaders).max(highest(&followers));
    Ok(vec![
        Row::worst("API outage when etcd's leader loses power", &leaders, " s"),
        Row::worst("API outage when a follower loses power", &followers, " s"),
        Row::goal("longest API outage", worst, " s", Limit::AtMost(3.0)),
    ])
}

/// Each client's outage, in seconds.
fn cut_power(victim: &Host, worker: &Host, clients: &[ApiWriter]) -> Result<Vec<f64>> {
    let start = start_clock();
    victim.power_off()?;
    // Threads inherit the worker's network.
    worker.on_network(|| {
        thread::scope(|scope| {
            let mut sent: Vec<_> = clients.iter().map(|_| Vec::new()).collect();
            for _ in 0..REQUESTS {
                for (client, sent) in clients.iter().zip(&mut sent) {
                    sent.push(scope.spawn(move || client.write().ok().map(|_| start.elapsed())));
                }
                thread::sleep(INTERVAL);
            }
            let answers = |sent: Vec<thread::ScopedJoinHandle<_>>| -> Vec<_> {
                sent.into_iter().map(|request| request.join().ok().flatten()).collect()
            };
            sent.into_iter().map(|sent| outage(&answers(sent))).collect()
        })
    })
}

/// Takes the moment at which each request succeeded, in the order of their sending. Only a success counts that no
/// failure follows.
fn outage(successes: &[Option<Duration>]) -> f64 {
    let lasting = successes.iter().rev().map_while(|success| *success);
    lasting.min().map_or(f64::INFINITY, |first| first.as_secs_f64())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_outage_lasts_until_requests_work_for_good() {
        let at = |seconds| Some(Duration::from_secs(seconds));
        assert_eq!(outage(&[None, at(3), at(2), at(4)]), 2.0);
        assert_eq!(outage(&[None, at(1), None, at(5)]), 5.0);
        assert_eq!(outage(&[at(1), None]), f64::INFINITY);
    }
}
