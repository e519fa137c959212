//! The Service and the Secret by which the cluster's pods use a datastore.

use base64::{Engine, prelude::BASE64_STANDARD};
use evenkeel_api::membership::Membership;
use evenkeel_config::{Cluster, Component, DatastoreName, Secret};
use evenkeel_pki::{CertificateAuthority, Credential, Error, Secrets};
use serde_json::{Value, json};

use super::{NAMESPACE, stamp};
use crate::kubernetes::{identities::client_certificate, views};

/// Marks each of the objects as ours. Its value is the datastore's name.
pub const LABEL: &str = "evenkeel/datastore";

/// The API version and the kind of an object.
pub type Kind = (&'static str, &'static str);
pub const SERVICE: Kind = ("v1", "Service");
pub const SECRET: Kind = ("v1", "Secret");
const SLICE: Kind = ("discovery.k8s.io/v1", "EndpointSlice");

/// The Secret's keys, as Calico's manifests name them.
const CA: &str = "etcd-ca";
const CERTIFICATE: &str = "etcd-cert";
const KEY: &str = "etcd-key";

fn service_name(name: DatastoreName) -> String {
    format!("{name}-etcd")
}

pub fn secret_name(name: DatastoreName) -> String {
    format!("{name}-etcd-secrets")
}

/// The address of a datastore's Service, if it has one.
pub fn address(cluster: &Cluster, name: DatastoreName) -> Option<String> {
    Some(cluster.etcd.datastores.get(&name)?.service?.address.to_string())
}

/// The address and the DNS names of a datastore's Service, if it has one.
pub fn service_names(cluster: &Cluster, name: DatastoreName) -> Vec<String> {
    let Some(address) = address(cluster, name) else { return Vec::new() };
    let short = service_name(name);
    let domain = &cluster.network.cluster_domain;
    let longer = ["", ".svc", &format!(".svc.{domain}")].map(|ending| format!("{short}.{NAMESPACE}{ending}"));
    [address, short].into_iter().chain(longer).collect()
}

fn object((api_version, kind): Kind, name: &str, datastore: DatastoreName, mut rest: Value) -> Value {
    rest["apiVersion"] = api_version.into();
    rest["kind"] = kind.into();
    rest["metadata"]["name"] = name.into();
    rest["metadata"]["namespace"] = NAMESPACE.into();
    rest["metadata"]["labels"][LABEL] = datastore.to_string().into();
    stamp(&mut rest);
    rest
}

/// The Service and its EndpointSlice. Absent without a voter, as before the datastore is bootstrapped. What was
/// published earlier then stays.
pub fn service(membership: &Membership, cluster: &Cluster, name: DatastoreName) -> Option<[Value; 2]> {
    let address = address(cluster, name)?;
    let port = cluster.etcd.datastores.get(&name)?.client_port;
    let mut endpoints = Vec::new();
    for member in membership.controllers() {
        if member.phase.serves()
            && let Some(etcd_member) = member.etcd_members.get(&Component::Datastore(name))
            && etcd_member.member_state.is_voting()
        {
            let addresses = [etcd_member.sockets.client.ip()];
            endpoints
                .push(json!({"addresses": addresses, "nodeName": member.identity.name, "conditions": {"ready": true}}));
        }
    }
    if endpoints.is_empty() {
        return None;
    }
    let own_name = service_name(name);
    let ports = json!([{"name": "client", "protocol": "TCP", "port": port}]);
    let labels = json!({"kubernetes.io/service-name": own_name, "endpointslice.kubernetes.io/managed-by": "evenkeel"});
    let family = cluster.network.primary_family();
    let slice = json!({"metadata": {"labels": labels}, "addressType": family, "endpoints": endpoints, "ports": ports});
    let service = json!({"spec": {"clusterIP": address, "ports": ports}});
    Some([object(SERVICE, &own_name, name, service), object(SLICE, &own_name, name, slice)])
}

/// The clients' credentials live only in the Secret. Those in `found` are kept while they are valid, so that all
/// controllers agree on them.
pub fn secret(
    cluster: &Cluster,
    name: DatastoreName,
    secrets: &Secrets,
    found: Option<&views::Secret>,
    now: i64,
) -> Result<Value, Error> {
    let ca = CertificateAuthority::Datastore(name);
    let certificate_spec = client_certificate(ca, &format!("{name}-client"), None, cluster.certificates.lifetime.0);
    let decoded = |key: &str| String::from_utf8(BASE64_STANDARD.decode(found?.data.get(key)?.as_ref()?).ok()?).ok();
    let [certificate, key] = [CERTIFICATE, KEY].map(|key| decoded(key).unwrap_or_default());
    let mut credential = Credential { certificate, key: Secret::new(key) };
    let signer = &secrets.ca(ca)?.active;
    if certificate_spec.reissue(&signer.certificate, &credential, now).is_some() {
        // A new key each time, so that a leaked one expires.
        credential = certificate_spec.issue(signer, None, now)?;
    }
    let [ca_pem, certificate, key] = [secrets.trusted(ca)?.as_str(), &credential.certificate, credential.key.expose()]
        .map(|pem| BASE64_STANDARD.encode(pem));
    let data = json!({CA: ca_pem, CERTIFICATE: certificate, KEY: key});
    Ok(object(SECRET, &secret_name(name), name, json!({"type": "Opaque", "data": data})))
}

/// What to delete because of a Service that has our label. It comes last, since the others are found through it.
pub fn withdrawn(cluster: &Cluster, service: &views::Service) -> Vec<(Kind, String)> {
    let name = service.metadata.labels.get(LABEL).and_then(|name| name.parse().ok());
    let Some(name) = name.filter(|name| service.metadata.name == service_name(*name)) else { return Vec::new() };
    match address(cluster, name) {
        None => vec![(SECRET, secret_name(name)), (SLICE, service_name(name)), (SERVICE, service_name(name))],
        // A Service's address cannot be changed.
        Some(address) if service.spec.cluster_ip != address => vec![(SERVICE, service_name(name))],
        Some(_) => Vec::new(),
    }
}

#[cfg(test)]
mod tests {
    use evenkeel_api::{
        etcd::{Cause, EtcdMember, EtcdMemberState, Sockets},
        membership::{Phase, Role},
    };
    use evenkeel_config::{Datastore, DatastoreService};

    use super::*;
    use crate::{
        kubernetes::views::tests::view,
        membership::admission::tests::{member, membership_of},
    };

    const NOW: i64 = 1_800_000_000;

    fn calico() -> DatastoreName {
        "calico".parse().unwrap()
    }

    fn cluster_at(address: &str) -> Cluster {
        let service = Some(DatastoreService { address: address.parse().unwrap() });
        let mut cluster = Cluster::default();
        cluster.etcd.datastores.insert(calico(), Datastore { client_port: 6666, service, ..Datastore::default() });
        cluster
    }

    fn published(etcd_members: &[(Phase, EtcdMemberState)]) -> Option<[Value; 2]> {
        let members = etcd_members.iter().zip(1..).map(|((phase, member_state), number)| {
            let mut member = member(number, Role::Controller, *phase);
            let at = (member.identity.address, 6666).into();
            member.etcd_members.insert(
                Component::Datastore(calico()),
                EtcdMember::new(Sockets { client: at, peer: at }, member_state.clone()),
            );
            member
        });
        service(&membership_of(members), &cluster_at("10.96.0.11"), calico())
    }

    fn voting() -> EtcdMemberState {
        EtcdMemberState::Voting { id: "a".into() }
    }

    #[test]
    fn the_service_appears_with_the_first_voter_and_leads_only_to_healthy_voters() {
        assert_eq!(published(&[(Phase::Member, EtcdMemberState::Bootstrapping)]), None);
        let [service, slice] = published(&[
            (Phase::Member, EtcdMemberState::Broken { id: "b".into(), cause: Cause::Diverged }),
            (Phase::Member, voting()),
            (Phase::Departing, voting()),
            (Phase::Member, EtcdMemberState::Vacant),
        ])
        .unwrap();
        assert_eq!(service["spec"]["clusterIP"], "10.96.0.11");
        assert_eq!(slice["metadata"]["labels"]["kubernetes.io/service-name"], service["metadata"]["name"]);
        let nodes = Vec::from_iter(slice["endpoints"].as_array().unwrap().iter().map(|endpoint| &endpoint["nodeName"]));
        assert_eq!(nodes, ["n2"]);
    }

    #[test]
    fn the_credentials_are_kept_until_they_are_due_or_damaged() {
        let cluster = cluster_at("10.96.0.11");
        let mut secrets = Secrets::generate(NOW).unwrap();
        secrets.complete(&cluster, NOW).unwrap();
        let at =
            |found: Option<&Value>, now| secret(&cluster, calico(), &secrets, found.map(view).as_ref(), now).unwrap();
        let first = at(None, NOW);
        let year = 8760 * 3600;
        assert_eq!(at(Some(&first), NOW + year / 2), first);
        let renewed = at(Some(&first), NOW + year * 3 / 4);
        assert!(renewed["data"][KEY] != first["data"][KEY] && renewed["data"][CA] == first["data"][CA]);
        let mut damaged = first.clone();
        damaged["data"][KEY] = "not Base64".into();
        assert_ne!(at(Some(&damaged), NOW)["data"][CERTIFICATE], first["data"][CERTIFICATE]);
    }

    #[test]
    fn a_moved_service_goes_alone_and_a_removed_datastore_takes_its_secret_along() {
        let [mut service, _] = published(&[(Phase::Member, voting())]).unwrap();
        let kinds = |cluster, service: &Value| {
            Vec::from_iter(withdrawn(&cluster, &view(service)).into_iter().map(|(kind, _)| kind))
        };
        assert!(kinds(cluster_at("10.96.0.11"), &service).is_empty());
        assert_eq!(kinds(cluster_at("10.96.0.12"), &service), [SERVICE]);
        assert_eq!(kinds(Cluster::default(), &service), [SECRET, SLICE, SERVICE]);
        service["metadata"]["name"] = "a-copy".into();
        assert!(kinds(Cluster::default(), &service).is_empty());
    }
}
