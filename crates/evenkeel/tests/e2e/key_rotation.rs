//! `secrets rotate-key`.

use evenkeel_api::rollout::view::{NodeProgress, View};
use evenkeel_lab::Running;

use crate::{
    cluster::Cluster,
    harness::{Node, await_output, expect},
    rolling::finish_rollout,
    wait::recovers,
};

const ROTATE: &str = "evenkeel secrets rotate-key";
const SECRETS: &str = "/api/v1/namespaces/default/secrets";

/// The names of the keys with which the Secrets in etcd are encrypted.
#[track_caller]
fn keys_in_use(admin: &Node) -> String {
    let stored = format!("{} get --prefix /registry/secrets/ --print-value-only", admin.etcdctl());
    admin.recovers(&format!("{stored} | grep -aoP 'k8s:enc:secretbox:v1:\\K[^:]+' | sort -u"))
}

/// Writes a Secret through this controller's own API server and reads every one back from etcd, over and over.
///
/// An API server that is away is no fault. One that cannot decrypt says so.
fn start_reader(node: &Node) -> Running {
    let curl = node.curl_as_admin();
    let name = node.name();
    node.start(&format!(
        r#"url=https://{name}:6443{SECRETS}
        for round in $(seq 2000); do
            {curl} -H 'Content-Type: application/json' -d '{{"metadata": {{"name": "{name}-'$round'"}}}}' $url \
                > /dev/null 2>&1 || true
            for secret in kept {{n1,n2,n3}}-$round {{n1,n2,n3}}-$((round / 2)); do
                {curl} -w '\n%{{http_code}}\n' $url/$secret 2>&1 | grep -E '^200$|transform|decrypt|prefix' || true
            done
            sleep 1
        done"#
    ))
}

/// Runs `rotate`, with a reader on each controller, and checks what it has left.
fn assert_rotates(cluster: &Cluster, rotate: impl FnOnce()) {
    let admin = cluster.node(1);
    let controllers = cluster.controllers();
    cluster.await_one_generation();
    admin.kubectl("create secret generic kept --from-literal key=value");
    let old = keys_in_use(admin);
    let readers: Vec<_> = controllers.iter().map(|node| start_reader(node)).collect();
    for reader in readers.iter() {
        await_output(reader, "200");
    }

    rotate();

    for reader in readers {
        let said = reader.stdout();
        assert_eq!(said.lines().find(|line| *line != "200"), None);
    }
    let new = keys_in_use(admin);
    assert!(new.lines().count() == 1 && new != old, "from {old} to {new}");
    cluster.await_one_generation();
    for node in controllers {
        let file = node.flag(evenkeel_config::Component::KubeApiserver, "--encryption-provider-config").unwrap();
        let keys = node.host.read_to_string(file).unwrap();
        assert!(keys.contains(&new) && !keys.contains(&format!("\"{old}\"")), "{} has other keys", node.name());
        let all = node.sh(&format!("{} https://{}:6443{SECRETS}", node.curl_as_admin(), node.name()));
        assert!(all.contains("dmFsdWU="), "{all}");
    }
    admin.kubectl("delete secrets --all --wait=false");
}

pub fn the_key_is_rotated(cluster: &Cluster) {
    assert_rotates(cluster, || _ = expect(finish_rollout(cluster.node(1).start(ROTATE)), 0, &["new key"]));
}

/// In each phase the command and every controller's agent are killed, while a controller is changing.
pub fn every_secret_stays_readable_through_interruptions(cluster: &Cluster) {
    let admin = cluster.node(1);
    let controllers = cluster.controllers();
    assert_rotates(cluster, || {
        for phase in 0..3 {
            let command = admin.start(ROTATE);
            await_output(&command, &format!("phase {} of 3", phase + 1));
            let is_changing = |view: &View| view.nodes.iter().any(|node| node.state == NodeProgress::Changing);
            let view = admin.await_rollout("a controller to change", is_changing);
            assert_eq!(view.rollout.unwrap().phase, phase);
            drop(command);
            for node in &controllers {
                node.kill(recovers("the agent", || node.try_status()).agent.pid);
            }
        }
        expect(finish_rollout(admin.start(ROTATE)), 0, &["new key"]);
    });
}
