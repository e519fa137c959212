//! Charts and manifests that are too large for etcd, manifests from a URL, and `.helmignore`.

use evenkeel_api::node_api::{CONTENT, Code};
use evenkeel_lab::{Init, Spec};
use serde_json::{Value, json};

use crate::{
    addons::config,
    assets::{digest, serve},
    caller::Caller,
    charts::head,
    cluster::Cluster,
    harness::{BUNDLE, Node, await_output, expect},
    rolling::finish_rollout,
    wait::{eventually, require},
};

const DIRECTORY: &str = "/var/lib/evenkeel/assets/content";
const MANIFESTS: &str = "/root/large.yaml";

/// The config of the add-on `large`, whose file [`write_manifests`] makes.
pub fn large() -> Value {
    json!({"large": {"manifestsFrom": MANIFESTS}})
}

/// Writes the ConfigMaps `large-1` and on, each with 400 kB of fresh noise. Three are more than a config can hold.
/// Returns the digest of the first one's noise.
#[track_caller]
pub fn write_manifests(node: &Node, count: usize) -> String {
    node.sh(&format!(
        r#"for number in $(seq {count} -1 1); do
            head -c 400000 /dev/urandom | base64 -w0 > noise
            printf -- '---\napiVersion: v1\nkind: ConfigMap\nmetadata:\n  name: large-%s\nbinaryData:\n  noise: "%s"\n' $number "$(cat noise)"
        done > {MANIFESTS}
        sha256sum < noise"#
    ))
}

#[track_caller]
pub fn await_noise(node: &Node, digest: &str) {
    node.recovers(&format!(
        "test \"$(evenkeel kubectl get configmap large-1 -o jsonpath={{.binaryData.noise}} | sha256sum)\" = '{digest}'"
    ));
}

/// The chart `padded`, whose ConfigMap lists its files. The noise is in a subchart, which Helm keeps out of the release.
#[track_caller]
fn write_chart(node: &Node, mebibytes: usize) {
    let listing = "apiVersion: v1
kind: ConfigMap
metadata: {name: padded}
data: {files: '{{ range $path, $_ := .Files }}{{ $path }} {{ end }}'}
";
    for (path, text) in [
        ("Chart.yaml", head("padded")),
        (".helmignore", "# Not for Helm.\n*.md\n/scratch/\n".into()),
        ("templates/a.yaml", listing.into()),
        ("files/kept.txt", "kept".into()),
        ("files/notes.md", "ignored".into()),
        ("charts/noise/Chart.yaml", head("noise")),
    ] {
        node.host.write(format!("/root/padded/{path}"), text).unwrap();
    }
    node.sh(&format!(
        "cd padded; mkdir -p scratch; truncate -s 65M scratch/huge
        for number in $(seq {mebibytes}); do head -c 1M /dev/urandom > charts/noise/$number.bin; done"
    ));
}

/// The digests of the intact files in the node's store.
#[track_caller]
fn stored(node: &Node) -> Vec<String> {
    let sums = node.sh(&format!("if cd {DIRECTORY} 2>/dev/null; then ls | xargs -r sha256sum; fi"));
    let each = sums.lines().filter_map(|line| line.split_once("  "));
    each.filter(|(sum, name)| sum == name).map(|(sum, _)| sum.into()).collect()
}

/// The cluster's present config, with these add-ons.
#[track_caller]
fn shown_with(node: &Node, addons: Value) -> String {
    let mut config: Value = serde_saphyr::from_multiple(&node.sh("evenkeel config show")).unwrap().remove(0);
    config["addons"] = addons;
    config.to_string()
}

pub fn large_content_is_installed_changed_from_a_url_and_undone(node: &Node) {
    let with = |source: Value| {
        config(|config| {
            config["addons"]["large"] = source;
            config["addons"]["padded"] = json!({"chartFrom": "padded"});
        })
    };
    let from_file = with(large()["large"].take());
    let first = write_manifests(node, 4);
    let secret =
        json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "large"}, "stringData": {"a": "swordfish"}});
    node.sh(&format!("printf -- '---\\n%s\\n' '{secret}' >> {MANIFESTS}"));
    write_chart(node, 1);
    node.up(&from_file);
    await_noise(node, &first);
    assert_eq!(node.kubectl("get configmap padded -o jsonpath={.data.files}"), "files/kept.txt");
    assert_eq!(node.sh(&format!("stat -c %a {DIRECTORY} {DIRECTORY}/* | xargs")), "700 600 600");
    node.sh("echo 'this line quotes swordfish' >> /var/log/evenkeel/kube-scheduler.log");
    assert_eq!(node.sh("evenkeel logs kube-scheduler | grep -o 'this line quotes.*'"), "this line quotes (hidden)");
    node.sh("evenkeel config show > shown.yaml");
    expect(node.run("evenkeel apply -c shown.yaml"), 0, &["Nothing differs"]);
    let too_large = with(json!({"manifestsFrom": "padded/scratch/huge"}));
    expect(node.try_with("apply", &too_large), 2, &["addons.large.manifestsFrom", "64 MiB"]);

    let second = write_manifests(node, 3);
    let file = node.host.read(MANIFESTS).unwrap();
    let right = digest(&file);
    let server = serve(node);
    server.put("large.yaml", file);
    let url = server.url("large.yaml");
    expect(node.try_with("apply", &with(json!({"manifestsURL": url}))), 2, &["addons.large.sha256"]);
    let wrong = with(json!({"manifestsURL": url, "sha256": "ab".repeat(32)}));
    expect(node.try_with("apply", &wrong), 2, &[&right, "cluster.yaml:1", "addons.large.sha256"]);
    let from_url = with(json!({"manifestsURL": url, "sha256": right}));
    expect(node.try_with("diff", &from_url), 0, &["addons.large (the ConfigMap large-4)"]);
    assert_eq!(stored(node).len(), 2);
    node.roll_out(&from_url);
    await_noise(node, &second);
    node.until("test -z \"$(evenkeel kubectl get configmap large-4 --ignore-not-found -o name)\"");
    let requests = server.requests().len();
    expect(node.try_with("apply", &from_url), 0, &["Nothing differs"]);
    assert_eq!(server.requests().len(), requests);

    node.sh("evenkeel rollout undo --yes");
    await_noise(node, &first);

    // The API server refuses the last object, once the others have changed.
    write_manifests(node, 4);
    node.sh(&format!(
        "printf -- '---\\n{{apiVersion: v1, kind: ConfigMap, metadata: {{name: Bad}}}}\\n' >> {MANIFESTS}"
    ));
    expect(node.try_with("apply", &from_file), 1, &["the add-on large has failed"]);
    await_noise(node, &first);
    node.roll_out(&config(|_| ()));
}

/// For three controllers and the worker n4, which have joined a cluster that had [`large`].
pub fn only_controllers_have_the_content_and_any_of_them_changes_it(cluster: &Cluster) {
    let controllers @ [first, second, third] = [1, 2, 3].map(|number| cluster.node(number));
    let worker = cluster.node(4);
    let digests = stored(first);
    assert_eq!(digests.len(), 1);
    assert_eq!([stored(second), stored(third)], [digests.clone(), digests.clone()]);
    let path = format!("{CONTENT}/{}", digests[0]);
    assert_eq!(Caller::member(worker).ask("GET", first, &path).refusal(), Code::Forbidden);

    let noise = write_manifests(second, 3);
    second.roll_out(&shown_with(second, large()));
    assert_eq!(controllers.map(|node| stored(node).len()), [2; 3]);
    await_noise(first, &noise);
    worker.sh(&format!("test ! -e {DIRECTORY}"));

    let newer = stored(third).into_iter().find(|digest| *digest != digests[0]).unwrap();
    third.sh(&format!("echo damage >> {DIRECTORY}/{newer}"));
    third.recovers("evenkeel check");
    assert_eq!(stored(third), stored(first));
}

/// It replaces the backup, from which n2 then takes over.
pub fn a_backup_holds_large_content(cluster: &Cluster, backup: &str) {
    let node = cluster.node(1);
    let noise = write_manifests(node, 3);
    cluster.node(2).host.write("/root/noise.sum", noise).unwrap();
    node.roll_out(&json!({"addons": large()}).to_string());
    node.sh(&format!("rm {backup}; evenkeel etcd snapshot save {backup}"));
}

pub fn the_restored_host_has_the_content_until_it_is_reset(cluster: &Cluster) {
    let node = cluster.node(2);
    assert_eq!(stored(node).len(), 1);
    node.recovers("(evenkeel status --local || true) | grep 'large  *ready'");
    node.kubectl("delete configmap large-1");
    node.recovers("evenkeel up");
    await_noise(node, &node.host.read_to_string("/root/noise.sum").unwrap());
    node.sh(&format!(
        "evenkeel reset --yes --keep-assets; test ! -e {DIRECTORY}; test -d /var/lib/evenkeel/assets/sha256"
    ));
}

#[test]
#[ignore = "a long variation: a backup and a restore without the content"]
fn lost_content_stops_no_backup_or_restore_and_comes_back_from_its_files() {
    let node = Node::boot(Init::Plain);
    let config = json!({"addons": large()}).to_string();
    let noise = write_manifests(&node, 3);
    node.up(&config);
    let digests = stored(&node);
    assert_eq!(digests.len(), 1);
    let reports_the_loss = "(evenkeel status --local -o json || true) | grep 'has the content of the add-on large'";
    node.sh(&format!("rm {DIRECTORY}/*"));
    node.until(reports_the_loss);
    node.kubectl("create configmap kept");
    node.kubectl("delete configmap large-1");
    node.sh("evenkeel etcd snapshot save cluster.backup; evenkeel reset --yes --keep-assets");

    // It waits for a healthy node, which there cannot be yet.
    let restore = node.start(&format!("evenkeel etcd restore cluster.backup --yes --bundle {BUNDLE}"));
    await_output(&restore, "The backup lacks the content of the add-on large");
    node.recovers(reports_the_loss);
    node.recovers("evenkeel kubectl get configmap kept");
    drop(restore);
    node.up(&config);
    assert_eq!(stored(&node), digests);
    await_noise(&node, &noise);
}

/// In KiB.
fn anonymous_memory(node: &Node) -> u64 {
    node.sh(&format!("awk '/^RssAnon/ {{ print $2 }}' /proc/{}/status", node.status().agent.pid)).parse().unwrap()
}

#[test]
#[ignore = "a long variation: 63 MiB of a chart and 20 of manifests, on three controllers of which one is off"]
fn content_at_the_limit_outlasts_the_controller_that_took_it() {
    let cluster = Cluster::create(Spec { hosts: 3, init: Init::Systemd, ..Spec::default() }, "").grown_to(3, 0);
    let [first, second, third] = [1, 2, 3].map(|number| cluster.node(number));
    let idle = anonymous_memory(second);
    third.host.power_off().unwrap();
    let noise = write_manifests(first, 40);
    write_chart(first, 63);
    let mut addons = large();
    addons["padded"] = json!({"chartFrom": "padded", "timeout": "10m"});
    first.recovers("evenkeel kubectl create configmap quorum --dry-run=server");
    first.roll_out(&json!({"addons": addons}).to_string());
    let digests = stored(first);
    assert_eq!((digests.len(), stored(second)), (2, digests.clone()));
    second.recovers("(evenkeel status --local || true) | grep -cE '(large|padded)  *ready' | grep -x 2");
    eventually("the agent to let go of the content", || {
        let now = anonymous_memory(second);
        require(now < idle + (16 << 10), format!("{now} KiB, and {idle} before"))
    });
    first.roll_out(&json!({"addons": {}}).to_string());

    // No controller runs the content now, and the one that was off has never seen it.
    third.host.power_on().unwrap();
    third.await_recovery();
    eventually("the earlier generation's content", || {
        require(stored(third) == digests, format!("{:?}", stored(third)))
    });
    cluster.await_one_generation();
    first.host.power_off().unwrap();
    third.recovers("evenkeel kubectl create configmap quorum --dry-run=server");
    expect(finish_rollout(third.start("evenkeel rollout undo --yes")), 0, &[]);
    await_noise(third, &noise);
    assert_eq!(third.kubectl("get configmap padded -o jsonpath={.data.files}"), "files/kept.txt");

    // Age alone removes nothing that a generation names.
    third.sh(&format!(
        "cd {DIRECTORY}; touch {}; touch -d '2 hours ago' *; systemctl restart evenkeel",
        "ab".repeat(32)
    ));
    third.recovers(&format!("test ! -e {DIRECTORY}/{}", "ab".repeat(32)));
    assert_eq!(stored(third), digests);
}
