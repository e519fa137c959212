//! The lab: a cluster of one, and the host of the crowd beside it.

use std::{
    env,
    path::Path,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use evenkeel_lab::{Host, Init, Lab, Share, Spec};
use tokio::runtime::{Builder, Runtime};

use crate::{
    api::{self, Api},
    place::{CROWD, PODS},
};

/// Where the crowd's host has this binary.
pub const BINARY: &str = "/lab/scale";
const BUNDLE: &str = "/lab/assets.bundle";
const TIMEOUT: Duration = Duration::from_secs(300);

pub struct Ground {
    pub controller: Host,
    pub crowd: Host,
    pub api: Api,
    /// Its thread is in the crowd's network.
    runtime: Runtime,
    _lab: Lab,
}

impl Ground {
    pub fn create(binary: &Path, bundle: &Path) -> Result<Self> {
        let shares = vec![Share::read_only(bundle, BUNDLE), Share::read_only(env::current_exe()?, BINARY)];
        let lab = Lab::temporary(binary, &Spec { hosts: 2, init: Init::Systemd, shares, ..Spec::default() })?;
        let controller = lab.host(1)?;
        let crowd = lab.host(2)?;
        // No kubelet renews a lease here, so that controller would spend the run on marking every Node as lost.
        let config = format!(
            "network: {{podCIDRs: [{PODS}]}}\ntools: {{install: {{etcdctl: {{}}}}}}\n\
             components: {{kube-controller-manager: {{args: {{--controllers: '*,-node-lifecycle-controller'}}}}}}\n"
        );
        controller.write("/root/cluster.yaml", config)?;
        let untaint = "evenkeel kubectl taint node n1 node.kubernetes.io/not-ready-";
        let up = controller.spawn(["evenkeel", "up", "-c", "cluster.yaml", "--bundle", BUNDLE])?;
        // It would also have lifted this taint.
        until("the controller's Node", || Ok(controller.sh(untaint)?.status == 0))?;
        up.wait()?.success()?;
        // With no Node to go to, DNS would wait to spread for ever. A count of the operator's ends that.
        controller.sh("evenkeel kubectl scale --namespace=kube-system deployment/coredns --replicas=2")?.success()?;
        controller.sh(&format!("ip route add {CROWD} via {}", crowd.address()))?.success()?;
        for file in api::credential_files() {
            crowd.write(&file, controller.read(&file)?)?;
        }
        let runtime = crowd.on_network(|| Builder::new_multi_thread().worker_threads(1).enable_all().build())??;
        let api = runtime.block_on(async { Api::connect(|file| controller.read_to_string(file)) })?;
        Ok(Self { controller, crowd, api, runtime, _lab: lab })
    }

    /// Tasks that the work spawns go on afterwards.
    pub fn in_crowd<T: Send>(&self, work: impl Future<Output = Result<T>> + Send) -> Result<T> {
        let runtime = &self.runtime;
        self.crowd.on_network(|| runtime.block_on(work))?
    }
}

pub fn until(what: &str, mut has_happened: impl FnMut() -> Result<bool>) -> Result<()> {
    let start = Instant::now();
    while !has_happened()? {
        ensure!(start.elapsed() < TIMEOUT, "gave up waiting for {what}");
        thread::sleep(Duration::from_millis(50));
    }
    Ok(())
}
