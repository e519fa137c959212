//! The changes that a node which is set up does not take.

use evenkeel_config::Problem;

use crate::{
    assets::{AssetSet, Source},
    diagnose::Diagnosis,
    identity::Identity,
    layout::Layout,
    node_state::{DataVersions, Generation, NodeState},
    render::{self, Door},
};

impl NodeState {
    /// What a founded cluster cannot take from `next`.
    pub fn refusals(&self, next: &Generation, identity: &Identity, has_its_address: bool) -> Vec<Problem> {
        let (old, new) = (&self.desired.config.cluster.network, &next.config.cluster.network);
        let own = |key: &str| next.document.map_or(key.into(), |index| format!("nodes.{index}.{key}"));
        let folders = |generation: &Generation| {
            Layout::new(&generation.node().map(|node| node.paths.clone()).unwrap_or_default())
        };
        let (was, is) = (folders(&self.desired), folders(next));
        let list = |items: &[ipnet::IpNet]| items.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ");
        let mut fixed = vec![
            (own("paths.state"), was.state.display().to_string(), is.state.display().to_string()),
            (own("paths.etcd"), was.etcd.display().to_string(), is.etcd.display().to_string()),
        ];
        if self.is_founded() {
            fixed.extend([
                ("network.podCIDRs".into(), list(&old.pod_cidrs), list(&new.pod_cidrs)),
                ("network.serviceCIDRs".into(), list(&old.service_cidrs), list(&new.service_cidrs)),
                (
                    "network.nodeCIDRMaskSizes".into(),
                    format!("{:?}", old.node_cidr_mask_sizes),
                    format!("{:?}", new.node_cidr_mask_sizes),
                ),
                ("network.clusterDomain".into(), old.cluster_domain.clone(), new.cluster_domain.clone()),
                (own("name"), self.identity.name.clone(), identity.name.clone()),
            ]);
            // A move cannot be rolled back, so it is only for a node that has no choice.
            if has_its_address {
                fixed.push((own("address"), self.identity.address.to_string(), identity.address.to_string()));
            }
            if let Some((asked, data)) = next.request.kubernetes.zip(self.founded)
                && !data.kubernetes.same_minor(asked)
            {
                fixed.push(("kubernetes.version".into(), data.kubernetes.to_string(), asked.to_string()));
            }
        }
        let refuse = |(path, was, is): (String, String, String)| {
            Problem::new(path, format!("it is {was} on this node, and cannot become {is}"))
                .hint("put it back, or start afresh with `evenkeel reset`")
        };
        if self.is_founded() {
            let peer = |generation: &Generation| {
                render::preview(&generation.config, generation.document, identity, self.role).ok()?.door(Door::EtcdPeer)
            };
            let both = peer(&self.desired).zip(peer(next)).filter(|_| *identity == self.identity);
            let path = "components.etcd.args.--initial-advertise-peer-urls";
            fixed.extend(both.map(|(was, is)| (path.into(), was.to_string(), is.to_string())));
        }
        let mut problems: Vec<_> = fixed.into_iter().filter(|(_, was, is)| was != is).map(refuse).collect();
        if problems.is_empty() {
            problems.extend(self.refuse_shared_change(next));
        }
        problems
    }

    /// `up` acts on one node, and nodes that disagree about the cluster would work against each other.
    fn refuse_shared_change(&self, next: &Generation) -> Option<Problem> {
        let now = &self.desired;
        if self.is_alone() {
            let problem = Problem::new("assets", "this node took its programs from other nodes, which have left");
            return (next.assets.is_none() && next.request.source == Source::Cluster)
                .then(|| problem.hint("name a source with `--source` or `--bundle`"));
        }
        let problem = Problem::new("", "this changes the whole cluster, and `up` changes only this node of several");
        (next.config.cluster != now.config.cluster || next.request != now.request).then(|| {
            problem.hint("leave the Cluster document and the source as they are, and put settings in the Node document")
        })
    }

    /// Refuses programs that would change the stored data in a way that a rollback cannot undo.
    pub fn refuse_assets(&self, next: &AssetSet) -> Option<Diagnosis> {
        let (now, next) = (self.founded?, DataVersions::of(next)?);
        let steps = [("etcd", now.etcd, next.etcd), ("Kubernetes", now.kubernetes, next.kubernetes)];
        let (name, from, to) = steps.into_iter().find(|(_, from, to)| !from.same_minor(*to))?;
        let message = format!("{name} would go from {from} to {to}, and `up` does not change a minor version");
        Some(Diagnosis::new(message).hint("use a source or bundle with the same minor version"))
    }
}
