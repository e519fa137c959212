//! A cluster of real node states around a real membership. Only the hosts, the clock and the drains are made up.

use std::{collections::BTreeMap, time::Duration};

use evenkeel_api::{
    assets::{Arch, Asset, AssetSet, Binary},
    diagnosis::Diagnosis,
    membership::{Member, Membership, Phase, Role},
    node_api::Refusal,
    node_state::{NodeState, generations::Generation},
    record::generations::{Made, Spec},
    rollout::{
        Rollout, RolloutOptions,
        messages::{AssignmentRequest, RolloutRequest, Target},
        progress::{Effect, Stage, Turn},
    },
    status::Progress,
};
use evenkeel_config::{Arg, Component, Sha256, Version};
use evenkeel_pki::{Keyring, Secrets, SymmetricKey};

use crate::{
    membership::admission::{
        assets_for, config_for,
        tests::{member, membership_of},
    },
    node::heartbeat::{self, ClusterAnswer},
    rollout::{
        advance::{self, Duty, ObservedNode},
        assignment::assign,
        begin,
        following::{self, Candidate},
        generation::tests::running,
        node_rollback, phases, record_report, registration, view,
    },
};

const BATCH: u16 = 2;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    /// It refuses the generation before any turn.
    Unfit,
    Fails,
    FailsPastNoReturn,
    /// Its change is never verified, and never fails.
    Hangs,
    /// It does not work after its Node was registered again.
    FailsWithSubnet,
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
    pub membership: Membership,
    /// By the number in their names, controllers first.
    pub hosts: BTreeMap<u8, Host>,
    pub specs: BTreeMap<u64, Spec>,
    /// The generation and the nodes of each set of changes that the leader began together.
    pub waves: Vec<(u64, Vec<u8>)>,
    /// The newest generation with which a node has passed a point of no return.
    irreversible: u64,
    /// Absent: `candidate`, which makes keys and renders twice, is replaced by a comparison of the binaries
    /// and the network.
    pub secrets: Option<Secrets>,
}

pub fn asset(version: &str) -> Asset {
    let version: Version = version.parse().unwrap();
    Asset { sha256: Sha256([(version.minor * 5 + version.patch) as u8; 32]), size: 1, version }
}

pub fn binaries(etcd: &str, kubernetes: &str) -> AssetSet {
    let etcd = asset(etcd);
    let kubernetes = asset(kubernetes);
    let of = |it: Binary| (it, if it.name().starts_with("etcd") { etcd.clone() } else { kubernetes.clone() });
    let binaries = Binary::ALL.map(of).into();
    AssetSet {
        arch: Arch::HOST,
        kubernetes: kubernetes.version,
        binaries,
        cni_plugins: BTreeMap::new(),
        extras: Vec::new(),
        releases: BTreeMap::new(),
    }
}

pub fn flag(component: Component, level: u8) -> impl FnOnce(&mut Target) {
    let value = Arg(vec![level.to_string()]);
    move |target| _ = target.config.cluster.components.entry(component).or_default().args.insert("--v".into(), value)
}

pub fn upgrade(etcd: &str, kubernetes: &str) -> impl FnOnce(&mut Target) {
    |target| target.assets = binaries(etcd, kubernetes)
}

impl Cluster {
    /// Three controllers and the workers, all on generation 1.
    pub fn with_workers(workers: u8) -> Self {
        let role = |number| if number <= 3 { Role::Controller } else { Role::Worker };
        let members: Vec<_> = (1..=3 + workers).map(|number| member(number, role(number), Phase::Member)).collect();
        let set = binaries("3.5.32", "1.33.0");
        let secrets = Secrets::generate(0).unwrap();
        let Generation { config, request, origins, .. } = running().generations.desired;
        let assets = Some(set.clone());
        let keys = Some(Keyring::of(SymmetricKey::generate().unwrap()));
        let spec = Spec {
            config,
            request,
            assets,
            origins,
            given: BTreeMap::new(),
            replaced: Vec::new(),
            steps: Vec::new(),
            keys,
            made: None,
        };
        let host = |member: &Member| {
            let Member { id, identity, role, .. } = member.clone();
            let given = assign(member, AssignmentRequest { generation: 1, since: 0 }, &spec, &spec, &secrets).unwrap();
            let mut node = NodeState { id, identity, role, trust: given.trust, ..running() };
            node.generations.desired.config.cluster = config_for(role, &spec.config.cluster);
            node.generations.desired.assets = Some(assets_for(role, &set));
            node.generations.desired.keys = given.keys;
            let first = node.generations.desired.clone();
            following::confirm(&mut node, first);
            Host { node, silence: None, has_etcd: true, fault: None, fetched: None }
        };
        let hosts = (1..).zip(members.iter().map(host)).collect();
        let membership = Membership { epoch: 1, generation: 1, ..membership_of(members) };
        let specs = [(1, spec)].into();
        let mut cluster = Self { membership, hosts, specs, waves: Vec::new(), irreversible: 0, secrets: Some(secrets) };
        cluster.settle();
        cluster
    }

    pub fn host(&mut self, number: u8) -> &mut Host {
        self.hosts.get_mut(&number).unwrap()
    }

    pub fn rollout(&self) -> &Rollout {
        self.membership.changes.rollout.as_ref().unwrap()
    }

    pub fn running(&self) -> Vec<u64> {
        self.hosts.values().map(|host| host.node.generations.desired.number).collect()
    }

    pub fn waves_of(&self, generation: u64) -> Vec<&[u8]> {
        self.waves.iter().filter(|wave| wave.0 == generation).map(|wave| &*wave.1).collect()
    }

    pub fn order(&self, change: impl FnOnce(&mut Target)) -> RolloutRequest {
        let from = self.membership.basis();
        let Spec { config, origins, request, assets, .. } = self.specs[&from].clone();
        let mut target = Target {
            config,
            origins,
            request,
            assets: assets.unwrap(),
            given: Default::default(),
            replaced: Vec::new(),
            steps: Vec::new(),
        };
        change(&mut target);
        let id = self.membership.revision.to_string();
        let options = RolloutOptions { batch: Some(BATCH), skips_drains: false };
        RolloutRequest { id, from, target: Some(target.into()), options, command: "apply".into() }
    }

    pub fn begin(&mut self, order: &RolloutRequest) -> Result<(), Refusal> {
        let key = SymmetricKey::generate().unwrap();
        let made = Made { at: 0, by: "n1".into(), command: "".into(), from: Some(order.from) };
        let spec = begin::begin(&mut self.membership, order, &self.specs[&order.from], key, made)?;
        self.specs.insert(self.membership.changes.newest, spec);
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
            host.node.generations.after_boot();
        }
    }

    fn candidate(&self, node: &NodeState, ask: AssignmentRequest) -> Option<Candidate> {
        let is_way_back = node_rollback::rollback_target(node).is_some();
        if !is_way_back && ask.generation != self.membership.goal().generation {
            return None;
        }
        let spec = &self.specs[&ask.generation];
        let last = &self.specs[&self.membership.destination()];
        if let Some(secrets) = &self.secrets {
            let assignment = assign(&self.membership.members[&node.id], ask, spec, last, secrets).unwrap();
            return Some(following::candidate(node, (!is_way_back).then_some(&assignment)).unwrap());
        }
        let now = node.generations.last_good.clone()?;
        let is = assets_for(node.role, spec.assets.as_ref()?);
        let differs = |binary| now.assets.as_ref().unwrap().version_of(binary) != is.version_of(binary);
        let [restarts_etcd, restarts_api, needs_drain] =
            [Binary::Etcd, Binary::KubeApiserver, Binary::Kubelet].map(differs);
        let network = &spec.config.cluster.network;
        let is_change = now.assets.as_ref() != Some(&is) || now.config.cluster.network != *network;
        let effect = is_change.then_some(Effect { restarts_etcd, restarts_api, needs_drain });
        let mut generation = Generation { number: ask.generation, assets: Some(is), ..now };
        generation.config.cluster.network = network.clone();
        Some(Candidate { generation, binaries: Vec::new(), trust: BTreeMap::new(), effect })
    }

    /// One pass of a node's loop. It acts on the answer that it got in the last one, which may be out of date.
    pub fn step(&mut self, number: u8) {
        let Host { node, silence: None, fault, fetched, .. } = &self.hosts[&number] else { return };
        let fault_of = |generation| fault.filter(|fault| fault.0 == generation).map(|fault| fault.1);
        let serial = node.generations.last_good.as_ref().unwrap().serial;
        let fault = fault_of(node.generations.desired.number);
        let readiness = match following::missing_generation(node) {
            None => Progress::Pending,
            Some(ask) if fault_of(ask.generation) == Some(Fault::Unfit) => Progress::Failed(Diagnosis::new("unfit")),
            Some(ask) => {
                let known = fetched.as_ref().filter(|it| (it.0, it.1.generation.number) == (serial, ask.generation));
                let candidate = known.map(|it| it.1.clone()).or_else(|| self.candidate(node, ask));
                candidate.map_or(Progress::Pending, Progress::Done)
            }
        };
        let Host { node, fetched, .. } = self.hosts.get_mut(&number).unwrap();
        if let Some((turn, candidate)) = following::turn_to_take(node).zip(readiness.done()) {
            following::follow(node, candidate, turn);
        } else if node.generations.is_unconfirmed() {
            let is_one_way = node
                .generations
                .following
                .unconfirmed
                .is_some_and(|it| it.turn.one_way.is_some() && !it.is_irreversible);
            match fault {
                None | Some(Fault::FailsPastNoReturn | Fault::Hangs) if is_one_way => {
                    following::pass_point_of_no_return(node);
                    self.irreversible = self.irreversible.max(node.generations.desired.number);
                }
                None => following::confirm(node, node.generations.desired.clone()),
                Some(Fault::Hangs) => {}
                Some(_) => {
                    assert!(node_rollback::roll_back(node, node.generations.desired.serial, Diagnosis::new("it broke")))
                }
            }
        }
        let member = &self.membership.members[&node.id];
        if !member.rollout_progress.is_registering() {
            node.secondary_pod_subnet = member.secondary_pod_subnet;
        }
        let is_verified = fault != Some(Fault::FailsWithSubnet);
        if !is_verified && registration::turn_to_verify(node).is_some() {
            registration::fail(node, Diagnosis::new("it broke"));
        }
        if let Some(report) = following::report(node, &readiness, true, is_verified, false) {
            record_report(&mut self.membership, &node.id, &report, 0);
        }
        *fetched = if let Progress::Done(candidate) = readiness { Some((serial, candidate)) } else { None };
        self.membership.revision += 1;
        heartbeat::apply_answer(
            node,
            &ClusterAnswer::MembershipView(self.membership.view_of(&self.membership.members[&node.id]).into()),
        );
    }

    fn turns(&self) -> impl Iterator<Item = (u8, Turn)> {
        (1..).zip(self.membership.members.values()).filter_map(|(number, it)| Some((number, it.rollout_progress.turn?)))
    }

    /// One round of the leader, five seconds after the last. The first controller that is up is the leader.
    pub fn lead(&mut self) {
        self.hosts.values_mut().flat_map(|host| &mut host.silence).for_each(|it| *it += Duration::from_secs(5));
        let leader = self.hosts.values().take(3).find(|host| host.silence.is_none());
        let Some(leader) = leader.filter(|_| advance::has_work(&self.membership)) else { return };
        for member in self.membership.members.clone().values() {
            let progress = &mut self.membership.members.get_mut(&member.id).unwrap().rollout_progress;
            match progress.turn {
                Some(turn) if turn.stage == Stage::Draining => {
                    progress.turn = Some(Turn { stage: turn.stage_after_drain(), ..turn });
                }
                Some(turn) if turn.stage == Stage::Uncordoning => progress.turn = None,
                _ if progress.saved_node.is_some() => progress.finish_registering(),
                _ if progress.is_registering() => {
                    let cluster = &leader.node.generations.desired.config.cluster;
                    registration::save(&mut self.membership, member, Some("a Node".into()), cluster, &[]).unwrap();
                }
                _ => {}
            }
        }
        let observe = |member: &Member| {
            let Host { silence, has_etcd, .. } = self.hosts[&member.identity.name[1..].parse::<u8>().unwrap()];
            (member.id.clone(), ObservedNode { silence, etcd: silence.is_none() && has_etcd, api: silence.is_none() })
        };
        let seen = advance::nodes_to_observe(&self.membership).into_iter().map(observe).collect();
        self.membership.revision += 1;
        if let Some(duty) = advance::advance(&mut self.membership, &seen, &leader.node.id, None) {
            let Rollout { id, from, phases, .. } = self.rollout().clone();
            if duty == Duty::LayOut {
                let [base, target] = [from, self.rollout().target()].map(|number| self.specs[&number].clone());
                self.specs.extend(phases::lay_out(&base, &target, &phases));
            }
            advance::report_duty(&mut self.membership, &id, duty, Ok("n1:backup".into()));
        }
        let begun = self.turns().filter(|(_, turn)| turn.is_change && turn.id == self.membership.revision);
        let wave: Vec<_> = begun.map(|(number, _)| number).collect();
        self.waves.extend((!wave.is_empty()).then(|| (self.membership.goal().generation, wave)));
    }

    /// What must hold after every step.
    pub fn check(&self) {
        assert!(self.turns().filter(|(number, _)| *number <= 3).count() <= 1, "two controllers change at once");
        let changing = self.turns().filter(|(number, turn)| *number > 3 && turn.is_change);
        assert!(changing.count() <= BATCH.into(), "more workers than a batch change at once");
        assert!(self.membership.goal().generation >= self.irreversible, "it has rolled back past a point of no return");
        let is_dual_stack = |host: &Host| host.node.generations.desired.config.cluster.network.pod_cidrs.len() == 2;
        assert!(
            self.hosts.values().take(3).all(is_dual_stack)
                || self.membership.members.values().all(|member| member.secondary_pod_subnet.is_none()),
            "a controller manager with one pod range has met a Node with two subnets"
        );
        let minors = |binary| {
            let sets = self.hosts.values().filter_map(|host| host.node.generations.desired.assets.as_ref());
            sets.filter_map(move |set| Some(set.version_of(binary)?.minor))
        };
        for binary in [Binary::KubeControllerManager, Binary::Kubelet] {
            assert!(minors(binary).max() <= minors(Binary::KubeApiserver).min(), "{binary:?} is ahead of the API");
        }
        let newest_api = minors(Binary::KubeApiserver).max().unwrap();
        for (binary, most) in [(Binary::KubeApiserver, 1), (Binary::KubeControllerManager, 1), (Binary::Kubelet, 3)] {
            assert!(minors(binary).min().unwrap() + most >= newest_api, "{binary:?} is too far behind the API");
        }
    }

    fn round(&mut self) {
        for number in 1..=self.hosts.len() as u8 {
            self.step(number);
            self.check();
        }
        self.lead();
        self.check();
    }

    #[track_caller]
    pub fn run_until(&mut self, is_there: impl Fn(&Self) -> bool) {
        let got_there = (0..200).any(|_| {
            self.round();
            is_there(self)
        });
        assert!(got_there, "stuck at {:#?}", view::of(&self.membership));
    }

    /// Runs for long enough that all has happened that can, but not for so long that a silent node counts as lost.
    pub fn settle(&mut self) {
        let mut quiet = 0;
        for _ in 0..300 {
            let before = Membership { revision: 0, ..self.membership.clone() };
            self.round();
            quiet = if before == (Membership { revision: 0, ..self.membership.clone() }) { quiet + 1 } else { 0 };
            if quiet == 6 {
                return;
            }
        }
        panic!("it never comes to rest: {:#?}", view::of(&self.membership));
    }
}
