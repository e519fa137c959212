//! How the tasks' progress adds up to stages, and which of it a component must wait for.

use evenkeel_api::{
    diagnosis::Diagnosis,
    membership::Role,
    node_object::{Readiness, Registered},
    status::{ComponentStatus, Images, Progress, Stage, StageState},
};
use evenkeel_config::{Component, Provider};

use super::status;

/// How far each task is.
pub struct Work {
    pub provider: Provider,
    pub assets: Progress<Images>,
    pub files: Progress,
    pub own_images: Progress<Imports>,
    /// With a warning for each archive that was refused.
    pub archives: Progress<Vec<String>>,
    pub network: Progress,
    pub housekeeping: Progress,
    pub record: Progress,
    pub objects: Progress,
    pub node: Progress<Option<Registered>>,
    pub overlay: Progress,
    /// The node API listens.
    pub listener: Progress,
    /// The node has what the cluster must give it: a controller the secrets, and a worker its certificates.
    pub keys: Progress,
    /// The cluster counts the node in.
    pub membership: Progress,
    /// Nothing is known against its etcd members.
    pub etcd: Progress,
    pub reach: Reach,
    /// On a node that is out of its cluster, containerd runs until then.
    pub pods_are_stopped: bool,
}

/// Which of the built-in images containerd has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Imports {
    /// All but CoreDNS, which a joining node does not run.
    ForTheProbe,
    All,
}

/// What other nodes do for this one through the balancer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Reach {
    pub api: bool,
    pub etcd: bool,
}

impl Reach {
    pub fn covers(self, component: Component) -> bool {
        (component == Component::Etcd && self.etcd) || (component == Component::KubeApiserver && self.api)
    }
}

/// What the disk holds for a component that is about to start.
pub struct Prerequisites {
    pub has_files: bool,
    pub has_binary: bool,
    pub bootstrapped: bool,
    pub etcd_data_is_lost: bool,
    /// It is an etcd member for which its cluster has not made room yet.
    pub lacks_learner: bool,
    /// The datastore for events has no member that could answer.
    pub lacks_events: bool,
    pub role: Role,
    pub joining: bool,
    /// The node has passed verification before, so containerd very likely has our images.
    pub has_worked: bool,
}

impl Work {
    pub fn registered(&self) -> Option<&Registered> {
        self.node.done()?.as_ref()
    }

    pub fn awaits_cni(&self) -> bool {
        self.provider == Provider::None
            && self.registered().is_some_and(|node| node.readiness == Readiness::AwaitsNetwork)
    }

    fn all_images(&self) -> Progress {
        self.own_images.and_then(|imports| match imports {
            Imports::ForTheProbe => Progress::Working("importing the CoreDNS image".into()),
            Imports::All => Progress::Done(()),
        })
    }

    /// The probe does not wait for the node to be Ready or for DNS: it is started beside them.
    pub fn allows_verification(&self) -> bool {
        [&self.files, &self.own_images.bare(), &self.network, &self.overlay, &self.objects]
            .iter()
            .all(|part| part.done().is_some())
    }

    /// A failure that no retry can fix.
    pub fn failure(&self) -> Option<Diagnosis> {
        let parts = [&self.membership, &self.assets.bare(), &self.files, &self.record, &self.objects];
        parts.into_iter().find_map(|part| match part {
            Progress::Failed(diagnosis) => Some(diagnosis.clone()),
            _ => None,
        })
    }

    /// Why a task is having to try again.
    pub fn trouble(&self) -> Option<String> {
        let plain = [&self.files, &self.all_images(), &self.network, &self.housekeeping, &self.record, &self.objects];
        let shared = [&self.overlay, &self.listener, &self.keys, &self.membership, &self.etcd];
        plain
            .into_iter()
            .chain(shared)
            .cloned()
            .chain([self.assets.bare(), self.archives.bare(), self.node.bare()])
            .find_map(|part| match part {
                Progress::Retrying(why) => Some(why),
                _ => None,
            })
    }

    /// What, other than a component, keeps `component` from starting.
    pub fn lacks(&self, component: Component, ground: &Prerequisites) -> Option<&'static str> {
        let is_coming =
            |part: &Progress| matches!(part, Progress::Working(_)) || (part.done().is_none() && !ground.has_worked);
        let images = if ground.joining { self.own_images.bare() } else { self.all_images() };
        Some(match component {
            _ if !ground.has_binary => "waiting for its binary",
            _ if !ground.has_files => "waiting for its files",
            _ if ground.etcd_data_is_lost => "its data is gone",
            _ if ground.lacks_learner => "waiting for its turn to enter its etcd cluster",
            Component::Kubelet | Component::KubeProxy if ground.role == Role::Worker && !self.reach.api => {
                "waiting for an API server"
            }
            Component::KubeApiserver if !ground.bootstrapped => "waiting for etcd",
            Component::KubeApiserver if ground.lacks_events => "waiting for the datastore for events",
            // A Node that the kubelet made itself would lack the subnet and the taint that the cluster chose.
            Component::Kubelet if ground.joining && self.node.done().is_none() => "waiting for its Node",
            // Without the pause image it would try to pull it, and back off.
            Component::Kubelet if is_coming(&images) => "waiting for the built-in images",
            Component::Kubelet if is_coming(&self.network) => "waiting for the pod network",
            Component::KubeProxy if self.node == Progress::Done(None) || matches!(self.node, Progress::Working(_)) => {
                "waiting for the kubelet to register the node"
            }
            _ => return None,
        })
    }

    /// All that a joining node can do by itself is done.
    pub fn awaits_only_the_cluster(&self, components: &[ComponentStatus], verification: Progress) -> bool {
        let stages = self.stages_with(Progress::Done(()), components, verification);
        stages.iter().all(|stage| stage.state == StageState::Done)
    }

    pub fn stages(&self, components: &[ComponentStatus], verification: Progress) -> Vec<Stage> {
        self.stages_with(self.membership.clone(), components, verification)
    }

    fn stages_with(&self, membership: Progress, components: &[ComponentStatus], verification: Progress) -> Vec<Stage> {
        let ready = self.node.and_then(|node| match node.as_ref().map(|node| &node.readiness) {
            None => Progress::Working("waiting for the kubelet to register the node".into()),
            Some(Readiness::NotReady(why)) => Progress::Working(format!("the node is not Ready: {why}")),
            Some(Readiness::AwaitsNetwork) if !self.awaits_cni() => {
                Progress::Working("waiting for the pod network".into())
            }
            Some(_) => Progress::Done(()),
        });
        let dns = match self.registered() {
            Some(node) if node.dns_is_available || self.awaits_cni() => Progress::Done(()),
            Some(_) => Progress::Working("waiting for CoreDNS".into()),
            None => Progress::Pending,
        };
        let components =
            if self.files == Progress::Pending { Progress::Pending } else { status::components_progress(components) };
        let host = [&self.all_images(), &self.network, &self.overlay, &self.listener, &self.record].map(Clone::clone);
        let etcd_maintenance =
            if self.files == Progress::Pending { Progress::Pending } else { self.housekeeping.clone() };
        let core = [
            &[self.keys.clone(), self.files.clone(), self.etcd.clone(), components, ready][..],
            &host,
            &[self.archives.bare(), etcd_maintenance],
        ]
        .concat();
        vec![
            status::stage("assets", &[self.assets.bare()]),
            status::stage("core", &core),
            status::stage("add-ons", &[self.objects.clone(), verification, dns, membership]),
        ]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn work(provider: Provider, readiness: Readiness) -> Work {
        let dns_is_available = readiness == Readiness::Ready;
        Work {
            provider,
            assets: Progress::Done(Images { pause: String::new(), helper: String::new(), coredns: String::new() }),
            files: Progress::Done(()),
            own_images: Progress::Done(Imports::All),
            archives: Progress::Done(Vec::new()),
            network: Progress::Done(()),
            housekeeping: Progress::Done(()),
            record: Progress::Done(()),
            objects: Progress::Done(()),
            overlay: Progress::Done(()),
            listener: Progress::Done(()),
            keys: Progress::Done(()),
            membership: Progress::Done(()),
            etcd: Progress::Done(()),
            reach: Reach::default(),
            pods_are_stopped: false,
            node: Progress::Done(Some(Registered { readiness, pod_subnet: None, dns_is_available })),
        }
    }

    fn all_done(work: &Work, verification: Progress) -> bool {
        work.stages(&[], verification).iter().all(|stage| stage.state == StageState::Done)
    }

    #[test]
    fn nothing_is_done_without_proof_and_a_network_is_awaited_only_if_it_is_not_ours() {
        assert!(all_done(&work(Provider::Vxlan, Readiness::Ready), Progress::Done(())));
        assert!(!all_done(&work(Provider::Vxlan, Readiness::Ready), Progress::Pending));
        assert!(!all_done(&work(Provider::Vxlan, Readiness::AwaitsNetwork), Progress::Done(())));
        assert!(all_done(&work(Provider::None, Readiness::AwaitsNetwork), Progress::Done(())));
    }

    #[test]
    fn a_node_that_has_worked_starts_its_kubelet_although_the_asset_source_is_gone() {
        let work = Work { own_images: Progress::Pending, ..work(Provider::Vxlan, Readiness::Ready) };
        let ground = |has_worked| Prerequisites {
            has_files: true,
            has_binary: true,
            bootstrapped: true,
            etcd_data_is_lost: false,
            lacks_learner: false,
            lacks_events: false,
            role: Role::Controller,
            joining: false,
            has_worked,
        };
        assert_eq!(work.lacks(Component::Kubelet, &ground(true)), None);
        assert_eq!(work.lacks(Component::Kubelet, &ground(false)), Some("waiting for the built-in images"));
    }
}
