//! From what `site deploy` finds on the hosts and in their cluster, to its steps.
//!
//! Every run plans afresh from what is there, so one that was cut off needs no record. Hosts go by their index.

use std::collections::BTreeSet;

use evenkeel_api::{
    assets::Source,
    diagnosis::Diagnosis,
    membership::{Identity, Maintenance, Role},
    node_api::NodeInfo,
    node_state::{NodeState, cluster_view::JoinState},
    status::Status,
};
use evenkeel_config::{Config, Node};
use serde::{Deserialize, Serialize};

use super::Host;
use crate::{
    membership::join::clock_skew,
    rollout::{diff::summary::Summary, proposal::Basis},
};

/// What a host is, before anything is changed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Survey {
    /// The node's identity, or the one that the host would get.
    pub identity: Identity,
    pub node: Option<FoundNode>,
    /// Its clock, in Unix seconds.
    pub clock: i64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct FoundNode {
    pub cluster_id: String,
    pub role: Role,
    pub stage: Stage,
    /// `None` if its agent does not answer.
    pub is_healthy: Option<bool>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Stage {
    /// It has never passed its verification, so nobody can have joined it.
    #[serde(rename = "founding")]
    Bootstrapping,
    Joining,
    Member,
    Removed,
}

impl FoundNode {
    /// `None` if the node's join was rolled back: the next join wipes it.
    pub fn of(node: &NodeState, status: Option<&Status>) -> Option<Self> {
        let stage = match node.cluster.join_state {
            JoinState::Undone { .. } => return None,
            JoinState::Removed | JoinState::Duplicate { .. } => Stage::Removed,
            JoinState::Joining { .. } | JoinState::GivingUp { .. } => Stage::Joining,
            JoinState::Member if node.cluster.inherited.is_none() && node.generations.last_good.is_none() => {
                Stage::Bootstrapping
            }
            JoinState::Member => Stage::Member,
        };
        let is_healthy = status.map(|status| status.healthy);
        Some(Self { cluster_id: node.cluster_id.clone(), role: node.role, stage, is_healthy })
    }
}

impl Survey {
    pub fn stage(&self) -> Option<Stage> {
        self.node.as_ref().map(|node| node.stage)
    }

    /// It is a member whose agent does not run.
    pub fn agent_is_down(&self) -> bool {
        self.node.as_ref().is_some_and(|node| node.stage == Stage::Member && node.is_healthy.is_none())
    }
}

/// What a controller says of the cluster, and of the site against it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Comparison {
    pub nodes: Vec<NodeInfo>,
    pub is_healthy: bool,
    pub is_rolling: bool,
    /// What the site would change, as `diff` says it before its summary.
    pub changes: Option<String>,
    pub summary: Summary,
    /// The changes need other binaries.
    pub fetches: bool,
    /// The cluster keeps the documents of hosts that are neither nodes nor in the site.
    pub has_leftovers: bool,
}

/// The host that runs the deployment's steps: one that is to bootstrap the cluster, or an existing controller.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lead {
    FirstController(usize),
    Controller(usize),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DeployStep {
    Bootstrap,
    /// Only a node whose host is known to be wiped is not drained: one that merely does not answer may have pods.
    Remove {
        name: String,
        drain: bool,
    },
    Join(Vec<usize>),
    Apply,
    /// Empties the documents of pruned hosts, which ends what their built files can do.
    Forget,
    /// These hosts, and then the add-ons.
    Verify(Vec<usize>),
}

/// By the host's index.
pub type Obstacles = Vec<(usize, Diagnosis)>;

const WIPE: &str = "run `evenkeel leave` and `evenkeel reset` on it";

/// `clock_offsets`: by how many seconds each host's clock was ahead of ours. The surveys are of different moments, so
/// their clocks do not compare.
pub fn lead(hosts: &[Host], surveys: &[Survey], clock_offsets: &[i64]) -> Result<Lead, Obstacles> {
    let nodes = || surveys.iter().enumerate().filter_map(|(index, survey)| Some((index, survey.node.as_ref()?)));
    let controllers = nodes().filter(|(_, node)| node.role == Role::Controller);
    let leads = controllers.filter(|(_, node)| matches!(node.stage, Stage::Bootstrapping | Stage::Member));
    let best = leads.min_by_key(|(_, node)| {
        (node.stage == Stage::Bootstrapping, node.is_healthy != Some(true), node.is_healthy.is_none())
    });
    let reference = best.map_or(0, |(index, _)| index);
    let mut obstacles = Obstacles::new();
    for (index, (host, survey)) in hosts.iter().zip(surveys).enumerate() {
        let mut refuse = |message: String, hint: &str| obstacles.push((index, Diagnosis::new(message).hint(hint)));
        if let Some(duplicate) =
            surveys[..index].iter().position(|other| other.identity.address == survey.identity.address)
        {
            let message =
                format!("it has the address {}, as {} has", survey.identity.address, hosts[duplicate].label());
            refuse(message, "correct `ssh` or `address` in one of the two documents");
        }
        let Some(node) = &survey.node else {
            if let Some(finding) = clock_skew(clock_offsets[reference], clock_offsets[index]) {
                refuse(finding.message, &finding.fix);
            }
            continue;
        };
        if host.name.as_ref().is_some_and(|name| *name != survey.identity.name) {
            refuse(format!("the host is the node {}", survey.identity.name), "correct `ssh` or `name` in its document");
        } else if node.stage == Stage::Removed {
            refuse(
                "it has been removed from its cluster".into(),
                "run `evenkeel reset` on it, or take it out of the site",
            );
        } else if node.role != host.role {
            refuse(
                format!("it is a {}, and cannot become a {}", node.role, host.role),
                &format!("correct `role`, or {WIPE}"),
            );
        } else if best.is_none() {
            let hint = "add one of that cluster's controllers to the site, or use `evenkeel etcd restore`; to begin afresh, reset this host";
            refuse("it is a node, but none of the site's hosts is a controller of its cluster".into(), hint);
        } else if best.is_some_and(|(_, lead)| lead.cluster_id != node.cluster_id) {
            refuse(format!("it is a node of another cluster than {}", hosts[reference].label()), WIPE);
        }
    }
    match best {
        _ if !obstacles.is_empty() => Err(obstacles),
        Some((index, node)) if node.stage == Stage::Member => Ok(Lead::Controller(index)),
        _ => Ok(Lead::FirstController(reference)),
    }
}

pub fn to_bootstrap(surveys: &[Survey], first_controller: usize) -> Vec<DeployStep> {
    let others: Vec<_> = (0..surveys.len()).filter(|index| *index != first_controller).collect();
    let mut steps = vec![DeployStep::Bootstrap];
    if !others.is_empty() {
        steps.push(DeployStep::Join(others));
    }
    steps.push(DeployStep::Verify(Vec::new()));
    steps
}

/// The nodes that the site does not list.
pub fn unlisted<'a>(surveys: &[Survey], cluster: &'a Comparison) -> Vec<&'a NodeInfo> {
    let listed: BTreeSet<_> = surveys.iter().map(|survey| &survey.identity.name).collect();
    cluster.nodes.iter().filter(|node| !listed.contains(&node.identity.name)).collect()
}

pub fn is_unhealthy(node: &NodeInfo, may_await_cni: bool) -> bool {
    !(node.healthy || node.maintenance != Maintenance::Off || (may_await_cni && node.awaits_cni))
}

/// Whether [`to_change`] removes the node before the site is applied, so that it stands in the way of no change.
pub fn goes_first(node: &NodeInfo, members: &[String], site: &Config, prunes: bool) -> bool {
    let is_listed = site.nodes.iter().any(|listed| listed.name.as_ref() == Some(&node.identity.name));
    !node.answers && !members.contains(&node.identity.name) && (is_listed || prunes)
}

/// The steps for an existing cluster. There are none if it matches the site and is healthy.
pub fn to_change(surveys: &[Survey], cluster: &Comparison, prunes: bool) -> Result<Vec<DeployStep>, Obstacles> {
    let mut obstacles = Obstacles::new();
    let mut wiped = Vec::new();
    let mut unfinished = Vec::new();
    let mut new = Vec::new();
    let mut unhealthy = Vec::new();
    for (index, survey) in surveys.iter().enumerate() {
        let mut refuse = |message: String, hint: String| obstacles.push((index, Diagnosis::new(message).hint(hint)));
        let Identity { name, address, .. } = &survey.identity;
        match (survey.stage(), cluster.nodes.iter().find(|node| node.identity.name == *name)) {
            (None, None) => new.push(index),
            (None, Some(known)) if known.identity.address == *address && !known.answers => {
                wiped.push(known);
                new.push(index);
            }
            (None, Some(known)) => refuse(
                format!(
                    "the host is blank, but the cluster's {name} is at {} and may be alive",
                    known.identity.address
                ),
                format!("correct its document, or run `evenkeel node remove {name}` on a controller"),
            ),
            (Some(Stage::Joining), _) => unfinished.push(index),
            (Some(_), Some(known)) if !known.phase.is_leaving() => {
                if is_unhealthy(known, true) {
                    unhealthy.push(index);
                }
            }
            (Some(_), _) => refuse(
                "it is leaving the cluster, or has been removed".into(),
                "once it is out, run `evenkeel reset` on it, or take it out of the site".into(),
            ),
        }
    }
    if !obstacles.is_empty() {
        return Err(obstacles);
    }
    let pruned = if prunes { unlisted(surveys, cluster) } else { Vec::new() };
    let remove = |drain| move |node: &&NodeInfo| DeployStep::Remove { name: node.identity.name.clone(), drain };
    let forgets = prunes && (cluster.has_leftovers || !pruned.is_empty());
    // Dead nodes go first, as they block rollouts and joins. Live ones go last, as they may have to hand their work to
    // a new node.
    let (alive, dead): (Vec<_>, Vec<_>) = pruned.into_iter().partition(|node| node.answers);
    let mut steps: Vec<_> = wiped.iter().map(remove(false)).chain(dead.iter().map(remove(true))).collect();
    let has_changes = cluster.changes.is_some() || cluster.is_rolling;
    // A join waits for a rollout's end. With `prunes`, applying also forgets the dead, whose addresses may be in use
    // again.
    if !unfinished.is_empty() && !cluster.is_rolling {
        steps.push(DeployStep::Join(std::mem::take(&mut unfinished)));
    }
    if has_changes {
        steps.push(DeployStep::Apply);
    }
    new.extend(unfinished);
    if !new.is_empty() {
        steps.push(DeployStep::Join(new));
    }
    steps.extend(alive.iter().map(remove(true)));
    if forgets {
        steps.push(DeployStep::Forget);
    }
    if !steps.is_empty() || !unhealthy.is_empty() || !cluster.is_healthy {
        steps.push(DeployStep::Verify(unhealthy));
    }
    Ok(steps)
}

/// The config's summary, plus the nodes that are added and removed. A wiped host has nothing left to remove.
pub fn summary(steps: &[DeployStep], hosts: &[Host], lead: usize, cluster: Option<&Comparison>) -> Summary {
    let mut summary = cluster.map(|cluster| cluster.summary.clone()).unwrap_or_default();
    let node = |index: &usize| format!("the node {}", hosts[*index].label());
    for step in steps {
        match step {
            DeployStep::Bootstrap => summary.added.push(node(&lead)),
            DeployStep::Join(indexes) => summary.added.extend(indexes.iter().map(node)),
            DeployStep::Remove { name, drain: true } => summary.removed.push(format!("the node {name}")),
            DeployStep::Remove { drain: false, .. }
            | DeployStep::Apply
            | DeployStep::Forget
            | DeployStep::Verify(_) => {}
        }
    }
    summary
}

impl DeployStep {
    pub fn describe(&self, hosts: &[Host], lead: usize) -> String {
        let some = |indexes: &[usize], role| {
            let names = indexes.iter().map(|index| &hosts[*index]).filter(|host| host.role == role).map(Host::label);
            let names: Vec<_> = names.collect();
            let article = if names.len() == 1 { format!("a {role}") } else { format!("{role}s") };
            (!names.is_empty()).then(|| format!("{} as {article}", names.join(", ")))
        };
        match self {
            Self::Bootstrap => format!("create the cluster on {}", hosts[lead].label()),
            Self::Remove { name, drain: false } => format!("remove the node {name}, whose host is wiped"),
            Self::Remove { name, .. } => format!("drain and remove the node {name}"),
            Self::Join(indexes) => {
                let roles = [Role::Controller, Role::Worker].into_iter().filter_map(|role| some(indexes, role));
                format!("join {}", roles.collect::<Vec<_>>().join(", and "))
            }
            Self::Apply => "roll out the site's config".into(),
            Self::Forget => "empty the documents of removed nodes".into(),
            Self::Verify(_) => "verify the cluster and its add-ons".into(),
        }
    }
}

/// Documents with nothing but a name, for the hosts that are in the cluster's config and nowhere else. A document that
/// is merely left out would stay as it is.
pub fn leftovers(site: &Config, cluster: &Basis) -> Vec<Node> {
    let members = cluster.nodes.iter().map(|node| node.identity.name.as_str());
    let kept: BTreeSet<_> = site.nodes.iter().filter_map(|node| node.name.as_deref()).chain(members).collect();
    let gone =
        cluster.spec.config.nodes.iter().filter(|node| node.name.as_deref().is_some_and(|name| !kept.contains(name)));
    gone.filter_map(|node| Some(Node { name: node.name.clone(), ..Node::default() }).filter(|bare| bare != node))
        .collect()
}

/// The bundle that the cluster already runs is no change, wherever the host that was given it has put it.
pub fn source_to_name(given: Option<Source>, site: &Config, cluster: &Basis) -> Option<Source> {
    let digest = |source: &Source| if let Source::Bundle { sha256, .. } = source { *sha256 } else { None };
    let is_running = |given: &Source| digest(given).is_some() && digest(given) == digest(&cluster.spec.request.source);
    given.filter(|given| !is_running(given) || cluster.request(site, None).1.is_none())
}
