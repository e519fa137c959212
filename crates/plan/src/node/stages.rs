//! What the reconcilers have found of a node: the conditions that follow from it, and what a component must wait for.

use evenkeel_api::{
    membership::Role,
    node_object::{Readiness, Registered},
    status::{Images, Progress},
};
use evenkeel_config::{Component, Provider};

/// The reconcilers' outputs that decisions depend on. Health depends on the [conditions](super::conditions) alone.
pub struct NodeProgress {
    pub provider: Provider,
    /// Present once the node has all its binaries, and has built its images.
    pub images: Option<Images>,
    pub imports: Progress<Imports>,
    pub network: Progress,
    /// Done with nothing while there is no Node.
    pub node_object: Progress<Option<Registered>>,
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

/// What this node can reach through the balancer, on any controller.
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

/// What a component needs before it can start, other than other components.
pub struct Prerequisites {
    pub has_files: bool,
    pub has_binary: bool,
    pub bootstrapped: bool,
    pub etcd_data_is_lost: bool,
    /// It is an etcd member that has not been added to its cluster as a learner yet.
    pub lacks_learner: bool,
    /// The datastore for events has no member that could answer.
    pub lacks_events: bool,
    pub role: Role,
    pub joining: bool,
    /// The node has passed verification before, so containerd very likely has our images.
    pub has_worked: bool,
}

impl NodeProgress {
    pub fn registered(&self) -> Option<&Registered> {
        self.node_object.done()?.as_ref()
    }

    pub fn awaits_cni(&self) -> bool {
        self.provider == Provider::None
            && self.registered().is_some_and(|node| node.readiness == Readiness::AwaitsNetwork)
    }

    pub fn all_images(&self) -> Progress {
        self.imports.and_then(|imports| match imports {
            Imports::ForTheProbe => Progress::Working("importing the CoreDNS image".into()),
            Imports::All => Progress::Done(()),
        })
    }

    pub fn node_readiness(&self) -> Progress {
        self.node_object.and_then(|node| match node.as_ref().map(|node| &node.readiness) {
            None => Progress::Working("waiting for the kubelet to register the node".into()),
            Some(Readiness::NotReady(why)) => Progress::Working(format!("the node is not Ready: {why}")),
            Some(Readiness::AwaitsNetwork) if !self.awaits_cni() => {
                Progress::Working("waiting for the pod network".into())
            }
            Some(_) => Progress::Done(()),
        })
    }

    pub fn dns(&self) -> Progress {
        match self.registered() {
            Some(node) if node.dns_is_available || self.awaits_cni() => Progress::Done(()),
            Some(_) => Progress::Working("waiting for CoreDNS".into()),
            None => Progress::Pending,
        }
    }

    /// What, other than a component, keeps `component` from starting.
    pub fn lacks(&self, component: Component, prerequisites: &Prerequisites) -> Option<&'static str> {
        let is_coming = |part: &Progress| {
            matches!(part, Progress::Working(_)) || (part.done().is_none() && !prerequisites.has_worked)
        };
        let images = if prerequisites.joining { self.imports.bare() } else { self.all_images() };
        Some(match component {
            _ if !prerequisites.has_binary => "waiting for its binary",
            _ if !prerequisites.has_files => "waiting for its files",
            _ if prerequisites.etcd_data_is_lost => "its data is gone",
            _ if prerequisites.lacks_learner => "waiting for its turn to enter its etcd cluster",
            Component::Kubelet | Component::KubeProxy if prerequisites.role == Role::Worker && !self.reach.api => {
                "waiting for an API server"
            }
            Component::KubeApiserver if !prerequisites.bootstrapped => "waiting for etcd",
            Component::KubeApiserver if prerequisites.lacks_events => "waiting for the datastore for events",
            // A Node that the kubelet made itself would lack the subnet and the taint that the cluster chose.
            Component::Kubelet if prerequisites.joining && self.node_object.done().is_none() => "waiting for its Node",
            // Without the pause image it would try to pull it, and back off.
            Component::Kubelet if is_coming(&images) => "waiting for the built-in images",
            Component::Kubelet if is_coming(&self.network) => "waiting for the pod network",
            Component::KubeProxy
                if self.node_object == Progress::Done(None) || matches!(self.node_object, Progress::Working(_)) =>
            {
                "waiting for the kubelet to register the node"
            }
            _ => return None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn progress(provider: Provider, readiness: Readiness) -> NodeProgress {
        let dns_is_available = readiness == Readiness::Ready;
        NodeProgress {
            provider,
            images: None,
            imports: Progress::Pending,
            network: Progress::Done(()),
            node_object: Progress::Done(Some(Registered {
                pressure: None,
                readiness,
                pod_subnet: None,
                secondary_pod_subnet: None,
                dns_policies: Default::default(),
                dns_is_available,
                has_cluster_dns: true,
            })),
            reach: Reach::default(),
            pods_are_stopped: false,
        }
    }

    #[test]
    fn a_node_may_lack_its_pod_network_only_if_the_operator_is_to_install_it() {
        let is_done = |node: NodeProgress| [node.node_readiness(), node.dns()].map(|part| part.done().is_some());
        assert_eq!(is_done(progress(Provider::Vxlan, Readiness::Ready)), [true; 2]);
        assert_eq!(is_done(progress(Provider::Vxlan, Readiness::AwaitsNetwork)), [false; 2]);
        assert_eq!(is_done(progress(Provider::None, Readiness::AwaitsNetwork)), [true; 2]);
    }

    #[test]
    fn a_node_that_has_worked_starts_its_kubelet_although_the_asset_source_is_gone() {
        let node = progress(Provider::Vxlan, Readiness::Ready);
        let prerequisites = |has_worked| Prerequisites {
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
        assert_eq!(node.lacks(Component::Kubelet, &prerequisites(true)), None);
        assert_eq!(node.lacks(Component::Kubelet, &prerequisites(false)), Some("waiting for the built-in images"));
    }
}
