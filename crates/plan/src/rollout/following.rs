//! A node's side: which generation it fetches, when it tries that, and what it reports.

use std::collections::{BTreeMap, BTreeSet};

use evenkeel_config::{Cluster, Config, Node, Sha256};
use evenkeel_pki::Authority;
use serde::{Deserialize, Serialize};

use super::{
    Effect, Failure, Goal, Ready, Report, Stage, Turn,
    assignment::{Ask, Assignment, Documents},
};
use crate::{
    assets::{AssetSet, Program, Source},
    diagnose::Diagnosis,
    difference::{self, Side},
    node_state::{DataVersions, Generation, NodeState, Proposal},
    refusals,
    roster::Role,
    standing::Standing,
    status::Progress,
};

/// What a node stores of its part in rollouts.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Following {
    /// What it ran before, until the whole cluster has settled on what it runs now.
    pub before: Option<Generation>,
    pub trial: Option<Trial>,
    pub failure: Option<Failure>,
    /// The cluster has been restored, so the same number may stand for another generation.
    pub is_unsure: bool,
    pub last_serial: u64,
    /// How often an evenkeel that is not installed yet has been started, since its trial began or ended.
    pub agent_starts: u32,
    /// Every program that a generation has brought into the store.
    pub programs: BTreeSet<Sha256>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Trial {
    pub turn: Turn,
    /// The turn's one-way program has answered.
    pub is_crossed: bool,
}

/// The goal, as this node would run it.
#[derive(Clone, Debug, PartialEq)]
pub struct Candidate {
    pub generation: Generation,
    /// The programs to have in the store before it counts as ready.
    pub programs: Vec<AssetSet>,
    pub trust: BTreeMap<Authority, String>,
    /// Absent: nothing differs.
    pub effect: Option<Effect>,
}

impl NodeState {
    pub fn goal(&self) -> Option<Goal> {
        self.share.as_ref().map(|share| share.goal)
    }

    pub fn is_rolling(&self) -> bool {
        self.goal().is_some_and(|goal| goal.is_rolling)
    }

    fn running(&self) -> Option<u64> {
        self.last_good.as_ref().filter(|_| !self.following.is_unsure).map(|good| good.number)
    }

    /// Whether it runs what the whole cluster has settled on, or makes the generations itself.
    pub fn is_on_settled(&self) -> bool {
        self.publishes() || self.goal().is_some_and(|goal| goal.settled == self.desired.number)
    }

    /// Whether `up` with this file asks more of a controller than a change to itself that it can take back by itself.
    pub fn needs_rollout(&self, file: &Config, source: Option<Source>) -> bool {
        let (now, is_anothers) = (&self.desired, |node: &&Node| node.name.iter().any(|it| *it != self.identity.name));
        let asked = file.cluster.kubernetes.version.filter(|it| Some(*it) != now.config.cluster.kubernetes.version);
        let own_programs = |config: &Config| {
            Vec::from_iter(config.cluster.assets.programs.iter().map(|(name, download)| (*name, download.sha256)))
        };
        let proposal = Proposal { config: file.clone(), document: None, origins: Default::default(), source };
        let next = self.next_generation(proposal);
        let is_upgrade = asked.zip(now.assets.as_ref()).is_some_and(|(asked, running)| asked != running.kubernetes)
            || own_programs(&next.config) != own_programs(&now.config)
            || next.request.extras != now.request.extras;
        let is_shared = (&next.config.cluster, &next.request) != (&now.config.cluster, &now.request)
            || file.nodes.iter().filter(is_anothers).any(|node| !now.config.nodes.contains(node));
        self.serves() && self.last_good.is_some() && (is_upgrade || (is_shared && !self.is_alone()))
    }

    /// The generation that it lacks, if it lacks one.
    pub fn lacking(&self) -> Option<Ask> {
        let (goal, base) = (self.goal()?, self.following.before.as_ref().or(self.last_good.as_ref())?);
        let follows = goal.is_rolling || self.desired.is_followed || !self.is_alone();
        let has_failed = self.following.failure.as_ref().is_some_and(|failure| failure.counts(goal));
        let lacks = goal.generation > 0 && self.running() != Some(goal.generation);
        (self.standing == Standing::Member && follows && lacks && !has_failed)
            .then_some(Ask { generation: goal.generation, since: base.number })
    }

    /// The way back needs no controller's word, and brings the node's own document back too.
    pub fn way_back(&self) -> Option<&Generation> {
        self.following
            .before
            .as_ref()
            .filter(|before| self.lacking().is_some_and(|ask| ask.generation == before.number))
    }

    /// `assignment` is absent for the way back.
    pub fn candidate(&self, assignment: Option<&Assignment>) -> Result<Candidate, Diagnosis> {
        let now = self.last_good.as_ref().unwrap_or(&self.desired);
        let generation = match assignment {
            Some(assignment) => self.generation_of(assignment),
            None => self.way_back().unwrap_or(now).clone(),
        };
        let refuse = |problems: Vec<evenkeel_config::Problem>| Diagnosis {
            details: problems.into_iter().map(|problem| problem.located(&generation.origins).to_string()).collect(),
            ..Diagnosis::new("the config does not fit this node")
        };
        let (old, new) = (Side::of(now), Side::of(&generation));
        let mut problems = refusals::on_node(old, new, &self.identity, self.role);
        problems.extend(self.refuse_interface(old, new).filter(|_| assignment.is_some()));
        if !problems.is_empty() {
            return Err(refuse(problems));
        }
        let restarts = difference::restarted(old, new, &self.identity, self.role).map_err(refuse)?;
        let kubelet = |generation: &Generation| generation.assets.as_ref()?.version_of(Program::Kubelet);
        let effect = Effect {
            restarts_etcd: restarts.iter().any(|component| component.is_etcd()),
            restarts_api: restarts.contains(&evenkeel_config::Component::KubeApiserver) || now.keys != generation.keys,
            needs_drain: kubelet(now).zip(kubelet(&generation)).is_some_and(|(was, is)| !was.same_minor(is)),
        };
        let trust = assignment.map_or_else(|| self.trust.clone(), |assignment| assignment.trust.clone());
        // A worker's config names no authority.
        let has_new_trust = self.role == Role::Worker && trust != self.trust;
        Ok(Candidate {
            effect: (!runs_alike(now, &generation) || has_new_trust).then_some(effect),
            programs: generation.assets.iter().chain(assignment.map(|it| &it.further)).cloned().collect(),
            trust,
            generation,
        })
    }

    fn generation_of(&self, assignment: &Assignment) -> Generation {
        let Assignment { generation: number, config, document, origins, request, assets, keys, .. } =
            assignment.clone();
        let base = self.following.before.as_ref().or(self.last_good.as_ref()).unwrap_or(&self.desired);
        let mut documents = Documents { config, origins };
        // Among other nodes' documents, its own is known by its name.
        let document = document.or_else(|| {
            let own = Node { name: Some(self.identity.name.clone()), ..base.node().cloned().unwrap_or_default() };
            let is_needed = base.node().is_some() || !documents.config.nodes.is_empty();
            is_needed.then(|| documents.push(own, &base.origins, base.document))
        });
        let (Documents { config, origins }, assets) = (documents, Some(assets));
        Generation {
            number,
            config,
            document,
            origins,
            request,
            assets,
            keys,
            is_followed: true,
            ..self.desired.clone()
        }
    }

    /// The turn in which it is to try the goal now.
    pub fn turn_to_take(&self) -> Option<Turn> {
        let (share, ask) = (self.share.as_ref()?, self.lacking()?);
        let turn = share.me.course.turn.filter(|turn| turn.stage == Stage::Changing && !turn.is_void(share.goal))?;
        let is_trying = self.following.trial.is_some_and(|it| it.is_crossed || it.turn.generation == ask.generation);
        (!is_trying).then_some(turn)
    }

    pub fn follow(&mut self, candidate: &Candidate, turn: Turn) {
        let is_the_same = candidate.effect.is_none() && !self.is_on_trial();
        let serial = if is_the_same { self.desired.serial } else { self.next_serial() };
        self.following.before = self.following.before.take().or(self.last_good.clone());
        self.desired = Generation { epoch: self.desired.epoch, serial, ..candidate.generation.clone() };
        (self.trust, self.rejected) = (candidate.trust.clone(), None);
        (self.following.last_serial, self.following.failure) = (serial.max(self.following.last_serial), None);
        (self.following.trial, self.following.agent_starts) = (Some(Trial { turn, is_crossed: false }), 0);
        if is_the_same {
            self.keep(self.desired.clone());
        }
    }

    /// Takes a generation that has passed verification as the one to go back to.
    pub fn keep(&mut self, generation: Generation) {
        if generation.serial == self.desired.serial && self.following.trial.take().is_some() {
            self.founded = generation.assets.as_ref().and_then(DataVersions::of).or(self.founded);
            (self.following.is_unsure, self.following.agent_starts) = (false, 0);
        }
        self.last_good = Some(generation);
        self.tidy();
    }

    /// Notes that the one-way program has answered, so that its data may have changed for good.
    pub fn cross(&mut self) {
        self.following.trial.iter_mut().for_each(|trial| trial.is_crossed = true);
        self.founded = self.desired.assets.as_ref().and_then(DataVersions::of).or(self.founded);
    }

    /// Ends a trial that has not failed.
    fn withdraw(&mut self) {
        if let Some((_, good)) = self.following.trial.take().zip(self.last_good.clone()) {
            self.desired = good;
        }
    }

    /// The cluster may have rolled the generation back while the host was off, so it must be asked for again.
    pub fn after_boot(&mut self) {
        if self.following.trial.is_some_and(|trial| trial.turn.one_way.is_none() && !trial.is_crossed) {
            self.withdraw();
        }
    }

    /// Lets go of what the cluster's goal has made pointless.
    pub(crate) fn tidy(&mut self) {
        let Some(goal) = self.goal() else { return };
        if self.following.trial.is_some_and(|trial| trial.turn.is_void(goal) && !trial.is_crossed) {
            self.withdraw();
        }
        let is_back = self.following.before.as_ref().map(|before| before.number) == self.running();
        if self.following.trial.is_none() && (is_back || self.running() == Some(goal.settled)) {
            self.following.before = None;
        }
    }

    /// `readiness` is that of the lacking generation. `is_at_rest` says that no restart is left from its last change.
    pub fn report(&self, readiness: &Progress<Candidate>, is_at_rest: bool, renews: bool) -> Option<Report> {
        let (share, good) = (self.share.as_ref()?, self.last_good.as_ref()?);
        let (goal, lacking) = (share.goal, self.lacking());
        let failure = match readiness {
            Progress::Failed(diagnosis) if lacking.is_some() => {
                Some(Failure { generation: goal.generation, attempt: goal.attempt, diagnosis: diagnosis.clone() })
            }
            _ => self.following.failure.clone().filter(|failure| failure.counts(goal)),
        };
        let candidate = readiness.done().filter(|it| lacking.is_some_and(|ask| ask.generation == it.generation.number));
        let is_through = |turn: &Turn| {
            let has_outcome = lacking.is_none() || failure.is_some() || turn.is_void(goal);
            turn.stage == Stage::Changing && has_outcome && self.following.trial.is_none() && is_at_rest
        };
        Some(Report {
            running: self.running(),
            kubelet: good.assets.as_ref().and_then(|set| set.version_of(Program::Kubelet)),
            ready: candidate.map(|candidate| Ready { generation: goal.generation, effect: candidate.effect }),
            through: share.me.course.turn.filter(is_through).map(|turn| turn.id).or(share.me.course.report.through),
            renews: renews && !self.is_alone(),
            failure,
        })
    }

    /// The programs in the store that nothing needs. While anything can still be rolled back there are none.
    pub fn unused_programs(&self) -> BTreeSet<Sha256> {
        let is_settled = !self.is_rolling() && self.following.before.is_none() && self.lacking().is_none();
        match &self.desired.assets {
            Some(set) if is_settled && self.last_good.as_ref() == Some(&self.desired) => {
                &self.following.programs - &set.digests().collect()
            }
            _ => BTreeSet::new(),
        }
    }
}

/// Add-ons, other nodes' documents, and where lines were written, make no difference to a node.
fn runs_alike(one: &Generation, other: &Generation) -> bool {
    let own = |generation: &Generation| Node { name: None, ..generation.node().cloned().unwrap_or_default() };
    let shared = |generation: &Generation| Cluster { addons: BTreeMap::new(), ..generation.config.cluster.clone() };
    (shared(one), own(one), &one.assets, &one.keys) == (shared(other), own(other), &other.assets, &other.keys)
}
