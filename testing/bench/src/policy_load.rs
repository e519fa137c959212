//! Fills the API with pods and NetworkPolicies. The pods have addresses, but no node runs them.

use anyhow::{Result, ensure};
use evenkeel_lab::Host;
use serde_json::{Value, json};

use crate::{eventually, load::API_PORT};

const NAMESPACES: usize = 100;
/// In each namespace. Each has a policy of its own.
const APPS: usize = 10;
const PODS: usize = 10_000;
const POLICIES: &str = "/apis/networking.k8s.io/v1/namespaces";

/// A method, a path and a body.
type Request = (&'static str, String, Value);

pub struct Api<'a> {
    controller: &'a Host,
    token: String,
}

impl<'a> Api<'a> {
    pub fn of(controller: &'a Host) -> Result<Self> {
        let script = "evenkeel kubectl create clusterrolebinding bench --clusterrole=cluster-admin \
                        --serviceaccount=default:default >&2
                      evenkeel kubectl create token default";
        Ok(Self { controller, token: controller.sh(script)?.success()?.trim().into() })
    }

    pub fn create_pods(&self) -> Result<()> {
        let namespace = |number| {
            let metadata = json!({"name": format!("bench-{number}"), "labels": {"team": format!("t{}", number % 10)}});
            ("POST", "/api/v1/namespaces".to_owned(), json!({"metadata": metadata}))
        };
        self.send((0..NAMESPACES).map(namespace))?;
        let account =
            |number| ("GET", format!("/api/v1/namespaces/bench-{number}/serviceaccounts/default"), Value::Null);
        eventually("the service accounts", || self.send((0..NAMESPACES).map(account)))?;

        let path = |number: usize| format!("/api/v1/namespaces/bench-{}/pods", number % NAMESPACES);
        self.send((0..PODS).map(|number| {
            let app = number / NAMESPACES % APPS;
            let labels = json!({
                "app": format!("app-{app}"),
                "role": if app == 0 { "client" } else { "other" },
                "app.kubernetes.io/instance": format!("pod-{number}"),
                "app.kubernetes.io/managed-by": "bench",
                "pod-template-hash": "5d4f8b7c9d",
            });
            let container = json!({"name": "a", "image": "a", "ports": [{"name": "http", "containerPort": 8080}]});
            let spec =
                json!({"schedulerName": "none", "automountServiceAccountToken": false, "containers": [container]});
            (
                "POST",
                path(number),
                json!({"metadata": {"name": format!("pod-{number}"), "labels": labels}, "spec": spec}),
            )
        }))?;
        self.send((0..PODS).map(|number| {
            let address = format!("10.244.{}.{}", 100 + number / 250, 2 + number % 250);
            let status = json!({"status": {"podIP": address, "podIPs": [{"ip": address}]}});
            ("PATCH", format!("{}/pod-{number}/status", path(number)), status)
        }))
    }

    /// Isolates the pods of the namespace `default` both ways. Those with `role: client` may call all, at `ports`.
    pub fn create_measured_policy(&self, ports: [u16; 2]) -> Result<()> {
        let clients = json!([{"namespaceSelector": {}, "podSelector": {"matchLabels": {"role": "client"}}}]);
        let ports = ["TCP", "UDP"].map(|protocol| json!({"protocol": protocol, "port": ports[0], "endPort": ports[1]}));
        let spec = json!({
            "podSelector": {},
            "ingress": [{"from": clients, "ports": ports}],
            "egress": [{"to": [{"namespaceSelector": {}}], "ports": ports}],
        });
        self.send([policy("default", "measured", spec)])
    }

    pub fn create_other_policies(&self) -> Result<()> {
        self.send((0..NAMESPACES * APPS).map(|number| {
            let app = |offset: usize| json!({"matchLabels": {"app": format!("app-{}", (number + offset) % APPS)}});
            let team = json!({"matchLabels": {"team": format!("t{}", number / APPS % 10)}});
            let spec = json!({
                "podSelector": app(0),
                "ingress": [{
                    "from": [{"podSelector": app(1)}, {"namespaceSelector": team, "podSelector": app(2)}],
                    "ports": [{"port": "http"}],
                }],
                "egress": [
                    {"to": [{"podSelector": app(9)}], "ports": [{"port": 8080}]},
                    {"to": [{"ipBlock": {"cidr": "0.0.0.0/0", "except": ["10.0.0.0/8"]}}], "ports": [{"port": 443}]},
                ],
            });
            policy(&format!("bench-{}", number / APPS), &format!("app-{}", number % APPS), spec)
        }))
    }

    /// The measured one goes last.
    pub fn delete_policies(&self) -> Result<()> {
        let all_of = |namespace: String| ("DELETE", format!("{POLICIES}/{namespace}/networkpolicies"), Value::Null);
        self.send((0..NAMESPACES).map(|number| all_of(format!("bench-{number}"))))?;
        self.send([all_of("default".into())])
    }

    pub fn set_role(&self, pod: &str, role: &str) -> Result<()> {
        let patch = json!({"metadata": {"labels": {"role": role}}});
        self.send([("PATCH", format!("/api/v1/namespaces/default/pods/{pod}"), patch)])
    }

    /// With one `curl`, which is many times faster than kubectl.
    fn send(&self, requests: impl IntoIterator<Item = Request>) -> Result<()> {
        let section = |(method, path, body): Request| {
            let kind = if method == "PATCH" { "merge-patch+json" } else { "json" };
            // curl's config quotes text as JSON does.
            let data = if body.is_null() { String::new() } else { format!("data = {}", json!(body.to_string())) };
            format!(
                "url = https://127.0.0.1:{API_PORT}{path}
                 request = {method}
                 header = \"authorization: Bearer {}\"
                 header = \"content-type: application/{kind}\"
                 {data}
                 insecure
                 output = /dev/null
                 write-out = \"%{{http_code}}\\n\"\n",
                self.token
            )
        };
        let sections = Vec::from_iter(requests.into_iter().map(section));
        self.controller.write("/run/requests", sections.join("next\n"))?;
        let curl = "curl --no-progress-meter --parallel --parallel-max 16 --config /run/requests";
        let statuses = self.controller.sh(curl)?.success()?;
        let succeeded = statuses.lines().filter(|status| status.starts_with('2')).count();
        let failure = statuses.lines().find(|status| !status.starts_with('2')).unwrap_or_default();
        ensure!(succeeded == sections.len(), "{succeeded} of {} requests succeeded; one got {failure}", sections.len());
        Ok(())
    }
}

fn policy(namespace: &str, name: &str, spec: Value) -> Request {
    ("POST", format!("{POLICIES}/{namespace}/networkpolicies"), json!({"metadata": {"name": name}, "spec": spec}))
}
