//! Directs the tasks that look after a controller's etcd members and their backups.

use std::collections::BTreeMap;

use evenkeel_config::Component;
use evenkeel_plan::{
    anchor::Finding,
    keeping,
    status::{MemberStatus, Progress},
};
use tokio::sync::watch;

use crate::{
    etcd_folder,
    local::Local,
    supervisor::Supervisor,
    tasks::{
        anchor::{Anchor, Watched},
        events::{Events, Notices},
        snapshots::{self, Snapshots},
        upkeep::Upkeep,
    },
    worker::{Waker, Worker},
};

pub struct Keeper {
    watched: watch::Sender<Option<Watched>>,
    anchor: Worker<Anchor>,
    upkeep: Worker<Upkeep>,
    events: Worker<Events>,
    snapshots: Worker<Snapshots>,
    /// As of the last `direct`.
    pub findings: BTreeMap<Component, Finding>,
    pub warnings: Vec<String>,
    full_quota: Option<String>,
}

impl Keeper {
    pub fn new(local: &Local, waker: &Waker) -> Self {
        let (watched, notices, layout) = (watch::Sender::new(None), Notices::default(), &local.layout);
        let upkeep = Upkeep::new(local.clients(), layout.clone(), watched.subscribe(), notices.clone());
        Self {
            anchor: Worker::spawn(Anchor::new(local.clients(), layout.clone(), watched.subscribe()), waker),
            upkeep: Worker::spawn(upkeep, waker),
            events: Worker::spawn(Events::new(local.clients(), watched.subscribe(), notices), waker),
            snapshots: Worker::spawn(Snapshots::new(local.clients(), layout.clone()), waker),
            findings: BTreeMap::new(),
            warnings: Vec::new(),
            full_quota: None,
            watched,
        }
    }

    pub fn direct(&mut self, local: &Local, supervisor: &Supervisor) {
        let watched = Watched::of(local, supervisor);
        let on = watched.as_ref().map(drop);
        self.watched.send_if_modified(|before| std::mem::replace(before, watched) != *before);
        self.findings = self.anchor.direct(on).done().cloned().unwrap_or_default();
        self.full_quota = self.upkeep.direct(on).done().and_then(|words| words.first().cloned());
        let warnings = [self.events.direct(on), self.snapshots.direct(snapshots::Input::of(local))];
        self.warnings = warnings.iter().filter_map(|progress| progress.done()).flatten().cloned().collect();
    }

    /// What is known to be wrong with a member, even if its process answers.
    pub fn fault(&self) -> Progress {
        let of_space = || self.full_quota.clone().map_or(Progress::Done(()), Progress::Retrying);
        keeping::first_fault(&self.findings).and_then(|()| of_space())
    }

    pub fn status(&self, local: &Local) -> Vec<MemberStatus> {
        let posts = local.node.share.as_ref().map(|share| &share.me.posts);
        let describe = |(member, finding): (&Component, &Finding)| MemberStatus {
            name: *member,
            condition: finding.condition.to_string(),
            advice: finding.advice.clone(),
            rebuilds: posts.and_then(|posts| posts.get(member)).map(|post| post.rebuilds.clone()).unwrap_or_default(),
            set_aside: etcd_folder::copies(&local.layout, *member),
        };
        self.findings.iter().map(describe).collect()
    }
}
