//! Asks a controller to create or repair this node's Node, and learns whether it is Ready and cluster DNS is up.

use std::time::Duration;

use evenkeel_api::{
    membership::Profile,
    node_api,
    node_object::{Readiness, Registered},
};
use evenkeel_plan::kubernetes::node_object::Registration;
use ipnet::IpNet;

use crate::{
    clients::Controllers,
    runtime::reconciler::{Fault, Reconciler, Report},
};

pub struct NodeObject(pub Controllers);

#[derive(Clone, PartialEq)]
pub struct Input {
    pub registration: Registration,
    /// Its profile in the membership, and whether it is joining. When they change, an earlier answer no longer counts.
    pub entry: (Profile, bool),
    /// Its pod subnets in the membership, which gain one when its Node is registered again.
    pub subnets: Vec<IpNet>,
    /// A new kubelet is a reason to poll quickly again.
    pub kubelet: Option<u32>,
}

impl Reconciler for NodeObject {
    type Input = Input;
    /// Absent until the kubelet has registered.
    type Output = Option<Registered>;
    const DOING: &'static str = "looking at the Node";
    const EVERY: Duration = Duration::from_secs(5);
    const RETRIES_WITHIN: Duration = Duration::from_secs(1);

    async fn run(&mut self, input: &Input, _: &Report<'_, Self::Output>) -> Result<Self::Output, Fault> {
        Ok(self.0.get()?.post(node_api::NODE, &input.registration).await?)
    }

    fn is_settled(node: &Self::Output) -> bool {
        node.as_ref().is_some_and(|node| node.readiness == Readiness::Ready && node.dns_is_available)
    }
}
