//! kube-controller-manager and kube-scheduler.

use std::{net::Ipv4Addr, path::PathBuf};

use evenkeel_config::IpFamily;
use evenkeel_pki::CertificateAuthority;
use serde_json::json;

use super::{Probe, comma_separated, credentials, draft::Draft, kubelet};
use crate::storage::recycler;

pub(super) fn manager(draft: &mut Draft) -> Probe {
    let inputs = draft.inputs;
    let layout = draft.inputs.layout;
    draft.reserve_flag("--cluster-cidr", "set network.podCIDRs");
    draft.reserve_flag("--service-cluster-ip-range", "set network.serviceCIDRs");
    let address = draft.serves_securely("kube-controller-manager-server", Ipv4Addr::LOCALHOST.into(), 10257);
    let kubeconfig = delegate_to_api(draft);
    draft.path_flag("--kubeconfig", kubeconfig);
    draft.flag("--profiling", false);
    draft.flag("--allocate-node-cidrs", true);
    draft.flag("--cluster-cidr", comma_separated(&inputs.ranges.pod_ranges()));
    node_mask_sizes(draft);
    draft.flag("--service-cluster-ip-range", comma_separated(&inputs.ranges.flag_service_ranges()));
    draft.flag("--use-service-account-credentials", true);
    // It creates an account and a token for each of some forty controllers, so the default of 20 slows its start.
    draft.flag("--kube-api-qps", 100);
    draft.flag("--kube-api-burst", 200);
    draft.trust("--root-ca-file", CertificateAuthority::Kubernetes);
    draft.path_flag("--service-account-private-key-file", credentials::key(layout, "service-account"));
    draft.flag("--flex-volume-plugin-dir", kubelet::VOLUME_PLUGINS);
    for (flag, template) in recycler::templates(&inputs.config.cluster.recycler) {
        draft.reserve_flag(flag, "give the template under recycler, so that it is checked and runs on the right host");
        match template {
            Ok(template) => {
                let path = draft.own_file(template.to_string());
                draft.flag(flag, path);
            }
            Err(problem) => draft.problem(problem),
        }
    }
    if draft.given("--cluster-signing-cert-file").is_none() {
        for (signer, ca) in [
            ("kube-apiserver-client", CertificateAuthority::Kubernetes),
            ("kubelet-client", CertificateAuthority::Kubernetes),
            ("legacy-unknown", CertificateAuthority::Kubernetes),
            ("kubelet-serving", CertificateAuthority::KubeletServing),
        ] {
            draft.path_flag(
                &format!("--cluster-signing-{signer}-cert-file"),
                credentials::signer_certificate(layout, ca),
            );
            draft.path_flag(&format!("--cluster-signing-{signer}-key-file"), credentials::key(layout, ca.file_stem()));
        }
    }
    Probe::Https(address, "/healthz")
}

/// A dual-stack controller manager refuses the plain flag, and any refuses it beside the others.
fn node_mask_sizes(draft: &mut Draft) {
    const PLAIN: &str = "--node-cidr-mask-size";
    const IPV4: &str = "--node-cidr-mask-size-ipv4";
    const IPV6: &str = "--node-cidr-mask-size-ipv6";
    for flag in [PLAIN, IPV4, IPV6] {
        draft.reserve_flag(flag, "set network.nodeCIDRMaskSizes");
    }
    let ranges = draft.inputs.ranges;
    for pods in &ranges.pods {
        let flag = match IpFamily::of_range(pods.range) {
            _ if ranges.pods.len() == 1 => PLAIN,
            IpFamily::V4 => IPV4,
            IpFamily::V6 => IPV6,
        };
        draft.flag(flag, pods.node_prefix);
    }
}

pub(super) fn scheduler(draft: &mut Draft) -> Probe {
    draft.reserve_flag("--config", "put the file's keys under config");
    let address = draft.serves_securely("kube-scheduler-server", Ipv4Addr::LOCALHOST.into(), 10259);
    let defaults = json!({
        "apiVersion": "kubescheduler.config.k8s.io/v1",
        "kind": "KubeSchedulerConfiguration",
        "clientConnection": {"kubeconfig": delegate_to_api(draft).to_string_lossy()},
        "enableProfiling": false,
    });
    let config = draft.merged(defaults, None);
    // The scheduler goes by the file, and the CIS benchmark by the flag.
    draft.flag("--profiling", config["enableProfiling"] != false);
    let config = draft.json_file("kube-scheduler.json", &config);
    draft.path_flag("--config", config);
    Probe::Https(address, "/healthz")
}

/// Lets the API server decide who may read the component's metrics.
fn delegate_to_api(draft: &mut Draft) -> PathBuf {
    let kubeconfig = draft.kubeconfig();
    draft.path_flag("--authentication-kubeconfig", &kubeconfig);
    draft.path_flag("--authorization-kubeconfig", &kubeconfig);
    kubeconfig
}
