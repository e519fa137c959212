//! Rules, routes, links and kernel settings that other software on a host changes.

use evenkeel_lab::SWITCH;

use super::{Action, Fault, script};
use crate::network_faults;

/// How `status` names the chain of [`network_faults::block`].
const THE_RULE: &[&str] = &["inet fault", "drops the packets"];

pub fn faults() -> Vec<Fault> {
    [of_rules(), of_routes(), of_links()].into_iter().flatten().collect()
}

fn of_rules() -> Vec<Fault> {
    let dropped = |name, hook, packets| Fault::reported(name, THE_RULE, block(hook, packets), unblock());
    let notrack = "nft 'add table inet fault; add chain inet fault raw { type filter hook prerouting priority raw; }'
        nft add rule inet fault raw iifname cni0 notrack";
    vec![
        dropped("pods' DNS is dropped", "forward", "udp dport 53"),
        dropped("new connections from other nodes are dropped", "forward", "iifname flannel.1 ct state new"),
        dropped("the tunnel's port is closed", "input", "udp dport 8472"),
        Fault::reported(
            "the tunnel loses large packets",
            &["as large as the pods' MTU"],
            block("input", "udp dport 8472 meta length > 1200"),
            unblock(),
        ),
        Fault::reported(
            "pods' connections are not tracked",
            &["pods get no answer from cluster DNS"],
            script(notrack),
            unblock(),
        ),
        Fault::reported(
            "the host's own packets to Services are dropped",
            &["the host cannot reach the Service"],
            block("output", "ct original ip daddr 10.96.0.0/12"),
            unblock(),
        ),
        Fault::diagnosed(
            "the kubelet's port is closed",
            &["10250"],
            block("input", "iifname eth0 tcp dport 10250"),
            unblock(),
        ),
        Fault::repaired("kube-proxy's Services are flushed", script("nft flush map ip kube-proxy service-ips"))
            .counted_as("rules"),
        Fault::repaired("iptables' chains are flushed", script("iptables -t nat -F; iptables -F")),
        Fault::repaired("the forward policy becomes drop", script("iptables -P FORWARD DROP"))
            .undone_by(script("iptables -P FORWARD ACCEPT")),
    ]
}

fn of_routes() -> Vec<Fault> {
    let default_route = format!("ip route replace default via {SWITCH}");
    let vpn = "ip link add vpn0 up type veth peer name vpn1; ip link set vpn1 up
        ip route add default dev vpn0 table 52; ip rule add pref 5270 lookup 52";
    // The network probe is in the other half.
    let half_of_n1 = |verb| script(format!("ip route {verb} blackhole 10.244.0.0/25"));
    vec![
        Fault::repaired("the default route is deleted", script("ip route delete default"))
            .undone_by(script(&default_route)),
        Fault::repaired("a VPN takes all routes", script(vpn))
            .undone_by(script("ip rule delete pref 5270; ip link delete vpn0")),
        Fault::reported(
            "a blackhole route covers some of another node's pods",
            &["a blackhole route to 10.244.0.0/25", "pods on n1"],
            half_of_n1("add"),
            half_of_n1("delete"),
        ),
        Fault::reported(
            "the node's address is deleted",
            &["its agent"],
            script("ip address delete 10.77.0.2/24 dev eth0"),
            script(format!("ip address add 10.77.0.2/24 dev eth0; {default_route}")),
        ),
    ]
}

fn of_links() -> Vec<Fault> {
    let sysctls = "cd /proc/sys/net; echo 0 > ipv4/ip_forward; echo 0 > bridge/bridge-nf-call-iptables";
    vec![
        Fault::repaired("forwarding and bridge filtering are turned off", script(sysctls))
            .repaired_when(script("grep -x 1 /proc/sys/net/bridge/bridge-nf-call-iptables")),
        Fault::repaired(
            "forwarding is turned off on each link",
            script("for link in eth0 cni0 flannel.1; do echo 0 > /proc/sys/net/ipv4/conf/$link/forwarding; done"),
        ),
        Fault::repaired("the tunnel's device is deleted", script("ip link delete flannel.1")).counted_as("network"),
        Fault::repaired("cni0 loses its address", script("ip -4 address flush dev cni0")).counted_as("network"),
        Fault::repaired(
            "the pods' links leave cni0",
            script("for link in $(ls /sys/class/net/cni0/brif); do ip link set $link nomaster; done"),
        ),
    ]
}

fn block(hook: &'static str, packets: &'static str) -> Action {
    Box::new(move |lab| network_faults::block(&lab.host(2)?, hook, packets))
}

fn unblock() -> Action {
    Box::new(|lab| network_faults::unblock(&lab.host(2)?))
}
