//! The commands that are waiting for the agent.

use evenkeel_api::{
    diagnosis::Diagnosis,
    status::{Goal, Status},
};
use evenkeel_plan::node::status::{Since, verdict};
use tokio::sync::mpsc::UnboundedSender;

use crate::server::control::Reply;

#[derive(Default)]
pub struct Waiting(Vec<Command>);

struct Command {
    /// Absent: it only watches.
    goal: Option<Goal>,
    replies: UnboundedSender<Reply>,
    last_sent: Option<Status>,
}

impl Waiting {
    pub fn add(&mut self, goal: Option<Goal>, replies: UnboundedSender<Reply>) {
        self.0.push(Command { goal, replies, last_sent: None });
    }

    pub fn refuse(replies: &UnboundedSender<Reply>, diagnosis: Diagnosis) {
        let _ = replies.send(Reply::Verdict(Err(diagnosis)));
    }

    /// Sends each command what is new to it, and drops those that have their verdict.
    pub fn answer(&mut self, status: &Status, since: &Since) {
        self.0.retain_mut(|command| {
            if command.last_sent.as_ref() != Some(status) {
                command.last_sent = Some(status.clone());
                let _ = command.replies.send(Reply::Status(Box::new(status.clone())));
            }
            let Some(result) = command.goal.as_ref().and_then(|goal| verdict(goal, status, since)) else {
                return !command.replies.is_closed();
            };
            let _ = command.replies.send(Reply::Verdict(result));
            false
        });
    }
}

#[cfg(test)]
pub(super) mod tests {
    use std::collections::BTreeMap;

    use evenkeel_api::{
        membership::{Identity, Role},
        status::{Agent, Progress, Stage, StageState},
    };
    use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

    use super::*;

    pub fn healthy() -> Status {
        Status {
            healthy: true,
            node: Identity::new("n1", [192, 0, 2, 1]),
            role: Role::Worker,
            agent: Agent { pid: 1, version: String::new(), node_api: 1, repairs: BTreeMap::new() },
            generation: 1,
            serial: 1,
            renewing: false,
            changing: false,
            rejected: None,
            kubernetes: None,
            api: None,
            images: None,
            awaits_cni: false,
            dns_policies: Default::default(),
            verifying: None,
            stages: vec![Stage { name: "core".into(), state: StageState::Done, reason: None }],
            conditions: Vec::new(),
            components: Vec::new(),
            etcd: Vec::new(),
            addons: BTreeMap::new(),
            warnings: Vec::new(),
        }
    }

    fn since(has_rerun: bool) -> Since<'static> {
        let verification = &Progress::Done(());
        Since {
            failure: None,
            works: true,
            verification,
            retry_reasons: Vec::new(),
            has_rerun,
            addons_have_rerun: has_rerun,
        }
    }

    fn waiting_for(goal: Option<Goal>) -> (Waiting, UnboundedReceiver<Reply>) {
        let (sender, replies) = unbounded_channel();
        let mut waiting = Waiting::default();
        waiting.add(goal, sender);
        (waiting, replies)
    }

    #[test]
    fn a_watcher_gets_each_status_once_and_is_dropped_when_it_leaves() {
        let (mut waiting, replies) = waiting_for(None);
        waiting.answer(&healthy(), &since(true));
        waiting.answer(&healthy(), &since(true));
        assert_eq!(replies.len(), 1);
        waiting.answer(&Status { healthy: false, ..healthy() }, &since(true));
        assert_eq!(replies.len(), 2);
        drop(replies);
        waiting.answer(&healthy(), &since(true));
        assert!(waiting.0.is_empty());
    }

    #[test]
    fn a_command_gets_its_verdict_last_and_only_after_the_reconcilers_have_rerun() {
        let (mut waiting, mut replies) = waiting_for(Some(Goal::Check));
        waiting.answer(&healthy(), &since(false));
        assert!(matches!(replies.try_recv(), Ok(Reply::Status(_))));
        assert!(replies.is_empty());
        waiting.answer(&healthy(), &since(true));
        assert!(matches!(replies.try_recv(), Ok(Reply::Verdict(Ok(())))));
        assert!(replies.is_closed());
    }
}
