//! Keeps a reconciler for each add-on, and tells each what it must wait for.

use std::collections::{BTreeMap, BTreeSet};

use evenkeel_api::{
    addons::{AddonStatus, State, Statuses},
    assets::Binary,
    membership::Role,
};
use evenkeel_plan::{addons, node::conditions::Affects};
use tokio::sync::watch;

use super::Reconcilers;
use crate::{
    addons::{AddonReconciler, Constraints, Input, replication::KeptContentInput},
    node::local::Local,
    runtime::registry::{AwaitedBy, Handle},
};

#[derive(Default)]
pub struct Addons {
    by_name: BTreeMap<String, Addon>,
    /// Notified when a command gives the failed add-ons another chance.
    retries: watch::Sender<()>,
    /// As of this pass.
    pub statuses: Statuses,
    /// No add-on is missing from `statuses`.
    is_complete: bool,
}

struct Addon {
    handle: Handle<AddonReconciler>,
    terms: watch::Sender<Constraints>,
}

impl Addons {
    fn current_statuses(&self) -> Statuses {
        let all = self.by_name.iter().map(|(name, addon)| (name.clone(), AddonStatus::from(addon.handle.progress())));
        all.filter(|(_, status)| status.state != State::Gone).collect()
    }
}

impl Reconcilers {
    pub fn rerun_addons(&self, retries_failed: bool) {
        if retries_failed {
            self.addons.retries.send_replace(());
        }
        self.registry.rerun(AwaitedBy::AddonCommands);
    }

    pub fn addons_have_rerun(&self) -> bool {
        self.addons.is_complete && self.registry.have_rerun(AwaitedBy::AddonCommands)
    }

    /// `can_read_record` says that this node is a serving controller that can reach etcd.
    pub(super) fn set_content_inputs(&self, local: &Local, can_read_record: bool) {
        let node = &local.node;
        let configured = node.generations.desired.config.cluster.addons.iter();
        let required: BTreeMap<_, _> =
            configured.filter_map(|(name, addon)| Some((addon.stored_content()?, name.clone()))).collect();
        if node.role == Role::Worker || required.is_empty() {
            self.required_content.skip();
        } else {
            self.required_content.set_input((node.cluster.is_admitted() && !node.cluster.is_out()).then_some(required));
        }
        let goal = node.cluster.goal().filter(|_| can_read_record);
        self.kept_content.set_input(goal.map(|goal| KeptContentInput {
            epoch: node.generations.desired.epoch,
            newest: goal.newest,
            of_node: addons::content::of_node(node),
        }));
    }

    /// `dns_image` is present while this node is a controller that can reach the API and has its binaries.
    pub(super) fn set_addon_inputs(&mut self, local: &Local, dns_image: Option<&str>) {
        let node = &local.node;
        // Controllers of two generations would undo each other's work.
        let knows_generation = node.publishes() || !node.generations.following.is_unsure;
        let is_responsible = node.serves() && node.is_on_settled() && knows_generation;
        let applied = if is_responsible { local.applied.as_ref() } else { None };
        let configured = applied.map(|applied| applied.generation.config.cluster.all_addons()).unwrap_or_default();
        let wanted = addons::dependencies(&configured);
        let helm = applied.and_then(|applied| applied.assets.binaries.get(&Binary::Helm));
        let can_work = helm.is_some() && dns_image.is_some();
        let listed = self.unwanted_addons.set_input(can_work.then(|| wanted.keys().cloned().collect()));
        self.addons.is_complete = listed.done().is_some() || applied.is_none();
        let unwanted = listed.done().cloned().unwrap_or_default();

        let input = |name: &String| {
            Some(Input {
                helm: local.layout.asset(helm?.sha256, Binary::Helm.name()),
                helm_version: helm?.version,
                dns_image: dns_image?.into(),
                addon: configured.get(name).cloned(),
                environment: node.fetch_environment.clone(),
                content_secrets: Vec::new(),
            })
        };
        let names: BTreeSet<_> = wanted.keys().chain(unwanted.keys()).collect();
        self.addons.by_name.retain(|name, _| names.contains(name));
        let before = self.addons.current_statuses();
        for name in names {
            let addon = self.addons.by_name.entry(name.clone()).or_insert_with(|| {
                let terms = watch::Sender::default();
                let retries = self.addons.retries.subscribe();
                let task = AddonReconciler::new(self.cluster_store.clone(), name.clone(), retries, terms.subscribe());
                let name = format!("addon/{name}");
                Addon { handle: self.registry.start(&name, Affects::NOTHING, AwaitedBy::AddonCommands, task), terms }
            });
            let terms = Constraints {
                blocker: addons::blocker(name, &wanted, &unwanted, &before),
                may_prune: !node.generations.is_unconfirmed() && local.is_current(),
            };
            if addon.terms.send_replace(terms.clone()) != terms {
                addon.handle.rerun();
            }
            addon.handle.set_input(input(name));
        }
        self.addons.statuses = self.addons.current_statuses();
        // One add-on's new status may unblock another, and nothing else would wake the loop for that.
        if self.addons.statuses != before {
            self.registry.waker().wake();
        }
    }
}
