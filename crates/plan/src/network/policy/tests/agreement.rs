//! The compiler against the reference evaluator, on two nodes of a cluster that keeps changing.

use fastrand::Rng;

use super::{
    generate::{NAMESPACES, PORTS, container_ports, labels, pick, policy},
    *,
};
use crate::network::{
    policy::reference::Cluster,
    policy_feed::objects::{FeedObject, NamespaceObject, PodObject, PolicyObject},
};

const HISTORIES: u64 = 100;
/// Each changes the set of policies.
const STEPS: usize = 20;
const CONNECTIONS: usize = 40;
const OUTSIDE: [&str; 2] = ["192.0.2.7", "2001:db8::7"];

/// Both addresses of one of a node's six places for a pod.
fn place(node: usize, number: usize) -> [IpAddr; 2] {
    [ip(&format!("10.244.{node}.{}", number + 2)), ip(&format!("fd00:244:0:{node}::{}", number + 2))]
}

fn change<T: FeedObject>(object: Value) -> Change {
    serde_json::from_value::<T>(object).unwrap().into_change()
}

struct World {
    rng: Rng,
    places: Vec<[IpAddr; 2]>,
    reference: Cluster,
    nodes: [Node; 2],
}

impl World {
    fn new(seed: u64) -> Self {
        let places = (0..12).map(|index| place(index % 2, index / 2)).collect();
        let mut world =
            Self { rng: Rng::with_seed(seed), places, reference: Cluster::default(), nodes: [0, 1].map(Node::new) };
        for namespace in NAMESPACES {
            world.set_namespace(namespace);
        }
        for _ in 0..15 {
            world.set_pod();
        }
        world
    }

    fn apply(&mut self, change: Change) {
        for node in &mut self.nodes {
            node.compiler.apply(change.clone());
        }
        self.reference.apply(change);
    }

    fn any_name(&mut self) -> NamespacedName {
        name(pick(&mut self.rng, &NAMESPACES), pick(&mut self.rng, &["a", "b", "c"]))
    }

    fn set_namespace(&mut self, name: &str) {
        let mut labels = labels(&mut self.rng);
        labels["kubernetes.io/metadata.name"] = name.into();
        self.apply(change::<NamespaceObject>(json!({"metadata": {"name": name, "labels": labels}})));
    }

    /// A new pod, perhaps with the name or the addresses that another has just had.
    fn set_pod(&mut self) {
        let name = self.any_name();
        self.apply(Change::Pod(name.clone(), None));
        let free = Vec::from_iter(self.places.iter().filter(|place| self.reference.end_at(place[0]).pod.is_none()));
        let addresses = pick(&mut self.rng, &free).map(|address| json!({"ip": address}));
        let uid = format!("u-{}", self.rng.u32(..));
        let pod = json!({
            "metadata": {"namespace": name.namespace, "name": name.name, "uid": uid, "labels": labels(&mut self.rng)},
            "spec": {"containers": [{"ports": container_ports(&mut self.rng)}]},
            "status": {"podIPs": addresses},
        });
        self.apply(change::<PodObject>(pod));
    }

    fn step(&mut self) {
        let name = self.any_name();
        let addresses = [self.places.concat(), OUTSIDE.map(ip).into()].concat();
        let policy = policy(&mut self.rng, &name.namespace, &name.name, &addresses);
        self.apply(change::<PolicyObject>(policy));
        for _ in 0..self.rng.usize(..5) {
            let name = self.any_name();
            match self.rng.usize(..16) {
                0 => self.apply(Change::Namespace(name.namespace, None)),
                1 => self.apply(Change::Pod(name, None)),
                2..5 => self.set_namespace(&name.namespace),
                5..8 => self.set_pod(),
                8..11 => {
                    let labels = serde_json::from_value(labels(&mut self.rng)).unwrap();
                    let pod = self.reference.pods.get(&name).map(|pod| Pod { labels, ..pod.clone() });
                    self.apply(Change::Pod(name, pod));
                }
                _ => self.apply(Change::Policy(name, None)),
            }
        }
        for number in 0..2 {
            let links = self.links(number);
            self.nodes[number].compiler.set_links(links);
            self.nodes[number].commit();
        }
    }

    fn links(&self, node: usize) -> Vec<Link> {
        let local = self.reference.pods.iter().filter(|(_, pod)| is_on(node, pod.addresses[0]));
        local.map(|(name, pod)| link(name, pod)).collect()
    }

    /// A node that has been told only the present state.
    fn compiled_afresh(&self, number: usize) -> Node {
        let Cluster { policies, namespaces, pods } = self.reference.clone();
        let mut node = Node::new(number);
        node.compiler.set_links(self.links(number));
        let changes = (pods.into_iter().map(|(name, pod)| Change::Pod(name, Some(pod))))
            .chain(policies.into_iter().map(|(name, spec)| Change::Policy(name, Some(spec))))
            .chain(namespaces.into_iter().map(|(name, labels)| Change::Namespace(name, Some(labels))));
        changes.for_each(|change| node.compiler.apply(change));
        node.tables.run(&node.compiler.whole());
        node
    }

    /// Returns how many connections were allowed, and how many denied.
    fn compare(&mut self, context: &str) -> [usize; 2] {
        let rebuilt = self.rng.usize(..2);
        let fresh = self.compiled_afresh(rebuilt);
        assert_eq!(self.nodes[rebuilt].tables.size(), fresh.tables.size(), "{context}: something is left over");
        let mut ends = Vec::from_iter(self.reference.pods.values().map(|pod| pod.addresses.clone()));
        ends.push(OUTSIDE.map(ip).into());
        let mut counts = [0; 2];
        for _ in 0..CONNECTIONS {
            let family = self.rng.usize(..2);
            let [from, to] = [(); 2].map(|()| self.reference.end_at(pick(&mut self.rng, &ends)[family]));
            if from.address == to.address {
                continue;
            }
            let protocol = pick(&mut self.rng, &[Protocol::Tcp, Protocol::Udp, Protocol::Sctp]);
            let port = pick(&mut self.rng, &[&PORTS[..], &PORTS, &[79, 82, 443, 65535]].concat());
            let connection = Connection { from, to, protocol, port };
            let verdict = self.reference.judge(&connection);
            counts[usize::from(!verdict.is_allowed())] += 1;
            // The node of either end is enough.
            for (number, node) in [(0, &self.nodes[0]), (1, &self.nodes[1]), (rebuilt, &fresh)] {
                let (has_client, has_server) = (is_on(number, from.address), is_on(number, to.address));
                if !has_client && !has_server {
                    continue;
                }
                let by_own_pods =
                    (!has_client || verdict.egress.is_allowed()) && (!has_server || verdict.ingress.is_allowed());
                assert_eq!(
                    [true, false].map(|tracked| node.tables.allows(&connection, tracked)),
                    [verdict.is_allowed(), by_own_pods],
                    "{context}, node {number}: {connection:?}\n{verdict:?}\n{:?}",
                    self.reference.policies
                );
            }
        }
        counts
    }
}

fn is_on(node: usize, address: IpAddr) -> bool {
    (0..6).any(|number| match address {
        IpAddr::V4(address) => address.octets() == [10, 244, node as u8, number + 2],
        IpAddr::V6(address) => address.segments() == [0xfd00, 0x244, 0, node as u16, 0, 0, 0, u16::from(number) + 2],
    })
}

#[test]
fn the_compiler_agrees_with_the_reference_on_thousands_of_policy_sets() {
    let (mut allowed, mut denied) = (0, 0);
    for seed in 0..HISTORIES {
        let mut world = World::new(seed);
        for step in 0..STEPS {
            world.step();
            let counts = world.compare(&format!("seed {seed}, step {step}"));
            allowed += counts[0];
            denied += counts[1];
        }
    }
    assert!(allowed > 10_000 && denied > 10_000, "only {allowed} were allowed and {denied} denied");
}
