//! Sends this node's heartbeat to a controller, as a long poll that returns when its view of the membership changes.

use std::{net::SocketAddr, time::Duration};

use evenkeel_api::{
    diagnosis::Diagnosis,
    membership::MembershipView,
    node_api::{self, Application, Code, Heartbeat},
};
use evenkeel_pki::Sealed;
use evenkeel_plan::node::heartbeat::{ClusterAnswer, Refused, refused};
use evenkeel_transport::Error;

use crate::{
    clients::Controllers,
    runtime::reconciler::{Fault, Reconciler, Report},
};

/// Longer than a controller holds an answer back.
const LONG_POLL: Duration = Duration::from_secs(40);

pub struct Heartbeats {
    controllers: Controllers,
    /// The last input that was answered, and the revision of that answer.
    last_sent: Option<(Input, i64)>,
    receipt: Option<Sealed>,
    /// The last view that was passed to the node loop.
    last_view: Option<MembershipView>,
}

#[derive(Clone, PartialEq)]
pub enum Input {
    Apply(Box<Application>),
    /// With the controller that has announced a new epoch, if any, so that a poll at another one is cancelled.
    Sync(Box<Heartbeat>, Option<SocketAddr>),
}

impl Heartbeats {
    /// `receipt` is the one that the node has stored.
    pub fn new(controllers: Controllers, receipt: Option<Sealed>) -> Self {
        Self { controllers, last_sent: None, receipt, last_view: None }
    }

    /// Returns the previous view again if only the receipt differs: each answer has a new one, and that alone must not
    /// wake the node loop.
    fn deduplicate(&mut self, view: MembershipView) -> MembershipView {
        self.receipt = view.receipt.clone();
        if let Some(last) = &self.last_view
            && *last == (MembershipView { receipt: last.receipt.clone(), ..view.clone() })
        {
            return last.clone();
        }
        self.last_view = Some(view.clone());
        view
    }
}

impl Reconciler for Heartbeats {
    type Input = Input;
    /// With the reason for which the controller refuses the node's profile, if it does.
    type Output = (ClusterAnswer, Option<Diagnosis>);
    const DOING: &'static str = "talking to the controllers";
    /// Short, because the long poll does the waiting.
    const EVERY: Duration = Duration::from_millis(20);
    const RETRIES_WITHIN: Duration = Duration::from_secs(1);

    async fn run(&mut self, input: &Input, _: &Report<'_, Self::Output>) -> Result<Self::Output, Fault> {
        let controllers = self.controllers.get()?;
        let newer_than =
            self.last_sent.take().filter(|(last_sent, _)| last_sent == input).map(|(_, revision)| revision);
        let mut objection = None;
        let answer: Result<MembershipView, Error> = match input.clone() {
            Input::Apply(application) => controllers.post(node_api::JOIN, &application).await,
            Input::Sync(heartbeat, _) => {
                let controllers = controllers.with_answer_timeout(LONG_POLL);
                let heartbeat = Heartbeat { newer_than, receipt: self.receipt.clone(), ..*heartbeat };
                match controllers.post(node_api::SYNC, &heartbeat).await {
                    // A node whose profile is refused must still get its view of the membership.
                    Err(error) if error.code() == Some(Code::Conflict) => {
                        objection = Some(error.diagnosis());
                        let rest =
                            Heartbeat { profile: None, address: None, refused_address: heartbeat.address, ..heartbeat };
                        controllers.post(node_api::SYNC, &rest).await
                    }
                    answer => answer,
                }
            }
        };
        let is_joining = matches!(input, Input::Sync(heartbeat, _) if heartbeat.reached.is_some());
        match answer {
            Ok(view) => {
                self.last_sent = Some((input.clone(), view.revision));
                Ok((ClusterAnswer::MembershipView(self.deduplicate(view).into()), objection))
            }
            Err(error) => match refused(error.code(), is_joining) {
                Refused::Out => Ok((ClusterAnswer::Out, None)),
                Refused::Duplicate => Ok((ClusterAnswer::Duplicate(error.diagnosis()), None)),
                Refused::ForGood => Err(Fault::Permanent(error.diagnosis())),
                Refused::ForNow => Err(error.into()),
            },
        }
    }
}
