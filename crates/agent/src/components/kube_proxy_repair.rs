//! Brings back kube-proxy's rules when something else has removed them.

use std::{collections::BTreeMap, future::pending, sync::Arc, time::Duration};

use evenkeel_config::{Component, IpFamily};
use evenkeel_host::{
    kube_proxy::{Checked, KubeProxy, KubeProxyTables},
    netlink::events::RuleEvents,
};
use evenkeel_plan::{
    components::kube_proxy_repair::Mode,
    node::{repairs::Repair, stages::Reach},
};
use tokio::{sync::Mutex, task::spawn_blocking, time::sleep};

use super::supervisor::Supervisor;
use crate::{
    node::{local::Local, repairs},
    runtime::reconciler::{Fault, Reconciler, Report},
};

const RECHECK_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone, PartialEq)]
pub struct Input {
    process: KubeProxy,
    /// Those in which the cluster has Services. kube-proxy's table of another family serves nothing.
    families: Vec<IpFamily>,
}

/// Absent unless kube-proxy runs, and is meant to.
pub fn input(local: &Local, supervisor: &Supervisor, reach: Reach) -> Option<Input> {
    let applied = local.applied_in_cluster()?;
    applied.specs.get(&Component::KubeProxy)?;
    // A sole controller does not probe what it can reach.
    let api_answers = reach.api || supervisor.is_healthy(Component::KubeApiserver);
    let process = KubeProxy {
        pid: supervisor.history(Component::KubeProxy).pid?,
        is_adopted: supervisor.started_at(Component::KubeProxy).is_none(),
        can_restart: api_answers && !local.node.cluster.is_in_maintenance(),
    };
    let families = applied.ranges.flag_service_ranges().into_iter().map(IpFamily::of_range).collect();
    Some(Input { process, families })
}

#[derive(Default)]
pub struct KubeProxyRepair {
    /// A run that is dropped goes on in its thread, and the next must wait for it.
    tables: Arc<Mutex<BTreeMap<IpFamily, KubeProxyTables>>>,
    /// Absent after a failure, so that events cannot cut the backoff short.
    last: Option<(RuleEvents, Mode, bool)>,
}

impl Reconciler for KubeProxyRepair {
    type Input = Input;
    /// The process that has to be restarted.
    type Output = Option<u32>;
    const DOING: &'static str = "checking kube-proxy's rules";
    const EVERY: Duration = Duration::from_secs(300);
    const RETRIES_WITHIN: Duration = Duration::from_secs(4);

    async fn run(&mut self, input: &Input, _: &Report<'_, Option<u32>>) -> Result<Option<u32>, Fault> {
        let mut tables = self.tables.clone().lock_owned().await;
        let events = match self.last.take() {
            Some((events, ..)) => events,
            None => RuleEvents::subscribe()?,
        };
        let Input { process, families } = input.clone();
        let check = move || {
            tables.retain(|family, _| families.contains(family));
            // Every family is repaired, even if one fails.
            let mut results = Vec::new();
            for family in families {
                let of_family = tables.entry(family).or_insert_with(|| KubeProxyTables::new(family));
                results.push(of_family.check(process, &|message| repairs::report(Repair::Rules, message)));
            }
            results.into_iter().collect::<anyhow::Result<Vec<Checked>>>()
        };
        let checks = spawn_blocking(check).await??;
        let is_due_again = checks.iter().any(|checked| checked.is_due_again);
        self.last = checks.first().map(|checked| (events, checked.mode, is_due_again));
        Ok(checks.iter().any(|checked| checked.restart).then_some(process.pid))
    }

    async fn nudged(&mut self) {
        let Some((events, mode, is_due_again)) = &self.last else { return pending().await };
        let changed = async {
            events.anything_changed_in(mode.tables()).await;
            events.settle().await;
        };
        tokio::select! {
            () = changed => {}
            () = sleep(RECHECK_INTERVAL), if *is_due_again => {}
        }
    }
}
