//! `etcd recover`: each etcd cluster that has lost its quorum starts again from this node's member.

use anyhow::Context;
use evenkeel_agent::{
    node::stored,
    recovery::{
        draft::Draft,
        handover::{self, Handover},
    },
};
use evenkeel_api::{layout::Layout, node_state::NodeState};
use evenkeel_config::EtcdCluster;
use evenkeel_host::state::{self, CommandLock};
use evenkeel_pki::Secrets;
use evenkeel_plan::recovery::{
    epoch,
    lost_quorum::{self, LostClusters, Refusal},
    restore_plan, restore_target,
};
use tokio::runtime::Runtime;

use crate::{Error, Frontend, survey::Survey, takeover};

pub struct Recovery {
    pub layout: Layout,
    pub node: NodeState,
    secrets: Secrets,
    /// An earlier run was killed after its point of no return, and has now been finished.
    was_interrupted: bool,
    runtime: Runtime,
    _lock: CommandLock,
}

/// The node as it was stored. The caller still has to verify it.
pub enum Recovered {
    Now(NodeState),
    ByEarlierRun(NodeState),
}

impl Recovery {
    /// Takes the command lock, and checks that this host is a controller that can recover its cluster.
    pub fn begin(frontend: &impl Frontend) -> Result<Self, Error> {
        let lock = state::lock_commands()?;
        let layout = state::locate()?;
        let was_interrupted = takeover::finish_interrupted(frontend, &layout)?;
        let node = stored::node(&layout)?.ok_or(Error::NotANode)?;
        if let Some(why) = restore_target::refusal(&node, &node.cluster_id) {
            return Err(Error::BadInput(why));
        }
        let secrets = stored::secrets(&layout)?.context("this controller lacks the cluster's keys")?;
        Ok(Self { layout, node, secrets, was_interrupted, runtime: takeover::new_runtime()?, _lock: lock })
    }

    /// Recovers every cluster that has no quorum, and releases the command lock.
    pub fn run<F: Frontend>(self, frontend: &F, prepared: &F::Prepared) -> Result<Recovered, Error> {
        let lost = self.find_lost()?;
        if lost.is_empty() {
            if !handover::is_unverified(&self.layout) {
                return Err(Error::Refused(Refusal::HasQuorum));
            }
            frontend.store(prepared, |found| found.context("the node has no state"))?;
            return Ok(Recovered::ByEarlierRun(self.node));
        }
        let recovered = self.take_over(frontend, prepared, &lost);
        if recovered.is_err() {
            // The agent starts the members that were stopped for their data to be copied.
            frontend.try_start_agent(&self.layout);
        }
        recovered.map(Recovered::Now)
    }

    fn find_lost(&self) -> anyhow::Result<LostClusters> {
        let draft = Draft::new(self.layout.clone(), self.node.clone(), self.secrets.clone())?;
        if self.was_interrupted {
            return Ok(LostClusters::new());
        }
        self.runtime.block_on(Survey(&draft).lost_among(&draft.clusters()))
    }

    fn take_over<F: Frontend>(
        &self,
        frontend: &F,
        prepared: &F::Prepared,
        lost: &LostClusters,
    ) -> Result<NodeState, Error> {
        takeover::stop(|component| component.etcd_cluster().is_some_and(|cluster| lost.contains_key(&cluster)))?;
        // The agent may have stored a newer state before it stopped.
        let node = stored::node(&self.layout)?.ok_or(Error::NotANode)?;
        let mut draft = Draft::new(self.layout.clone(), node, self.secrets.clone())?;
        let handover = self.runtime.block_on(build(frontend, &mut draft, lost))?;
        takeover::hand_over(frontend, prepared, &self.layout, &handover)?;
        Ok(handover.node)
    }
}

/// Builds the new data from this node's stopped members, and asks the operator.
async fn build(frontend: &impl Frontend, draft: &mut Draft, lost: &LostClusters) -> Result<Handover, Error> {
    let mut recoverable = Vec::new();
    let mut consequences = Vec::new();
    let mut faults = Vec::new();
    for (&cluster, surviving) in lost {
        frontend.note(&format!("{cluster} has no quorum; checking a copy of this node's data"));
        match draft.load_local_data(cluster).await {
            Ok(last_index) => {
                consequences.extend(lost_quorum::consequences(cluster, last_index, surviving));
                recoverable.push(cluster);
            }
            Err(error) if cluster == EtcdCluster::Main => return Err(no_usable_data(&[error])),
            Err(error) => faults.push(error),
        }
    }
    if recoverable.is_empty() {
        return Err(no_usable_data(&faults));
    }
    for fault in faults {
        frontend.warn(&format!("{fault:#}\n  it is left as it is; recover it on another controller afterwards"));
    }

    // Only a new main etcd begins a new epoch.
    let mut new_epoch = None;
    let mut question = lost_quorum::OLD_DATASTORE_MEMBERS_MUST_BE_OFF;
    if recoverable.contains(&EtcdCluster::Main) {
        let plan = draft.restore_plan(None, None).await?;
        if let Some(name) = epoch::ahead_of(&draft.node, &plan.node_epochs) {
            return Err(Error::Refused(Refusal::Outdated { newer_node: name.into() }));
        }
        consequences.extend(restore_plan::consequences(&plan.before, &plan.after, &draft.node.id, None));
        question = restore_plan::OLD_CONTROLLERS_MUST_BE_OFF;
        new_epoch = Some(plan);
    }
    if !frontend.confirm(&consequences, question) {
        return Err(Error::NotConfirmed);
    }

    // Members may have come back while the data was copied, or while the operator was asked.
    if !draft.node.cluster.is_alone() {
        let still_lost = Survey(draft).lost_among(&recoverable).await?;
        lost_quorum::check_still_lost(&recoverable, lost, &still_lost).map_err(Error::Refused)?;
    }
    match new_epoch {
        Some(plan) => Ok(draft.begin_epoch(&plan).await?),
        None => {
            let main_etcd = Survey(draft).main_etcd().await?;
            Ok(draft.record_datastores(&main_etcd).await?)
        }
    }
}

fn no_usable_data(faults: &[anyhow::Error]) -> Error {
    Error::Refused(Refusal::NoUsableData { faults: faults.iter().map(|fault| format!("{fault:#}")).collect() })
}
