//! NetworkPolicies make no sound node unhealthy, and nothing is opened to other pods for that.

use evenkeel_plan::kubernetes::objects::probe_labels;
use serde_json::{Value, json};

use crate::{
    cluster::Cluster,
    fixtures::{BUSYBOX, pod},
    harness::Node,
    wait::{eventually, require},
};

const SYSTEM: &str = "evenkeel kubectl -n kube-system";

/// A deny-all policy in every namespace, which goes even if the scenario fails.
pub struct DenyAll<'a>(&'a Node);

impl<'a> DenyAll<'a> {
    #[track_caller]
    pub fn apply(admin: &'a Node) -> Self {
        let policy = |namespace: &str| {
            json!({
                "apiVersion": "networking.k8s.io/v1",
                "kind": "NetworkPolicy",
                "metadata": {"name": "deny-all", "namespace": namespace},
                "spec": {"podSelector": {}, "policyTypes": ["Ingress", "Egress"]},
            })
        };
        let namespaces = admin.kubectl("get namespaces -o 'jsonpath={.items[*].metadata.name}'");
        let items = Vec::from_iter(namespaces.split(' ').map(policy));
        admin.apply(&json!({"apiVersion": "v1", "kind": "List", "items": items}).to_string());
        Self(admin)
    }
}

impl Drop for DenyAll<'_> {
    fn drop(&mut self) {
        self.0.run("evenkeel kubectl delete networkpolicies -A --all");
    }
}

/// n1 is a controller, and n2 a worker.
pub fn deny_all_fails_no_check_and_doctor_names_it(cluster: &Cluster) {
    let admin = cluster.node(1);
    let mut imitator = pod("imitator", BUSYBOX, "exec sleep 1000");
    imitator["metadata"] = json!({"name": "imitator", "namespace": "kube-system", "labels": probe_labels("n1")});
    imitator["spec"]["nodeName"] = "n1".into();
    admin.apply(&imitator.to_string());
    let in_imitator = |script: &str| format!("{SYSTEM} exec imitator -- sh -c '{script}'");
    let calls = [
        in_imitator("busybox timeout 2 busybox nslookup -type=aaaa kubernetes.default.svc.cluster.local"),
        in_imitator("busybox nc -w 2 $KUBERNETES_SERVICE_HOST 443 -e /bin/busybox true"),
    ];
    for call in &calls {
        admin.until(call);
    }

    let _policies = DenyAll::apply(admin);
    for call in &calls {
        admin.until(&format!("{} && ! {call}", in_imitator("true")));
    }
    // A new CoreDNS is ready only once it has reached the API.
    admin.sh(&format!("{SYSTEM} delete pod imitator --wait=false; {SYSTEM} rollout restart deployment/coredns"));
    admin.recovers(&format!("{SYSTEM} rollout status deployment/coredns --timeout 20s"));
    for node in [admin, cluster.node(2)] {
        node.check();
        eventually("`doctor` to name the policy, and to blame nothing else", || {
            let finished = node.run("evenkeel doctor -o json");
            let report: Value = serde_json::from_str(&finished.stdout).map_err(|_| finished.to_string())?;
            let findings = report["findings"].as_array().unwrap();
            let cause = "no pod can reach CoreDNS, because of the NetworkPolicy kube-system/deny-all";
            let is_named = findings.iter().any(|finding| finding["cause"] == cause);
            let blames_network = findings.iter().any(|finding| finding["topic"] == "network");
            require(report["ok"] == true && is_named && !blames_network, finished.to_string())
        });
    }
    cluster.await_healthy();
}

/// It leaves a setting in the config of n2.
pub fn deny_all_holds_up_no_rollout_and_no_boot(cluster: &Cluster) {
    let admin = cluster.node(1);
    let _policies = DenyAll::apply(admin);
    admin.roll_out("{kind: Node, name: n2, components: {kubelet: {config: {podPidsLimit: 4000}}}}");
    admin.host.power_off().unwrap();
    admin.host.power_on().unwrap();
    admin.await_recovery();
    cluster.await_healthy();
}
