//! `evenkeel etcd recover`: this node's members become the etcd clusters that have lost their quorum.

use anyhow::Context;
use evenkeel_agent::{
    node::stored,
    recovery::{self, Draft, Handover},
};
use evenkeel_api::node_state::NodeState;
use evenkeel_config::EtcdCluster;
use evenkeel_host::state;
use evenkeel_plan::recovery::{
    epoch,
    quorum::{SurvivingData, Verdict},
    restore_plan, restore_target,
};

use super::takeover::{self, Flags, OLD_CONTROLLERS};
use crate::{
    cluster::new_runtime,
    commands::setup,
    failure::{Failure, Outcome},
    output, session,
};

type Lost = Vec<(EtcdCluster, SurvivingData)>;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    flags: Flags,
}

impl Args {
    pub fn run(self) -> Outcome {
        session::require_root()?;
        self.flags.consent.can_be_had("a recovery gives up all other members of etcd", "etcd recover")?;
        let turn = state::lock_commands()?;
        let was_cut_short = takeover::finish_earlier(&state::locate()?)?;
        let (layout, node) = session::this_node()?;
        if let Some(why) = restore_target::refusal(&node, &node.cluster_id) {
            return Err(Failure::from(why).of_bad_input());
        }
        let secrets = stored::secrets(&layout)?.context("this controller lacks the cluster's keys")?;
        let runtime = new_runtime()?;
        let prepared = setup::prepare_as_stored(&node)?;
        let draft = Draft::new(layout.clone(), node.clone(), secrets.clone())?;
        let lost = if was_cut_short { Vec::new() } else { runtime.block_on(lost_among(&draft, draft.clusters()))? };
        drop(draft);
        if lost.is_empty() && recovery::is_unverified(&layout) {
            setup::store(&prepared, |found| found.context("the node has no state"))?;
            drop(turn);
            return self.flags.verify(&layout, &node, "The earlier run has done the work.");
        } else if lost.is_empty() {
            return Err(has_quorum("etcd has a quorum, so there is nothing to recover; nothing was changed"));
        }
        let take_over = || {
            recovery::stop(|component| lost.iter().any(|(cluster, _)| component.etcd_cluster() == Some(*cluster)))?;
            // The agent may have heard more up to its end.
            let (_, node) = session::this_node()?;
            let mut draft = Draft::new(layout.clone(), node.clone(), secrets)?;
            let handover = runtime.block_on(self.decide(&mut draft, &node, &lost))?;
            takeover::hand_over(&handover, &prepared)?;
            Ok::<_, Failure>(handover.node)
        };
        // What was stopped for its data to be copied runs again.
        let node = take_over().inspect_err(|_| drop(session::ensure_agent(&layout, false)))?;
        drop(turn);
        self.flags.verify(&layout, &node, "etcd is recovered.")
    }

    async fn decide(&self, draft: &mut Draft, node: &NodeState, lost: &Lost) -> Result<Handover, Failure> {
        let mut taken = Vec::new();
        let mut lines = Vec::new();
        let mut faults = Vec::new();
        for &(cluster, ref remains) in lost {
            output::note(format_args!("{cluster} has no quorum; checking a copy of this node's data"));
            match draft.take_survivor(cluster).await {
                Ok(reach) => {
                    lines.extend(losses(cluster, reach, &remains.others));
                    taken.push(cluster);
                }
                Err(error) if cluster == EtcdCluster::Main => return Err(no_survivor(vec![format!("{error:#}")])),
                Err(error) => faults.push(format!("{error:#}")),
            }
        }
        if taken.is_empty() {
            return Err(no_survivor(faults));
        }
        for fault in faults {
            output::warn(format_args!("{fault}\n  it is left as it is; recover it on another controller afterwards"));
        }
        let mut restore_plan = None;
        let mut question = "The other members of these datastores must be off: whatever they still accept is lost.";
        if taken.contains(&EtcdCluster::Main) {
            let decided = restore_plan.insert(draft.restore_plan(None, None).await?);
            if let Some(name) = epoch::ahead_of(node, &decided.heard) {
                return Err(outdated(name));
            }
            lines.extend(restore_plan::consequences(&decided.before, &decided.after, &node.id, None));
            question = OLD_CONTROLLERS;
        }
        self.flags.confirm(&lines, question)?;
        // They may have come back while the data was copied, or while the question stood.
        if !node.cluster.is_alone() {
            let later = lost_among(draft, taken.clone()).await?;
            if later.len() < taken.len() {
                return Err(has_quorum("the other members have a quorum again; nothing was changed"));
            }
            for (cluster, later) in &later {
                let first = lost.iter().find(|(other, _)| other == cluster);
                if let Some(why) = first.and_then(|(_, first)| first.objection(later)) {
                    return Err(Failure::new(format!("{cluster} may need no recovery: {why}; nothing was changed"))
                        .hint("run `evenkeel start`, and recover only if `evenkeel status` then still says so"));
                }
            }
        }
        Ok(match restore_plan {
            Some(restore_plan) => draft.begin_epoch(&restore_plan).await?,
            None => draft.enter_datastores().await?,
        })
    }
}

async fn lost_among(draft: &Draft, clusters: Vec<EtcdCluster>) -> anyhow::Result<Lost> {
    let asker = draft.asker();
    let verdicts = futures::future::try_join_all(clusters.iter().map(|cluster| asker.quorum(*cluster))).await?;
    let lost = clusters.into_iter().zip(verdicts).filter_map(|(cluster, verdict)| match verdict {
        Verdict::Alive(_) => None,
        Verdict::Lost(remains) => Some((cluster, remains)),
    });
    Ok(lost.collect())
}

fn losses(cluster: EtcdCluster, reach: u64, others: &[(String, u64)]) -> Vec<String> {
    let own = format!("{cluster} keeps every write that this node has received. Any that only others have is lost.");
    let ahead = others.iter().filter(|(_, index)| *index > reach).map(|(name, index)| {
        format!("{name} has {} later entries of {cluster}; a recovery there would keep them.", index - reach)
    });
    std::iter::once(own).chain(ahead).collect()
}

fn has_quorum(message: &str) -> Failure {
    Failure::new(message).hint(
        "a broken member is rebuilt by itself; remove a node that is gone for good with `evenkeel node remove NAME`",
    )
}

fn outdated(name: &str) -> Failure {
    let why = format!("{name} has followed a restore or recovery that is newer than this node's data");
    Failure::new(format!("{why}; nothing was changed")).hint(format!(
        "this node follows once it reaches a controller of that cluster; to give that cluster up instead, turn {name} \
         off and run this again"
    ))
}

fn no_survivor(faults: Vec<String>) -> Failure {
    Failure::new("this node has no data that a recovery could use; nothing was changed").details(faults).hint(
        "run `evenkeel etcd recover` on a controller whose data is sound, or else `evenkeel etcd restore FILE`; \
         `evenkeel etcd snapshot list` shows the backups",
    )
}
