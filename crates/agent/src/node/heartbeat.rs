//! Tells the controllers how this node is, and hears of each change to its share of the membership.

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
    /// What was last said, and the revision of the answer.
    said: Option<(Input, i64)>,
    receipt: Option<Sealed>,
    /// The last share that was passed on.
    heard: Option<MembershipView>,
}

#[derive(Clone, PartialEq)]
pub enum Input {
    Apply(Box<Application>),
    /// With the controller that has news, if one has, so that the wait at any other is given up.
    Sync(Box<Heartbeat>, Option<SocketAddr>),
}

impl Heartbeats {
    /// `receipt` is the one that the node has stored.
    pub fn new(controllers: Controllers, receipt: Option<Sealed>) -> Self {
        Self { controllers, said: None, receipt, heard: None }
    }

    /// Each answer has a new receipt, and that alone must not wake the loop.
    fn take_in(&mut self, membership_view: MembershipView) -> MembershipView {
        self.receipt = membership_view.receipt.clone();
        let earlier = self
            .heard
            .take()
            .filter(|heard| MembershipView { receipt: heard.receipt.clone(), ..membership_view.clone() } == *heard);
        self.heard.insert(earlier.unwrap_or(membership_view)).clone()
    }
}

impl Reconciler for Heartbeats {
    type Input = Input;
    /// With what the controller has against the node's profile.
    type Output = (ClusterAnswer, Option<Diagnosis>);
    const DOING: &'static str = "talking to the controllers";
    /// The answer is what takes the time.
    const EVERY: Duration = Duration::from_millis(20);
    const RETRIES_WITHIN: Duration = Duration::from_secs(1);

    async fn run(&mut self, input: &Input, _: &Report<'_, Self::Output>) -> Result<Self::Output, Fault> {
        let controllers = self.controllers.get()?;
        let newer_than = self.said.take().filter(|(said, _)| said == input).map(|(_, revision)| revision);
        let mut objection = None;
        let answer: Result<MembershipView, Error> = match input.clone() {
            Input::Apply(application) => controllers.post(node_api::JOIN, &application).await,
            Input::Sync(sync, _) => {
                let controllers = controllers.patient(LONG_POLL);
                let sync = Heartbeat { newer_than, receipt: self.receipt.clone(), ..*sync };
                match controllers.post(node_api::SYNC, &sync).await {
                    // A node whose profile is refused must still hear of the membership.
                    Err(error) if error.code() == Some(Code::Conflict) => {
                        objection = Some(error.diagnosis());
                        let rest = Heartbeat { profile: None, address: None, refused_address: sync.address, ..sync };
                        controllers.post(node_api::SYNC, &rest).await
                    }
                    answer => answer,
                }
            }
        };
        let is_joining = matches!(input, Input::Sync(sync, _) if sync.reached.is_some());
        match answer {
            Ok(membership_view) => {
                self.said = Some((input.clone(), membership_view.revision));
                Ok((ClusterAnswer::MembershipView(self.take_in(membership_view).into()), objection))
            }
            Err(error) => match refused(error.code(), is_joining) {
                Refused::Out => Ok((ClusterAnswer::Out, None)),
                Refused::Duplicate => Ok((ClusterAnswer::Duplicate(error.diagnosis()), None)),
                Refused::ForGood => Err(Fault::Lasting(error.diagnosis())),
                Refused::ForNow => Err(error.into()),
            },
        }
    }
}
