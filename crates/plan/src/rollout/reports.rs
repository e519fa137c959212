//! Enters a node's report on a rollout in the membership.

use evenkeel_api::{
    diagnosis::Diagnosis,
    membership::{Member, Membership},
    rollout::progress::{Failure, RolloutReport},
};

use crate::certificates::renewal;

/// Whether `record_report` would change the membership. `now` is in Unix seconds.
pub fn is_news(membership: &Membership, member: &Member, report: &RolloutReport, now: i64) -> bool {
    member.rollout_progress.is_away
        || member.rollout_progress.report != bounded(report)
        || renewal::is_overdue(membership, now)
}

pub fn record_report(membership: &mut Membership, node_id: &str, report: &RolloutReport, now: i64) {
    if let Some(member) = membership.members.get_mut(node_id) {
        member.rollout_progress.report = bounded(report);
        member.rollout_progress.is_away = false;
    }
    renewal::pass_on(membership, now);
}

/// Limits a node's text, which goes into every controller's memory and onto an administrator's terminal.
fn bounded(report: &RolloutReport) -> RolloutReport {
    let mut report = report.clone();
    if let Some(Failure { diagnosis: Diagnosis { message, details, hint }, .. }) = &mut report.failure {
        details.truncate(16);
        for text in details.iter_mut().chain([message]).chain(hint) {
            *text = text.chars().filter(|c| !c.is_control()).take(700).collect();
        }
    }
    report
}
