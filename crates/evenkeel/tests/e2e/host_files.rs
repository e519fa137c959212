//! Host files, static pods and tools.

use serde_json::{Value, json};

use crate::{
    addons::config,
    fixtures::{BUSYBOX, pod},
    harness::{Node, expect},
};

const MANIFEST: &str = "/var/lib/evenkeel/config/static-pods/still.json";

pub fn files_pods_and_tools_come_and_go(node: &Node) {
    node.sh("echo theirs > /etc/lab.conf; echo theirs > /usr/local/bin/ctr");
    node.host.write("/root/own-tool", "#!/bin/sh\necho \"$MODE $KUBECONFIG $1\"\n").unwrap();
    let digest = node.sh("sha256sum own-tool | cut -c -64");
    let own = json!({"url": "file:///root/own-tool", "sha256": digest, "env": {"MODE": "it's"}});
    let with = |comment: &str, api: Value| {
        config(|config| {
            let manifest = format!("{comment}\n{}", pod("still", BUSYBOX, "sleep 9999"));
            let files = json!({"/etc/lab.conf": {"content": "ours\n", "mode": "0640"}});
            config["host"] = json!({"files": files, "staticPods": {"still": {"manifest": manifest}}});
            config["tools"]["install"] = json!({"helm": {}, "kubectl": {}, "etcdctl": {}, "ctr": {}, "own": own});
            config["api"] = api;
        })
    };
    node.roll_out(&with("", json!({})));
    assert_eq!(node.sh(&format!("cat /etc/lab.conf; stat -c %a /etc/lab.conf {MANIFEST}")), "ours\n640\n600");
    assert_eq!(node.sh("own 'a b'"), "it's /var/lib/evenkeel/config/admin.kubeconfig a b");
    node.sh("/usr/local/bin/kubectl get nodes; /usr/local/bin/etcdctl endpoint health");
    expect(node.run("evenkeel status"), 0, &["/usr/local/bin/ctr is another's"]);

    let running = "evenkeel kubectl get pod still-n1 -o jsonpath={.status.containerStatuses[0].containerID} | grep .";
    let identity = || (node.recovers(running), node.sh(&format!("stat -c '%i %Z' {MANIFEST}; pgrep -fx 'sleep 9999'")));
    node.recovers("pgrep -fx 'sleep 9999'");
    let before = identity();
    node.sh("evenkeel up");
    node.roll_out(&with("# Another comment.", json!({"extraNames": ["unrelated.test"]})));
    node.sh("systemctl restart evenkeel; evenkeel up");
    assert_eq!(identity(), before);

    node.roll_out(&config(|_| ()));
    assert_eq!(
        node.sh("cat /etc/lab.conf /usr/local/bin/ctr; ls /usr/local/bin | grep -cxE 'own|kubectl|etcdctl' || true"),
        "theirs\ntheirs\n0"
    );
    node.recovers("! pgrep -fx 'sleep 9999'");
}
