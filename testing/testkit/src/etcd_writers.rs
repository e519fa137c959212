//! A steady load on etcd that remembers every acknowledged write. It needs no API server, unlike a chaos run's load.

use std::{collections::BTreeSet, time::Duration};

use anyhow::{Result, ensure};
use evenkeel_lab::{Host, Running};

use crate::{
    etcdctl,
    wait::{retry, retry_script},
};

/// Every writer's keys are below this, and end in a number that counts its attempts.
pub const PREFIX: &str = "/written/";
/// Enough to show that writes go on.
const A_FEW: usize = 12;

/// One writer on each of some controllers. Each key's value is the key itself.
pub struct Writers {
    prefix: String,
    running: Vec<Running>,
    timeout: Duration,
}

/// The keys that etcd has promised to keep.
pub struct Acknowledged {
    prefix: String,
    keys: BTreeSet<String>,
    timeout: Duration,
}

impl Writers {
    /// They write through their nodes' balancers, and have written a few keys when this returns.
    /// `timeout` bounds each wait for etcd, now and later.
    pub fn start<'a>(controllers: impl IntoIterator<Item = &'a Host>, timeout: Duration) -> Result<Self> {
        let prefix = format!("{PREFIX}{:x}/", fastrand::u64(..));
        let mut running = Vec::new();
        for host in controllers {
            let etcdctl = etcdctl::through_balancer(host)?;
            let name = host.name();
            let script = format!(
                "for number in $(seq 5000); do
                    key={prefix}{name}/$number
                    if {etcdctl} put $key $key > /dev/null 2>&1; then echo $key; fi
                    sleep 0.4
                done"
            );
            running.push(host.spawn(["bash", "-ec", &script])?);
        }
        let writers = Self { prefix, running, timeout };
        writers.await_more()?;
        Ok(writers)
    }

    pub fn await_more(&self) -> Result<()> {
        let wanted = self.keys().len() + A_FEW;
        retry("writes to be acknowledged", self.timeout, || {
            let count = self.keys().len();
            ensure!(count >= wanted, "there are {count} of {wanted}");
            Ok(())
        })
    }

    pub fn stop(self) -> Acknowledged {
        Acknowledged { keys: self.keys(), prefix: self.prefix, timeout: self.timeout }
    }

    fn keys(&self) -> BTreeSet<String> {
        let printed: Vec<_> = self.running.iter().map(Running::stdout).collect();
        let lines = printed.iter().flat_map(|printed| printed.split_inclusive('\n'));
        lines.filter_map(|line| line.strip_suffix('\n')).map(String::from).collect()
    }
}

impl Acknowledged {
    /// Fails unless each controller's own member has every key in its own database.
    pub fn verify_on<'a>(&self, controllers: impl IntoIterator<Item = &'a Host>) -> Result<()> {
        for host in controllers {
            let get = format!("{} get --prefix {}", etcdctl::to_local_member(host)?, self.prefix);
            let found = retry_script(host, &get, self.timeout)?;
            let lines: Vec<_> = found.lines().collect();
            let intact: BTreeSet<_> =
                lines.chunks_exact(2).filter(|pair| pair[0] == pair[1]).map(|pair| pair[0]).collect();
            let lost: Vec<_> = self.keys.iter().filter(|key| !intact.contains(key.as_str())).collect();
            ensure!(lost.is_empty(), "of {} acknowledged keys, {} lacks {lost:?}", self.keys.len(), host.name());
        }
        Ok(())
    }
}
