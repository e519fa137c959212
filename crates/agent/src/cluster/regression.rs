//! Begins a new epoch when etcd's revision has gone back, as `etcd recover` does for a lost quorum.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use evenkeel_config::{Component, EtcdCluster};
use evenkeel_host::state;
use evenkeel_plan::{
    layout::Layout,
    node_api,
    recovery::{epoch, regression},
    roster::Member,
    status::Status,
};
use tokio::{runtime::Handle, task::spawn_blocking};
use tracing::info;

use super::{Office, ask_node};
use crate::{
    recovery::{self, Draft},
    stored,
    worker::{Fault, Report, Task},
};

/// Agrees with the other controllers on which of them recovers.
pub struct Election(pub Office);

/// Replaces etcd's data. All that uses it must be stopped.
pub struct NewEpoch(pub Layout);

impl Task for Election {
    /// The node's epoch.
    type Input = u32;
    /// Whether this controller is to recover now.
    type Output = bool;
    const DOING: &'static str = "choosing the controller that begins a new epoch";
    const EVERY: Duration = Duration::from_secs(1);
    const RETRIES_WITHIN: Duration = Duration::from_secs(1);

    async fn run(&mut self, _: &u32, _: &Report<'_, bool>) -> Result<bool, Fault> {
        let charter = self.0.charter()?;
        let own = &charter.node_id;
        let claim = self.0.change(|roster| {
            let may_claim = regression::may_claim(roster, own);
            let Some(regression) = roster.changes.regression.as_mut() else { return Ok(false) };
            if may_claim {
                regression.recovered_by = Some(own.clone());
            }
            Ok(regression.recovered_by.as_ref() == Some(own))
        });
        if !claim.await.map_err(|refuse| anyhow::anyhow!(refuse.0.diagnosis.message))? {
            return Ok(false);
        }
        // Whatever an API server still accepted would be lost.
        let roster = self.0.roster().await?;
        for controller in roster.controllers() {
            let status = ask_node::<Status>(&charter.key, controller, node_api::STATUS).await;
            if status.is_ok_and(|status| runs_api_server(&status)) {
                return Ok(false);
            }
        }
        self.catch_up(roster.members.get(own).context("this node is no member")?).await?;
        Ok(true)
    }
}

impl Election {
    /// Returns once this node's own etcd member has every write.
    async fn catch_up(&self, me: &Member) -> Result<()> {
        let member = me.posts.get(&Component::Etcd).context("this node has no etcd member")?;
        self.0.clients().get()?.etcd_at(member.sockets.client)?.prove_quorum().await
    }
}

fn runs_api_server(status: &Status) -> bool {
    status.components.iter().any(|component| component.name == Component::KubeApiserver && component.pid.is_some())
}

impl Task for NewEpoch {
    /// The epoch that ends.
    type Input = u32;
    type Output = ();
    const DOING: &'static str = "beginning a new epoch, because etcd's revision has gone back";
    const EVERY: Duration = Duration::from_secs(60);

    async fn run(&mut self, &ending: &u32, _: &Report<'_, ()>) -> Result<(), Fault> {
        let (layout, runtime) = (self.0.clone(), Handle::current());
        // It copies the database, and its temporary etcd ends with the thread that started it.
        Ok(spawn_blocking(move || runtime.block_on(begin(&layout, ending))).await??)
    }
}

async fn begin(layout: &Layout, ending: u32) -> Result<()> {
    let _only_one = state::lock_commands()?;
    // An earlier try may have failed after its point of no return.
    recovery::finish(layout)?;
    let node = stored::existing_node(layout)?;
    if epoch::of(&node) == ending {
        let secrets = stored::secrets(layout)?.context("this controller lacks the cluster's keys")?;
        let mut draft = Draft::new(layout.clone(), node.clone(), secrets)?;
        draft.take_survivor(EtcdCluster::Main).await?;
        let succession = draft.succession(None, None).await?;
        ensure!(succession.before.changes.regression.is_some(), "this node's etcd member is not up to date");
        if let Some(name) = epoch::ahead_of(&node, &succession.heard).filter(|_| !node.is_sole_controller()) {
            bail!("{name} has followed a restore or recovery that is newer than this node's data");
        }
        draft.begin_epoch(&succession).await?.carry_out(layout)?;
        recovery::finish(layout)?;
        info!("began epoch {}, so that every client of the API lists afresh", succession.after.epoch);
    }
    recovery::note_verified(layout)
}
