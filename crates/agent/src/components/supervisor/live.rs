//! One running process of a component: its health, its protection, and the settings that it does not know.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::Result;
use evenkeel_config::Component;
use evenkeel_host::{
    cgroups, logs,
    process::{
        Process,
        priority::{raise_io_priority, set_oom_score},
    },
};
use evenkeel_plan::{
    certificates::renewal::{self, Freshness},
    components::{
        priority,
        render::{Probe, ProcessSpec},
        supervise::{Health, Stop},
        unknown_fields,
    },
};
use tokio::{
    sync::watch,
    task::{JoinHandle, spawn_blocking},
    time::{Instant, sleep, timeout},
};
use tracing::{info, warn};

use crate::{
    clients::SharedClients,
    components::probe,
    runtime::reconciler::{Waker, eager_pause},
};

const PROBE_EVERY: Duration = Duration::from_secs(2);
/// A cgroup's weights appear only once the kubelet or systemd has enabled their controllers.
const PROTECT_EVERY: Duration = Duration::from_secs(30);
const LOG_READ_FOR_UNKNOWN_FIELDS: u64 = 256 * 1024;
/// Less than a process that has yet to answer is given before it counts as frozen.
const LOG_IS_READ_WITHIN: Duration = Duration::from_secs(30);

pub struct Live {
    pub process: Arc<Process>,
    pub since: Instant,
    pub adopted: bool,
    pub probing: Option<JoinHandle<()>>,
    probed: watch::Sender<Probed>,
    pub health: Health,
    pub was_healthy: bool,
    pub unhealthy_since: Instant,
    pub stopping: Option<(Stop, JoinHandle<()>)>,
    /// The config fields that it had logged as unknown by the time that it was first healthy.
    pub unknown_fields: Vec<String>,
    protected_at: Option<Instant>,
    /// Why its protection was last refused.
    refusal: Option<String>,
}

/// The result of a probe.
#[derive(Clone)]
pub struct Probed {
    pub health: Health,
    pub idle_since: Instant,
    /// By a signal.
    pub stopped: bool,
    /// Read from its log when it first answers.
    unknown_fields: Option<Vec<String>>,
}

impl Live {
    /// A copy, because a borrow is a read lock: a second one while the first is held waits for ever behind a writer.
    pub fn last_probe(&self) -> Probed {
        self.probed.borrow().clone()
    }

    pub fn watch(process: Process, adopted: bool, waker: &Waker) -> Self {
        let process = Arc::new(process);
        let now = Instant::now();
        let health = Health::Silent("it has not answered yet".into());
        wake_at_exit(process.clone(), waker.clone());
        Self {
            probing: None,
            probed: watch::Sender::new(Probed {
                health: health.clone(),
                idle_since: now,
                stopped: false,
                unknown_fields: None,
            }),
            process,
            since: now,
            adopted,
            health,
            was_healthy: false,
            unhealthy_since: now,
            stopping: None,
            unknown_fields: Vec::new(),
            protected_at: None,
            refusal: None,
        }
    }

    pub fn probe(&mut self, probe: Probe, log: &Path, clients: &SharedClients, waker: &Waker) {
        let probing =
            keep_probing(self.process.clone(), probe, log.into(), clients.clone(), self.probed.clone(), waker.clone());
        self.probing = Some(tokio::spawn(probing));
    }

    pub fn freshness(&self, spec: Option<&ProcessSpec>) -> Freshness {
        let Some(spec) = spec else { return Freshness::Current };
        match renewal::freshness(self.process.fingerprint(), &spec.fingerprint, crate::unix_time()) {
            Freshness::Renewable if spec.defers_renewal => Freshness::Current,
            freshness => freshness,
        }
    }

    pub fn is_healthy(&self) -> bool {
        self.health == Health::Healthy && self.stopping.is_none()
    }

    /// Takes in the last probe's result.
    pub fn update_health(&mut self, component: Component, needs_are_healthy: bool) {
        let Probed { health, unknown_fields, .. } = self.last_probe();
        match (&self.health, &health) {
            _ if self.stopping.is_some() => {}
            (Health::Healthy, Health::Unhealthy(why) | Health::Silent(why)) => {
                warn!("{component} is not healthy: {why}")
            }
            (Health::Unhealthy(_) | Health::Silent(_), Health::Healthy) => info!("{component} is healthy"),
            _ => {}
        }
        if self.health == Health::Healthy || !needs_are_healthy {
            self.unhealthy_since = Instant::now();
        }
        if health == Health::Healthy && !self.was_healthy {
            self.unknown_fields = unknown_fields.unwrap_or_default();
            self.was_healthy = true;
        }
        self.health = health;
    }

    /// It works from outside, so an adopted process needs no restart. A refusal is only logged, because a host that is
    /// itself a container may allow none of this.
    pub fn protect(&mut self, component: Component) {
        if self.protected_at.is_some_and(|at| at.elapsed() < PROTECT_EVERY) || self.stopping.is_some() {
            return;
        }
        self.protected_at = Some(Instant::now());
        let refusal = protect(component, self.process.pid()).err().map(|error| format!("{error:#}"));
        if let Some(why) = &refusal
            && refusal != self.refusal
        {
            info!("{component} runs without full protection from pods: {why}");
        }
        self.refusal = refusal;
    }
}

/// Does all that the kernel allows, and returns the first refusal.
fn protect(component: Component, pid: u32) -> Result<()> {
    let mut results = Vec::new();
    if priority::has_cpu_and_io_priority(component) {
        results.push(cgroups::join_etcd_group(pid));
        results.push(raise_io_priority(pid));
    }
    if let Some(score) = priority::oom_score(component) {
        results.push(set_oom_score(pid, score));
    }
    results.into_iter().collect()
}

impl Drop for Live {
    fn drop(&mut self) {
        if let Some(probing) = &self.probing {
            probing.abort();
        }
    }
}

fn wake_at_exit(process: Arc<Process>, waker: Waker) {
    // If there is no thread to be had, the loop's next tick finds the exit.
    let _ = std::thread::Builder::new().spawn(move || {
        while !process.exits_within(Duration::from_secs(3600)) {}
        waker.wake();
    });
}

async fn keep_probing(
    process: Arc<Process>,
    probe: Probe,
    log: PathBuf,
    clients: SharedClients,
    probed: watch::Sender<Probed>,
    waker: Waker,
) {
    let mut unhealthy_since = Instant::now();
    let mut last_cpu_ticks = None;
    loop {
        let before = probed.borrow().clone();
        let health = match clients.get() {
            // While it stays healthy, nobody else can have taken its port.
            Ok(clients) if before.health == Health::Healthy => probe::ask(&clients, probe).await,
            Ok(clients) => probe::ask_process(&clients, probe, process.pid()).await,
            Err(_) => before.health.clone(),
        };
        // Before it counts as healthy, so that no generation is confirmed with a field that is ignored.
        let mut unknown_fields = before.unknown_fields;
        if health == Health::Healthy && unknown_fields.is_none() {
            unknown_fields = Some(read_unknown_fields(log.clone(), process.log_offset()).await);
        }
        let activity = process.activity();
        let cpu_ticks = activity.map(|activity| activity.cpu_ticks);
        let is_idle = cpu_ticks == last_cpu_ticks && matches!(health, Health::Silent(_));
        last_cpu_ticks = cpu_ticks;
        probed.send_replace(Probed {
            health: health.clone(),
            idle_since: if is_idle { before.idle_since } else { Instant::now() },
            stopped: activity.is_some_and(|activity| activity.stopped),
            unknown_fields,
        });
        if health != before.health {
            waker.wake();
        }
        if health == Health::Healthy {
            sleep(PROBE_EVERY).await;
            unhealthy_since = Instant::now();
        } else {
            sleep(eager_pause(unhealthy_since)).await;
        }
    }
}

/// A log that cannot be read, or not in time, names none: the process is healthy all the same.
async fn read_unknown_fields(log: PathBuf, offset: u64) -> Vec<String> {
    let read = spawn_blocking(move || logs::head(&log, offset, LOG_READ_FOR_UNKNOWN_FIELDS));
    match timeout(LOG_IS_READ_WITHIN, read).await {
        Ok(Ok(Ok(start))) => unknown_fields::in_log(&start),
        _ => Vec::new(),
    }
}
