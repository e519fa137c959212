//! The files of `site build`, run under dash.

use evenkeel_lab::{Init, Running, Spec};
use serde_json::{Value, json};

use crate::{
    assets::serve,
    cluster::Cluster,
    content,
    harness::{BUNDLE, Node, await_output, expect, finish, scenarios},
    rolling::finish_rollout,
    sites::{node, write_site},
};

/// It would run if it were ever taken for shell.
const TEXT: &str = "'\"$(touch /root/ran)`touch /root/ran`\nEND\n$UNSET\\";

/// Builds on the last host, and gives each of the others its file.
pub fn build(cluster: &Cluster, settings: Value, (nodes, controllers): (usize, usize), options: &str) {
    let operator = cluster.outside();
    write_site(operator, (1..=nodes).map(|number| node(number, controllers)).chain([settings]));
    operator.sh(&format!(
        "evenkeel certs generate site; evenkeel site build site --output built --bundle {BUNDLE} {options}"
    ));
    for host in (1..=nodes).map(|number| cluster.node(number)) {
        std::fs::copy(operator.host.path(format!("/root/built/{}.sh", host.name())), host.host.path("/root/node.sh"))
            .unwrap();
    }
}

fn start(host: &Node, options: &str) -> Running {
    host.start(&format!("dash node.sh {options}"))
}

#[test]
fn built_files_found_one_cluster_in_any_order() {
    let cluster = Cluster::boot(Spec { hosts: 5, ..Spec::default() });
    content::write_manifests(cluster.outside(), 3);
    build(
        &cluster,
        json!({"host": {"files": {"/etc/text": {"content": TEXT}}}, "addons": content::large()}),
        (4, 3),
        "",
    );
    scenarios!(
        cluster,
        started_in_reverse_they_make_the_sites_cluster,
        content::only_controllers_have_the_content_and_any_of_them_changes_it,
        long(a_wiped_first_host_waits_while_cut_off_and_then_joins)
    );
}

fn started_in_reverse_they_make_the_sites_cluster(cluster: &Cluster) {
    let first = cluster.node(1);
    let worker = cluster.node(4);
    expect(finish(start(first, "--timeout 1s")), 1, &["nothing was changed", "silent: n2, n3"]);
    worker.sh("rm \"$(command -v evenkeel)\"");
    let runs = [4, 3, 2, 1].map(|number| {
        let run = start(cluster.node(number), "");
        if number > 1 {
            await_output(&run, "waiting");
        }
        run
    });
    for run in runs {
        expect(finish(run), 0, &[]);
    }
    assert_eq!((cluster.members().len(), cluster.voters().len()), (4, 3));
    assert_eq!(worker.host.read_to_string("/etc/text").unwrap(), TEXT);
    for host in [first, worker] {
        host.sh("test ! -e ran; test -z \"$(ls /var/lib | grep evenkeel-site)\"");
    }

    let secrets = cluster.outside().host.read_to_string("/root/site/secrets.yaml").unwrap();
    let ca = first.sh("sed -n 4p /var/lib/evenkeel/pki/ca.crt");
    assert!(secrets.contains(&ca));
    let keys = secrets.split("BEGIN PRIVATE KEY-----\n").skip(1).filter_map(|key| key.lines().nth(1));
    let phrases = secrets.lines().filter_map(|line| line.strip_prefix("data: \"")?.strip_suffix('"'));
    let private: Vec<_> = keys.chain(phrases).map(str::trim).collect();
    let holders = |host: &Node| {
        host.host.write("/root/private", private.join("\n")).unwrap();
        host.sh("(head -n 30 node.sh; cat /var/lib/evenkeel/node/*.json /var/log/evenkeel/agent.log) |
            (grep -aoFf private || true) | sort -u | wc -l")
    };
    assert_eq!([holders(first), holders(worker)], ["8", "0"]);
    let before = worker.status();
    expect(finish(start(worker, "")), 0, &[]);
    assert_eq!(worker.restarted_since(&before), []);
}

fn a_wiped_first_host_waits_while_cut_off_and_then_joins(cluster: &Cluster) {
    let first = cluster.node(1);
    first.kubectl("create configmap kept");
    first.host.partition().unwrap();
    first.sh("evenkeel reset --yes --keep-assets");
    let run = start(first, "");
    await_output(&run, "silent: n2, n3");
    first.sh("test ! -e /var/lib/evenkeel/node");
    first.host.heal().unwrap();
    expect(finish_rollout(run), 0, &["n1 (10.77.0.1) is a controller of the cluster"]);
    first.kubectl("get configmap kept");
    assert_eq!(cluster.voters(), ["n1", "n2", "n3"]);
}

#[test]
#[ignore = "a long variation: --found, a downloaded binary, and files that are refused"]
fn a_first_host_founds_on_request_and_only_listed_files_join() {
    let cluster = Cluster::boot(Spec { hosts: 4, init: Init::Systemd, ..Spec::default() });
    let first = cluster.node(1);
    let second = cluster.node(2);
    let late = cluster.node(3);
    let server = serve(first);
    server.put("evenkeel", "another program".as_bytes().to_vec());
    let options = format!("--program-url {}", server.url("evenkeel"));
    build(&cluster, json!({}), (2, 2), &options);
    expect(finish(start(first, "--found")), 2, &["arrived damaged"]);
    server.put("evenkeel", std::fs::read(env!("CARGO_BIN_EXE_evenkeel")).unwrap());
    expect(finish(start(second, "--found")), 2, &["only the first controller's file"]);
    expect(first.run("cat node.sh | dash"), 2, &["cannot come through a pipe"]);
    expect(finish(start(first, "--found")), 0, &["runs on n1"]);
    assert!(second.host.path("/root/node.sh").metadata().unwrap().len() < 8 << 10);

    build(&cluster, json!({}), (3, 2), &options);
    let run = start(late, "");
    await_output(&run, "the cluster has no Node document for the worker n3");
    for name in ["site.yaml", "secrets.yaml"] {
        let path = format!("/root/site/{name}");
        let content = cluster.outside().host.read(&path).unwrap();
        for host in [first, second, late] {
            host.host.write(&path, &content).unwrap();
        }
    }
    expect(second.run("evenkeel up -c site"), 2, &["only the first controller by name creates"]);
    expect(finish_rollout(first.start("evenkeel apply -c site --yes")), 0, &[]);
    expect(finish(run), 0, &["n3 (10.77.0.3) is a worker"]);
    late.sh("evenkeel leave --yes; evenkeel reset --yes --keep-assets");
    late.join(&format!("{} -c site", cluster.token("")));

    // A living worker is reason enough for a sole controller's file to wait.
    cluster.outside().sh("sed -i '/\"n2\"/d' site/site.yaml");
    cluster.outside().sh(&format!("evenkeel site build site --output built --bundle {BUNDLE} {options}"));
    std::fs::copy(cluster.outside().host.path("/root/built/n1.sh"), first.host.path("/root/node.sh")).unwrap();
    first.sh("evenkeel reset --yes");
    expect(finish(start(first, "--timeout 2s")), 1, &["n3 is a node already"]);
}
