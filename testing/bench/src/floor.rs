//! The floor for `up`: the upstream binaries started by a script, with keys made beforehand and no checks.

use std::time::Duration;

use anyhow::Result;
use evenkeel_lab::Host;

use crate::{KIT, answers::await_dns, kubeadm, start_clock};

pub fn time_until_dns_answers(host: &Host) -> Result<Duration> {
    kubeadm::prepare(&[(host, &["pause", "coredns"])])?;
    let keys = format!(
        "sed '/^kind: ClusterConfiguration/a encryptionAlgorithm: ECDSA-P256' {KIT}/kubeadm.yaml >keys.yaml
         kubeadm init phase certs all --config keys.yaml
         kubeadm init phase kubeconfig all --config keys.yaml
         sed -n 's/.* client-.*-data: //p' /etc/kubernetes/super-admin.conf | base64 --decode >admin.pem"
    );
    host.sh(&keys)?.success()?;
    let start = start_clock();
    let mut script = Some(host.spawn(["sh", "-ec", include_str!("floor.sh")])?);
    await_dns(host, &mut script)?;
    Ok(start.elapsed())
}
