//! The balancer's flags, and the file from which it takes its backends.

use std::net::{Ipv4Addr, SocketAddr};

use evenkeel_config::{Component, Problem};
use evenkeel_pki::Authority;

use super::{Door, Inputs, Probe, Rendered, credentials, draft::Draft};
use crate::{
    balancer::{Backends, FORMAT, Pool},
    roster::{ControlPlane, Role},
};

pub(super) fn render(draft: &mut Draft) -> Probe {
    draft.reserve_flag("--backends", "the backends follow the cluster's controllers; remove it");
    draft.path_flag("--backends", draft.inputs.layout.balancer_backends());
    let api = port(draft, "--api-port", 6444);
    draft.out.doors.insert(Door::AnyApi, api);
    if draft.inputs.place.role == Role::Controller {
        let etcd = port(draft, "--etcd-port", 6445);
        draft.out.doors.insert(Door::AnyEtcd, etcd);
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
    let (layout, place) = (inputs.layout, inputs.place);
    let pool = |local: Option<SocketAddr>, of: fn(&ControlPlane) -> SocketAddr, authority: Authority, leaf| Pool {
        servers: local.into_iter().chain(place.others.iter().map(of)).collect(),
        local,
        ca: credentials::certificate(layout, authority.file_stem()),
        certificate: credentials::certificate(layout, leaf),
        key: credentials::key(layout, leaf),
    };
    // A learner answers almost no request.
    let voter = out.address_of(Component::Etcd).filter(|_| place.votes);
    let backends = Backends {
        format: FORMAT,
        api: pool(
            out.address_of(Component::KubeApiserver),
            |other| other.api,
            Authority::Kubernetes,
            credentials::PROXY,
        ),
        etcd: (place.role == Role::Controller)
            .then(|| pool(voter, |other| other.etcd, Authority::Etcd, credentials::AGENT_ETCD_CLIENT)),
    };
    let content = serde_json::to_string_pretty(&backends).unwrap_or_default();
    out.private_file(layout.balancer_backends(), content + "\n");
}
