//! Directs the tasks that look after a controller's etcd members and their backups.

use std::collections::BTreeMap;

use evenkeel_api::status::{MemberStatus, Progress};
use evenkeel_config::Component;
use evenkeel_plan::etcd::{health::Finding, local_members};
use tokio::sync::watch;

use crate::{
    components::supervisor::Supervisor,
    etcd::{
        data_directory,
        events::{Events, Notices},
        health::{HealthCheck, Watched},
        maintenance::EtcdMaintenance,
    },
    node::local::Local,
    recovery::scheduled_backups::{self, Snapshots},
    runtime::reconciler::{Handle, Waker},
};

pub struct EtcdReconcilers {
    watched: watch::Sender<Option<Watched>>,
    health_check: Handle<HealthCheck>,
    etcd_maintenance: Handle<EtcdMaintenance>,
    events: Handle<Events>,
    snapshots: Handle<Snapshots>,
    /// As of the last `direct`.
    pub findings: BTreeMap<Component, Finding>,
    pub warnings: Vec<String>,
    full_quota: Option<String>,
}

impl EtcdReconcilers {
    pub fn new(local: &Local, waker: &Waker) -> Self {
        let watched = watch::Sender::new(None);
        let notices = Notices::default();
        let layout = &local.layout;
        let etcd_maintenance =
            EtcdMaintenance::new(local.clients(), layout.clone(), watched.subscribe(), notices.clone());
        Self {
            health_check: Handle::spawn(HealthCheck::new(local.clients(), layout.clone(), watched.subscribe()), waker),
            etcd_maintenance: Handle::spawn(etcd_maintenance, waker),
            events: Handle::spawn(Events::new(local.clients(), watched.subscribe(), notices), waker),
            snapshots: Handle::spawn(Snapshots::new(local.clients(), layout.clone()), waker),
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
        self.findings = self.health_check.direct(on).done().cloned().unwrap_or_default();
        self.full_quota = self.etcd_maintenance.direct(on).done().and_then(|words| words.first().cloned());
        let warnings = [self.events.direct(on), self.snapshots.direct(scheduled_backups::Input::of(local))];
        self.warnings = warnings.iter().filter_map(|progress| progress.done()).flatten().cloned().collect();
    }

    /// What is known to be wrong with a member, even if its process answers.
    pub fn fault(&self) -> Progress {
        let of_space = || self.full_quota.clone().map_or(Progress::Done(()), Progress::Retrying);
        local_members::first_fault(&self.findings).and_then(|()| of_space())
    }

    pub fn status(&self, local: &Local) -> Vec<MemberStatus> {
        let etcd_members =
            local.node.cluster.membership_view.as_ref().map(|membership_view| &membership_view.me.etcd_members);
        let describe = |(member, finding): (&Component, &Finding)| MemberStatus {
            name: *member,
            condition: finding.condition.to_string(),
            advice: finding.advice.clone(),
            rebuilds: etcd_members
                .and_then(|etcd_members| etcd_members.get(member))
                .map(|etcd_member| etcd_member.rebuilds.clone())
                .unwrap_or_default(),
            set_aside: data_directory::copies(&local.layout, *member),
        };
        self.findings.iter().map(describe).collect()
    }
}
