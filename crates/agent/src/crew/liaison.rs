//! Directs the tasks by which a node takes part in its cluster.

use evenkeel_config::Component;
use evenkeel_pki::Authority;
use evenkeel_plan::{
    keeping::Findings,
    key_needs, metrics,
    node_api::{self, Application, Milestone, Sync},
    node_object::{Registered, Registration},
    record::Publication,
    recovery,
    rollout::Report,
    roster::{Role, Share},
    stages::Reach,
    standing::{self, Heard, Standing},
    status::{Progress, Status},
};
use tokio::sync::watch;

use super::{addons::Addons, safeguards::Safeguards};
use crate::{
    cluster::{Charter, Office, steward::Steward},
    inspection,
    local::{Applied, Local},
    supervisor::Supervisor,
    tasks::{
        epoch::{self, Epochs},
        keys::Keys,
        listener::{self, Bulletin, Listener, Notice},
        metrics::Metrics,
        node::{self, NodeObject},
        objects::Objects,
        reach::Reaching,
        record::Record,
        talk::{self, Talk},
        volume_mounts::{VolumeMounts, Wanted},
    },
    worker::{Rounds, Waker, Worker},
};

pub struct Liaison {
    office: Office,
    bulletin: watch::Sender<Bulletin>,
    listener: Worker<Listener>,
    metrics: Worker<Metrics>,
    epochs: Worker<Epochs>,
    talk: Worker<Talk>,
    keys: Worker<Keys>,
    reach: Worker<Reaching>,
    record: Worker<Record>,
    objects: Worker<Objects>,
    steward: Worker<Steward>,
    node: Worker<NodeObject>,
    volume_mounts: Worker<VolumeMounts>,
    pub addons: Addons,
    pub safeguards: Safeguards,
    /// The generation for which the objects have been applied.
    objects_stand_for: Option<u64>,
    /// Without the administrators' binding, Helm would be refused.
    has_bound_admins: bool,
}

/// How far the liaison's tasks are.
pub struct Ties {
    pub listener: Progress,
    pub keys: Progress,
    pub record: Progress,
    pub objects: Progress,
    pub node: Progress<Option<Registered>>,
    pub membership: Progress,
}

impl Liaison {
    pub fn new(local: &Local, waker: &Waker) -> Self {
        let (office, bulletin) = (Office::new(local.clients(), local.layout.clone()), watch::Sender::new(None));
        let epochs = Epochs::new(office.clone());
        let of_controller = (local.node.role == Role::Controller).then(|| office.router());
        let looks = inspection::routes::router(bulletin.subscribe(), local.layout.clone());
        let volume_mounts = VolumeMounts::new(local.layout.clone());
        let of_volumes = volume_mounts.router(bulletin.subscribe());
        let routes = epochs.router().merge(looks).merge(of_volumes).merge(of_controller.unwrap_or_default());
        let keys = Keys { controllers: local.controllers(), layout: local.layout.clone(), deliveries: 0 };
        Self {
            listener: Worker::spawn(Listener::new(bulletin.subscribe(), routes), waker),
            metrics: Worker::spawn(Metrics { bulletin: bulletin.subscribe(), layout: local.layout.clone() }, waker),
            epochs: Worker::spawn(epochs, waker),
            talk: Worker::spawn(Talk::new(local.controllers(), local.node.receipt.clone()), waker),
            keys: Worker::spawn(keys, waker),
            reach: Worker::spawn(Reaching(local.clients()), waker),
            record: Worker::spawn(Record(local.clients()), waker),
            objects: Worker::spawn(Objects(office.clone()), waker),
            steward: Worker::spawn(Steward(office.clone()), waker),
            node: Worker::spawn(NodeObject(local.controllers()), waker),
            volume_mounts: Worker::spawn(volume_mounts, waker),
            addons: Addons::new(office.clone(), waker),
            safeguards: Safeguards::new(&office, local, waker),
            objects_stand_for: None,
            has_bound_admins: false,
            office,
            bulletin,
        }
    }

    /// The tasks that a command waits for. The others run without an end.
    pub fn rounds(&self) -> [&dyn Rounds; 5] {
        [&self.listener, &self.keys, &self.record, &self.objects, &self.node]
    }

    pub fn reach(&self) -> Reach {
        self.reach.progress().done().copied().unwrap_or_default()
    }

    pub fn warnings(&self) -> Vec<String> {
        let mut warnings = self.volume_mounts.progress().done().cloned().unwrap_or_default();
        warnings.extend(metrics::warning(&self.metrics.progress()));
        warnings
    }

    pub fn heard(&self) -> Option<Heard> {
        self.talk.progress().done().map(|(heard, _)| heard.clone())
    }

    /// A controller that has news of a restore, or of its own address.
    pub fn herald(&self) -> Option<std::net::SocketAddr> {
        self.epochs.progress().done().copied().flatten()
    }

    /// Rises each time that keys have been written to the disk.
    pub fn deliveries(&self) -> Option<u64> {
        self.keys.progress().done().copied()
    }

    pub fn direct(&mut self, local: &Local, supervisor: &Supervisor, dns_image: Option<&str>) -> Ties {
        let (node, applied) = (&local.node, local.applied.as_ref().filter(|_| !local.node.is_out()));
        let balancer = applied.and(supervisor.healthy_pid(Component::Balancer));
        self.reach.direct(balancer.filter(|_| node.has_other_voters()));
        let has =
            |component| balancer.is_some() && (supervisor.is_healthy(component) || self.reach().covers(component));
        let (has_etcd, has_api) = (has(Component::Etcd) && node.is_founded(), has(Component::KubeApiserver));

        let charter = applied.zip(local.secrets.as_ref()).map(|(applied, secrets)| Charter {
            node_id: node.id.clone(),
            node_api: node.own_node_api(),
            epoch: recovery::epoch::of(node),
            key: node.key.clone(),
            secrets: secrets.clone(),
            cluster: applied.generation.config.cluster.clone(),
            assets: applied.assets.clone(),
            generation: applied.generation.number,
        });
        self.office.set(charter);
        self.safeguards.direct(local, supervisor, has_etcd, &self.talk.progress().bare());
        // What its API server must not serve, it must not write to the record either.
        let may_publish = has_etcd && self.safeguards.restriction(node, Component::KubeApiserver).is_none();
        let metrics_port = node.desired.config.cluster.agent.metrics_port;
        self.metrics.direct(metrics_port.map(|port| (node.identity.address, port).into()));
        self.epochs.direct(Some(epoch::Input::of(local).filter(|_| self.safeguards.may_talk())));
        // The kubelet would mount them again for its pods.
        let has_left = node.is_out() && !supervisor.is_running(Component::Kubelet);
        self.volume_mounts.direct(Some(if has_left { Wanted::Unmounted } else { Wanted::Mounted }));
        let on_duty = node.serves() && node.share.is_some();
        self.steward.direct((on_duty && has_etcd).then_some(()));

        let object = applied.zip(node.share.as_ref()).filter(|_| has_api).map(|(applied, share)| node::Input {
            registration: Registration::of(&applied.generation.config.cluster, applied.generation.node()),
            entry: (share.me.profile.clone(), share.me.phase.is_joining()),
            kubelet: supervisor.healthy_pid(Component::Kubelet),
        });
        let talk = self
            .talk
            .progress()
            .and_then(|(_, objection)| objection.clone().map_or(Progress::Done(()), Progress::Failed));
        let objects = self.direct_objects(local, on_duty && has_api);
        self.has_bound_admins |= on_duty && objects.done().is_some();
        self.addons.direct(local, dns_image.filter(|_| on_duty && has_api && self.has_bound_admins));
        Ties {
            listener: self.listener.direct(Some((!node.is_duplicate()).then(|| listener_input(local)))),
            keys: match key_needs::of(node, local.secrets.is_some(), rendered_here(local).is_some()) {
                None if node.role == Role::Controller && local.secrets.is_some() => self.rest(&self.keys),
                input => self.keys.direct(input).bare(),
            },
            record: match node.is_alone() {
                true => self.record.direct(publication(local).filter(|_| may_publish).zip(local.secrets.clone())),
                false => self.rest(&self.record),
            },
            objects,
            node: self.node.direct(object),
            membership: node
                .membership(&talk, applied.map(|applied| &applied.profile))
                .and_then(|()| applied.map_or(Progress::Pending, |applied| node.posts_progress(&applied.posts))),
        }
    }

    /// Pauses a task that this node has no need of.
    fn rest<T: crate::worker::Task>(&self, worker: &Worker<T>) -> Progress {
        worker.direct(None);
        Progress::Done(())
    }

    fn direct_objects(&mut self, local: &Local, can_work: bool) -> Progress {
        // Controllers of two generations would undo each other's work.
        if !local.node.serves() || !local.node.is_on_settled() {
            return self.rest(&self.objects);
        }
        let revision = local.node.share.as_ref().map(|share| share.revision);
        let wanted = local.applied.as_ref().filter(|_| can_work).map(|applied| applied.generation.serial);
        let progress = self.objects.direct(wanted.zip(revision));
        match progress {
            // Each step of another node's join changes the roster, and that must not make this one look unhealthy.
            Progress::Working(_) if self.objects_stand_for == wanted => return Progress::Done(()),
            Progress::Done(()) => self.objects_stand_for = wanted,
            _ => self.objects_stand_for = None,
        }
        progress
    }

    /// Tells the controllers how the node is.
    pub fn report(
        &self,
        local: &Local,
        status: &Status,
        reached: Option<Milestone>,
        findings: &Findings,
        course: Option<Report>,
    ) {
        let node = &local.node;
        let readers = node.share.iter().flat_map(Share::status_readers).collect();
        let document = node.last_good.as_ref().unwrap_or(&node.desired).node().cloned().unwrap_or_default();
        self.bulletin.send_replace(Some(Notice { status: status.clone(), document, readers }));
        self.talk.direct(match (&node.standing, &node.share) {
            _ if node.is_out() || !self.safeguards.may_talk() => None,
            (Standing::Joining { ticket, .. }, None) => standing::first_profile(node).map(|profile| {
                let (ticket, id, identity) = (ticket.clone(), node.id.clone(), node.identity.clone());
                talk::Input::Apply(Application { ticket, id, identity, profile, generation: node.inherited }.into())
            }),
            // The founder has nobody to talk to before it has written the record.
            (Standing::Member, None) if self.record.progress().done().is_none() => None,
            _ => {
                let applied = rendered_here(local);
                let sync = Sync {
                    profile: applied
                        .filter(|_| reached != Some(Milestone::GaveUp))
                        .map(|applied| applied.profile.clone()),
                    address: applied.filter(|_| !node.is_joining()).map(|_| node.identity.address),
                    refused_address: None,
                    posts: applied.and_then(|applied| node.reports(&applied.posts, findings)),
                    epoch: Some(recovery::epoch::of(node)),
                    reached,
                    course: course.filter(|_| !node.is_joining()),
                    version: Some(node_api::VERSION),
                    newer_than: None,
                    receipt: None,
                };
                Some(talk::Input::Sync(sync.into(), local.herald))
            }
        });
    }
}

/// After a move, the profile and the posts are those of the new address only once it is rendered.
fn rendered_here(local: &Local) -> Option<&Applied> {
    local.applied.as_ref().filter(|applied| applied.profile.endpoints.node_api.ip() == local.node.identity.address)
}

fn listener_input(local: &Local) -> listener::Input {
    let authority = local.secrets.as_ref().and_then(|secrets| secrets.authority(Authority::NodeApi).ok());
    let signer = authority.map(|authority| authority.active.clone());
    listener::Input { address: local.node.own_node_api(), key: local.node.key.clone(), signer }
}

fn publication(local: &Local) -> Option<Publication> {
    let node = &local.node;
    Some(Publication {
        cluster_id: node.cluster_id.clone(),
        me: standing::founding_member(node, local.applied.as_ref()?.profile.clone()).ok()?,
        generation: node.desired.clone(),
        last_good: node.last_good.clone(),
        publishes: node.publishes(),
    })
}
