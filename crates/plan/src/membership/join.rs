//! What a host checks before it joins, beyond its own preflight, and the node that it then becomes.

use std::net::{IpAddr, SocketAddr};

use evenkeel_api::{
    assets::Arch,
    diagnosis::Diagnosis,
    membership::{Controller, Endpoints, Identity, Role},
    node_api::{Offer, TokenSecret},
    node_state::{
        NodeCredentials, NodeState,
        cluster_view::JoinState,
        generations::Generation,
        local_etcd::{DataVersions, LocalEtcd},
    },
};
use evenkeel_config::IpFamily;
use ipnet::IpNet;

use crate::{
    host::{checks::Finding, facts::Facts},
    network::{overlay::can_be_a_host, routing::Lookup},
};

/// In seconds. Beyond it, service account tokens from one API server are not yet valid at another.
pub(crate) const LARGEST_SKEW: i64 = 60;

/// What in the offer itself rules this host out. `now` is the host's clock when the offer came.
pub fn judge_offer(offer: &Offer, now: i64) -> Vec<Finding> {
    let mut findings = Vec::from_iter(clock_skew(offer.time, now));
    if offer.assets.arch != Arch::HOST {
        findings.push(Finding::failure(
            format!(
                "this host is {}, and the cluster's binaries are for {}",
                Arch::HOST.name(),
                offer.assets.arch.name()
            ),
            "use a host of the cluster's architecture",
        ));
    }
    findings
}

pub(crate) fn clock_skew(theirs: i64, ours: i64) -> Option<Finding> {
    let skew = ours.saturating_sub(theirs);
    let side = if skew > 0 { "ahead of" } else { "behind" };
    if skew.saturating_abs() <= LARGEST_SKEW {
        return None;
    }
    Some(Finding::failure(
        format!("this host's clock is {} s {side} the controller's", skew.saturating_abs()),
        "set the clocks right, and keep them so with NTP",
    ))
}

/// The ports among `endpoints` that a node of this role uses, the node API first.
pub(crate) fn used_by(role: Role, endpoints: &Endpoints) -> Vec<(&'static str, SocketAddr)> {
    let mut used = endpoints.all();
    let api = endpoints.control_plane.map(|plane| plane.api);
    used.retain(|(_, at)| role == Role::Controller || *at == endpoints.node_api || Some(*at) == api);
    used
}

/// The ports of a controller without which a node of this role cannot join. Its kubelet's is none of them.
pub fn endpoints(controller: &Controller, role: Role) -> Vec<(&'static str, SocketAddr)> {
    let mut endpoints = used_by(role, &controller.endpoints);
    endpoints.retain(|(_, at)| *at != controller.endpoints.kubelet);
    endpoints
}

/// These refuse a host until it is admitted as a controller.
pub fn is_etcd_port(controller: &Controller, address: SocketAddr) -> bool {
    controller.endpoints.control_plane.is_some_and(|plane| [plane.etcd, plane.etcd_peer].contains(&address))
}

/// Judges the attempts to connect to [`endpoints`]. A controller with no open port is down, which is no obstacle.
pub fn judge_ports(name: &str, attempts: &[(&str, SocketAddr, Result<(), String>)]) -> Vec<Finding> {
    let closed = attempts.iter().filter_map(|(what, address, result)| Some((what, address, result.as_ref().err()?)));
    if closed.clone().count() == attempts.len() {
        let fix = "bring it back, open the way to it, or remove it with `evenkeel node remove`";
        return vec![Finding::warning(format!("this host cannot reach the controller {name} at all"), fix)];
    }
    let finding = |(what, address, why): (&&str, &SocketAddr, &String)| {
        Finding::failure(
            format!("this host cannot reach {what} of {name} at {address}: {why}"),
            format!("allow TCP port {} to {name}, and see that `evenkeel status` there is healthy", address.port()),
        )
    };
    closed.map(finding).collect()
}

/// A controller sends the echo to an address that the caller chooses, so it must not be a request in any protocol.
pub fn is_harmless_echo(echo: &str) -> bool {
    (1..=64).contains(&echo.len()) && echo.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
}

/// An obstacle that a controller has found.
pub fn obstacle(Diagnosis { message, details, hint }: Diagnosis) -> Finding {
    let message = std::iter::once(message).chain(details).collect::<Vec<_>>().join("; ");
    Finding::failure(message, hint.unwrap_or("remove the cause".into()))
}

/// Why no controller of a token answers, if this host has all of their addresses itself.
pub fn dials_itself(controllers: &[SocketAddr], facts: &Facts) -> Option<Diagnosis> {
    let is_own = |address: IpAddr| !address.is_loopback() && facts.has_address(address);
    let address = controllers.first()?.ip();
    if !controllers.iter().all(|controller| is_own(controller.ip())) {
        return None;
    }
    let message =
        format!("the token names a controller at {address}, and this host has that address too, so it calls itself");
    Some(Diagnosis::new(message).hint(format!(
        "if every host has {address}, as behind Vagrant's NAT, set `address` or `interface` in the controller's Node \
         document to one that the hosts share a network on, run `evenkeel up -c FILE` there, and make a new token"
    )))
}

/// Why no controller of a token answers, if this host has no address of their family to call from.
pub fn lacks_family_of(controllers: &[SocketAddr], facts: &Facts) -> Option<Diagnosis> {
    let address = controllers.first()?.ip();
    let family = IpFamily::of(address);
    let mut own = facts.interfaces.iter().flat_map(|interface| interface.addresses_in(family));
    if address.is_loopback() || own.any(|own| can_be_a_host(own.addr())) {
        return None;
    }
    let message = format!("the token names a controller at {address}, and this host has no usable {family} address");
    Some(
        Diagnosis::new(message)
            .hint(format!("give it one: the nodes of this cluster talk to each other over {family}")),
    )
}

/// Says so if a routing rule, such as a VPN's, has chosen this route to a controller.
pub fn diversion(route: &Lookup) -> Option<String> {
    let Lookup { interface, table, .. } = route;
    route.is_diverted().then(|| format!("a routing rule sends this host's calls by table {table}, through {interface}"))
}

/// Why a controller cannot call back at `address`, if its own host has that.
pub fn is_controllers_too(address: IpAddr, controller: &Facts) -> Option<Diagnosis> {
    let message = format!("this host would join at {address}, and a controller's host has that address too");
    let hint = "set `address` or `interface` in a Node document, and give that to `evenkeel join -c FILE`";
    controller.has_address(address).then(|| Diagnosis::new(message).hint(hint))
}

/// The address by which this host reaches the cluster, if that is on another interface than the `default` one.
pub fn address_towards(route: &Lookup, default: Option<IpAddr>, facts: &Facts) -> Option<IpAddr> {
    let interface = facts.interface(&route.interface)?;
    if interface.addresses.iter().any(|own| Some(own.addr()) == default) {
        return None;
    }
    let source = route.source?;
    // The kernel may take a floating or a temporary address.
    let own = interface.addresses.iter().find(|own| own.addr() == source);
    let subnet = own.or_else(|| interface.addresses.iter().find(|own| own.contains(&source)))?;
    interface.own_addresses_first(IpFamily::of(source)).map(IpNet::addr).find(|address| subnet.contains(address))
}

pub fn known_addresses(offer: &Offer) -> Vec<SocketAddr> {
    offer.controllers.iter().map(|controller| controller.endpoints.node_api).collect()
}

/// The state of a host that is about to apply. It has no subnet until it is admitted.
pub fn joiner(
    credentials: NodeCredentials,
    identity: Identity,
    generation: Generation,
    offer: &Offer,
    token_secret: TokenSecret,
) -> NodeState {
    let assets = Some(offer.assets.clone());
    let desired = Generation { epoch: offer.epoch, number: offer.generation, assets, is_followed: true, ..generation };
    let mut node = NodeState::new(credentials, identity, IpNet::default(), desired);
    node.role = offer.role;
    node.cluster.join_state = JoinState::Joining { token_secret };
    node.cluster.known_addresses = known_addresses(offer);
    node.cluster.inherited = Some(offer.generation);
    node.etcd = LocalEtcd { local_members: Default::default(), bootstrapped: DataVersions::of(&offer.assets) };
    node
}

#[cfg(test)]
mod tests {
    use evenkeel_api::membership::Phase;

    use super::*;
    use crate::{
        membership::join_state::tests::membership_view, node::preflight::tests::interface,
        rollout::generation::tests::running,
    };

    #[test]
    fn only_a_controller_needs_etcd_to_join_and_none_a_kubelet() {
        let controller = membership_view(&running(), Phase::Member).controllers.remove(0);
        let ports = |role| Vec::from_iter(endpoints(&controller, role).into_iter().map(|(_, at)| at.port()));
        assert_eq!(ports(Role::Worker), [6442, 6443]);
        assert_eq!(ports(Role::Controller), [6442, 6443, 2379, 2380]);
    }

    fn behind_nat() -> Facts {
        let interfaces = [("lo", "127.0.0.1/8"), ("eth0", "10.0.2.15/24"), ("eth1", "192.168.56.11/24")];
        Facts { interfaces: interfaces.map(|(name, address)| interface(name, address)).into(), ..Facts::default() }
    }

    #[test]
    fn an_address_that_both_hosts_have_is_named() {
        let [shared, other, loopback] =
            ["10.0.2.15:6442", "192.168.56.10:6442", "127.0.0.1:6442"].map(|text| text.parse().unwrap());
        assert!(dials_itself(&[shared], &behind_nat()).unwrap().message.contains("10.0.2.15, and this host has"));
        for controllers in [&[shared, other][..], &[loopback], &[]] {
            assert_eq!(dials_itself(controllers, &behind_nat()), None);
        }
        let is_named = |address: [u8; 4]| is_controllers_too(address.into(), &behind_nat()).is_some();
        assert_eq!([[10, 0, 2, 15], [192, 168, 56, 12]].map(is_named), [true, false]);
    }

    #[test]
    fn a_host_without_the_controllers_family_is_told_so() {
        let lacks = |controller: &str| lacks_family_of(&[controller.parse().unwrap()], &behind_nat());
        assert!(lacks("[2001:db8::1]:6442").unwrap().message.ends_with("has no usable IPv6 address"));
        assert_eq!(lacks("192.168.56.10:6442"), None);
    }

    #[test]
    fn a_joiner_falls_back_only_to_another_interface() {
        let towards = |interface: &str, source: &str| {
            let route = Lookup { interface: interface.into(), table: 254, source: source.parse().ok() };
            address_towards(&route, "10.0.2.15".parse().ok(), &behind_nat())
        };
        assert_eq!(towards("eth1", "192.168.56.11"), "192.168.56.11".parse().ok());
        assert_eq!(towards("eth0", "10.0.2.15"), None);
    }

    #[test]
    fn an_echo_is_one_short_word() {
        assert!(is_harmless_echo("a-1"));
        assert!(!["", "a b", "a\r\n", "a".repeat(65).as_str()].into_iter().any(is_harmless_echo));
    }

    #[test]
    fn a_clock_that_is_off_by_more_than_a_minute_is_named() {
        let message = |ours| clock_skew(1000, ours).map(|finding| finding.message);
        assert_eq!([message(940), message(1060)], [None, None]);
        assert_eq!(message(1600).unwrap(), "this host's clock is 600 s ahead of the controller's");
        assert_eq!(message(0).unwrap(), "this host's clock is 1000 s behind the controller's");
        assert!(clock_skew(i64::MAX, i64::MIN).is_some());
    }

    #[test]
    fn a_closed_port_stops_a_join_and_a_dead_controller_does_not() {
        let endpoint = |port, open: bool| {
            ("the port", SocketAddr::from(([192, 0, 2, 1], port)), if open { Ok(()) } else { Err("refused".into()) })
        };
        let fatal =
            |attempts: &[_]| judge_ports("n1", attempts).iter().map(|finding| finding.fatal).collect::<Vec<_>>();
        assert!(fatal(&[endpoint(1, true), endpoint(2, true)]).is_empty());
        assert_eq!(fatal(&[endpoint(1, true), endpoint(2, false)]), [true]);
        assert_eq!(fatal(&[endpoint(1, false), endpoint(2, false)]), [false]);
    }
}
