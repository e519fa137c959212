//! Inputs of the reconcilers that make the node able to run pods, and verify that it is.

use evenkeel_api::{
    assets::{Binary, ExtraKind, Source},
    node_object::{Readiness, Registered},
    node_state::NodeState,
    status::{Images, Progress},
};
use evenkeel_assets::ClusterAccess;
use evenkeel_config::{Component, Provider};
use evenkeel_plan::{
    components::leader_election::ELECTED, diagnostics::metrics, network::policy_feed::enforcement,
    node::stages::NodeProgress,
};

use super::Reconcilers;
use crate::{
    components::{kube_proxy, kube_proxy_repair, supervisor::Supervisor},
    network::{self, firewall, guard, overlay, policy, routing},
    node::{
        assets::{self, Fetched, Known},
        images::Runtime,
        local::Local,
        verify::{self, Subject},
    },
};

impl Reconcilers {
    pub fn fetch_assets(&self, local: &Local) -> Progress<Fetched> {
        let node = &local.node;
        let desired = &node.generations.desired;
        // A source that was named on another controller may be a file that only that host has.
        let is_from_others =
            desired.request.source == Source::Cluster || (desired.is_followed && !node.is_sole_controller());
        let cluster = if is_from_others { cluster_access(node) } else { None };
        let known = Known { resolved: desired.assets.clone(), origins: desired.origins.clone(), cluster };
        self.known_assets.send_replace(known);
        let chosen = if desired.is_followed { Vec::from_iter(desired.assets.clone()) } else { Vec::new() };
        let input =
            assets::Input { request: desired.request.clone(), environment: node.fetch_environment.clone(), chosen };
        self.assets.set_input((node.cluster.is_admitted() && !node.cluster.is_out()).then_some(input))
    }

    /// Sets the input of most reconcilers, and the conditions that follow from their outputs.
    pub fn set_inputs(&mut self, local: &Local, supervisor: &Supervisor, fetched: &Progress<Fetched>) -> NodeProgress {
        let node = &local.node;
        let built_in = fetched.done().and_then(|fetched| fetched.images.as_ref());
        let images = built_in.map(|images| Images {
            pause: images.pause.name.clone(),
            helper: images.helper.name.clone(),
            coredns: images.coredns.name.clone(),
        });
        self.assets.condition.set(fetched.and_then(|_| match images {
            Some(_) => Progress::Done(()),
            None => Progress::Working("building the images".into()),
        }));
        self.files.set(local.progress.clone());

        let dns_image = images.as_ref().map(|images| images.coredns.as_str());
        let node_object = self.set_cluster_inputs(local, supervisor, dns_image);
        self.set_etcd_inputs(local, supervisor);

        let starts = ELECTED.into_iter().filter_map(|elected| Some((elected, supervisor.started_at(elected)?)));
        let frees_leases = node.is_sole_controller() && supervisor.is_healthy(Component::KubeApiserver);
        self.stale_leases.set_input(frees_leases.then(|| starts.collect()));

        let applied = local.applied_in_cluster();
        let provider = node.generations.desired.config.cluster.network.provider;
        self.overlay.set_input(applied.and_then(|applied| overlay::Input::of(node, applied)));
        if provider == Provider::None {
            self.overlay.condition.set(Progress::Done(()));
        }
        self.routing.set_input(applied.map(|applied| routing::input(node, applied)));
        guard::share_controllers(local, &self.other_controllers);
        self.firewall.set_input(applied.map(|applied| firewall::input(node, applied)));
        self.guard.set_input(applied.map(|applied| guard::input(node, applied)));
        let policies = applied.filter(|_| node.cluster.is_admitted()).map(|applied| policy::Input::of(local, applied));
        self.network_policy_sync.set(enforcement::sync_progress(&self.network_policy.set_input(policies)));

        self.kube_proxy_rules.set_input(kube_proxy::Input::of(local, supervisor));
        self.kube_proxy_repair.set_input(kube_proxy_repair::input(local, supervisor, self.reach()));
        self.repair_events.set_input(applied.map(|_| (node.identity.name.clone(), node.id.clone())));

        let containerd = if has_left(local, supervisor) { supervisor.healthy_pid(Component::Containerd) } else { None };
        let pods_are_stopped = self.stop_pods.set_input(containerd).done().is_some();

        self.containerd_socket.set_input(supervisor.healthy_pid(Component::Containerd));
        let may_restart = !node.cluster.is_in_maintenance();
        self.containerd_restart.set_input(supervisor.healthy_pid(Component::Containerd).filter(|_| may_restart));
        let runtime = container_runtime(local, supervisor);
        self.runtime_files.set_inputs(local, supervisor, runtime.clone());
        let imports = self.images.set_input(runtime.clone().zip(built_in.cloned()));
        let mut archives = None;
        let mut network = None;
        // A node that joined knows its binaries before it has them.
        let has_plugins = fetched.done().is_some() || node.generations.last_good.is_some();
        if has_plugins && let Some(applied) = applied {
            let extras = applied.assets.extras.iter().filter(|extra| extra.kind == ExtraKind::Images);
            let paths = extras.map(|extra| local.layout.asset(extra.asset.sha256, &extra.name));
            archives = runtime.map(|runtime| (runtime, paths.collect()));
            network = Some(network::Input::of(node, applied));
        }
        self.archives.set_input(archives);
        let network = self.network.set_input(network);

        self.selinux.set_input(evenkeel_host::selinux::is_enabled().then(|| local.layout.clone()));
        self.ca_certificates.set_input(applied.map(drop));
        self.housekeeping.set_input(Some(local.layout.clone()));
        // It must not make the core stage look begun while the node is still fetching its assets.
        if local.progress == Progress::Pending {
            self.housekeeping.condition.set(Progress::Pending);
        }

        let reach = self.reach();
        let progress = NodeProgress { provider, images, imports, network, node_object, reach, pods_are_stopped };
        self.node_object.condition.set(progress.node_readiness());
        self.dns_image.set(if progress.imports.done().is_some() { progress.all_images() } else { Progress::Pending });
        self.dns.set(progress.dns());
        progress
    }

    /// Nothing may listen or run pods before the first try to write the rules that protect it. A failure holds up nothing.
    pub fn awaits_packet_filter(&self, component: Component) -> bool {
        let awaits_guard = matches!(self.guard.progress(), Progress::Working(_));
        match component {
            Component::Kubelet => awaits_guard || matches!(self.network_policy.progress(), Progress::Working(_)),
            _ => awaits_guard && component.is_etcd(),
        }
    }

    /// The processes that have lost what they set up only at their start.
    pub fn to_restart(&self) -> [(Component, Option<u32>); 2] {
        [
            (Component::KubeProxy, self.kube_proxy_repair.progress().done().copied().flatten()),
            (Component::Containerd, self.containerd_restart.progress().done().copied().flatten()),
        ]
    }

    /// Pending unless the node has yet to reserve memory. Then done, with the reason if it cannot.
    pub fn room_for_reservation(&self, local: &Local, supervisor: &Supervisor) -> Progress<Option<String>> {
        let is_due = !local.node.reserves_memory && supervisor.is_healthy(Component::Kubelet);
        let input = match local.applied.as_ref().and_then(|applied| applied.unreserved_memory) {
            Some(bytes) if is_due => Some((local.node.identity.name.clone(), bytes)),
            _ => None,
        };
        self.memory_reservation.set_input(input)
    }

    /// Returns the progress of the verification that was last asked for.
    ///
    /// The condition stays met meanwhile, if an earlier one verified the same generation and processes.
    pub fn verify(&mut self, local: &Local, supervisor: &Supervisor, node: &NodeProgress, is_ready: bool) -> Progress {
        let foreign = self.cni_config.set_input((node.provider != Provider::None).then_some(()));
        let foreign = foreign.done().cloned().flatten();
        let subject = if is_ready { subject(local, supervisor, node) } else { None };
        let Some(subject) = subject else { return self.verification.set_input(None) };
        let target = verify::Input { subject, round: self.verification_round, foreign_cni_config: foreign.clone() };
        if self.last_verified.as_ref() == Some(&target) {
            self.verification.skip();
            return Progress::Done(());
        }
        let mut progress = self.verification.set_input(Some(target.clone()));
        if let Some(foreign) = foreign {
            progress = foreign.name_in(progress);
            self.verification.condition.set(progress.clone());
        }
        match progress {
            Progress::Done(()) => self.last_verified = Some(target.clone()),
            Progress::Retrying(_) => self.last_verified = None,
            _ => {}
        }
        if self.last_verified.as_ref().is_some_and(|verified| verified.subject == target.subject) {
            self.verification.condition.set(Progress::Done(()));
        }
        progress
    }

    pub fn warnings(&self, local: &Local) -> Vec<String> {
        let mut warnings = Vec::from_iter(self.memory_reservation.progress().done().cloned().flatten());
        for progress in [self.archives.progress(), self.etcd_events.progress(), self.backups.progress()] {
            warnings.extend(progress.done().into_iter().flatten().cloned());
        }
        warnings.extend(local.applied.iter().flat_map(|applied| applied.warnings.clone()));
        if let Some((_, assets)) = local.node.generations.runnable() {
            warnings.extend(evenkeel_plan::node::end_of_life::warnings(assets, crate::unix_time()));
        }
        warnings.extend(self.repair_events.progress().done().into_iter().flatten().cloned());
        warnings.extend(self.volume_mounts.progress().done().into_iter().flatten().cloned());
        warnings.extend(self.network_probe.progress().done().cloned().flatten());
        warnings.extend(enforcement::warning(&self.network_policy.progress()));
        warnings.extend(metrics::warning(&self.metrics.progress()));
        warnings
    }
}

/// The node is out of its cluster, and no kubelet runs that would start its pods or mount their volumes again.
pub(super) fn has_left(local: &Local, supervisor: &Supervisor) -> bool {
    local.node.cluster.is_out() && !supervisor.is_running(Component::Kubelet)
}

pub(super) fn cluster_access(node: &NodeState) -> Option<ClusterAccess> {
    Some(ClusterAccess { key: node.key.clone(), pins: node.pins().ok()?, controllers: node.contacts() })
}

fn container_runtime(local: &Local, supervisor: &Supervisor) -> Option<Runtime> {
    let ctr = local.applied_in_cluster()?.assets.binaries.get(&Binary::Ctr)?;
    Some(Runtime {
        ctr: local.layout.asset(ctr.sha256, Binary::Ctr.name()),
        needs_local_flag: ctr.version.major >= 2,
        pid: supervisor.healthy_pid(Component::Containerd)?,
    })
}

fn subject(local: &Local, supervisor: &Supervisor, node: &NodeProgress) -> Option<Subject> {
    let applied = local.applied.as_ref()?;
    let cluster = &applied.generation.config.cluster;
    let service = match (cluster.network.provider, node.registered()) {
        (Provider::Vxlan, _) | (_, Some(Registered { readiness: Readiness::Ready, .. })) => {
            Some(applied.ranges.probed_service(cluster))
        }
        (_, Some(Registered { readiness: Readiness::AwaitsNetwork, .. })) => None,
        _ => return None,
    };
    let processes = applied
        .specs
        .iter()
        .filter(|(component, _)| Component::ALL.contains(component))
        .map(|(component, spec)| Some((*component, (supervisor.healthy_pid(*component)?, spec.probe))));
    Some(Subject {
        serial: applied.generation.serial,
        processes: processes.collect::<Option<_>>()?,
        node: local.node.identity.name.clone(),
        image: node.images.as_ref()?.helper.clone(),
        pod_subnets: local.node.pod_subnets(),
        service,
    })
}
