//! kubeadm, set up as its manual says, with everything that could be done beforehand done off the clock.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use evenkeel_lab::{Host, Running};

use crate::{answers::await_dns, cluster::finish, eventually, start_clock};

pub const WORKER_IMAGES: &[&str] = &["pause", "coredns", "kube-proxy"];
pub const CONTROLLER_IMAGES: &[&str] =
    &["pause", "coredns", "kube-proxy", "etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler"];
const INIT: [&str; 4] = ["kubeadm", "init", "--config", "/kit/kubeadm.yaml"];

/// Installs the binaries on each host, starts its runtime, and unpacks the images that are named beside it.
pub fn prepare(hosts: &[(&Host, &[&str])]) -> Result<()> {
    let script = ["sh", "-ec", include_str!("prepare-kubeadm.sh"), "prepare"];
    finish(hosts.iter().map(|(host, images)| host.spawn([&script, *images].concat())))
}

/// Plain routes stand in for a network add-on, and cost kubeadm no time.
pub fn route_pods_between(hosts: &[Host]) -> Result<()> {
    let route = |peer: &Host| {
        format!("ip route add 10.244.{}.0/24 via {}\n", peer.ipv4_address().octets()[3] - 1, peer.address())
    };
    let routes =
        |host: &Host| String::from_iter(hosts.iter().filter(|peer| peer.address() != host.address()).map(route));
    finish(hosts.iter().map(|host| host.spawn(["sh", "-ec", &routes(host)])))
}

/// What a new cluster has printed for those who join it.
pub struct JoinCommand {
    command: String,
    certificate_key: String,
}

impl JoinCommand {
    /// Runs `kubeadm init`, and returns at the first moment at which a join can work.
    pub fn init(first_controller: &Host) -> Result<Self> {
        let printed = first_controller.run([&INIT[..], &["--upload-certs"]].concat())?.success()?;
        let value = |flag: &str| {
            let mut rest = printed.split_whitespace().skip_while(|word| *word != flag);
            rest.nth(1).with_context(|| format!("kubeadm printed no {flag}"))
        };
        let (token, pin) = (value("--token")?, value("--discovery-token-ca-cert-hash")?);
        let (id, _) = token.split_once('.').context("kubeadm printed no token")?;
        let server = format!("{}:6443", first_controller.address());
        // A join that comes before its token's signature backs off for seconds.
        eventually("the token's signature", || {
            let url = format!("https://{server}/api/v1/namespaces/kube-public/configmaps/cluster-info");
            let info =
                first_controller.run(["curl", "-s", "--cacert", "/etc/kubernetes/pki/ca.crt", &url])?.success()?;
            ensure!(info.contains(&format!("jws-kubeconfig-{id}")), "the token is not signed");
            Ok(())
        })?;
        Ok(Self {
            command: format!(
                "kubeadm join {server} --token {token} --discovery-token-ca-cert-hash {pin} \
                 --ignore-preflight-errors=all"
            ),
            certificate_key: value("--certificate-key")?.into(),
        })
    }

    pub fn join_worker(&self, host: &Host) -> Result<Running> {
        host.spawn(self.command.split(' '))
    }

    pub fn join_controller(&self, host: &Host) -> Result<Running> {
        host.spawn(self.command.split(' ').chain(["--control-plane", "--certificate-key", &self.certificate_key]))
    }
}

/// The time that `kubeadm join --control-plane` takes. It does not wait for a Ready node, and runs no pod.
pub fn time_controller_join(first_controller: &Host, joiner: &Host) -> Result<Duration> {
    prepare(&[(first_controller, CONTROLLER_IMAGES), (joiner, CONTROLLER_IMAGES)])?;
    let join = JoinCommand::init(first_controller)?;
    await_dns(first_controller, &mut None)?;
    let start = start_clock();
    join.join_controller(joiner)?.wait()?.success()?;
    Ok(start.elapsed())
}

pub fn time_until_dns_answers(host: &Host) -> Result<Duration> {
    prepare(&[(host, CONTROLLER_IMAGES)])?;
    let start = start_clock();
    let mut init = Some(host.spawn(INIT)?);
    await_dns(host, &mut init)?;
    let took = start.elapsed();
    finish(init.map(Ok)).map(|()| took)
}
