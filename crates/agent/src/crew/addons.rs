//! Keeps a task for each add-on, and tells each what it must wait for.

use std::collections::{BTreeMap, BTreeSet};

use evenkeel_plan::{
    addons::{self, AddonStatus, State, Statuses},
    assets::Program,
};
use tokio::sync::watch;

use crate::{
    cluster::{
        Office,
        addons::{Input, Tend, Terms, Unwanted},
    },
    local::Local,
    tasks::volumes::Volumes,
    worker::{Rounds, Waker, Worker},
};

pub struct Addons {
    office: Office,
    waker: Waker,
    asks: watch::Sender<()>,
    unwanted: Worker<Unwanted>,
    each: BTreeMap<String, (Worker<Tend>, watch::Sender<Terms>)>,
    volumes: Worker<Volumes>,
    pub statuses: Statuses,
    /// Nothing is left out of `statuses`.
    is_whole: bool,
}

impl Addons {
    pub fn new(office: Office, waker: &Waker) -> Self {
        Self {
            unwanted: Worker::spawn(Unwanted(office.clone()), waker),
            volumes: Worker::spawn(Volumes::new(office.clone()), waker),
            asks: watch::Sender::new(()),
            waker: waker.clone(),
            each: BTreeMap::new(),
            statuses: Statuses::new(),
            is_whole: false,
            office,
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

    /// `dns_image` is present while this node is a controller that can reach the API and has its programs.
    pub fn direct(&mut self, local: &Local, dns_image: Option<&str>) {
        let node = &local.node;
        self.volumes.direct(dns_image.map(drop));
        // Controllers of two generations would undo each other's work.
        let is_sure = node.publishes() || !node.following.is_unsure;
        let applied = local.applied.as_ref().filter(|_| node.serves() && node.is_on_settled() && is_sure);
        let all = applied.map(|applied| applied.generation.config.cluster.all_addons()).unwrap_or_default();
        let wanted = addons::dependencies(&all);
        let helm = applied.and_then(|applied| applied.assets.programs.get(&Program::Helm));
        let means = helm.map(|helm| local.layout.asset(helm.sha256, Program::Helm.name())).zip(dns_image);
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
                let tend = Tend::new(self.office.clone(), name.clone(), self.asks.subscribe(), heard);
                (Worker::spawn(tend, &self.waker), terms)
            });
            let blocker = addons::blocker(name, &wanted, &unwanted, &seen);
            let now = Terms { blocker, may_prune: !node.is_on_trial() && local.is_current() };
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
