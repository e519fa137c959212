//! Gives each task its input, and gathers how far they are.

mod addons;
mod cluster;
mod etcd;
mod rollout;
mod safeguards;

use evenkeel_api::{
    assets::{Binary, ExtraKind, Source},
    membership::Role,
    node_object::{Readiness, Registered},
    node_state::NodeState,
    status::{Images, Progress},
};
use evenkeel_assets::ClusterAccess;
use evenkeel_config::{Component, Provider};
use evenkeel_plan::{components::leader_election::ELECTED, node::stages::Work};
use tokio::sync::watch;

use self::{
    cluster::{ClusterReconcilers, Ties},
    etcd::EtcdReconcilers,
    rollout::RolloutReconcilers,
};
use super::reconciler::{Handle, Rounds, Waker};
use crate::{
    components::{leader_election::Leadership, supervisor::Supervisor},
    network::{
        self, Network,
        overlay::{self, Overlay},
    },
    node::{
        assets::{self, Assets, Fetched, Known},
        housekeeping::Housekeeping,
        images::{Archives, OwnImages, Runtime},
        local::Local,
        memory_reservation::RoomForReservation,
        stop_pods::StopPods,
        verify::{self, Subject, Verify},
    },
};

pub struct Registry {
    pub cluster: ClusterReconcilers,
    pub keeper: EtcdReconcilers,
    pub follower: RolloutReconcilers,
    known: watch::Sender<Known>,
    assets: Handle<Assets>,
    own_images: Handle<OwnImages>,
    archives: Handle<Archives>,
    network: Handle<Network>,
    overlay: Handle<Overlay>,
    housekeeping: Handle<Housekeeping>,
    leadership: Handle<Leadership>,
    stop_pods: Handle<StopPods>,
    verify: Handle<Verify>,
    room: Handle<RoomForReservation>,
    round: u64,
    proven: Option<verify::Input>,
}

impl Registry {
    pub fn new(local: &Local, waker: &Waker) -> Self {
        let known = watch::Sender::default();
        let controllers = (local.node.role == Role::Worker).then(|| local.controllers());
        Self {
            cluster: ClusterReconcilers::new(local, waker),
            keeper: EtcdReconcilers::new(local, waker),
            follower: RolloutReconcilers::new(local, waker),
            assets: Handle::spawn(Assets::new(local.layout.store(), known.subscribe()), waker),
            own_images: Handle::spawn(
                OwnImages { clients: local.clients(), containerd_root: local.layout.containerd_root(), tagged: None },
                waker,
            ),
            archives: Handle::spawn(Archives::new(local.clients()), waker),
            network: Handle::spawn(Network::new(local.layout.clone()), waker),
            overlay: Handle::spawn(Overlay::new(local.clients()), waker),
            housekeeping: Handle::spawn(Housekeeping, waker),
            leadership: Handle::spawn(Leadership(local.clients()), waker),
            stop_pods: Handle::spawn(StopPods(local.clients()), waker),
            verify: Handle::spawn(Verify { clients: local.clients(), controllers }, waker),
            room: Handle::spawn(RoomForReservation(local.clients()), waker),
            known,
            round: 0,
            proven: None,
        }
    }

    /// Makes every task look again now, and asks for a new proof.
    pub fn look_again(&mut self) {
        self.round += 1;
        self.rounds().for_each(Rounds::look_again);
        self.cluster.addons.look_again(false);
    }

    pub fn has_looked_again(&self) -> bool {
        self.rounds().all(Rounds::has_looked_again)
    }

    fn rounds(&self) -> impl Iterator<Item = &dyn Rounds> {
        let own: [&dyn Rounds; 6] =
            [&self.assets, &self.own_images, &self.archives, &self.network, &self.overlay, &self.housekeeping];
        own.into_iter().chain(self.cluster.rounds())
    }

    pub fn fetch(&self, local: &Local) -> Progress<Fetched> {
        let node = &local.node;
        let desired = &local.node.generations.desired;
        // A source that was named on another controller may be a file that only that host has.
        let is_from_others =
            desired.request.source == Source::Cluster || (desired.is_followed && !node.is_sole_controller());
        let cluster = is_from_others.then(|| cluster_access(node)).flatten();
        self.known.send_replace(Known { resolved: desired.assets.clone(), origins: desired.origins.clone(), cluster });
        let chosen = Vec::from_iter(desired.assets.clone().filter(|_| desired.is_followed));
        let input =
            assets::Input { request: desired.request.clone(), environment: node.fetch_environment.clone(), chosen };
        self.assets.direct((node.cluster.is_admitted() && !node.cluster.is_out()).then_some(input))
    }

    /// Directs every task but the verification, which needs their results.
    pub fn direct(&mut self, local: &Local, supervisor: &Supervisor, fetched: &Progress<Fetched>) -> Work {
        let node = &local.node;
        let applied = local.applied.as_ref().filter(|_| !local.node.cluster.is_out());
        let built_in = fetched.done().and_then(|fetched| fetched.images.as_ref());
        let runtime = applied.zip(supervisor.healthy_pid(Component::Containerd)).and_then(|(applied, pid)| {
            let ctr = applied.assets.binaries.get(&Binary::Ctr)?;
            Some(Runtime {
                ctr: local.layout.asset(ctr.sha256, Binary::Ctr.name()),
                needs_local_flag: ctr.version.major >= 2,
                pid,
            })
        });
        let names = built_in.map(|images| Images {
            pause: images.pause.name.clone(),
            helper: images.helper.name.clone(),
            coredns: images.coredns.name.clone(),
        });
        let Ties { listener, keys, record, objects, node: registered, membership } =
            self.cluster.direct(local, supervisor, names.as_ref().map(|names| names.coredns.as_str()));
        self.keeper.direct(local, supervisor);
        let starts = ELECTED.into_iter().filter_map(|elected| Some((elected, supervisor.started_at(elected)?)));
        let frees_leases = node.is_sole_controller() && supervisor.is_healthy(Component::KubeApiserver);
        self.leadership.direct(frees_leases.then(|| starts.collect()));
        let provider = node.generations.desired.config.cluster.network.provider;
        let overlay = applied.and_then(|applied| overlay::Input::of(node, applied));
        let overlay = self.overlay.direct(overlay);
        // A node that joined knows its binaries before it has them.
        let has_plugins = fetched.done().is_some() || node.generations.last_good.is_some();
        let extras = applied.iter().flat_map(|it| &it.assets.extras).filter(|extra| extra.kind == ExtraKind::Images);
        let from_config = extras.map(|extra| local.layout.asset(extra.asset.sha256, &extra.name)).collect();
        // The kubelet would start them again.
        let is_deserted = node.cluster.is_out() && !supervisor.is_running(Component::Kubelet);
        let stopped = self.stop_pods.direct(supervisor.healthy_pid(Component::Containerd).filter(|_| is_deserted));
        Work {
            pods_are_stopped: stopped.done().is_some(),
            provider,
            assets: fetched.and_then(|_| names.map_or(Progress::Working("building the images".into()), Progress::Done)),
            files: local.progress.clone(),
            own_images: self.own_images.direct(runtime.clone().zip(built_in.cloned())),
            archives: self.archives.direct(runtime.filter(|_| has_plugins).map(|runtime| (runtime, from_config))),
            network: self
                .network
                .direct(applied.filter(|_| has_plugins).map(|applied| network::Input::of(node, applied))),
            overlay: if provider == Provider::None { Progress::Done(()) } else { overlay },
            housekeeping: self.housekeeping.direct(Some(local.layout.clone())),
            reach: self.cluster.reach(),
            node: registered,
            listener,
            keys,
            record,
            objects,
            membership,
            etcd: match self.cluster.safeguards.new_epoch() {
                Progress::Pending => self.keeper.fault(),
                recovering => recovering,
            },
        }
    }

    /// Pending unless the node has yet to reserve memory. Then done, with the reason if it cannot.
    pub fn room_for_reservation(&self, local: &Local, supervisor: &Supervisor) -> Progress<Option<String>> {
        let reservation = local.applied.as_ref().and_then(|applied| applied.unreserved_memory);
        let is_due = !local.node.reserves_memory && supervisor.is_healthy(Component::Kubelet);
        self.room.direct(reservation.filter(|_| is_due).map(|bytes| (local.node.identity.name.clone(), bytes)))
    }

    /// Gives the state of the standing proof, and that of the one that was last asked for.
    pub fn verify(&mut self, local: &Local, supervisor: &Supervisor, work: &Work, settled: bool) -> [Progress; 2] {
        let subject = subject(local, supervisor, work).filter(|_| settled && work.allows_verification());
        let wanted = subject.map(|subject| verify::Input { subject, round: self.round });
        let mut fresh = self.verify.direct(wanted.clone().filter(|_| self.proven != wanted));
        match fresh {
            Progress::Done(()) => self.proven = wanted.clone(),
            Progress::Retrying(_) => self.proven = None,
            Progress::Pending if wanted.is_some() => fresh = Progress::Done(()),
            _ => {}
        }
        let stands = wanted.zip(self.proven.as_ref()).is_some_and(|(wanted, proven)| wanted.subject == proven.subject);
        [if stands { Progress::Done(()) } else { fresh.clone() }, fresh]
    }
}

fn cluster_access(node: &NodeState) -> Option<ClusterAccess> {
    Some(ClusterAccess { key: node.key.clone(), pins: node.pins().ok()?, controllers: node.contacts() })
}

fn subject(local: &Local, supervisor: &Supervisor, work: &Work) -> Option<Subject> {
    let applied = local.applied.as_ref()?;
    let process = |(component, spec): (&Component, &evenkeel_plan::components::render::ProcessSpec)| {
        Some((*component, (supervisor.healthy_pid(*component)?, spec.probe)))
    };
    let network = &applied.generation.config.cluster.network;
    let service = applied.ranges.probed_service(&applied.generation.config.cluster);
    let service = match (network.provider, work.registered()) {
        (Provider::Vxlan, _) | (_, Some(Registered { readiness: Readiness::Ready, .. })) => Some(service),
        (_, Some(Registered { readiness: Readiness::AwaitsNetwork, .. })) => None,
        _ => return None,
    };
    Some(Subject {
        serial: applied.generation.serial,
        processes: applied
            .specs
            .iter()
            .filter(|(component, _)| Component::ALL.contains(component))
            .map(process)
            .collect::<Option<_>>()?,
        node: local.node.identity.name.clone(),
        image: work.assets.done()?.helper.clone(),
        service,
    })
}
