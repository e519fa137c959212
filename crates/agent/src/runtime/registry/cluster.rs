//! Directs the tasks by which a node takes part in its cluster.

use evenkeel_api::{
    membership::{MembershipView, Role},
    node_api::{self, Application, Heartbeat, Milestone},
    node_object::Registered,
    node_state::cluster_view::JoinState,
    record::Publication,
    rollout::progress::RolloutReport,
    status::{Progress, Status},
};
use evenkeel_config::Component;
use evenkeel_pki::CertificateAuthority;
use evenkeel_plan::{
    certificates::needs,
    diagnostics::metrics,
    etcd::local_members::Findings,
    kubernetes::node_object::Registration,
    membership::join_state,
    node::{heartbeat::ClusterAnswer, stages::Reach},
    recovery,
};
use tokio::sync::watch;

use super::{addons::Addons, safeguards::Safeguards};
use crate::{
    certificates::Keys,
    clients::cluster_store::{ClusterStore, StoreContext},
    components::{reach::Reaching, supervisor::Supervisor},
    diagnostics::{metrics::Metrics, routes},
    kubernetes::{
        node_object::{self, NodeObject},
        objects::Objects,
    },
    node::{
        heartbeat::{self, Heartbeats},
        local::{Applied, Local},
    },
    recovery::epoch::{self, Epochs},
    rollout::record::Record,
    runtime::{
        leader::Leader,
        reconciler::{Handle, Rounds, Waker},
    },
    server::listener::{self, Bulletin, Listener, Notice},
    storage::mounts::{VolumeMounts, Wanted},
};
use evenkeel_plan::etcd::local_members;

pub struct ClusterReconcilers {
    cluster_store: ClusterStore,
    bulletin: watch::Sender<Bulletin>,
    listener: Handle<Listener>,
    metrics: Handle<Metrics>,
    epochs: Handle<Epochs>,
    heartbeat: Handle<Heartbeats>,
    keys: Handle<Keys>,
    reach: Handle<Reaching>,
    record: Handle<Record>,
    objects: Handle<Objects>,
    leader: Handle<Leader>,
    node: Handle<NodeObject>,
    volume_mounts: Handle<VolumeMounts>,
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

impl ClusterReconcilers {
    pub fn new(local: &Local, waker: &Waker) -> Self {
        let cluster_store = ClusterStore::new(local.clients(), local.layout.clone());
        let bulletin = watch::Sender::new(None);
        let epochs = Epochs::new(cluster_store.clone());
        let of_controller = (local.node.role == Role::Controller).then(|| cluster_store.router());
        let looks = routes::router(bulletin.subscribe(), local.layout.clone());
        let volume_mounts = VolumeMounts::new(local.layout.clone());
        let of_volumes = volume_mounts.router(bulletin.subscribe());
        let routes = epochs.router().merge(looks).merge(of_volumes).merge(of_controller.unwrap_or_default());
        let keys = Keys { controllers: local.controllers(), layout: local.layout.clone(), deliveries: 0 };
        Self {
            listener: Handle::spawn(Listener::new(bulletin.subscribe(), routes), waker),
            metrics: Handle::spawn(Metrics { bulletin: bulletin.subscribe(), layout: local.layout.clone() }, waker),
            epochs: Handle::spawn(epochs, waker),
            heartbeat: Handle::spawn(Heartbeats::new(local.controllers(), local.node.cluster.receipt.clone()), waker),
            keys: Handle::spawn(keys, waker),
            reach: Handle::spawn(Reaching(local.clients()), waker),
            record: Handle::spawn(Record(local.clients()), waker),
            objects: Handle::spawn(Objects(cluster_store.clone()), waker),
            leader: Handle::spawn(Leader(cluster_store.clone()), waker),
            node: Handle::spawn(NodeObject(local.controllers()), waker),
            volume_mounts: Handle::spawn(volume_mounts, waker),
            addons: Addons::new(cluster_store.clone(), waker),
            safeguards: Safeguards::new(&cluster_store, local, waker),
            objects_stand_for: None,
            has_bound_admins: false,
            cluster_store,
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

    pub fn heard(&self) -> Option<ClusterAnswer> {
        self.heartbeat.progress().done().map(|(heard, _)| heard.clone())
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
        let node = &local.node;
        let applied = local.applied.as_ref().filter(|_| !local.node.cluster.is_out());
        let balancer = applied.and(supervisor.healthy_pid(Component::Balancer));
        self.reach.direct(balancer.filter(|_| local_members::has_other_voters(node)));
        let has =
            |component| balancer.is_some() && (supervisor.is_healthy(component) || self.reach().covers(component));
        let has_etcd = has(Component::Etcd) && node.is_bootstrapped();
        let has_api = has(Component::KubeApiserver);

        let store_context = applied.zip(local.secrets.as_ref()).map(|(applied, secrets)| StoreContext {
            node_id: node.id.clone(),
            node_api: node.own_node_api(),
            epoch: recovery::epoch::of(node),
            key: node.key.clone(),
            secrets: secrets.clone(),
            cluster: applied.generation.config.cluster.clone(),
            assets: applied.assets.clone(),
            generation: applied.generation.number,
        });
        self.cluster_store.set(store_context);
        self.safeguards.direct(local, supervisor, has_etcd, &self.heartbeat.progress().bare());
        // What its API server must not serve, it must not write to the record either.
        let may_publish = has_etcd && self.safeguards.restriction(node, Component::KubeApiserver).is_none();
        let metrics_port = node.generations.desired.config.cluster.agent.metrics_port;
        self.metrics.direct(metrics_port.map(|port| (node.identity.address, port).into()));
        self.epochs.direct(Some(epoch::Input::of(local).filter(|_| self.safeguards.may_heartbeat())));
        // The kubelet would mount them again for its pods.
        let has_left = node.cluster.is_out() && !supervisor.is_running(Component::Kubelet);
        self.volume_mounts.direct(Some(if has_left { Wanted::Unmounted } else { Wanted::Mounted }));
        let on_duty = node.serves() && node.cluster.membership_view.is_some();
        self.leader.direct((on_duty && has_etcd).then_some(()));

        let object =
            applied.zip(node.cluster.membership_view.as_ref()).filter(|_| has_api).map(|(applied, membership_view)| {
                node_object::Input {
                    registration: Registration::of(&applied.generation.config.cluster, applied.generation.node()),
                    entry: (membership_view.me.profile.clone(), membership_view.me.phase.is_joining()),
                    kubelet: supervisor.healthy_pid(Component::Kubelet),
                }
            });
        let heartbeat = self
            .heartbeat
            .progress()
            .and_then(|(_, objection)| objection.clone().map_or(Progress::Done(()), Progress::Failed));
        let objects = self.direct_objects(local, on_duty && has_api);
        self.has_bound_admins |= on_duty && objects.done().is_some();
        self.addons.direct(local, dns_image.filter(|_| on_duty && has_api && self.has_bound_admins));
        Ties {
            listener: self.listener.direct(Some((!node.cluster.is_duplicate()).then(|| listener_input(local)))),
            keys: match needs::of(node, local.secrets.is_some(), rendered_here(local).is_some()) {
                None if node.role == Role::Controller && local.secrets.is_some() => self.rest(&self.keys),
                input => self.keys.direct(input).bare(),
            },
            record: match node.cluster.is_alone() {
                true => self.record.direct(publication(local).filter(|_| may_publish).zip(local.secrets.clone())),
                false => self.rest(&self.record),
            },
            objects,
            node: self.node.direct(object),
            membership: join_state::membership_progress(node, &heartbeat, applied.map(|applied| &applied.profile))
                .and_then(|()| {
                    applied.map_or(Progress::Pending, |applied| {
                        local_members::etcd_members_progress(node, &applied.etcd_members)
                    })
                }),
        }
    }

    /// Pauses a task that this node has no need of.
    fn rest<T: crate::runtime::reconciler::Reconciler>(&self, worker: &Handle<T>) -> Progress {
        worker.direct(None);
        Progress::Done(())
    }

    fn direct_objects(&mut self, local: &Local, can_work: bool) -> Progress {
        // Controllers of two generations would undo each other's work.
        if !local.node.serves() || !local.node.is_on_settled() {
            return self.rest(&self.objects);
        }
        let revision = local.node.cluster.membership_view.as_ref().map(|membership_view| membership_view.revision);
        let wanted = local.applied.as_ref().filter(|_| can_work).map(|applied| applied.generation.serial);
        let progress = self.objects.direct(wanted.zip(revision));
        match progress {
            // Each step of another node's join changes the membership, and that must not make this one look unhealthy.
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
        rollout_progress: Option<RolloutReport>,
    ) {
        let node = &local.node;
        let readers = node.cluster.membership_view.iter().flat_map(MembershipView::status_readers).collect();
        let document = node
            .generations
            .last_good
            .as_ref()
            .unwrap_or(&node.generations.desired)
            .node()
            .cloned()
            .unwrap_or_default();
        self.bulletin.send_replace(Some(Notice { status: status.clone(), document, readers }));
        self.heartbeat.direct(match (&node.cluster.join_state, &node.cluster.membership_view) {
            _ if node.cluster.is_out() || !self.safeguards.may_heartbeat() => None,
            (JoinState::Joining { token_secret, .. }, None) => join_state::first_profile(node).map(|profile| {
                let token_secret = token_secret.clone();
                let id = node.id.clone();
                let identity = node.identity.clone();
                heartbeat::Input::Apply(
                    Application { token_secret, id, identity, profile, generation: node.cluster.inherited }.into(),
                )
            }),
            // The first controller has nobody to talk to before it has written the record.
            (JoinState::Member, None) if self.record.progress().done().is_none() => None,
            _ => {
                let applied = rendered_here(local);
                let sync = Heartbeat {
                    profile: applied
                        .filter(|_| reached != Some(Milestone::GaveUp))
                        .map(|applied| applied.profile.clone()),
                    address: applied.filter(|_| !node.cluster.is_joining()).map(|_| node.identity.address),
                    refused_address: None,
                    etcd_members: applied
                        .and_then(|applied| local_members::reports(node, &applied.etcd_members, findings)),
                    epoch: Some(recovery::epoch::of(node)),
                    reached,
                    rollout_progress: rollout_progress.filter(|_| !node.cluster.is_joining()),
                    version: Some(node_api::VERSION),
                    newer_than: None,
                    receipt: None,
                };
                Some(heartbeat::Input::Sync(sync.into(), local.herald))
            }
        });
    }
}

/// After a move, the profile and the etcd members are those of the new address only once it is rendered.
fn rendered_here(local: &Local) -> Option<&Applied> {
    local.applied.as_ref().filter(|applied| applied.profile.endpoints.node_api.ip() == local.node.identity.address)
}

fn listener_input(local: &Local) -> listener::Input {
    let ca = local.secrets.as_ref().and_then(|secrets| secrets.ca(CertificateAuthority::NodeApi).ok());
    let signer = ca.map(|ca| ca.active.clone());
    listener::Input { address: local.node.own_node_api(), key: local.node.key.clone(), signer }
}

fn publication(local: &Local) -> Option<Publication> {
    let node = &local.node;
    Some(Publication {
        cluster_id: node.cluster_id.clone(),
        me: join_state::bootstrap_member(node, local.applied.as_ref()?.profile.clone()).ok()?,
        generation: node.generations.desired.clone(),
        last_good: node.generations.last_good.clone(),
        publishes: node.publishes(),
    })
}
