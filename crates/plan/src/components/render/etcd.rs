//! The flags of an etcd member: the main one, an auxiliary one or a datastore's.

use std::net::{Ipv4Addr, SocketAddr};

use evenkeel_api::{
    assets::Binary,
    etcd::{Sockets, member_name},
};
use evenkeel_config::{Component, EtcdCluster, Problem, Version};
use evenkeel_pki::CertificateAuthority;
use url::{Host, Url};

use super::{ClientEndpoint, Probe, credentials, draft::Draft};

/// The flags for a member's client side or its peer side.
#[derive(Clone, Copy)]
struct Side {
    listen: &'static str,
    advertise: &'static str,
    is_on_loopback_too: bool,
}

const CLIENT: Side =
    Side { listen: "--listen-client-urls", advertise: "--advertise-client-urls", is_on_loopback_too: true };
const PEER: Side =
    Side { listen: "--listen-peer-urls", advertise: "--initial-advertise-peer-urls", is_on_loopback_too: false };
const MAIN_PORTS: [u16; 2] = [2379, 2380];

pub(super) fn render(draft: &mut Draft) -> Probe {
    let inputs = draft.inputs;
    let member = draft.component;
    let cluster = member.etcd_cluster().unwrap_or(EtcdCluster::Main);
    let (directory_key, token) = match cluster {
        EtcdCluster::Main => ("paths.etcd", inputs.place.cluster_id.clone()),
        EtcdCluster::Datastore(name) => ("paths.state", format!("{}-{name}", inputs.place.cluster_id)),
    };
    for flag in ["--data-dir", "--wal-dir"] {
        draft.reserve_flag(flag, &format!("set {directory_key} in the Node document"));
    }
    draft.reserve_flag("--name", "set name in the Node document");
    draft.reserve_flag("--config-file", "with it etcd ignores every flag; give its keys as flags");
    draft.reserve_flag("--force-new-cluster", "it would rewrite the membership at every start; remove it");
    let name = member_name(&inputs.identity.name, member);
    draft.flag("--name", &name);
    draft.path_flag("--data-dir", inputs.layout.etcd_directory(member));

    let sockets = sockets(draft);
    draft.out.etcd_members.insert(member, sockets);
    draft.flag("--initial-cluster-token", token);
    // Only a first controller may ever bootstrap a new cluster, whatever else a node has lost.
    let local_member = inputs.place.local_members.get(&member).cloned().unwrap_or_default();
    draft.first_start_flag("--initial-cluster-state", if local_member.bootstraps() { "new" } else { "existing" });
    match &local_member.added_member {
        Some(added) => {
            draft.first_start_flag("--initial-cluster", &added.initial_cluster);
            draft.depends_on(&added.id);
        }
        None => draft.first_start_flag("--initial-cluster", format!("{name}={}", sockets.peer_url())),
    }

    let [server, peer] = credentials::member_certificates(cluster);
    for (prefix, name) in [("--", server), ("--peer-", peer)] {
        draft.path_flag(&format!("{prefix}cert-file"), credentials::certificate(inputs.layout, &name));
        draft.path_flag(&format!("{prefix}key-file"), credentials::key(inputs.layout, &name));
        draft.trust(&format!("{prefix}trusted-ca-file"), CertificateAuthority::of(cluster));
        draft.flag(&format!("{prefix}client-cert-auth"), true);
    }
    if inputs.config.cluster.etcd.events_datastore().map(EtcdCluster::Datastore) == Some(cluster) {
        trust_main_and_events(draft, "--trusted-ca-file");
    }
    draft.flag("--logger", "zap");
    draft.flag("--pre-vote", true);
    // Before 3.6 the default keeps ten times as many entries in memory.
    draft.flag("--snapshot-count", 10_000);
    if let Ok(etcd) = inputs.asset(Binary::Etcd) {
        let flag = progress_flag(draft, etcd.version);
        draft.flag(flag, progress_interval(etcd.version));
    }
    Probe::Etcd(cluster, sockets.client)
}

/// 3.6 knows both names and refuses to get both, so there the operator's choice counts. 3.7 knows only the new one.
fn progress_flag(draft: &Draft, etcd: Version) -> &'static str {
    const OLD: &str = "--experimental-watch-progress-notify-interval";
    let keeps_old_name = etcd < Version::new(3, 7, 0) && draft.given(OLD).is_some();
    if etcd < Version::new(3, 6, 0) || keeps_old_name { OLD } else { "--watch-progress-notify-interval" }
}

/// The API server's cache of a quiet resource learns from these notifications that it is fresh. A watch that names no
/// version waits 3 s for that and then fails, which hangs the volume recycler. The API server asks a newer etcd for
/// one; an older one must send it unasked, and skips one after each event.
fn progress_interval(etcd: Version) -> &'static str {
    let can_be_asked =
        (Version::new(3, 4, 31)..Version::new(3, 5, 0)).contains(&etcd) || etcd >= Version::new(3, 5, 13);
    if can_be_asked { "5s" } else { "1s" }
}

/// The API server has one certificate and one list of CAs for all its etcd clusters. So it and the events'
/// datastore trust both CAs. The main etcd trusts only its own.
pub(super) fn trust_main_and_events(draft: &mut Draft, flag: &str) {
    let inputs = draft.inputs;
    let events = inputs.config.cluster.etcd.events_datastore().map(CertificateAuthority::Datastore);
    // One that is missing is reported with its own file.
    let both = [CertificateAuthority::Etcd].into_iter().chain(events).filter_map(|ca| inputs.trusted(ca).ok());
    let path = credentials::certificate(inputs.layout, "etcd-and-events-ca");
    let both = both.collect::<String>();
    draft.depends_on(&both);
    draft.out.private_file(path.clone(), both);
    draft.path_flag(flag, path);
}

fn sockets(draft: &mut Draft) -> Sockets {
    let inputs = draft.inputs;
    let [client_port, peer_port] = MAIN_PORTS;
    let own = |port| SocketAddr::from((inputs.identity.address, port));
    match draft.component {
        Component::Auxiliary(number) => {
            let main = draft.out.etcd_members.get(&Component::Etcd).copied();
            let main = main.unwrap_or(Sockets { client: own(client_port), peer: own(peer_port) });
            let beside = |main: SocketAddr, port: u16| (main.ip(), port + 10_000 * u16::from(number)).into();
            Sockets {
                client: fixed_endpoint(draft, CLIENT, beside(main.client, client_port), None),
                peer: fixed_endpoint(draft, PEER, beside(main.peer, peer_port), None),
            }
        }
        Component::Datastore(name) => {
            let datastore = inputs.config.cluster.etcd.datastores.get(&name).cloned().unwrap_or_default();
            let setting = |key| Some(format!("{}.{key}", name.path()));
            Sockets {
                client: fixed_endpoint(draft, CLIENT, own(datastore.client_port), setting("clientPort")),
                peer: fixed_endpoint(draft, PEER, own(datastore.peer_port), setting("peerPort")),
            }
        }
        _ => {
            let client = endpoint(draft, CLIENT, client_port);
            let peer = endpoint(draft, PEER, peer_port);
            draft.opens(ClientEndpoint::Etcd, client);
            draft.opens(ClientEndpoint::EtcdPeer, peer);
            Sockets { client, peer }
        }
    }
}

/// Renders a side whose flags cannot be overridden. `setting` is the config path that moves it instead.
fn fixed_endpoint(draft: &mut Draft, side: Side, advertised: SocketAddr, setting: Option<String>) -> SocketAddr {
    if let Some(setting) = &setting {
        for flag in [side.listen, side.advertise] {
            draft.reserve_flag(flag, &format!("set {setting}"));
        }
    }
    for address in default_flags(draft, side, advertised) {
        draft.takes_port(address, setting.clone());
    }
    advertised
}

/// Renders a pair of flags, and gives the advertised address. When only one is overridden, the other follows its port.
fn endpoint(draft: &mut Draft, side: Side, port: u16) -> SocketAddr {
    let own = draft.inputs.identity.address;
    let listen = given_addresses(draft, side.listen);
    let advertise = given_addresses(draft, side.advertise);
    let reachable = |address: &SocketAddr| {
        if address.ip().is_unspecified() { SocketAddr::from((own, address.port())) } else { *address }
    };
    let listening = listen.iter().min_by_key(|address| address.ip().is_loopback()).map(reachable);
    let advertised = advertise.first().copied().or(listening).unwrap_or((own, port).into());
    let ours = default_flags(draft, side, advertised);
    for address in if listen.is_empty() { ours } else { listen } {
        draft.listens(address, side.listen);
    }
    advertised
}

/// Gives the addresses at which the member listens by default.
fn default_flags(draft: &mut Draft, side: Side, advertised: SocketAddr) -> Vec<SocketAddr> {
    let mut ours = vec![advertised];
    if side.is_on_loopback_too && !advertised.ip().is_loopback() {
        ours.push((Ipv4Addr::LOCALHOST, advertised.port()).into());
    }
    draft.flag(side.advertise, format!("https://{advertised}"));
    draft.flag(side.listen, ours.iter().map(|address| format!("https://{address}")).collect::<Vec<_>>().join(","));
    ours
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
