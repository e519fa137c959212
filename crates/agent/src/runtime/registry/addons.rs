//! Keeps a task for each add-on, and tells each what it must wait for.

use std::collections::{BTreeMap, BTreeSet};

use evenkeel_api::{
    addons::{AddonStatus, State, Statuses},
    assets::Binary,
};
use evenkeel_plan::addons;
use tokio::sync::watch;

use crate::{
    addons::{AddonReconciler, Input, Terms, Unwanted},
    clients::cluster_store::ClusterStore,
    node::local::Local,
    runtime::reconciler::{Handle, Rounds, Waker},
    storage::provisioner::Volumes,
};

pub struct Addons {
    cluster_store: ClusterStore,
    waker: Waker,
    asks: watch::Sender<()>,
    unwanted: Handle<Unwanted>,
    each: BTreeMap<String, (Handle<AddonReconciler>, watch::Sender<Terms>)>,
    volumes: Handle<Volumes>,
    pub statuses: Statuses,
    /// Nothing is left out of `statuses`.
    is_whole: bool,
}

impl Addons {
    pub fn new(cluster_store: ClusterStore, waker: &Waker) -> Self {
        Self {
            unwanted: Handle::spawn(Unwanted(cluster_store.clone()), waker),
            volumes: Handle::spawn(Volumes::new(cluster_store.clone()), waker),
            asks: watch::Sender::new(()),
            waker: waker.clone(),
            each: BTreeMap::new(),
            statuses: Statuses::new(),
            is_whole: false,
            cluster_store,
        }
    }

    pub fn look_again(&self, retries: bool) {
        if retries {
            self.asks.send_replace(());
        }
        self.unwanted.look_again();
        self.each.values().for_each(|(worker, _)| worker.look_again());
    }

    pub fn are_fresh(&self) -> bool {
        self.is_whole
            && self.unwanted.has_looked_again()
            && self.each.values().all(|(worker, _)| worker.has_looked_again())
    }

    /// `dns_image` is present while this node is a controller that can reach the API and has its binaries.
    pub fn direct(&mut self, local: &Local, dns_image: Option<&str>) {
        let node = &local.node;
        self.volumes.direct(dns_image.map(drop));
        // Controllers of two generations would undo each other's work.
        let is_sure = node.publishes() || !node.generations.following.is_unsure;
        let applied = local.applied.as_ref().filter(|_| node.serves() && node.is_on_settled() && is_sure);
        let all = applied.map(|applied| applied.generation.config.cluster.all_addons()).unwrap_or_default();
        let wanted = addons::dependencies(&all);
        let helm = applied.and_then(|applied| applied.assets.binaries.get(&Binary::Helm));
        let means = helm.map(|helm| local.layout.asset(helm.sha256, Binary::Helm.name())).zip(dns_image);
        let listed = self.unwanted.direct(means.as_ref().map(|_| wanted.keys().cloned().collect()));
        self.is_whole = listed.done().is_some() || applied.is_none();
        let unwanted = listed.done().cloned().unwrap_or_default();

        let names: BTreeSet<_> = wanted.keys().chain(unwanted.keys()).collect();
        self.each.retain(|name, _| names.contains(name));
        // A task's news may free another, and nothing else would wake us for that.
        let seen = self.statuses_now();
        for name in names {
            let input = means.clone().map(|(helm, dns_image)| Input {
                addon: all.get(name).cloned(),
                helm,
                dns_image: dns_image.into(),
                environment: node.fetch_environment.clone(),
            });
            let (worker, terms) = self.each.entry(name.clone()).or_insert_with(|| {
                let (terms, heard) = watch::channel(Terms::default());
                let tend = AddonReconciler::new(self.cluster_store.clone(), name.clone(), self.asks.subscribe(), heard);
                (Handle::spawn(tend, &self.waker), terms)
            });
            let blocker = addons::blocker(name, &wanted, &unwanted, &seen);
            let now = Terms { blocker, may_prune: !node.generations.is_unconfirmed() && local.is_current() };
            if terms.send_replace(now.clone()) != now {
                worker.look_again();
            }
            worker.direct(input);
        }
        self.statuses = self.statuses_now();
        if self.statuses != seen {
            self.waker.wake();
        }
    }

    fn statuses_now(&self) -> Statuses {
        let all = self.each.iter().map(|(name, (worker, _))| (name.clone(), AddonStatus::from(worker.progress())));
        all.filter(|(_, status)| status.state != State::Gone).collect()
    }
}
