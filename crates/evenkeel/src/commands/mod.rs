//! One module for each command.

mod agent;
mod apply;
pub mod assets;
mod balancer;
mod certs;
mod change;
pub mod config;
mod content;
mod control;
mod doctor;
mod etcd;
mod fetch;
mod firewall;
mod helper;
mod join;
mod kube;
mod lab;
mod leave;
mod logs;
mod manual;
mod metrics;
mod network;
mod node;
mod reset;
mod rollout;
mod setup;
mod site;
mod status;
mod support;
mod token;
mod up;

use clap::Subcommand;

use crate::failure::Outcome;

#[derive(Subcommand)]
pub enum Command {
    /// Make this host a working cluster, resume it, or change its config
    Up(up::Args),
    /// Show what a config would change on each node
    Diff(apply::Diff),
    /// Change the cluster's config, node by node, and roll it back if it does not work
    Apply(apply::Apply),
    /// Move the cluster to other versions of its binaries, or of evenkeel
    Upgrade(apply::Upgrade),
    /// Follow and control a change, and return to an earlier generation
    #[command(subcommand)]
    Rollout(rollout::Action),
    /// Render, check, build and deploy a site: the documents of a cluster and its hosts
    #[command(subcommand)]
    Site(site::Action),
    /// List and renew this node's certificates, and make a site's secrets
    #[command(subcommand)]
    Certs(certs::Action),
    /// Rotate the key that encrypts Kubernetes Secrets
    #[command(subcommand)]
    Secrets(rollout::Secrets),
    /// Make this host a node of an existing cluster
    Join(join::Args),
    /// Make, list and revoke the tokens with which hosts join
    #[command(subcommand)]
    Token(token::Action),
    /// Take this node out of its cluster
    Leave(leave::Args),
    /// List, remove and maintain the cluster's nodes
    #[command(subcommand)]
    Node(node::Action),
    /// List etcd's members, save backups, and restore or recover the cluster
    #[command(subcommand)]
    Etcd(etcd::Action),
    /// Show this node's stages and components, and the cluster's nodes
    Status(status::Args),
    /// Prove now that the node works, by running a pod
    Check(status::Check),
    /// Find what is wrong with this host or its cluster, and say how to repair it
    Doctor(doctor::Args),
    /// Explain what NetworkPolicies allow
    #[command(subcommand)]
    Network(network::Action),
    /// Pack the logs, configs and state of every node into one archive, without secrets
    SupportBundle(support::Args),
    /// Print this node's metrics for Prometheus
    Metrics(metrics::Args),
    /// Print a component's log
    Logs(logs::Args),
    /// Print a kubeconfig, for an administrator or a user
    Kubeconfig(kube::Kubeconfig),
    /// Run kubectl against this cluster
    Kubectl(kube::Kubectl),
    /// Stop components, and keep the agent from starting them
    Stop(control::Args),
    /// Start components that were stopped
    Start(control::Args),
    /// Restart components
    Restart(control::Args),
    /// Write, check and show config files
    Config(config::Args),
    /// Fetch the binaries that a node runs, or pack them into a bundle
    Assets(assets::Args),
    /// Remove the node and its data from this host
    Reset(reset::Args),
    /// Run throwaway hosts and clusters on this machine
    Lab(lab::Args),
    /// Print a script that completes commands in a shell
    Completions(manual::Completions),
    /// Write the man pages, or print a reference
    #[command(subcommand)]
    Manual(manual::Action),
    /// Run the agent in the foreground. `up` sets this up for you
    Agent(agent::Args),
    #[command(hide = true)]
    Balancer(balancer::Args),
    #[command(subcommand, hide = true)]
    Helper(helper::Action),
}

impl Command {
    pub fn run(self) -> Outcome {
        match self {
            Self::Up(args) => args.run(),
            Self::Diff(args) => args.run(),
            Self::Apply(args) => args.run(),
            Self::Upgrade(args) => args.run(),
            Self::Rollout(action) => action.run(),
            Self::Site(action) => action.run(),
            Self::Certs(action) => action.run(),
            Self::Secrets(action) => action.run(),
            Self::Join(args) => args.run(),
            Self::Token(action) => action.run(),
            Self::Leave(args) => args.leave(),
            Self::Node(action) => action.run(),
            Self::Etcd(action) => action.run(),
            Self::Status(args) => args.run(),
            Self::Check(args) => args.run(),
            Self::Logs(args) => args.run(),
            Self::Kubeconfig(args) => args.run(),
            Self::Kubectl(args) => args.run(),
            Self::Stop(args) => args.stop(),
            Self::Start(args) => args.start(),
            Self::Restart(args) => args.restart(),
            Self::Config(args) => args.run(),
            Self::Assets(args) => args.run(),
            Self::Doctor(args) => args.run(),
            Self::Network(action) => action.run(),
            Self::SupportBundle(args) => args.run(),
            Self::Metrics(args) => args.run(),
            Self::Reset(args) => args.run(),
            Self::Lab(args) => args.run(),
            Self::Completions(args) => args.run(),
            Self::Manual(action) => action.run(),
            Self::Agent(args) => args.run(),
            Self::Balancer(args) => args.run(),
            Self::Helper(action) => action.run(),
        }
    }
}
