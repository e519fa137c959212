//! Every reconciler and condition of the agent is registered here. The submodules give each its input.

mod addons;
mod cluster;
mod cluster_duties;
mod etcd;
mod health;
mod network_probe;
mod node;
mod rollout;
mod runtime_files;
mod safeguards;

use std::collections::BTreeMap;

use evenkeel_api::membership::Role;
use evenkeel_config::Component;
use evenkeel_plan::{
    etcd::health::Finding,
    network::{guard, probe},
    node::conditions::{
        Affects, BACKUPS, COMPONENTS, DISKS, MEMBERSHIP, PODS, PRESSURE, ROUTING, StageName, VERIFICATION,
    },
};
use tokio::sync::watch;

use self::{addons::Addons, rollout::CachedCandidate, runtime_files::RuntimeFiles, safeguards::Safeguards};
use super::{
    leader::Leader,
    reconciler::Waker,
    registry::{AwaitedBy, ConditionHandle, Handle, Registry},
};
use crate::{
    addons::{
        RemovedAddons,
        ca_certificates::CaCertificates,
        replication::{KeptContent, Replicator, RequiredContent},
    },
    certificates::Keys,
    clients::cluster_store::ClusterStore,
    components::{
        kube_proxy::KubeProxyRules, kube_proxy_repair::KubeProxyRepair, leader_election::StaleLeases, reach::ReachProbe,
    },
    diagnostics::{metrics::Metrics, routes},
    etcd::{
        disk_reserve::DiskReserve,
        events::{Events, PendingEvents},
        health::{HealthCheck, WatchedMembers},
        maintenance::EtcdMaintenance,
    },
    kubernetes::{dns_rebalance::DnsRebalance, node_object::NodeObject, objects::Objects},
    membership::duplicate::FindOriginal,
    network::{
        Network,
        cni_config::CniConfig,
        dns_relay::DnsRelay,
        firewall::Firewall,
        guard::Guard,
        overlay::Overlay,
        policy::{NetworkPolicies, feed::PolicyFeed},
        probe::NetworkProbe,
        routing::Routing,
    },
    node::{
        assets::{Assets, Known},
        collect::Collect,
        containerd_restart::ContainerdRestart,
        containerd_socket::ContainerdSocket,
        disks::{Disks, HungDisk},
        heartbeat::Heartbeats,
        housekeeping::Housekeeping,
        images::{Archives, OwnImages},
        local::Local,
        memory_reservation::MemoryReservationCheck,
        repairs::RepairEvents,
        selinux::SelinuxLabel,
        stop_pods::StopPods,
        stuck_pods::StuckPods,
        verify::{self, Verify},
    },
    recovery::{
        epoch::Epochs,
        record_check::RecordCheck,
        regression::{Election, NewEpoch},
        scheduled_backups::Snapshots,
    },
    rollout::{assignment::FetchAssignment, record::Record},
    server::listener::{Listener, PublishedStatus},
    storage::{mounts::VolumeMounts, provisioner::VolumeProvisioner},
};

pub struct Reconcilers {
    assets: Handle<Assets>,
    disks: Handle<Disks>,
    keys: Handle<Keys>,
    pub files: ConditionHandle,
    etcd: ConditionHandle,
    pub components: ConditionHandle,
    node_object: Handle<NodeObject>,
    images: Handle<OwnImages>,
    dns_image: ConditionHandle,
    network: Handle<Network>,
    overlay: Handle<Overlay>,
    kube_proxy_rules: Handle<KubeProxyRules>,
    firewall: Handle<Firewall>,
    guard: Handle<Guard>,
    network_policy: Handle<NetworkPolicies>,
    network_policy_sync: ConditionHandle,
    node_api: Handle<Listener>,
    record: Handle<Record>,
    archives: Handle<Archives>,
    housekeeping: Handle<Housekeeping>,
    pressure: ConditionHandle,
    stuck_pods: Handle<StuckPods>,
    objects: Handle<Objects>,
    required_content: Handle<RequiredContent>,
    network_probe: Handle<NetworkProbe>,
    verification: Handle<Verify>,
    dns: ConditionHandle,
    membership: ConditionHandle,

    heartbeat: Handle<Heartbeats>,
    reach: Handle<ReachProbe>,
    routing: Handle<Routing>,
    metrics: Handle<Metrics>,
    dns_relay: Handle<DnsRelay>,
    volume_mounts: Handle<VolumeMounts>,
    stale_leases: Handle<StaleLeases>,
    memory_reservation: Handle<MemoryReservationCheck>,
    kube_proxy_repair: Handle<KubeProxyRepair>,
    repair_events: Handle<RepairEvents>,
    stop_pods: Handle<StopPods>,
    selinux: Handle<SelinuxLabel>,
    ca_certificates: Handle<CaCertificates>,
    containerd_socket: Handle<ContainerdSocket>,
    pub runtime_files: RuntimeFiles,
    containerd_restart: Handle<ContainerdRestart>,
    cni_config: Handle<CniConfig>,

    etcd_health: Handle<HealthCheck>,
    etcd_maintenance: Handle<EtcdMaintenance>,
    etcd_events: Handle<Events>,
    disk_reserve: Handle<DiskReserve>,
    backups: Handle<Snapshots>,

    assignment: Handle<FetchAssignment>,
    staging: Handle<Assets>,
    unused_binaries: Handle<Collect>,

    epochs: Handle<Epochs>,
    duplicate_check: Handle<FindOriginal>,
    record_check: Handle<RecordCheck>,
    epoch_election: Handle<Election>,
    new_epoch: Handle<NewEpoch>,

    leader: Handle<Leader>,
    provisioner: Handle<VolumeProvisioner>,
    dns_rebalance: Handle<DnsRebalance>,
    policy_feed: Handle<PolicyFeed>,
    unwanted_addons: Handle<RemovedAddons>,
    kept_content: Handle<KeptContent>,
    pub addons: Addons,

    pub registry: Registry,
    cluster_store: ClusterStore,
    /// What the node API and the metrics serve.
    pub published_status: watch::Sender<PublishedStatus>,
    pub hung_disk: HungDisk,
    // These change without interrupting a run, unlike an input.
    known_assets: watch::Sender<Known>,
    known_for_staging: watch::Sender<Known>,
    watched_etcd: watch::Sender<Option<WatchedMembers>>,
    other_controllers: watch::Sender<guard::Controllers>,

    pub safeguards: Safeguards,
    /// What the health check has found of each local etcd member, as of this pass.
    pub etcd_findings: BTreeMap<Component, Finding>,
    candidate: Option<CachedCandidate>,
    /// Rises with each command that wants a new verification.
    verification_round: u64,
    last_verified: Option<verify::Input>,
    /// The serial of the generation for which the built-in objects have been applied.
    objects_applied_for: Option<u64>,
    /// Without the administrators' ClusterRoleBinding, Helm would be refused.
    has_bound_admins: bool,
}

impl Reconcilers {
    pub fn start(local: &Local, waker: &Waker) -> Self {
        use AwaitedBy::{AddonCommands, NodeCommands, Nothing};
        const ASSETS: Affects = Affects::stage(StageName::Assets);
        const CORE: Affects = Affects::stage(StageName::Core);
        const ADDONS: Affects = Affects::stage(StageName::Addons);
        const HEALTH: Affects = Affects::health(StageName::Core);
        const NO_STAGE: Affects = Affects::NOTHING;

        let layout = || local.layout.clone();
        let clients = || local.clients();
        let controllers = || local.controllers();
        let cluster_store = ClusterStore::new(clients(), layout());
        let store = || cluster_store.clone();
        let published_status = watch::Sender::new(None);
        let (hung_disk_sender, hung_disk) = watch::channel(None);
        let known_assets = watch::Sender::default();
        let known_for_staging = watch::Sender::default();
        let watched_etcd = watch::Sender::new(None);
        let other_controllers = watch::Sender::default();
        let firewall = Firewall::new(clients(), other_controllers.subscribe());
        let pending_events = PendingEvents::default();

        let epochs = Epochs::new(store());
        let guard = Guard::new(local, other_controllers.subscribe(), epochs.callers());
        let policy_feed = PolicyFeed::new(store());
        let volume_mounts = VolumeMounts::new(layout());
        let replicator = Replicator { cluster_store: store(), controllers: controllers() };
        let required_content = RequiredContent::new(replicator.clone());
        let network_probe = NetworkProbe::new(clients());
        let mut routes = epochs
            .router()
            .merge(network_probe.router())
            .merge(routes::router(published_status.subscribe(), layout()))
            .merge(volume_mounts.router(published_status.subscribe()));
        if local.node.role == Role::Controller {
            routes = routes.merge(cluster_store.router()).merge(replicator.router()).merge(policy_feed.router());
        }
        let assets = Assets::new(local.layout.store(), known_assets.subscribe());
        let staging = Assets::new(local.layout.store(), known_for_staging.subscribe());
        let keys = Keys { controllers: controllers(), layout: layout(), deliveries: 0 };
        let images = OwnImages { clients: clients(), containerd_root: local.layout.containerd_root(), tagged: None };
        let verify = Verify { clients: clients(), controllers: (local.node.role == Role::Worker).then(controllers) };
        let heartbeats = Heartbeats::new(controllers(), local.node.cluster.receipt.clone());
        let metrics = Metrics { published_status: published_status.subscribe(), layout: layout() };
        let etcd_health = HealthCheck::new(clients(), layout(), watched_etcd.subscribe());
        let etcd_maintenance =
            EtcdMaintenance::new(clients(), layout(), watched_etcd.subscribe(), pending_events.clone());
        let etcd_events = Events::new(clients(), watched_etcd.subscribe(), pending_events);

        let mut registry = Registry::new(waker.clone());
        Self {
            // What the node's health depends on. Of two conditions in the same state, a stage shows the earlier one.
            assets: registry.start("assets", ASSETS.fails_change(), NodeCommands, assets),
            disks: registry.start(DISKS, HEALTH, NodeCommands, Disks::new(hung_disk_sender)),
            keys: registry.start("keys", CORE, NodeCommands, keys),
            files: registry.condition("files", CORE.gates_verification().fails_change()),
            etcd: registry.condition("etcd", CORE),
            components: registry.condition(COMPONENTS, CORE),
            node_object: registry.start("node", CORE, NodeCommands, NodeObject(controllers())),
            images: registry.start("images", CORE.gates_verification(), NodeCommands, images),
            dns_image: registry.condition("dns-image", CORE),
            network: registry.start("network", CORE.gates_verification(), NodeCommands, Network::new(layout())),
            overlay: registry.start("overlay", CORE.gates_verification(), NodeCommands, Overlay::new(clients())),
            kube_proxy_rules: registry.start(
                "kube-proxy-rules",
                CORE.gates_verification(),
                NodeCommands,
                KubeProxyRules,
            ),
            firewall: registry.start("firewall", CORE, NodeCommands, firewall),
            guard: registry.start("guard", CORE, NodeCommands, guard),
            network_policy: registry.start("network-policy", HEALTH, NodeCommands, NetworkPolicies::new(controllers())),
            network_policy_sync: registry.condition("network-policy-sync", CORE.gates_verification()),
            node_api: registry.start(
                "node-api",
                CORE,
                NodeCommands,
                Listener::new(published_status.subscribe(), routes),
            ),
            record: registry.start("record", CORE.fails_change(), NodeCommands, Record(clients())),
            archives: registry.start("image-archives", CORE, NodeCommands, Archives::new(clients())),
            housekeeping: registry.start("housekeeping", CORE, NodeCommands, Housekeeping),
            pressure: registry.condition(PRESSURE, HEALTH),
            stuck_pods: registry.start(PODS, HEALTH, Nothing, StuckPods(clients())),
            objects: registry.start(
                "objects",
                ADDONS.gates_verification().fails_change(),
                NodeCommands,
                Objects(store()),
            ),
            required_content: registry.start("addon-content", ADDONS, NodeCommands, required_content),
            network_probe: registry.start(probe::CONDITION, ADDONS, NodeCommands, network_probe),
            // A command asks for a new verification through its input.
            verification: registry.start(VERIFICATION, ADDONS, Nothing, verify),
            dns: registry.condition("dns", ADDONS),
            membership: registry.condition(MEMBERSHIP, ADDONS.fails_change()),

            // The node's other work.
            heartbeat: registry.start("heartbeat", NO_STAGE, Nothing, heartbeats),
            reach: registry.start("control-plane-probe", NO_STAGE, Nothing, ReachProbe(clients())),
            routing: registry.start(ROUTING, NO_STAGE, NodeCommands, Routing::default()),
            metrics: registry.start("metrics", NO_STAGE, Nothing, metrics),
            dns_relay: registry.start("dns-relay", NO_STAGE, Nothing, DnsRelay),
            volume_mounts: registry.start("volume-mounts", NO_STAGE, Nothing, volume_mounts),
            stale_leases: registry.start("stale-leases", NO_STAGE, Nothing, StaleLeases(clients())),
            memory_reservation: registry.start(
                "memory-reservation",
                NO_STAGE,
                Nothing,
                MemoryReservationCheck(clients()),
            ),
            kube_proxy_repair: registry.start("kube-proxy-repair", NO_STAGE, Nothing, KubeProxyRepair::default()),
            repair_events: registry.start("repair-events", NO_STAGE, Nothing, RepairEvents(clients())),
            stop_pods: registry.start("stop-pods", NO_STAGE, Nothing, StopPods(clients())),
            selinux: registry.start("selinux-label", NO_STAGE, Nothing, SelinuxLabel),
            ca_certificates: registry.start("ca-certificates", NO_STAGE, Nothing, CaCertificates),
            containerd_socket: registry.start("containerd-socket", NO_STAGE, Nothing, ContainerdSocket::default()),
            runtime_files: RuntimeFiles::start(&mut registry, local),
            containerd_restart: registry.start("containerd-restart", NO_STAGE, Nothing, ContainerdRestart::default()),
            cni_config: registry.start("cni-config", NO_STAGE, Nothing, CniConfig),

            // The local etcd members. What these find counts through the condition `etcd`.
            etcd_health: registry.start("etcd-health-check", NO_STAGE, Nothing, etcd_health),
            etcd_maintenance: registry.start("etcd-maintenance", NO_STAGE, Nothing, etcd_maintenance),
            etcd_events: registry.start("etcd-events", NO_STAGE, Nothing, etcd_events),
            disk_reserve: registry.start("etcd-disk-reserve", NO_STAGE, Nothing, DiskReserve::default()),
            backups: registry.start(BACKUPS, NO_STAGE, Nothing, Snapshots::new(clients(), layout())),

            // The node's part in a rollout.
            assignment: registry.start("next-generation", NO_STAGE, Nothing, FetchAssignment(controllers())),
            staging: registry.start("next-assets", NO_STAGE, Nothing, staging),
            unused_binaries: registry.start("unused-binaries", NO_STAGE, Nothing, Collect(local.layout.store())),

            // Restores, and nodes that were cloned or rolled back to a snapshot.
            epochs: registry.start("epochs", NO_STAGE, Nothing, epochs),
            duplicate_check: registry.start("duplicate-check", NO_STAGE, Nothing, FindOriginal),
            record_check: registry.start("record-check", NO_STAGE, Nothing, RecordCheck::new(store())),
            epoch_election: registry.start("epoch-election", NO_STAGE, Nothing, Election::new(store())),
            new_epoch: registry.start("new-epoch", NO_STAGE, Nothing, NewEpoch(layout())),

            // Work for the whole cluster. Each add-on is registered when the config names it.
            leader: registry.start("leader", NO_STAGE, Nothing, Leader::new(store())),
            provisioner: registry.start("volume-provisioner", NO_STAGE, Nothing, VolumeProvisioner::new(store())),
            dns_rebalance: registry.start("dns-rebalance", NO_STAGE, Nothing, DnsRebalance::new(store())),
            policy_feed: registry.start("network-policy-feed", NO_STAGE, Nothing, policy_feed),
            unwanted_addons: registry.start("unwanted-addons", NO_STAGE, AddonCommands, RemovedAddons(store())),
            kept_content: registry.start("earlier-addon-content", NO_STAGE, Nothing, KeptContent::new(replicator)),
            addons: Addons::default(),

            registry,
            cluster_store,
            published_status,
            hung_disk,
            known_assets,
            known_for_staging,
            watched_etcd,
            other_controllers,
            safeguards: Safeguards::new(),
            etcd_findings: BTreeMap::new(),
            candidate: None,
            verification_round: 0,
            last_verified: None,
            objects_applied_for: None,
            has_bound_admins: false,
        }
    }

    /// Makes all that a command waits for run again now, and asks for a new verification.
    pub fn rerun(&mut self) {
        self.verification_round += 1;
        self.registry.rerun(AwaitedBy::NodeCommands);
        self.registry.rerun(AwaitedBy::AddonCommands);
    }
}
