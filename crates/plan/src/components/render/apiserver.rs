//! kube-apiserver's flags and files.

use std::path::Path;

use evenkeel_api::{assets::Binary, layout, membership::Identity};
use evenkeel_config::{Problem, Version};
use evenkeel_pki::CertificateAuthority;
use serde_json::{Value, json};

use super::{ClientEndpoint, Probe, comma_separated, credentials, draft::Draft, etcd};
use crate::kubernetes::{identities::KUBELET_CLIENT, objects::NAMESPACE};

/// The keys of `config` that become files, each with the flag that names its file.
pub(super) const FILE_SECTIONS: [(&str, &str); 4] = [
    ("auditPolicy", "--audit-policy-file"),
    ("admission", "--admission-control-config-file"),
    ("authentication", "--authentication-config"),
    ("tracing", "--tracing-config-file"),
];

pub(super) fn render(draft: &mut Draft) -> Probe {
    let inputs = draft.inputs;
    let layout = draft.inputs.layout;
    draft.reserve_flag("--service-cluster-ip-range", "set network.serviceCIDRs");
    // Go listens in both families on either unspecified address, so adding a family changes nothing here.
    let address = draft.serves_securely("kube-apiserver", inputs.ranges.primary_family().unspecified(), 6443);
    draft.flag("--advertise-address", inputs.identity.address);
    draft.flag("--service-cluster-ip-range", comma_separated(&inputs.ranges.flag_service_ranges()));
    refuse_further_ranges_before_1_33(draft);
    draft.flag("--allow-privileged", true);
    draft.flag("--profiling", false);
    // Without it, open watches hold up every restart for a minute.
    draft.flag("--shutdown-watch-termination-grace-period", "2s");

    if let Some(etcd) = draft.out.endpoint(ClientEndpoint::AnyEtcd) {
        draft.flag("--etcd-servers", format!("https://{etcd}"));
    }
    draft.trust("--etcd-cafile", CertificateAuthority::Etcd);
    if let Some(events) = draft.out.endpoint(ClientEndpoint::AnyEvents) {
        draft.reserve_flag("--etcd-servers-overrides", "remove it, or `kubernetesEvents` from the datastore");
        draft.flag("--etcd-servers-overrides", format!("/events#https://{events}"));
        etcd::trust_main_and_events(draft, "--etcd-cafile");
    }
    draft.client_certificate("--etcd-certfile", "--etcd-keyfile", "kube-apiserver-etcd-client");
    let encryption = draft.json_file("encryption.json", &encryption(draft));
    draft.path_flag("--encryption-provider-config", encryption);

    if draft.given("--authorization-config").is_none() {
        draft.flag("--authorization-mode", "Node,RBAC");
    }
    draft.flag("--enable-admission-plugins", "NodeRestriction");
    draft.keep_in_list("--enable-admission-plugins", "NodeRestriction", "--disable-admission-plugins");
    draft.flag(
        "--service-account-issuer",
        format!("https://kubernetes.default.svc.{}", inputs.config.cluster.network.cluster_domain),
    );
    draft.path_flag("--service-account-key-file", credentials::service_account_verifiers(layout));
    draft.path_flag("--service-account-signing-key-file", credentials::key(layout, "service-account"));

    draft.trust("--kubelet-certificate-authority", CertificateAuthority::KubeletServing);
    draft.client_certificate("--kubelet-client-certificate", "--kubelet-client-key", KUBELET_CLIENT);
    draft.flag("--kubelet-preferred-address-types", "InternalIP,Hostname");
    draft.client_certificate("--proxy-client-cert-file", "--proxy-client-key-file", credentials::FRONT_PROXY_CLIENT);

    draft.path_flag("--audit-log-path", Path::new(layout::LOGS).join("audit/audit.log"));
    // The least size and count that the CIS benchmark accepts. Compressed, all old files take less than the open one.
    draft.flag("--audit-log-maxsize", 100);
    draft.flag("--audit-log-maxbackup", 10);
    draft.flag("--audit-log-compress", true);
    // Upstream's default from 1.36 on. An operator who says how many files to keep must not lose them to their age.
    let has_own_count = draft.given_flags().iter().any(|(flag, _)| flag == "--audit-log-maxbackup");
    draft.flag("--audit-log-maxage", if has_own_count { 0 } else { 366 });
    for (section, flag) in FILE_SECTIONS {
        let defaults = if section == "auditPolicy" { audit_policy(inputs.identity) } else { Value::Null };
        let content = draft.merged(defaults, Some(section));
        if !content.is_null() {
            let path = draft.json_file(&format!("kube-apiserver-{section}.json"), &content);
            draft.path_flag(flag, path);
        }
    }
    // A restart would not bring the events' datastore back, and without that the API server could not start again.
    let despite_events = "/readyz?exclude=etcd-override-0&exclude=etcd-override-readiness-0";
    Probe::Https(
        address,
        if draft.out.endpoint(ClientEndpoint::AnyEvents).is_some() { despite_events } else { "/readyz" },
    )
}

/// They become ServiceCIDR objects, which an older API server does not serve by default.
fn refuse_further_ranges_before_1_33(draft: &mut Draft) {
    let inputs = draft.inputs;
    if let Some(range) = inputs.ranges.further_service_ranges().first()
        && let Some(version) = inputs.assets.version_of(Binary::KubeApiserver)
        && version < Version::new(1, 33, 0)
    {
        let message =
            format!("Kubernetes {version} takes one Service range of each family, and {range} is a further one");
        draft.problem(Problem::new("network.serviceCIDRs", message).hint("add it once the cluster runs 1.33 or later"));
    }
}

fn encryption(draft: &Draft) -> Value {
    let keys = draft.inputs.secrets.into_iter().flat_map(|secrets| secrets.at_rest.all());
    let keys: Vec<_> = keys.map(|key| json!({"name": key.name, "secret": key.key})).collect();
    json!({
        "apiVersion": "apiserver.config.k8s.io/v1",
        "kind": "EncryptionConfiguration",
        "resources": [{"resources": ["secrets"], "providers": [{"secretbox": {"keys": keys}}, {"identity": {}}]}],
    })
}

/// Who did what, and never a body, which could hold a secret. An idle cluster writes nothing.
fn audit_policy(identity: &Identity) -> Value {
    let reads = ["get", "list", "watch"];
    let control_plane =
        ["system:apiserver", "system:kube-controller-manager", "system:kube-scheduler", "system:kube-proxy"];
    let machinery = ["system:nodes", "system:masters", "system:serviceaccounts:kube-system"];
    let heartbeats = json!([
        {"group": "coordination.k8s.io", "resources": ["leases"]},
        {"group": "", "resources": ["events", "nodes/status"]},
        {"group": "events.k8s.io"},
    ]);
    json!({
        "apiVersion": "audit.k8s.io/v1",
        "kind": "Policy",
        "omitStages": ["RequestReceived"],
        "rules": [
            {"level": "None", "nonResourceURLs": ["/healthz*", "/livez*", "/readyz*", "/version"]},
            {"level": "None", "users": control_plane, "verbs": reads},
            // The agent keeps checking the datastores' Secrets.
            {"level": "None", "users": [credentials::agent_user(identity)], "verbs": ["get"], "namespaces": [NAMESPACE]},
            {"level": "Metadata", "verbs": ["get", "list"], "resources": [{"group": "", "resources": ["secrets"]}]},
            {"level": "None", "userGroups": machinery, "verbs": reads},
            {"level": "None", "users": control_plane, "resources": heartbeats},
            {"level": "None", "userGroups": machinery, "resources": heartbeats},
            {"level": "Metadata"},
        ],
    })
}
