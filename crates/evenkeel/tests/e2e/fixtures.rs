//! Workloads, credentials, faults and write loads that several topics use.

use evenkeel_assets::images::oci::Builder;
use evenkeel_testkit::{
    etcd_writers::{Acknowledged, Writers},
    etcdctl, network_faults,
};
use serde_json::{Value, json};

use crate::{
    harness::{Node, provided},
    wait::Timeout,
};

pub const BUSYBOX: &str = "lab.test/busybox:1";

/// A script for a pod, which ends once [`web`] has answered by its name.
pub const CALL_WEB: &str = "until busybox timeout 5 wget -qO- http://web; do sleep 1; done";

pub fn busybox() -> Builder {
    let binary = provided("EVENKEEL_TEST_TOOLS").join("busybox");
    let image = Builder::new().binary("/bin/busybox", &binary).unwrap().env("PATH", "/bin").directory("/tmp", 0o1777);
    ["sh", "cat", "hostname", "httpd", "sleep", "wget"]
        .iter()
        .fold(image, |image, name| image.link(&format!("/bin/{name}"), "busybox"))
}

/// A Deployment and a Service, both `web`. Each pod logs `serving`, and answers with its name.
pub fn web(image: &str, replicas: u8) -> String {
    format!(
        "apiVersion: apps/v1
kind: Deployment
metadata: {{name: web}}
spec:
  replicas: {replicas}
  selector: {{matchLabels: {{app: web}}}}
  template:
    metadata: {{labels: {{app: web}}}}
    spec:
      terminationGracePeriodSeconds: 1
      containers:
      - name: web
        image: {image}
        command: [sh, -c, 'hostname > /tmp/index.html; echo serving; exec httpd -f -p 8080 -h /tmp']
        readinessProbe: {{tcpSocket: {{port: 8080}}, periodSeconds: 1}}
        volumeMounts: [{{name: data, mountPath: /data}}]
      volumes: [{{name: data, emptyDir: {{}}}}]
---
apiVersion: v1
kind: Service
metadata: {{name: web}}
spec: {{selector: {{app: web}}, ports: [{{port: 80, targetPort: 8080}}]}}
"
    )
}

/// A pod that runs a shell script once.
pub fn pod(name: &str, image: &str, script: &str) -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name},
        "spec": {
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": 1,
            "containers": [{"name": name, "image": image, "command": ["sh", "-c", script]}],
        },
    })
}

impl Node {
    /// Puts [`BUSYBOX`] in the images directory, for the next `up`.
    pub fn with_busybox(self) -> Self {
        let mut archive = Vec::new();
        busybox().write_archive(BUSYBOX, &mut archive).unwrap();
        self.host.write("/var/lib/evenkeel/images/busybox.tar", archive).unwrap();
        self
    }

    #[track_caller]
    pub fn deploy_web(&self) {
        self.apply(&web(BUSYBOX, 1));
        self.await_web();
    }

    #[track_caller]
    pub fn deploy_web_after_fault(&self) {
        self.apply_after_fault(&web(BUSYBOX, 1));
        self.await_web();
    }

    /// Waits until a pod of [`web`] reaches the Service by its name.
    #[track_caller]
    pub fn await_web(&self) {
        self.recovers("evenkeel kubectl exec deploy/web -- busybox timeout 5 wget -qO- http://web | grep ^web-");
    }

    /// Waits until a [`pod`] has succeeded, and returns its log.
    #[track_caller]
    pub fn await_success(&self, pod: &str) -> String {
        self.until_within(
            Timeout::Long,
            &format!("evenkeel kubectl get pod {pod} --no-headers | tee /dev/stderr | grep Completed"),
        );
        self.kubectl(&format!("logs {pod}"))
    }

    /// Waits until the Nodes have just these taints. Kubernetes lifts its own some time after their cause has gone.
    #[track_caller]
    pub fn await_taints(&self, keys: &str) {
        self.recovers(&format!(
            "keys=$(evenkeel kubectl get nodes -o 'jsonpath={{..taints[*].key}}')
            echo $keys; test \"$keys\" = '{keys}'"
        ));
    }

    /// Drops the packets that match, until [`Node::unblock`].
    #[track_caller]
    pub fn block(&self, hook: &str, packets: &str) {
        network_faults::block(&self.host, hook, packets).unwrap();
    }

    /// Every process stays healthy, but no pod gets an answer from CoreDNS.
    #[track_caller]
    pub fn block_dns(&self) {
        self.block("postrouting", "meta l4proto { tcp, udp } th dport { 53, 1053, 5353 }");
    }

    #[track_caller]
    pub fn unblock(&self) {
        network_faults::unblock(&self.host).unwrap();
    }

    /// Unpacks the exported kubeconfig into /root, and returns a `curl` command that uses it.
    #[track_caller]
    pub fn curl_as_admin(&self) -> &'static str {
        self.sh("evenkeel kubeconfig > admin.yaml
            field() {
                evenkeel kubectl --kubeconfig admin.yaml config view --raw --minify -o jsonpath=\"{..$1}\" | base64 -d
            }
            field certificate-authority-data > ca.crt
            field client-certificate-data > admin.crt
            field client-key-data > admin.key");
        "curl -sS --fail-with-body --max-time 20 --cacert ca.crt --cert admin.crt --key admin.key"
    }

    /// An `etcdctl` command with the API server's endpoint and credentials.
    #[track_caller]
    pub fn etcdctl(&self) -> String {
        etcdctl::through_balancer(&self.host).unwrap()
    }

    /// As [`Node::etcdctl`], but to the node's own member and not through the balancer.
    #[track_caller]
    pub fn etcdctl_of_local_member(&self) -> String {
        etcdctl::to_local_member(&self.host).unwrap()
    }
}

#[track_caller]
pub fn start_writers(controllers: &[&Node]) -> Writers {
    Writers::start(controllers.iter().map(|node| &node.host), Timeout::Long.duration()).unwrap()
}

#[track_caller]
pub fn assert_kept(writes: &Acknowledged, controllers: &[&Node]) {
    writes.verify_on(controllers.iter().map(|node| &node.host)).unwrap();
}
