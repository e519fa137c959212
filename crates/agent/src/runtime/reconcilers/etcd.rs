//! Inputs of the reconcilers that look after a controller's etcd members and their backups.

use evenkeel_api::status::{MemberStatus, Progress};
use evenkeel_config::Component;
use evenkeel_plan::etcd::{health::Finding, local_members};

use super::Reconcilers;
use crate::{
    components::supervisor::Supervisor, etcd::health::WatchedMembers, node::local::Local, recovery::scheduled_backups,
};

impl Reconcilers {
    pub(super) fn set_etcd_inputs(&mut self, local: &Local, supervisor: &Supervisor) {
        let watched = WatchedMembers::of(local, supervisor);
        let while_watched = watched.is_some().then_some(());
        self.watched_etcd.send_if_modified(|current| std::mem::replace(current, watched) != *current);
        self.etcd_findings = self.etcd_health.set_input(while_watched).done().cloned().unwrap_or_default();
        let maintenance = self.etcd_maintenance.set_input(while_watched);
        self.etcd_events.set_input(while_watched);
        self.backups.set_input(scheduled_backups::Input::of(local));

        let with_health = |(member, directory)| (directory, supervisor.is_healthy(member));
        let directories: Vec<_> = local.etcd_directories().into_iter().map(with_health).collect();
        self.disk_reserve.set_input(if directories.is_empty() { None } else { Some(directories) });

        // A member can be at fault although its process answers.
        let quota = match maintenance.done().and_then(|full_quotas| full_quotas.first()) {
            Some(full_quota) => Progress::Retrying(full_quota.clone()),
            None => Progress::Done(()),
        };
        self.etcd.set(match self.new_epoch.progress() {
            Progress::Pending => local_members::first_fault(&self.etcd_findings).and_then(|()| quota),
            recovering => recovering,
        });
    }

    pub fn etcd_status(&self, local: &Local) -> Vec<MemberStatus> {
        let recorded = local.node.cluster.membership_view.as_ref().map(|view| &view.me.etcd_members);
        let describe = |(member, finding): (&Component, &Finding)| MemberStatus {
            name: *member,
            condition: finding.condition.to_string(),
            advice: finding.advice.clone(),
            rebuilds: recorded
                .and_then(|etcd_members| etcd_members.get(member))
                .map(|etcd_member| etcd_member.rebuilds.clone())
                .unwrap_or_default(),
            set_aside: local.set_aside.get(member).cloned().unwrap_or_default(),
        };
        self.etcd_findings.iter().map(describe).collect()
    }
}
