//! The ways to make a cluster that are compared.

use anyhow::Result;
use evenkeel_lab::Host;

#[derive(Clone, Copy)]
pub enum Side {
    Evenkeel,
    Kubeadm,
    ByHand,
}

impl Side {
    pub fn name(self) -> &'static str {
        match self {
            Self::Evenkeel => "evenkeel",
            Self::Kubeadm => "kubeadm",
            Self::ByHand => "by hand",
        }
    }

    /// Runs a script on a controller, in which `kubectl` and `ctr` reach this side's cluster and runtime.
    pub fn sh(self, controller: &Host, script: &str) -> Result<String> {
        let tools = match self {
            Self::Evenkeel => {
                "kubectl() { evenkeel kubectl \"$@\"; }
                 export PATH=/var/lib/evenkeel/bin:$PATH CONTAINERD_ADDRESS=/run/evenkeel/containerd/containerd.sock"
            }
            Self::Kubeadm | Self::ByHand => "export KUBECONFIG=/etc/kubernetes/super-admin.conf",
        };
        controller.sh(&format!("{tools}\n{script}"))?.success()
    }
}
