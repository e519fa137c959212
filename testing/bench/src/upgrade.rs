//! How long writes through a worker's balancer fail while three controllers are upgraded.

use std::{thread, time::Duration};

use anyhow::Result;
use evenkeel_lab::{Host, Running};
use evenkeel_testkit::api_writer::ApiWriter;

use crate::{
    BUNDLE_IN_HOST, KIT, Setup, cluster,
    interface::{ETCD_ARCHIVE, OLDER_BUNDLE},
    report::{Limit, Row, highest},
    start_clock,
};

/// Between one client's requests.
const INTERVAL: Duration = Duration::from_millis(200);

pub fn measure(setup: &Setup) -> Result<Vec<Row>> {
    let mut gaps = Vec::new();
    let mut durations = Vec::new();
    for run in 1..=setup.runs_or(1) {
        let lab = setup.fresh_lab(4)?;
        let controllers = [lab.host(1)?, lab.host(2)?, lab.host(3)?];
        let worker = lab.host(4)?;
        controllers[0].run(["evenkeel", "up", "--bundle", &format!("{KIT}/{OLDER_BUNDLE}")])?.success()?;
        cluster::grow(&controllers[0], &controllers[1..], Some(&worker))?;
        let clients = cluster::api_writers(&controllers, &worker)?;
        let etcd = format!("{KIT}/{ETCD_ARCHIVE}");
        let config = format!(
            "assets: {{programs: {{etcd: {{url: file://{etcd}, sha256: $(sha256sum < {etcd} | cut -c -64)}}}}}}"
        );
        let script = format!("echo \"{config}\" | evenkeel apply -c - --bundle {BUNDLE_IN_HOST}");
        let (longest, took) = write_during(controllers[0].spawn(["sh", "-c", &script])?, &worker, &clients)?;
        eprintln!("upgrade, run {run}: {longest:.2?} s for the three clients");
        gaps.push(highest(&longest));
        durations.push(took.as_secs_f64());
    }
    Ok(vec![
        Row::median("upgrade of etcd and Kubernetes on four nodes", &durations, " s"),
        Row::goal("longest time with no successful write", highest(&gaps), " s", Limit::AtMost(3.0)),
    ])
}

/// Each client's longest gap in seconds, and how long the command took.
fn write_during(mut command: Running, worker: &Host, clients: &[ApiWriter]) -> Result<(Vec<f64>, Duration)> {
    let start = start_clock();
    let outcome = worker.on_network(|| {
        let successes: Vec<_> = clients.iter().map(|_| std::sync::Mutex::new(Vec::new())).collect();
        let took = thread::scope(|scope| {
            while !command.has_ended()? {
                for (client, successes) in clients.iter().zip(&successes) {
                    scope.spawn(move || {
                        if let (Ok(()), Ok(mut successes)) = (client.write(), successes.lock()) {
                            successes.push(start.elapsed());
                        }
                    });
                }
                thread::sleep(INTERVAL);
            }
            anyhow::Ok(start.elapsed())
        })?;
        let gaps = successes.into_iter().map(|times| longest_gap(times.into_inner().unwrap_or_default(), took));
        anyhow::Ok((gaps.collect(), took))
    })??;
    command.wait()?.success()?;
    Ok(outcome)
}

fn longest_gap(mut successes: Vec<Duration>, end: Duration) -> f64 {
    successes.extend([Duration::ZERO, end]);
    successes.sort();
    highest(&Vec::from_iter(successes.windows(2).map(|pair| (pair[1] - pair[0]).as_secs_f64())))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gap_can_be_at_either_end() {
        let gap = |successes: &[u64]| {
            longest_gap(successes.iter().copied().map(Duration::from_secs).collect(), Duration::from_secs(10))
        };
        assert_eq!([gap(&[2, 9, 4]), gap(&[8, 9]), gap(&[1]), gap(&[])], [5.0, 8.0, 9.0, 10.0]);
    }
}
