//! `network explain`: finds the connections that a question stands for, and has the reference evaluator judge them.

mod answer;
mod objects;
mod question;
#[cfg(test)]
mod tests;

use std::net::IpAddr;

use evenkeel_api::{
    diagnosis::Diagnosis,
    network_policy::{NamedPort, NamespacedName, Port, Protocol},
};
use evenkeel_config::{IpFamily, Network};

pub use self::{
    answer::{Explanation, Judged, Named, Reason, Ruling},
    objects::{KINDS, Objects},
    question::{Kind, Party, Target},
};
use super::{
    CLUSTER_DNS,
    reference::{Connection, End},
};

/// Where a connection ends up.
struct Server<'a> {
    end: End<'a>,
    protocol: Protocol,
    port: u16,
    service: Option<&'a NamespacedName>,
}

impl Objects {
    /// `namespace` is for names that have none.
    pub fn explain(
        &self,
        from: &Party,
        to: &Target,
        namespace: &str,
        network: &Network,
    ) -> Result<Explanation, Diagnosis> {
        let clients = self.ends(from, namespace)?;
        let servers = self.servers(to, namespace)?;
        let mut connections = Vec::new();
        for server in &servers {
            let client = clients.iter().find(|end| IpFamily::of(end.address) == IpFamily::of(server.end.address));
            connections.extend(client.map(|client| self.judge(*client, server, network)));
        }
        if connections.is_empty() {
            return Err(Diagnosis::new("the client and the server have no addresses of the same family"));
        }
        let mut warnings = Vec::new();
        if !network.enforces_policy() {
            warnings
                .push("evenkeel enforces no policy in this cluster: see network.policy and network.provider".into());
        }
        if matches!(to.party, Party::Address(address) if self.node_at(address).is_some()) {
            warnings
                .push("that address is a node's; for a NodePort or a host port, name the Service or the pod".into());
        }
        Ok(Explanation { allowed: connections.iter().all(|judged| judged.allowed), connections, warnings })
    }

    /// One for each address. A pod on the host's network stands for its node.
    fn ends(&self, party: &Party, namespace: &str) -> Result<Vec<End<'_>>, Diagnosis> {
        if let Party::Address(address) = party {
            return Ok(vec![self.cluster.end_at(*address)]);
        }
        let name = party.name_as(Kind::Pod, namespace);
        let name = name.ok_or_else(|| Diagnosis::new("a Service opens no connections").hint("name one of its pods"))?;
        let placement = self.placements.get(&name).ok_or_else(|| not_found("pod", &name))?;
        let mut ends = Vec::new();
        if let Some(pod) = self.cluster.pods.get_key_value(&name) {
            ends.extend(pod.1.addresses.iter().map(|&address| End { address, pod: Some(pod) }));
        } else if placement.host_network
            && let Some(node) = self.nodes.get(&placement.node_name)
        {
            for family in IpFamily::ALL {
                let address = node.addresses.iter().find(|address| IpFamily::of(**address) == family);
                ends.extend(address.map(|&address| End { address, pod: None }));
            }
        }
        if ends.is_empty() {
            return Err(Diagnosis::new(format!("the pod {name} has no address: it has not started, or it has ended")));
        }
        Ok(ends)
    }

    /// A name with no kind is a pod's if there is such a pod, and else a Service's.
    fn servers(&self, target: &Target, namespace: &str) -> Result<Vec<Server<'_>>, Diagnosis> {
        let [as_pod, as_service] = [Kind::Pod, Kind::Service].map(|kind| target.party.name_as(kind, namespace));
        if let Party::Address(address) = target.party {
            let has_address = |ips: &[String]| ips.iter().any(|ip| ip.parse::<IpAddr>() == Ok(address));
            if let Some((name, _)) = self.services.iter().find(|(_, service)| has_address(&service.cluster_ips)) {
                let mut servers = self.endpoints(name, target)?;
                servers.retain(|server| IpFamily::of(server.end.address) == IpFamily::of(address));
                return Ok(servers);
            }
        } else if let Some(name) = as_service
            && !as_pod.as_ref().is_some_and(|pod| self.placements.contains_key(pod))
        {
            if as_pod.is_some() && !self.services.contains_key(&name) {
                return Err(not_found("pod or Service", &name));
            }
            return self.endpoints(&name, target);
        }
        self.ends(&target.party, namespace)?.into_iter().map(|end| server_at(end, target)).collect()
    }

    fn endpoints(&self, name: &NamespacedName, target: &Target) -> Result<Vec<Server<'_>>, Diagnosis> {
        let (name, service) = self.services.get_key_value(name).ok_or_else(|| not_found("Service", name))?;
        let Some(chosen) = service.ports.iter().find(|it| target.is_port(&it.name, it.port, it.protocol)) else {
            let ports = service.ports.iter().map(|it| format!("{}/{:?}", it.port, it.protocol).to_lowercase());
            let hint = format!("its ports are [{}]", Vec::from_iter(ports).join(", "));
            return Err(Diagnosis::new(format!("the Service {name} has no such port")).hint(hint));
        };
        let mut servers = Vec::new();
        for (address, port) in self.slices.get(name).into_iter().flatten().flat_map(|it| it.endpoints(&chosen.name)) {
            let end = self.cluster.end_at(address);
            servers.push(Server { end, protocol: chosen.protocol, port, service: Some(name) });
        }
        if servers.is_empty() {
            let hint = "policies apply to the pods behind a Service, so name one of those";
            return Err(Diagnosis::new(format!("the Service {name} has no ready endpoint")).hint(hint));
        }
        Ok(servers)
    }

    fn judge(&self, mut from: End, server: &Server, network: &Network) -> Judged {
        let Server { end: to, protocol, port, service } = *server;
        let servers_node = to.pod.and_then(|(name, _)| self.placements.get(name)).map(|placement| &placement.node_name);
        let mut is_own_node = false;
        if let (Some((name, node)), Some(servers_node)) = (self.node_at(from.address), servers_node) {
            is_own_node = name == servers_node;
            // Another node sends from its end of the overlay.
            if let Some(subnet) = IpFamily::of(from.address).first_range(&node.subnets)
                && !is_own_node
                && !network.vxlan.direct_routing
            {
                from.address = subnet.network();
            }
        }
        let verdict = self.cluster.judge(&Connection { from, to, protocol, port });
        let (mut egress, mut ingress) = (Ruling::from(verdict.egress), Ruling::from(verdict.ingress));
        if ingress.reason == Reason::Denied && is_own_node {
            ingress = Reason::OwnNode.into();
        }
        let is_api = service.is_some_and(|it| it.namespace == "default" && it.name == "kubernetes");
        if egress.reason == Reason::Denied && is_api && is_cluster_dns(from) {
            egress = Reason::ClusterDns.into();
        }
        let allowed = egress.reason != Reason::Denied && ingress.reason != Reason::Denied;
        Judged { allowed, from: from.into(), to: to.into(), protocol, port, egress, ingress }
    }
}

fn server_at<'a>(end: End<'a>, target: &Target) -> Result<Server<'a>, Diagnosis> {
    let (protocol, port) = match &target.port {
        Port::Number(number) => (target.protocol.unwrap_or_default(), *number),
        Port::Name(name) => {
            let is_it = |it: &&NamedPort| target.is_port(&it.name, it.port, it.protocol);
            let found = end.pod.and_then(|(_, pod)| pod.ports.iter().find(is_it)).ok_or_else(|| {
                Diagnosis::new(format!("{} has no port named `{name}`", Named::from(end))).hint("give the number")
            })?;
            (found.protocol, found.port)
        }
    };
    Ok(Server { end, protocol, port, service: None })
}

fn is_cluster_dns(end: End) -> bool {
    let (namespace, (key, value)) = CLUSTER_DNS;
    end.pod.is_some_and(|(name, pod)| name.namespace == namespace && pod.labels.get(key).is_some_and(|it| it == value))
}

fn not_found(kind: &str, name: &NamespacedName) -> Diagnosis {
    Diagnosis::new(format!("there is no {kind} {name}"))
        .hint("write NAMESPACE/NAME; `evenkeel kubectl get pods,services -A` lists them")
}
