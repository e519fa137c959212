//! Inspects the cluster, with no command that changes anything.

use std::collections::{BTreeSet, HashMap};

use anyhow::{Context, Result, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use evenkeel_api::{
    membership::{Phase, Role},
    node_api::{EtcdMemberInfo, NodeInfo},
    rollout::{State, view::View},
};
use evenkeel_config::Component;
use evenkeel_lab::{Host, Lab};
use serde::{Deserialize, de::DeserializeOwned};

use crate::{checker::Stored, etcdctl, processes, schedule::Nodes};

/// The cluster's nodes, as the first host that can tell lists them.
pub fn nodes(lab: &Lab) -> Result<Nodes> {
    let listed = lab.hosts().iter().find_map(|host| json::<Vec<NodeInfo>>(host, "node list").ok());
    let listed = listed.context("none of its hosts is a controller that answers")?;
    listed.iter().map(|node| Ok((lab.host_named(&node.identity.name)?.number(), node.role))).collect()
}

pub fn controllers(lab: &Lab, nodes: &Nodes) -> Result<Vec<Host>> {
    nodes.iter().filter(|(_, role)| **role == Role::Controller).map(|(number, _)| lab.host(*number)).collect()
}

/// Succeeds if the cluster is these nodes, all healthy and on one generation, with a healthy voter on each controller.
pub fn health(lab: &Lab, nodes: &Nodes) -> Result<()> {
    let controllers = controllers(lab, nodes)?;
    let first = controllers.first().context("there is no controller")?;
    for host in &controllers {
        host.run(["evenkeel", "status"])?.success()?;
    }
    let listed: Vec<NodeInfo> = json(first, "node list")?;
    let is_settled = |node: &NodeInfo| node.healthy && node.phase == Phase::Member;
    ensure!(listed.len() == nodes.len() && listed.iter().all(is_settled), "the nodes are {listed:#?}");

    let view: View = json(first, "rollout status")?;
    let has_ended =
        view.rollout.as_ref().is_none_or(|rollout| matches!(rollout.state, State::Done | State::RolledBack));
    ensure!(has_ended && listed.iter().all(|node| node.generation == Some(view.generation)), "{view:#?}");

    let members: Vec<EtcdMemberInfo> = json(first, "etcd members")?;
    let voters: BTreeSet<_> =
        members.iter().filter(|member| member.voter && member.healthy).map(|member| member.name.clone()).collect();
    let has_all = controllers.iter().all(|host| voters.contains(&host.name()));
    ensure!(has_all && voters.len() == members.len(), "etcd's members are {members:#?}");
    Ok(())
}

/// The namespace's ConfigMaps by name, as the controller's own etcd member reads them from its own database.
pub fn stored_on(controller: &Host, namespace: &str) -> Result<HashMap<String, Stored>> {
    #[derive(Deserialize)]
    struct Range {
        #[serde(default)]
        kvs: Vec<Pair>,
    }
    #[derive(Deserialize)]
    struct Pair {
        key: String,
        mod_revision: i64,
        value: String,
    }
    let prefix = format!("/registry/configmaps/{namespace}/");
    let local_member = processes::flag(controller, Component::Etcd, "--advertise-client-urls")?;
    let get = format!("exec {} get --prefix {prefix} --write-out=json", etcdctl::command(controller, &local_member)?);
    let range: Range = serde_json::from_str(&controller.sh(&get)?.success()?)?;
    let entry = |pair: Pair| {
        let name = String::from_utf8(BASE64_STANDARD.decode(pair.key)?)?.replacen(&prefix, "", 1);
        Ok((name, Stored { revision: pair.mod_revision, value: BASE64_STANDARD.decode(pair.value)? }))
    };
    range.kvs.into_iter().map(entry).collect()
}

/// Ignores the exit status, which some commands use to report an unhealthy cluster.
pub fn json<T: DeserializeOwned>(host: &Host, command: &str) -> Result<T> {
    let finished = host.sh(&format!("exec evenkeel {command} -o json"))?;
    serde_json::from_str(&finished.stdout).with_context(|| finished.to_string())
}
