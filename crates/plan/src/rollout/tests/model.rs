//! A cluster of real node states around a real roster. Only the hosts, the clock and the drains are made up.

use std::{collections::BTreeMap, time::Duration};

use evenkeel_config::{Arg, Component, Sha256, Version};
use evenkeel_pki::{Keyring, Secrets, SymmetricKey};

use crate::{
    admission::{
        assets_for, config_for,
        tests::{member, roster_of},
    },
    assets::{Arch, Asset, AssetSet, Program},
    diagnose::Diagnosis,
    node_api::Refusal,
    node_state::{Generation, NodeState, tests::running},
    record::generations::{Made, Spec},
    rollout::{
        Effect, Manner, Rollout, Stage, Turn,
        advance::{self, Duty, Sighting},
        assignment::{Ask, assign},
        begin::{self, Order, Target},
        following::Candidate,
        hear, legs,
    },
    roster::{Member, Phase, Role, Roster},
    standing::Heard,
    status::Progress,
};

const BATCH: u16 = 2;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    /// It refuses the generation before any turn.
    Unfit,
    Fails,
    FailsOnceCrossed,
    /// Its trial has no outcome.
    Hangs,
}

#[derive(Clone)]
pub struct Host {
    pub node: NodeState,
    /// Absent: it is up.
    pub silence: Option<Duration>,
    pub has_etcd: bool,
    /// With the generation that brings it out.
    pub fault: Option<(u64, Fault)>,
    /// With the serial of the generation that it was worked out against.
    fetched: Option<(u64, Candidate)>,
}

#[derive(Clone)]
pub struct Cluster {
    pub roster: Roster,
    /// By the number in their names, controllers first.
    pub hosts: BTreeMap<u8, Host>,
    pub specs: BTreeMap<u64, Spec>,
    /// The generation and the nodes of each set of trials that the steward began together.
    pub waves: Vec<(u64, Vec<u8>)>,
    /// The newest generation with which a node has passed a point of no return.
    crossed: u64,
    /// Absent: `candidate`, which makes keys and renders twice, is replaced by a comparison of the programs.
    pub secrets: Option<Secrets>,
}

pub fn asset(version: &str) -> Asset {
    let version: Version = version.parse().unwrap();
    Asset { sha256: Sha256([(version.minor * 5 + version.patch) as u8; 32]), size: 1, version }
}

pub fn programs(etcd: &str, kubernetes: &str) -> AssetSet {
    let (etcd, kubernetes) = (asset(etcd), asset(kubernetes));
    let of = |it: Program| (it, if it.name().starts_with("etcd") { etcd.clone() } else { kubernetes.clone() });
    let programs = Program::ALL.map(of).into();
    AssetSet {
        arch: Arch::HOST,
        kubernetes: kubernetes.version,
        programs,
        cni_plugins: BTreeMap::new(),
        extras: Vec::new(),
    }
}

pub fn flag(component: Component, level: u8) -> impl FnOnce(&mut Target) {
    let value = Arg(vec![level.to_string()]);
    move |target| _ = target.config.cluster.components.entry(component).or_default().args.insert("--v".into(), value)
}

pub fn upgrade(etcd: &str, kubernetes: &str) -> impl FnOnce(&mut Target) {
    |target| target.assets = programs(etcd, kubernetes)
}

impl Cluster {
    /// Three controllers and the workers, all on generation 1.
    pub fn with_workers(workers: u8) -> Self {
        let role = |number| if number <= 3 { Role::Controller } else { Role::Worker };
        let members: Vec<_> = (1..=3 + workers).map(|number| member(number, role(number), Phase::Member)).collect();
        let (set, secrets) = (programs("3.5.26", "1.33.0"), Secrets::generate(0).unwrap());
        let Generation { config, request, origins, .. } = running().desired;
        let (assets, keys) = (Some(set.clone()), Some(Keyring::of(SymmetricKey::generate().unwrap())));
        let spec =
            Spec { config, request, assets, origins, given: BTreeMap::new(), replaced: Vec::new(), keys, made: None };
        let host = |member: &Member| {
            let Member { id, identity, role, .. } = member.clone();
            let given = assign(member, Ask { generation: 1, since: 0 }, &spec, &spec, &secrets).unwrap();
            let mut node = NodeState { id, identity, role, trust: given.trust, ..running() };
            node.desired.config.cluster = config_for(role, &spec.config.cluster);
            (node.desired.assets, node.desired.keys) = (Some(assets_for(role, &set)), given.keys);
            node.keep(node.desired.clone());
            Host { node, silence: None, has_etcd: true, fault: None, fetched: None }
        };
        let hosts = (1..).zip(members.iter().map(host)).collect();
        let (roster, specs) = (Roster { epoch: 1, generation: 1, ..roster_of(members) }, [(1, spec)].into());
        let mut cluster = Self { roster, hosts, specs, waves: Vec::new(), crossed: 0, secrets: Some(secrets) };
        cluster.settle();
        cluster
    }

    pub fn host(&mut self, number: u8) -> &mut Host {
        self.hosts.get_mut(&number).unwrap()
    }

    pub fn rollout(&self) -> &Rollout {
        self.roster.changes.rollout.as_ref().unwrap()
    }

    pub fn running(&self) -> Vec<u64> {
        self.hosts.values().map(|host| host.node.desired.number).collect()
    }

    pub fn waves_of(&self, generation: u64) -> Vec<&[u8]> {
        self.waves.iter().filter(|wave| wave.0 == generation).map(|wave| &*wave.1).collect()
    }

    pub fn order(&self, change: impl FnOnce(&mut Target)) -> Order {
        let from = self.roster.basis();
        let Spec { config, origins, request, assets, .. } = self.specs[&from].clone();
        let mut target = Target {
            config,
            origins,
            request,
            assets: assets.unwrap(),
            given: Default::default(),
            replaced: Vec::new(),
        };
        change(&mut target);
        let (id, manner) = (self.roster.revision.to_string(), Manner { batch: Some(BATCH), skips_drains: false });
        Order { id, from, target: Some(target.into()), manner, command: "apply".into() }
    }

    pub fn begin(&mut self, order: &Order) -> Result<(), Refusal> {
        let (key, made) = (
            SymmetricKey::generate().unwrap(),
            Made { at: 0, by: "n1".into(), command: "".into(), from: Some(order.from) },
        );
        let spec = begin::begin(&mut self.roster, order, &self.specs[&order.from], key, made)?;
        self.specs.insert(self.roster.changes.newest, spec);
        Ok(())
    }

    pub fn apply(&mut self, change: impl FnOnce(&mut Target)) {
        self.begin(&self.order(change)).unwrap();
    }

    pub fn switch_off(&mut self, number: u8) {
        self.host(number).silence.get_or_insert_default();
    }

    pub fn switch_on(&mut self, number: u8) {
        let host = self.host(number);
        if host.silence.take().is_some() {
            host.fetched = None;
            host.node.after_boot();
        }
    }

    fn candidate(&self, node: &NodeState, ask: Ask) -> Option<Candidate> {
        let is_way_back = node.way_back().is_some();
        if !is_way_back && ask.generation != self.roster.goal().generation {
            return None;
        }
        let (spec, last) = (&self.specs[&ask.generation], &self.specs[&self.roster.destination()]);
        if let Some(secrets) = &self.secrets {
            let assignment = assign(&self.roster.members[&node.id], ask, spec, last, secrets).unwrap();
            return Some(node.candidate((!is_way_back).then_some(&assignment)).unwrap());
        }
        let (now, is) = (node.last_good.clone()?, assets_for(node.role, spec.assets.as_ref()?));
        let differs = |program| now.assets.as_ref().unwrap().version_of(program) != is.version_of(program);
        let [restarts_etcd, restarts_api, needs_drain] =
            [Program::Etcd, Program::KubeApiserver, Program::Kubelet].map(differs);
        let effect = (now.assets.as_ref() != Some(&is)).then_some(Effect { restarts_etcd, restarts_api, needs_drain });
        let generation = Generation { number: ask.generation, assets: Some(is), ..now };
        Some(Candidate { generation, programs: Vec::new(), trust: BTreeMap::new(), effect })
    }

    /// One pass of a node's loop. It acts on what it heard in the last one, which may be out of date.
    pub fn step(&mut self, number: u8) {
        let Host { node, silence: None, fault, fetched, .. } = &self.hosts[&number] else { return };
        let fault_of = |generation| fault.filter(|fault| fault.0 == generation).map(|fault| fault.1);
        let (serial, fault) = (node.last_good.as_ref().unwrap().serial, fault_of(node.desired.number));
        let readiness = match node.lacking() {
            None => Progress::Pending,
            Some(ask) if fault_of(ask.generation) == Some(Fault::Unfit) => Progress::Failed(Diagnosis::new("unfit")),
            Some(ask) => {
                let known = fetched.as_ref().filter(|it| (it.0, it.1.generation.number) == (serial, ask.generation));
                let candidate = known.map(|it| it.1.clone()).or_else(|| self.candidate(node, ask));
                candidate.map_or(Progress::Pending, Progress::Done)
            }
        };
        let Host { node, fetched, .. } = self.hosts.get_mut(&number).unwrap();
        if let Some((turn, candidate)) = node.turn_to_take().zip(readiness.done()) {
            node.follow(candidate, turn);
        } else if node.is_on_trial() {
            let can_cross = node.following.trial.is_some_and(|it| it.turn.one_way.is_some() && !it.is_crossed);
            match fault {
                None | Some(Fault::FailsOnceCrossed | Fault::Hangs) if can_cross => {
                    node.cross();
                    self.crossed = self.crossed.max(node.desired.number);
                }
                None => node.keep(node.desired.clone()),
                Some(Fault::Hangs) => {}
                Some(_) => assert!(node.roll_back(node.desired.serial, Diagnosis::new("it broke"))),
            }
        }
        if let Some(report) = node.report(&readiness, true, false) {
            hear(&mut self.roster, &node.id, &report, 0);
        }
        *fetched = if let Progress::Done(candidate) = readiness { Some((serial, candidate)) } else { None };
        self.roster.revision += 1;
        node.hear(&Heard::Share(self.roster.share_of(&self.roster.members[&node.id]).into()));
    }

    fn turns(&self) -> impl Iterator<Item = (u8, Turn)> {
        (1..).zip(self.roster.members.values()).filter_map(|(number, it)| Some((number, it.course.turn?)))
    }

    /// One round of the steward, five seconds after the last. The first controller that is up coordinates.
    pub fn tend(&mut self) {
        self.hosts.values_mut().flat_map(|host| &mut host.silence).for_each(|it| *it += Duration::from_secs(5));
        let coordinator = self.hosts.values().take(3).find(|host| host.silence.is_none());
        let Some(coordinator) = coordinator.filter(|_| advance::has_work(&self.roster)) else { return };
        for course in self.roster.members.values_mut().map(|member| &mut member.course) {
            course.turn.take_if(|turn| turn.stage == Stage::Uncordoning);
            course.turn.iter_mut().for_each(|turn| turn.stage = Stage::Changing);
        }
        let sight = |member: &Member| {
            let Host { silence, has_etcd, .. } = self.hosts[&member.identity.address.octets()[3]];
            (member.id.clone(), Sighting { silence, etcd: silence.is_none() && has_etcd, api: silence.is_none() })
        };
        let seen = advance::to_look_at(&self.roster).into_iter().map(sight).collect();
        self.roster.revision += 1;
        if let Some(duty) = advance::advance(&mut self.roster, &seen, &coordinator.node.id) {
            let Rollout { id, from, legs, .. } = self.rollout().clone();
            let (last, earlier) = legs.split_last().unwrap();
            for leg in earlier.iter().filter(|_| duty == Duty::LayOut) {
                let spec = legs::mix(&self.specs[&from], &self.specs[&last.generation], leg.part, leg.generation);
                self.specs.insert(leg.generation, spec);
            }
            advance::report_duty(&mut self.roster, &id, duty, Ok("n1:backup".into()));
        }
        let begun = self.turns().filter(|(_, turn)| turn.is_trial && turn.id == self.roster.revision);
        let wave: Vec<_> = begun.map(|(number, _)| number).collect();
        self.waves.extend((!wave.is_empty()).then(|| (self.roster.goal().generation, wave)));
    }

    /// What must hold after every step.
    pub fn check(&self) {
        assert!(self.turns().filter(|(number, _)| *number <= 3).count() <= 1, "two controllers change at once");
        let trials = self.turns().filter(|(number, turn)| *number > 3 && turn.is_trial);
        assert!(trials.count() <= BATCH.into(), "more workers than a batch change at once");
        assert!(self.roster.goal().generation >= self.crossed, "it has turned back past a point of no return");
        let minors = |program| {
            let sets = self.hosts.values().filter_map(|host| host.node.desired.assets.as_ref());
            sets.filter_map(move |set| Some(set.version_of(program)?.minor))
        };
        for program in [Program::KubeControllerManager, Program::Kubelet] {
            assert!(minors(program).max() <= minors(Program::KubeApiserver).min(), "{program:?} is ahead of the API");
        }
    }

    fn round(&mut self) {
        for number in 1..=self.hosts.len() as u8 {
            self.step(number);
            self.check();
        }
        self.tend();
        self.check();
    }

    #[track_caller]
    pub fn run_until(&mut self, is_there: impl Fn(&Self) -> bool) {
        let got_there = (0..200).any(|_| {
            self.round();
            is_there(self)
        });
        assert!(got_there, "stuck at {:#?}", crate::rollout::view::of(&self.roster));
    }

    /// Runs for long enough that all has happened that can, but not for so long that a silent node counts as lost.
    pub fn settle(&mut self) {
        let mut quiet = 0;
        for _ in 0..300 {
            let before = Roster { revision: 0, ..self.roster.clone() };
            self.round();
            quiet = if before == (Roster { revision: 0, ..self.roster.clone() }) { quiet + 1 } else { 0 };
            if quiet == 6 {
                return;
            }
        }
        panic!("it never comes to rest: {:#?}", crate::rollout::view::of(&self.roster));
    }
}
