//! The commands that change a running cluster, and records of its processes to compare.

use std::collections::BTreeMap;

use evenkeel_api::rollout::view::{NodeProgress, View};
use evenkeel_config::Component;
use evenkeel_lab::{Finished, Running};

use crate::{
    caller::NODE_FILE,
    cluster::Cluster,
    harness::{CONFIG, Node, Status, expect, finish},
    wait::{Timeout, eventually_within},
};

/// Every member's processes.
pub struct Processes<'a>(Vec<(&'a Node, Status)>);

impl Processes<'_> {
    /// By the node's name. Those that have the same processes are left out.
    #[track_caller]
    pub fn restarts(&self) -> BTreeMap<String, Vec<Component>> {
        let all = self.0.iter().map(|(node, before)| (node.name(), node.restarted_since(before)));
        all.filter(|(_, restarted)| !restarted.is_empty()).collect()
    }
}

/// What [`Processes::restarts`] returns if just this component has restarted, on just these nodes.
pub fn only(component: Component, nodes: &[&Node]) -> BTreeMap<String, Vec<Component>> {
    nodes.iter().map(|node| (node.name(), vec![component])).collect()
}

impl Cluster {
    /// Waits until the cluster has settled, and records its processes.
    #[track_caller]
    pub fn processes(&self) -> Processes<'_> {
        self.await_one_generation();
        Processes(self.members().into_iter().map(|node| (node, node.status())).collect())
    }

    /// Waits until no rollout is under way, and every member is healthy on the cluster's generation.
    #[track_caller]
    pub fn await_one_generation(&self) -> u64 {
        let admin = self.admin();
        let view = admin.await_rollout("every node to be on one generation", |view| {
            view.rollout.iter().all(|rollout| rollout.state.has_ended())
                && view.nodes.iter().all(|node| node.state == NodeProgress::Done)
        });
        for node in self.members() {
            node.await_status("the cluster's generation", |now| now.healthy && now.generation == view.generation);
        }
        view.generation
    }

    /// The controller that holds the leader's lease. One does while a rollout moves.
    #[track_caller]
    pub fn leader(&self) -> &Node {
        let admin = self.admin();
        let holder = format!("{} get /evenkeel/steward/holder --print-value-only | grep .", admin.etcdctl());
        let holder: serde_json::Value = admin.await_json(&holder);
        let is_holder = |node: &&Node| {
            serde_json::from_slice::<serde_json::Value>(&node.host.read(NODE_FILE).unwrap()).unwrap()["id"]
                == holder["node"]
        };
        self.controllers().into_iter().find(is_holder).unwrap()
    }
}

impl Node {
    /// Starts `evenkeel COMMAND -c cluster.yaml` with this config, and confirms the removal of what that leaves out.
    pub fn start_with(&self, command: &str, config: &str) -> Running {
        self.host.write(CONFIG, config).unwrap();
        let consent = if command.starts_with("diff") { "" } else { "--yes" };
        self.start(&format!("evenkeel {command} -c cluster.yaml {consent}"))
    }

    #[track_caller]
    pub fn try_with(&self, command: &str, config: &str) -> Finished {
        finish_rollout(self.start_with(command, config))
    }

    #[track_caller]
    pub fn roll_out(&self, config: &str) -> Finished {
        expect(self.try_with("apply", config), 0, &[])
    }

    #[track_caller]
    pub fn rollout(&self) -> View {
        self.await_json("evenkeel rollout status -o json")
    }

    #[track_caller]
    pub fn await_rollout(&self, what: &str, wanted: impl Fn(&View) -> bool) -> View {
        eventually_within(Timeout::Long, what, || {
            let view = self.rollout();
            if wanted(&view) { Ok(view) } else { Err(format!("{view:#?}")) }
        })
    }
}

/// As [`finish`], but the timeout starts again with each line of progress.
#[track_caller]
pub fn finish_rollout(mut running: Running) -> Finished {
    const MOST_LINES: usize = 1000;
    for _ in 0..MOST_LINES {
        let shown = running.stderr();
        let has_ended =
            eventually_within(Timeout::Long, "a rollout to move on", || match running.has_ended().unwrap() {
                false if running.stderr() == shown => Err(&shown),
                has_ended => Ok(has_ended),
            });
        if has_ended {
            break;
        }
    }
    let finished = finish(running);
    eprintln!("{}", finished.stderr);
    finished
}
