//! etcd's flags.

use std::net::{Ipv4Addr, SocketAddr};

use evenkeel_config::{Problem, Version};
use evenkeel_pki::Authority;
use url::{Host, Url};

use super::{Door, Probe, credentials, draft::Draft};
use crate::assets::Program;

pub(super) fn render(draft: &mut Draft) -> Probe {
    let inputs = draft.inputs;
    draft.reserve_flag("--data-dir", "set paths.etcd in the Node document");
    draft.reserve_flag("--wal-dir", "set paths.etcd in the Node document");
    draft.reserve_flag("--name", "set name in the Node document");
    draft.reserve_flag("--config-file", "with it etcd ignores every flag; put its keys under config");
    draft.reserve_flag("--force-new-cluster", "it would rewrite the membership at every start; remove it");
    draft.flag("--name", &inputs.identity.name);
    draft.path_flag("--data-dir", &inputs.layout.etcd);

    let client = endpoint(draft, "--listen-client-urls", "--advertise-client-urls", 2379, true);
    let peer = endpoint(draft, "--listen-peer-urls", "--initial-advertise-peer-urls", 2380, false);
    draft.opens(Door::Etcd, client);
    draft.opens(Door::EtcdPeer, peer);
    draft.flag("--initial-cluster-token", &inputs.place.cluster_id);
    // Only the founder may ever make a new cluster, whatever else a node has lost.
    let founds = inputs.place.seat.is_none() && inputs.place.votes;
    draft.first_start_flag("--initial-cluster-state", if founds { "new" } else { "existing" });
    let alone = format!("{}=https://{peer}", inputs.identity.name);
    draft
        .first_start_flag("--initial-cluster", inputs.place.seat.as_ref().map_or(&alone, |seat| &seat.initial_cluster));
    inputs.place.seat.iter().for_each(|seat| draft.depends_on(&seat.id));

    for (prefix, leaf) in [("--", "etcd-server"), ("--peer-", "etcd-peer")] {
        draft.path_flag(&format!("{prefix}cert-file"), credentials::certificate(inputs.layout, leaf));
        draft.path_flag(&format!("{prefix}key-file"), credentials::key(inputs.layout, leaf));
        draft.trust(&format!("{prefix}trusted-ca-file"), Authority::Etcd);
        draft.flag(&format!("{prefix}client-cert-auth"), true);
    }
    draft.flag("--logger", "zap");
    draft.flag("--pre-vote", true);
    // Before 3.6 the default keeps ten times as many entries in memory.
    draft.flag("--snapshot-count", 10_000);
    // The API server's watch cache needs these to serve consistent reads of quiet resources.
    let graduated = inputs.asset(Program::Etcd).is_ok_and(|etcd| etcd.version >= Version::new(3, 6, 0));
    draft.flag(&format!("--{}watch-progress-notify-interval", if graduated { "" } else { "experimental-" }), "5s");
    Probe::Etcd(client)
}

/// Renders a pair of flags, and gives the advertised address. When only one is overridden, the other follows its port.
fn endpoint(draft: &mut Draft, listen_flag: &str, advertise_flag: &str, port: u16, loopback: bool) -> SocketAddr {
    let own = draft.inputs.identity.address;
    let (listen, advertise) = (given_addresses(draft, listen_flag), given_addresses(draft, advertise_flag));
    let reachable = |address: &SocketAddr| {
        if address.ip().is_unspecified() { SocketAddr::from((own, address.port())) } else { *address }
    };
    let heard = listen.iter().min_by_key(|address| address.ip().is_loopback()).map(reachable);
    let advertised = advertise.first().copied().or(heard).unwrap_or((own, port).into());
    let mut ours = vec![advertised];
    ours.extend(
        (loopback && !advertised.ip().is_loopback())
            .then_some(SocketAddr::from((Ipv4Addr::LOCALHOST, advertised.port()))),
    );
    draft.flag(advertise_flag, format!("https://{advertised}"));
    draft.flag(listen_flag, ours.iter().map(|address| format!("https://{address}")).collect::<Vec<_>>().join(","));
    for address in if listen.is_empty() { ours } else { listen } {
        draft.listens(address, listen_flag);
    }
    advertised
}

fn given_addresses(draft: &mut Draft, flag: &str) -> Vec<SocketAddr> {
    let Some(list) = draft.given(flag).map(String::from) else { return Vec::new() };
    let address = |text: &str| {
        let url = Url::parse(text.trim()).ok().filter(|url| url.scheme() == "https")?;
        let port = url.port_or_known_default()?;
        match url.host()? {
            Host::Ipv4(ip) => Some((ip, port).into()),
            Host::Ipv6(ip) => Some((ip, port).into()),
            Host::Domain(name) => (name == "localhost").then_some((Ipv4Addr::LOCALHOST, port).into()),
        }
    };
    list.split(',').map(address).collect::<Option<_>>().unwrap_or_else(|| {
        let problem = Problem::new(draft.flag_path(flag), format!("`{list}` is not a list of https://ADDRESS:PORT"));
        draft.problem(problem.hint("use IP addresses, and commas between them"));
        Vec::new()
    })
}
