//! What `network explain` prints.

use std::{fmt, net::IpAddr};

use evenkeel_api::network_policy::{NamespacedName, Protocol};
use serde::Serialize;

use crate::network::policy::reference::{Decision, End};

#[derive(Debug, Serialize)]
pub struct Explanation {
    /// Each of the connections is.
    pub allowed: bool,
    /// One for each family, and for each endpoint of a Service.
    pub connections: Vec<Judged>,
    pub warnings: Vec<String>,
}

#[derive(Debug, Serialize)]
pub struct Judged {
    pub allowed: bool,
    pub from: Named,
    pub to: Named,
    pub protocol: Protocol,
    pub port: u16,
    pub egress: Ruling,
    pub ingress: Ruling,
}

#[derive(Debug, Serialize)]
pub struct Named {
    pub address: IpAddr,
    pub pod: Option<String>,
}

impl From<End<'_>> for Named {
    fn from(end: End) -> Self {
        Self { address: end.address, pod: end.pod.map(|(name, _)| name.to_string()) }
    }
}

impl fmt::Display for Named {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.pod {
            Some(pod) => write!(f, "{pod} ({})", self.address),
            None => write!(f, "{}", self.address),
        }
    }
}

/// What holds at one end.
#[derive(Debug, Serialize)]
pub struct Ruling {
    pub reason: Reason,
    /// Those that allow the connection, or else those that isolate the pod.
    pub policies: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Reason {
    NotIsolated,
    SamePod,
    OwnNode,
    ClusterDns,
    Allowed,
    Denied,
}

impl From<Reason> for Ruling {
    fn from(reason: Reason) -> Self {
        Self { reason, policies: Vec::new() }
    }
}

impl From<Decision> for Ruling {
    fn from(decision: Decision) -> Self {
        let by = |reason, names: Vec<NamespacedName>| Self {
            reason,
            policies: names.iter().map(ToString::to_string).collect(),
        };
        match decision {
            Decision::NotIsolated => Reason::NotIsolated.into(),
            Decision::SamePod => Reason::SamePod.into(),
            Decision::AllowedBy(names) => by(Reason::Allowed, names),
            Decision::DeniedBy(names) => by(Reason::Denied, names),
        }
    }
}

impl Ruling {
    fn text(&self, end: &Named) -> String {
        let policies = self.policies.join(", ");
        let Some(pod) = &end.pod else { return format!("no policy applies, as {} is not a pod's", end.address) };
        match self.reason {
            Reason::NotIsolated => format!("no policy isolates {pod}"),
            Reason::SamePod => "a pod can always reach itself".into(),
            Reason::OwnNode => "a node can always reach its own pods".into(),
            Reason::ClusterDns => "CoreDNS can always reach the API's Service".into(),
            Reason::Allowed => format!("allowed by {policies}"),
            Reason::Denied => format!("denied: {pod} is isolated by {policies}, and no rule there matches"),
        }
    }
}

impl Explanation {
    pub fn text(&self) -> String {
        let describe = |Judged { allowed, from, to, protocol, port, egress, ingress }: &Judged| {
            format!(
                "{}: {from} to {to}, {} port {port}\n  egress:   {}\n  ingress:  {}\n",
                if *allowed { "allowed" } else { "denied" },
                format!("{protocol:?}").to_uppercase(),
                egress.text(from),
                ingress.text(to),
            )
        };
        self.connections.iter().map(describe).collect()
    }
}
