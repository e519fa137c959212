//! Keeps the Node's labels and taints right, and reads how the cluster sees this node and its DNS.

use std::time::Duration;

use evenkeel_plan::{
    node_object::{self, Readiness, Registered, Wanted},
    objects::{DNS_DEPLOYMENT, NAMESPACE, dns_is_available},
};
use kube::api::{Patch, PatchParams, PostParams};
use tracing::info;

use super::objects::{api, get};
use crate::{
    clients::{Asking, SharedClients},
    worker::{Fault, Report, Task},
};

pub struct NodeObject(pub SharedClients);

#[derive(Clone, PartialEq)]
pub struct Input {
    pub name: String,
    pub wanted: Wanted,
    /// The CoreDNS Deployment as it should be.
    pub dns: Option<serde_json::Value>,
    /// The subnet that pods already have their addresses in.
    pub subnet_in_use: Option<ipnet::Ipv4Net>,
    /// A new kubelet is a reason to look often again.
    pub kubelet: Option<u32>,
}

impl Task for NodeObject {
    type Input = Input;
    /// Absent until the kubelet has registered.
    type Output = Option<Registered>;
    const DOING: &'static str = "looking at the Node";
    const EVERY: Duration = Duration::from_secs(5);

    async fn run(&mut self, input: &Input, _: &Report<'_, Self::Output>) -> Result<Self::Output, Fault> {
        let client = self.0.get()?.kube.clone();
        let nodes = api(&client, "v1", "Node", None);
        let found = get(&nodes, &input.name).await?;
        if let (None, Some(subnet)) = (&found, input.subnet_in_use) {
            let node = serde_json::from_value(node_object::placeholder(&input.name, subnet, &input.wanted))?;
            nodes.create(&PostParams::default(), &node).await.asking("make the Node again")?;
            info!("the Node was deleted; made it again with its subnet");
        }
        let Some(node) = found.filter(node_object::is_registered) else { return Ok(None) };
        let mut current = Some(node.clone());
        while let Some(patch) = current.take().and_then(|node| node_object::patch(&node, &input.wanted)) {
            match nodes.patch(&input.name, &PatchParams::default(), &Patch::Merge(patch)).await {
                Ok(_) => info!("set the Node's labels and taints"),
                Err(kube::Error::Api(status)) if status.code == 409 => current = get(&nodes, &input.name).await?,
                refused => drop(refused.asking("set the Node's labels and taints")?),
            }
        }
        let dns = get(&api(&client, "apps/v1", "Deployment", Some(NAMESPACE)), DNS_DEPLOYMENT).await?;
        let dns = dns.zip(input.dns.as_ref()).is_some_and(|(found, wanted)| dns_is_available(&found, wanted));
        Ok(Some(Registered::of(&node, dns)))
    }

    fn is_settled(node: &Self::Output) -> bool {
        node.as_ref().is_some_and(|node| node.readiness == Readiness::Ready && node.dns_is_available)
    }
}
