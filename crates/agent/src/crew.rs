//! Gives each task its input, and gathers how far they are.

use evenkeel_config::{Component, Provider};
use evenkeel_plan::{
    assets::Program,
    node_object::{self, Readiness, Registered},
    objects::{self, Dns},
    stages::Work,
    status::{Images, Progress},
};
use tokio::sync::watch;

use crate::{
    local::{Applied, Local},
    supervisor::Supervisor,
    tasks::{
        assets::{self, Assets, Fetched, Known},
        housekeeping::Housekeeping,
        images::{Archives, OwnImages, Runtime},
        network::{self, Network},
        node::{self, NodeObject},
        objects::Objects,
        overlay::{self, Overlay},
        record::Record,
        verify::{self, Subject, Verify},
    },
    worker::{Waker, Worker},
};

pub struct Crew {
    known: watch::Sender<Known>,
    assets: Worker<Assets>,
    own_images: Worker<OwnImages>,
    archives: Worker<Archives>,
    network: Worker<Network>,
    overlay: Worker<Overlay>,
    housekeeping: Worker<Housekeeping>,
    record: Worker<Record>,
    objects: Worker<Objects>,
    node: Worker<NodeObject>,
    verify: Worker<Verify>,
    round: u64,
    proven: Option<verify::Input>,
}

impl Crew {
    pub fn new(local: &Local, waker: &Waker) -> Self {
        let known = watch::Sender::default();
        Self {
            assets: Worker::spawn(Assets::new(local.layout.store(), known.subscribe()), waker),
            own_images: Worker::spawn(
                OwnImages { clients: local.clients(), containerd_root: local.layout.containerd_root() },
                waker,
            ),
            archives: Worker::spawn(Archives::new(local.clients()), waker),
            network: Worker::spawn(Network::new(local.layout.clone()), waker),
            overlay: Worker::spawn(Overlay::new(local.clients()), waker),
            housekeeping: Worker::spawn(Housekeeping, waker),
            record: Worker::spawn(Record(local.clients()), waker),
            objects: Worker::spawn(Objects(local.clients()), waker),
            node: Worker::spawn(NodeObject(local.clients()), waker),
            verify: Worker::spawn(Verify(local.clients()), waker),
            known,
            round: 0,
            proven: None,
        }
    }

    /// Makes every task look again now, and asks for a new proof.
    pub fn look_again(&mut self) {
        self.round += 1;
        self.rounds().iter().for_each(|rounds| rounds.look_again());
    }

    pub fn has_looked_again(&self) -> bool {
        self.rounds().iter().all(|rounds| rounds.has_looked_again())
    }

    fn rounds(&self) -> [&dyn crate::worker::Rounds; 9] {
        [
            &self.assets,
            &self.own_images,
            &self.archives,
            &self.network,
            &self.overlay,
            &self.housekeeping,
            &self.record,
            &self.objects,
            &self.node,
        ]
    }

    pub fn fetch(&self, local: &Local) -> Progress<Fetched> {
        let desired = &local.node.desired;
        self.known.send_replace(Known { resolved: desired.assets.clone(), origins: desired.origins.clone() });
        self.assets.direct(Some(assets::Input {
            request: desired.request.clone(),
            environment: local.node.fetch_environment.clone(),
        }))
    }

    /// Directs every task but the verification, which needs their results.
    pub fn direct(&self, local: &Local, supervisor: &Supervisor, fetched: &Progress<Fetched>) -> Work {
        let (node, applied) = (&local.node, local.applied.as_ref());
        let built_in = fetched.done().and_then(|fetched| fetched.images.as_ref());
        let runtime = applied.zip(supervisor.healthy_pid(Component::Containerd)).and_then(|(applied, pid)| {
            let ctr = applied.assets.programs.get(&Program::Ctr)?;
            Some(Runtime {
                ctr: local.layout.asset(ctr.sha256, Program::Ctr.name()),
                needs_local_flag: ctr.version.major >= 2,
                pid,
            })
        });
        let with_etcd = applied.filter(|_| node.is_founded() && supervisor.is_healthy(Component::Etcd));
        let with_api = applied.filter(|_| supervisor.is_healthy(Component::KubeApiserver));
        let objects = with_api.zip(built_in).map(|(applied, images)| {
            objects::all(&Dns {
                image: &images.coredns.name,
                address: applied.ranges.dns_service(),
                domain: &applied.generation.config.cluster.network.cluster_domain,
                resolvers: &applied.platform.resolvers,
                taints: applied.generation.node().map_or(&[], |node| &node.taints),
            })
        });
        let dns = objects.iter().flatten().find(|object| object["kind"] == "Deployment").cloned();
        let node_object = |applied: &Applied| node::Input {
            name: node.identity.name.clone(),
            wanted: node_object::Wanted::of(applied.generation.node()),
            dns,
            subnet_in_use: node.last_good.is_some().then_some(node.pod_subnet),
            kubelet: supervisor.healthy_pid(Component::Kubelet),
        };
        let names = built_in.map(|images| Images {
            pause: images.pause.name.clone(),
            helper: images.helper.name.clone(),
            coredns: images.coredns.name.clone(),
        });
        self.overlay.direct(applied.and_then(|applied| overlay::Input::of(node, applied)));
        Work {
            provider: node.desired.config.cluster.network.provider,
            assets: fetched.and_then(|_| names.map_or(Progress::Working("building the images".into()), Progress::Done)),
            files: local.progress.clone(),
            own_images: self.own_images.direct(runtime.clone().zip(built_in.cloned())),
            archives: self.archives.direct(runtime),
            network: self.network.direct(applied.map(|applied| network::Input::of(node, applied))),
            housekeeping: self.housekeeping.direct(Some(local.layout.clone())),
            record: self
                .record
                .direct(with_etcd.map(|applied| (crate::tasks::record::sole_node(node), applied.secrets.clone()))),
            objects: self.objects.direct(objects),
            node: self.node.direct(with_api.map(node_object)),
        }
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

fn subject(local: &Local, supervisor: &Supervisor, work: &Work) -> Option<Subject> {
    let applied = local.applied.as_ref()?;
    let process = |(component, spec): (&Component, &evenkeel_plan::render::ProcessSpec)| {
        Some((*component, (supervisor.healthy_pid(*component)?, spec.probe)))
    };
    let network = &applied.generation.config.cluster.network;
    let service = (format!("kubernetes.default.svc.{}", network.cluster_domain), applied.ranges.api_service());
    let service = match (network.provider, work.registered()) {
        (Provider::Vxlan, _) | (_, Some(Registered { readiness: Readiness::Ready, .. })) => Some(service),
        (_, Some(Registered { readiness: Readiness::AwaitsNetwork, .. })) => None,
        _ => return None,
    };
    Some(Subject {
        generation: applied.generation.number,
        processes: applied.specs.iter().map(process).collect::<Option<_>>()?,
        node: local.node.identity.name.clone(),
        image: work.assets.done()?.helper.clone(),
        service,
    })
}
