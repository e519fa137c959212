//! The balancer's flags, and the file from which it takes its backends.

use std::net::{Ipv4Addr, SocketAddr};

use evenkeel_api::{
    balancer::{Backends, FORMAT, Pool},
    etcd::local_member::LocalMember,
    membership::Role,
};
use evenkeel_config::{Component, EtcdCluster, Problem};
use evenkeel_pki::CertificateAuthority;

use super::{ClientEndpoint, Inputs, Probe, Rendered, credentials, draft::Draft};

pub(super) fn render(draft: &mut Draft) -> Probe {
    draft.reserve_flag("--backends", "the backends follow the cluster's controllers; remove it");
    draft.path_flag("--backends", draft.inputs.layout.balancer_backends());
    let api = port(draft, "--api-port", 6444);
    draft.out.endpoints.insert(ClientEndpoint::AnyApi, api);
    if draft.inputs.place.role == Role::Controller {
        let etcd = port(draft, "--etcd-port", 6445);
        draft.out.endpoints.insert(ClientEndpoint::AnyEtcd, etcd);
        if draft.inputs.config.cluster.etcd.events_datastore().is_some() {
            let events = port(draft, "--events-port", 6447);
            draft.out.endpoints.insert(ClientEndpoint::AnyEvents, events);
        }
    }
    Probe::Http(port(draft, "--health-port", 6446), "/healthz")
}

fn port(draft: &mut Draft, flag: &str, default: u16) -> SocketAddr {
    draft.flag(flag, default);
    let port = draft.setting(flag, None, default, "a port");
    if port == 0 && flag != "--health-port" {
        draft.problem(Problem::new(draft.flag_path(flag), "0 is not a port").hint("choose one from 1 to 65535"));
    }
    draft.listens((Ipv4Addr::LOCALHOST, port).into(), flag)
}

/// The balancer follows this file while it runs, so a join or a leave restarts nothing.
pub(super) fn backends(inputs: &Inputs, out: &mut Rendered) {
    let layout = inputs.layout;
    let place = inputs.place;
    let local = out.address_of(Component::KubeApiserver);
    let servers = local.into_iter().chain(place.others.iter().map(|other| other.api)).collect();
    let etcd = |cluster| (place.role == Role::Controller).then(|| voters(inputs, out, cluster));
    let backends = Backends {
        format: FORMAT,
        api: pool(inputs, servers, local, CertificateAuthority::Kubernetes, credentials::PROXY),
        etcd: etcd(EtcdCluster::Main),
        events: inputs.config.cluster.etcd.events_datastore().map(EtcdCluster::Datastore).and_then(etcd),
    };
    let content = serde_json::to_string_pretty(&backends).unwrap_or_default();
    out.private_file(layout.balancer_backends(), content + "\n");
}

fn voters(inputs: &Inputs, out: &Rendered, cluster: EtcdCluster) -> Pool {
    let place = inputs.place;
    let serves = |member: &Component| place.votes && place.local_members.get(member).is_some_and(LocalMember::serves);
    let own =
        out.etcd_members.iter().filter(|(member, _)| serves(member)).map(|(member, sockets)| (*member, sockets.client));
    let local = own.clone().find(|(member, _)| *member == cluster.component()).map(|(_, address)| address);
    let all = own.chain(place.voters.iter().copied()).filter(|(member, _)| member.etcd_cluster() == Some(cluster));
    let servers = all.map(|(_, address)| address).collect();
    pool(inputs, servers, local, CertificateAuthority::of(cluster), &credentials::agent_certificate(cluster))
}

fn pool(
    inputs: &Inputs,
    servers: Vec<SocketAddr>,
    local: Option<SocketAddr>,
    ca: CertificateAuthority,
    name: &str,
) -> Pool {
    Pool {
        servers,
        local,
        ca: credentials::certificate(inputs.layout, ca.file_stem()),
        certificate: credentials::certificate(inputs.layout, name),
        key: credentials::key(inputs.layout, name),
    }
}
