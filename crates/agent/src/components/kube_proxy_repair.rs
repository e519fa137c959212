//! Brings back kube-proxy's rules when something else has removed them.

use std::{future::pending, sync::Arc, time::Duration};

use evenkeel_config::Component;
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

/// Absent unless kube-proxy runs, and is meant to.
pub fn input(local: &Local, supervisor: &Supervisor, reach: Reach) -> Option<KubeProxy> {
    local.applied_in_cluster()?.specs.get(&Component::KubeProxy)?;
    // A sole controller does not probe what it can reach.
    let api_answers = reach.api || supervisor.is_healthy(Component::KubeApiserver);
    Some(KubeProxy {
        pid: supervisor.history(Component::KubeProxy).pid?,
        is_adopted: supervisor.started_at(Component::KubeProxy).is_none(),
        can_restart: api_answers && !local.node.cluster.is_in_maintenance(),
    })
}

#[derive(Default)]
pub struct KubeProxyRepair {
    /// A run that is dropped goes on in its thread, and the next must wait for it.
    tables: Arc<Mutex<KubeProxyTables>>,
    /// Absent after a failure, so that events cannot cut the backoff short.
    last: Option<(RuleEvents, Mode, bool)>,
}

impl Reconciler for KubeProxyRepair {
    type Input = KubeProxy;
    /// The process that has to be restarted.
    type Output = Option<u32>;
    const DOING: &'static str = "checking kube-proxy's rules";
    const EVERY: Duration = Duration::from_secs(300);
    const RETRIES_WITHIN: Duration = Duration::from_secs(4);

    async fn run(&mut self, process: &KubeProxy, _: &Report<'_, Option<u32>>) -> Result<Option<u32>, Fault> {
        let mut tables = self.tables.clone().lock_owned().await;
        let events = match self.last.take() {
            Some((events, ..)) => events,
            None => RuleEvents::subscribe()?,
        };
        let process = *process;
        let check = move || tables.check(process, &|message| repairs::report(Repair::Rules, message));
        let Checked { mode, restart, is_due_again } = spawn_blocking(check).await??;
        self.last = Some((events, mode, is_due_again));
        Ok(restart.then_some(process.pid))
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
