//! Inputs of the reconcilers by which a node takes part in its cluster.

use std::net::SocketAddr;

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
    etcd::local_members,
    kubernetes::node_object::Registration,
    membership::join_state,
    node::{heartbeat::ClusterAnswer, stages::Reach},
    recovery,
};

use super::{Reconcilers, node::has_left};
use crate::{
    clients::cluster_store::StoreContext,
    components::supervisor::Supervisor,
    kubernetes::node_object,
    network::dns_relay,
    node::{
        heartbeat,
        local::{Applied, Local},
    },
    recovery::epoch,
    server::listener::{self, NodeSnapshot},
    storage::mounts::Wanted,
};

impl Reconcilers {
    pub fn reach(&self) -> Reach {
        self.reach.progress().done().copied().unwrap_or_default()
    }

    pub fn heartbeat_answer(&self) -> Option<ClusterAnswer> {
        self.heartbeat.progress().done().map(|(answer, _)| answer.clone())
    }

    /// A controller that has announced a restore, or its own new address.
    pub fn announcing_controller(&self) -> Option<SocketAddr> {
        self.epochs.progress().done().copied().flatten()
    }

    /// Rises each time that keys have been written to the disk.
    pub fn key_deliveries(&self) -> Option<u64> {
        self.keys.progress().done().copied()
    }

    /// Returns what is known of the node's Node object.
    pub(super) fn set_cluster_inputs(
        &mut self,
        local: &Local,
        supervisor: &Supervisor,
        dns_image: Option<&str>,
    ) -> Progress<Option<Registered>> {
        let node = &local.node;
        let balancer = local.applied_in_cluster().and(supervisor.healthy_pid(Component::Balancer));
        self.reach.set_input(if local_members::has_other_voters(node) { balancer } else { None });
        let reaches =
            |component| balancer.is_some() && (supervisor.is_healthy(component) || self.reach().covers(component));
        let has_etcd = reaches(Component::Etcd) && node.is_bootstrapped();
        let has_api = reaches(Component::KubeApiserver);

        self.cluster_store.set(store_context(local));
        self.set_safeguard_inputs(local, supervisor, has_etcd);
        let metrics_port = node.generations.desired.config.cluster.agent.metrics_port;
        self.metrics.set_input(metrics_port.map(|port| (node.identity.address, port).into()));
        self.dns_relay.set_input(dns_relay::Input::of(local));
        self.epochs.set_input(Some(if self.safeguards.may_heartbeat() { epoch::Input::of(local) } else { None }));
        let mounts = if has_left(local, supervisor) { Wanted::Unmounted } else { Wanted::Mounted };
        self.volume_mounts.set_input(Some(mounts));
        self.set_cluster_duty_inputs(local, has_etcd, has_api, dns_image);
        self.node_api.set_input(Some(listener_input(local)));

        match needs::of(node, local.secrets.is_some(), applied_at_this_address(local).is_some()) {
            None if node.role == Role::Controller && local.secrets.is_some() => self.keys.skip(),
            input => _ = self.keys.set_input(input),
        }

        // What its API server must not serve, the node must not write to the record either.
        let may_publish = has_etcd && self.safeguards.restriction(node, Component::KubeApiserver).is_none();
        if !node.cluster.is_alone() {
            self.record.skip();
        } else if may_publish {
            self.record.set_input(publication(local).zip(local.secrets.clone()));
        } else {
            self.record.set_input(None);
        }

        self.membership.set(self.membership_progress(local));
        self.node_object.set_input(if has_api { node_object_input(local, supervisor) } else { None })
    }

    /// Whether the cluster counts the node and its etcd members in.
    fn membership_progress(&self, local: &Local) -> Progress {
        let applied = local.applied_in_cluster();
        let heartbeat = self.heartbeat.progress().and_then(|(_, objection)| match objection {
            Some(objection) => Progress::Failed(objection.clone()),
            None => Progress::Done(()),
        });
        let of_node = join_state::membership_progress(&local.node, &heartbeat, applied.map(|applied| &applied.profile));
        of_node.and_then(|()| match applied {
            Some(applied) => local_members::etcd_members_progress(&local.node, &applied.etcd_members),
            None => Progress::Pending,
        })
    }

    /// Publishes the status on the node API, and tells the controllers how the node is.
    pub fn report(&self, local: &Local, status: &Status, reached: Option<Milestone>, rollout: Option<RolloutReport>) {
        let node = &local.node;
        let readers = node.cluster.membership_view.iter().flat_map(MembershipView::status_readers).collect();
        let generation = node.generations.last_good.as_ref().unwrap_or(&node.generations.desired);
        let document = generation.node().cloned().unwrap_or_default();
        self.published_status.send_replace(Some(NodeSnapshot { status: status.clone(), document, readers }));
        self.heartbeat.set_input(self.heartbeat_input(local, reached, rollout));
    }

    fn heartbeat_input(
        &self,
        local: &Local,
        reached: Option<Milestone>,
        rollout: Option<RolloutReport>,
    ) -> Option<heartbeat::Input> {
        let node = &local.node;
        if node.cluster.is_out() || !self.safeguards.may_heartbeat() {
            return None;
        }
        match (&node.cluster.join_state, &node.cluster.membership_view) {
            (JoinState::Joining { token_secret, .. }, None) => {
                let application = Application {
                    token_secret: token_secret.clone(),
                    id: node.id.clone(),
                    identity: node.identity.clone(),
                    profile: join_state::first_profile(node)?,
                    generation: node.cluster.inherited,
                };
                return Some(heartbeat::Input::Apply(application.into()));
            }
            // The first controller has nobody to talk to before it has written the record.
            (JoinState::Member, None) if self.record.progress().done().is_none() => return None,
            _ => {}
        }
        let applied = applied_at_this_address(local);
        let is_joining = node.cluster.is_joining();
        let has_given_up = reached == Some(Milestone::GaveUp);
        let heartbeat = Heartbeat {
            profile: if has_given_up { None } else { applied.map(|applied| applied.profile.clone()) },
            address: (applied.is_some() && !is_joining).then_some(node.identity.address),
            secondary_address: node.identity.secondary_address,
            refused_address: None,
            etcd_members: applied
                .and_then(|applied| local_members::reports(node, &applied.etcd_members, &self.etcd_findings)),
            epoch: Some(recovery::epoch::of(node)),
            reached,
            rollout_progress: if is_joining { None } else { rollout },
            version: Some(node_api::VERSION),
            newer_than: None,
            receipt: None,
        };
        Some(heartbeat::Input::Sync(heartbeat.into(), local.announcing_controller))
    }
}

/// After the node's address has changed, the profile and the etcd members are the old ones until it is rendered again.
fn applied_at_this_address(local: &Local) -> Option<&Applied> {
    local.applied.as_ref().filter(|applied| applied.profile.endpoints.node_api.ip() == local.node.identity.address)
}

fn store_context(local: &Local) -> Option<StoreContext> {
    let node = &local.node;
    let applied = local.applied_in_cluster()?;
    Some(StoreContext {
        secrets: local.secrets.clone()?,
        node_id: node.id.clone(),
        node_api: node.own_node_api(),
        epoch: recovery::epoch::of(node),
        key: node.key.clone(),
        cluster: applied.generation.config.cluster.clone(),
        assets: applied.assets.clone(),
        generation: applied.generation.number,
    })
}

fn node_object_input(local: &Local, supervisor: &Supervisor) -> Option<node_object::Input> {
    let generation = &local.applied_in_cluster()?.generation;
    let me = &local.node.cluster.membership_view.as_ref()?.me;
    Some(node_object::Input {
        registration: Registration::of(&generation.config.cluster, generation.node()),
        entry: (me.profile.clone(), me.phase.is_joining()),
        subnets: me.pod_subnets(),
        kubelet: supervisor.healthy_pid(Component::Kubelet),
    })
}

fn listener_input(local: &Local) -> Option<listener::Input> {
    if local.node.cluster.is_duplicate() {
        return None;
    }
    let ca = local.secrets.as_ref().and_then(|secrets| secrets.ca(CertificateAuthority::NodeApi).ok());
    let signer = ca.map(|ca| ca.active.clone());
    Some(listener::Input { address: local.node.own_node_api(), key: local.node.key.clone(), signer })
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
