//! Several lab hosts, and the commands that make them one cluster.

use evenkeel_api::{
    membership::{Phase, Role},
    node_api::{EtcdMemberInfo, NodeInfo, Overview},
};
use evenkeel_lab::{Finished, Running, Spec};
use serde::de::DeserializeOwned;

use crate::{
    harness::{Node, expect, finish},
    scenario::Fixture,
    wait::recovers,
};

/// Several hosts that share two cores are slow. This is below the harness's own timeout, so that a command that
/// fails gets to say why.
pub const TIMEOUT: &str = "--timeout 280s";

/// Every host of a lab, whether it is a node or not. Each has the busybox image in its images directory.
pub struct Cluster {
    hosts: Vec<Node>,
}

impl Cluster {
    /// A cluster of the first host alone.
    #[track_caller]
    pub fn create(spec: Spec, config: &str) -> Self {
        let cluster = Self::boot(spec);
        cluster.node(1).up(config);
        cluster
    }

    /// Hosts of which none is a node yet.
    pub fn boot(spec: Spec) -> Self {
        Self { hosts: Node::boot_all(spec).into_iter().map(Node::with_busybox).collect() }
    }

    /// Joins the hosts after the first, all at once and controllers first.
    #[track_caller]
    pub fn grown_to(self, controllers: usize, workers: usize) -> Self {
        let role = |number| if number <= controllers { "--role controller" } else { "--role worker" };
        let tokens: Vec<_> = (2..=controllers + workers).map(|number| self.token(role(number))).collect();
        let joins: Vec<_> = self.hosts[1..].iter().zip(tokens).map(|(host, token)| host.start_join(&token)).collect();
        for join in joins {
            expect(finish(join), 0, &[]);
        }
        self
    }

    /// The host `nN`.
    pub fn node(&self, number: usize) -> &Node {
        &self.hosts[number - 1]
    }

    #[track_caller]
    pub fn named(&self, name: &str) -> &Node {
        self.hosts.iter().find(|host| host.name() == name).unwrap_or_else(|| panic!("there is no host {name}"))
    }

    /// The last host, which never becomes a node.
    pub fn outside(&self) -> &Node {
        self.node(self.hosts.len())
    }

    /// The first controller that can be reached and works.
    #[track_caller]
    pub fn admin(&self) -> &Node {
        let reachable = |node: &&Node| node.host.is_on().unwrap() && !node.host.is_partitioned();
        let works = |node: &&Node| node.run("evenkeel kubectl get --raw /readyz --request-timeout 5s").status == 0;
        recovers("a controller that works", || self.hosts.iter().filter(reachable).find(works).ok_or("none does"))
    }

    /// The hosts that are nodes, in their order.
    #[track_caller]
    pub fn members(&self) -> Vec<&Node> {
        let listed = self.admin().node_list();
        self.hosts.iter().filter(|node| listed.iter().any(|info| info.identity.name == node.name())).collect()
    }

    #[track_caller]
    pub fn controllers(&self) -> Vec<&Node> {
        let listed = self.admin().node_list().into_iter().filter(|info| info.role == Role::Controller);
        let names: Vec<_> = listed.map(|info| info.identity.name).collect();
        self.hosts.iter().filter(|node| names.contains(&node.name())).collect()
    }

    /// A new token. The options are those of `token create`.
    #[track_caller]
    pub fn token(&self, options: &str) -> String {
        self.admin().sh(&format!("evenkeel token create {options}"))
    }

    /// Waits, with no command that changes anything, until all nodes are healthy members and take pods.
    #[track_caller]
    pub fn await_healthy(&self) {
        let admin = self.admin();
        recovers("a healthy cluster", || {
            let overview = admin.overview()?;
            let settled = overview.nodes.iter().all(|info| info.healthy && info.phase == Phase::Member);
            if overview.healthy && settled { Ok(()) } else { Err(format!("{overview:#?}")) }
        });
        admin.recovers("evenkeel kubectl wait nodes --all --for condition=Ready --timeout 10s");
        admin.await_taints("");
    }

    /// The names of etcd's voters, sorted.
    #[track_caller]
    pub fn voters(&self) -> Vec<String> {
        let members = self.admin().etcd_members().into_iter();
        let mut names: Vec<_> = members.filter(|member| member.voter).map(|member| member.name).collect();
        names.sort();
        names
    }

    #[track_caller]
    pub fn etcd_leader(&self) -> &Node {
        let admin = self.admin();
        let leader = || admin.etcd_members().into_iter().find(|member| member.leader).ok_or("there is none");
        self.named(&recovers("etcd's leader", leader).name)
    }
}

impl Fixture for Cluster {
    fn print_evidence(&self) {
        self.hosts.iter().for_each(Node::print_evidence);
    }
}

impl Node {
    /// Starts `join`. `arguments` are the token and any options.
    pub fn start_join(&self, arguments: &str) -> Running {
        self.start(&format!("evenkeel join {TIMEOUT} {arguments}"))
    }

    #[track_caller]
    pub fn try_join(&self, arguments: &str) -> Finished {
        finish(self.start_join(arguments))
    }

    #[track_caller]
    pub fn join(&self, arguments: &str) -> Finished {
        expect(self.try_join(arguments), 0, &[])
    }

    /// Runs a script that must succeed, and parses what it prints.
    #[track_caller]
    pub fn json<T: DeserializeOwned>(&self, script: &str) -> T {
        parse_output(script, &self.sh(script))
    }

    /// As [`Node::json`], for a script that only reads, and that can meet a fault or an election.
    #[track_caller]
    pub fn await_json<T: DeserializeOwned>(&self, script: &str) -> T {
        parse_output(script, &self.recovers(script))
    }

    #[track_caller]
    pub fn node_list(&self) -> Vec<NodeInfo> {
        self.await_json("evenkeel node list -o json")
    }

    #[track_caller]
    pub fn etcd_members(&self) -> Vec<EtcdMemberInfo> {
        self.await_json("evenkeel etcd members -o json")
    }

    /// The cluster's part of `status`. Fails while no controller answers.
    pub fn overview(&self) -> Result<Overview, String> {
        let finished = self.run("evenkeel status -o json");
        let parse = |status: serde_json::Value| serde_json::from_value(status["cluster"].clone());
        serde_json::from_str(&finished.stdout).and_then(parse).map_err(|error| format!("{error}: {finished}"))
    }
}

#[track_caller]
fn parse_output<T: DeserializeOwned>(script: &str, printed: &str) -> T {
    serde_json::from_str(printed).unwrap_or_else(|error| panic!("`{script}`: {error}\n{printed}"))
}
