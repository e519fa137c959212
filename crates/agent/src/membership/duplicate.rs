//! Finds out whether another host runs this node, before the node moves to a new address.

use std::{
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use evenkeel_config::Sha256;
use evenkeel_host::facts;
use evenkeel_pki::NodeKey;

use crate::runtime::reconciler::{Fault, Reconciler, Report};

pub struct FindOriginal;

#[derive(Clone, PartialEq)]
pub struct Input {
    pub key: NodeKey,
    pub place: SocketAddr,
    /// The address that the host asks from. A probe from before it had one proves nothing.
    pub from: IpAddr,
}

impl Reconciler for FindOriginal {
    type Input = Input;
    /// Where the original answers, if it does.
    type Output = Option<SocketAddr>;
    const DOING: &'static str = "looking for this node at its former address";
    const EVERY: Duration = Duration::from_secs(1);

    async fn run(&mut self, input: &Input, _: &Report<'_, Self::Output>) -> Result<Self::Output, Fault> {
        let answers = is_proven_at(input.key.digest()?, input.place, &input.key).await;
        Ok(answers.then_some(input.place))
    }
}

/// Whether another host listens at `address`, and has the key with this digest. `own` is the key to call with.
pub async fn is_proven_at(digest: Sha256, address: SocketAddr, own: &NodeKey) -> bool {
    // A node that moves between two addresses of its host may still be listening at the old one.
    let is_own = || facts::addresses().is_ok_and(|facts| facts.has_address(address.ip()));
    evenkeel_transport::key_at(own, address).await.is_ok_and(|proven| proven == digest) && !is_own()
}
