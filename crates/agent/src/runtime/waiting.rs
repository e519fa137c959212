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
    told: Option<Status>,
}

impl Waiting {
    pub fn add(&mut self, goal: Option<Goal>, replies: UnboundedSender<Reply>) {
        self.0.push(Command { goal, replies, told: None });
    }

    pub fn refuse(replies: &UnboundedSender<Reply>, diagnosis: Diagnosis) {
        let _ = replies.send(Reply::Verdict(Err(diagnosis)));
    }

    /// Sends each command what is new to it, and lets go of those that have their answer.
    pub fn tell(&mut self, status: &Status, since: &Since) {
        self.0.retain_mut(|command| {
            if command.told.as_ref() != Some(status) {
                command.told = Some(status.clone());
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
