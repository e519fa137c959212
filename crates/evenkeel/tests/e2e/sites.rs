//! `site deploy`, from the last host of a lab to the others, which run Debian's sshd.

use evenkeel_lab::{Finished, Init, Running, Share, Spec};
use serde_json::{Value, json};

use crate::{
    cluster::{Cluster, TIMEOUT},
    content,
    converging::Baseline,
    footprint::Footprint,
    harness::{BUNDLE, Node, TOOLS, await_file, expect, provided, scenarios},
    rolling::finish_rollout,
    upgrades::OLDER_BUNDLE,
};

/// n2 is reached as a user with sudo, and n3 through n2. Every host's key is checked.
const SSH_CONFIG: &str =
    "Host *\n  StrictHostKeyChecking yes\nHost behind\n  HostName 10.77.0.3\n  ProxyJump ada@10.77.0.2\n";
const SERVER: &str = r#"
    mkdir -p /etc/ssh /etc/pam.d /run/sshd /root/.ssh /home/ada/.ssh
    echo 'sshd:x:990:65534::/run/sshd:/usr/sbin/nologin' >> /etc/passwd
    echo 'ada:x:1990:65534::/home/ada:/bin/sh' >> /etc/passwd
    printf '%s:*:1::::::\n' root ada > /etc/shadow
    printf '%s required pam_permit.so\n' auth account session > /etc/pam.d/sudo
    printf '%s ALL=(ALL) NOPASSWD: ALL\n' root ada > /etc/sudoers; chmod 440 /etc/sudoers
    echo 'echo Welcome; printf "no line break"' > /root/.bashrc
    cp key.pub /root/.ssh/authorized_keys; cp key.pub /home/ada/.ssh/authorized_keys; chown -R ada /home/ada
    ssh-keygen -q -t ed25519 -N '' -f /etc/ssh/ssh_host_ed25519_key
    touch /etc/ssh/sshd_config; /usr/sbin/sshd -E /root/sshd.log
    rm "$(command -v evenkeel)"
    cat /etc/ssh/ssh_host_ed25519_key.pub
"#;

/// The Node document of the host nN, of which the first `controllers` are that.
pub fn node(number: usize, controllers: usize) -> Value {
    let role = if number <= controllers { "controller" } else { "worker" };
    json!({"kind": "Node", "name": format!("n{number}"), "address": format!("10.77.0.{number}"), "role": role})
}

pub fn write_site(operator: &Node, documents: impl IntoIterator<Item = Value>) {
    let text: String = documents.into_iter().map(|document| format!("---\n{document}\n")).collect();
    operator.host.write("/root/site/site.yaml", text).unwrap();
}

fn describe(cluster: &Cluster, settings: Value, numbers: &[usize], controllers: usize) {
    let with_ssh = |number: &usize| {
        let mut node = node(*number, controllers);
        node["ssh"] =
            [Value::Null, "ada@10.77.0.2".into(), "behind".into()].get(number - 1).cloned().unwrap_or_default();
        node
    };
    write_site(cluster.outside(), numbers.iter().map(with_ssh).chain([settings]));
}

/// Hosts that have sshd and no evenkeel, and one more for the operator.
fn blank_hosts(count: u8) -> Cluster {
    let shares = vec![Share::read_only(provided("EVENKEEL_TEST_BUNDLE_1_33"), OLDER_BUNDLE)];
    let cluster = Cluster::boot(Spec { hosts: count + 1, init: Init::Systemd, shares, ..Spec::default() });
    let operator = cluster.outside();
    let key = operator.sh("mkdir -p .ssh; ssh-keygen -q -t ed25519 -N '' -f .ssh/id_ed25519; cat .ssh/id_ed25519.pub");
    let mut known = String::new();
    for host in (1..=count.into()).map(|number| cluster.node(number)) {
        host.host.write("/root/key.pub", format!("{key}\n")).unwrap();
        let its_key = host.sh(&format!("tar -xf {TOOLS}/ssh-server.tar -C / --keep-directory-symlink; {SERVER}"));
        known += &format!("{} {its_key}\n", host.host.address());
    }
    operator.host.write("/root/.ssh/known_hosts", known).unwrap();
    operator.host.write("/root/.ssh/config", SSH_CONFIG).unwrap();
    cluster
}

fn start_deploy(cluster: &Cluster, options: &str) -> Running {
    cluster.outside().start(&format!("evenkeel site deploy site --bundle {BUNDLE} {TIMEOUT} {options}"))
}

#[track_caller]
fn deploy(cluster: &Cluster, options: &str) -> Finished {
    finish_rollout(start_deploy(cluster, options))
}

fn names(admin: &Node) -> String {
    admin.kubectl("get nodes -o jsonpath={.items[*].metadata.name}")
}

#[test]
fn blank_hosts_are_deployed_over_ssh() {
    let cluster = blank_hosts(4);
    describe(&cluster, json!({}), &[1, 2, 3, 4], 1);
    scenarios!(
        cluster,
        no_host_changes_unless_all_are_fit,
        a_run_that_is_cut_off_is_finished_by_the_next,
        a_second_run_changes_nothing,
        an_edit_is_rolled_out_and_a_host_goes_only_when_pruned,
        long(large_content_is_deployed),
    );
}

fn large_content_is_deployed(cluster: &Cluster) {
    let noise = content::write_manifests(cluster.outside(), 3);
    describe(cluster, json!({"addons": content::large()}), &[1, 2, 3], 1);
    expect(deploy(cluster, "--yes"), 0, &["Every node is verified"]);
    content::await_noise(cluster.node(1), &noise);
}

#[test]
#[ignore = "a long variation: three controllers, new and wiped hosts, and a change that fails"]
fn a_deployed_site_of_three_controllers_grows_and_is_repaired() {
    let cluster = blank_hosts(4);
    describe(&cluster, json!({}), &[1, 2, 3], 3);
    cluster.outside().sh("evenkeel certs generate site");
    scenarios!(
        cluster,
        a_run_that_is_cut_off_is_finished_by_the_next,
        a_new_host_joins_and_a_wiped_first_one_returns,
        a_second_run_changes_nothing,
        a_bad_edit_is_refused_or_rolled_back,
    );
}

#[test]
#[ignore = "a long variation: hosts known only by `ssh`, a moved state directory, no CNI, an upgrade, and a renamed host"]
fn an_unusual_site_is_deployed_upgraded_and_pruned() {
    let cluster = blank_hosts(2);
    let first = cluster.node(1);
    let second = cluster.node(2);
    let operator = cluster.outside();
    let describe = |worker: &str| {
        let head = json!({"kind": "Node", "name": "head", "ssh": "10.77.0.1", "role": "controller",
            "paths": {"state": "/srv/state"}});
        let worker = json!({"kind": "Node", "name": worker, "ssh": "ada@10.77.0.2", "address": "10.77.0.2"});
        write_site(operator, [json!({"network": {"provider": "none"}}), head, worker]);
    };
    describe("old");
    let older = operator.start(&format!("evenkeel site deploy site --bundle {OLDER_BUNDLE} {TIMEOUT}"));
    expect(finish_rollout(older), 0, &["await a CNI"]);
    assert_eq!(names(first), "head old");

    second.sh("evenkeel reset --yes");
    describe("new");
    expect(deploy(&cluster, "--prune --yes"), 0, &["drain and remove the node old", "head: sending the bundle"]);
    let nodes = first.kubectl("get nodes -o 'jsonpath={range .items[*]}{.metadata.name} {..kubeletVersion} {end}'");
    assert_eq!(nodes, "head v1.34.3 new v1.34.3");
}

fn no_host_changes_unless_all_are_fit(cluster: &Cluster) {
    let hosts = [1, 2, 3, 4].map(|number| cluster.node(number));
    // sudo makes directories of its own when it first runs.
    cluster.outside().sh("ssh ada@10.77.0.2 sudo -n true");
    hosts[1].until("! pgrep -x sudo && test $(pgrep -cx sshd) = 1");
    let before = hosts.map(Footprint::of);
    hosts[3].sh("ip addr add 10.244.0.9/16 dev eth0");
    hosts[0].sh("nft 'add table ip test; add chain ip test in { type filter hook input priority 0; }; \
        add rule ip test in tcp dport 22 reject'");
    let words =
        ["nothing was changed", "n1: ssh cannot reach 10.77.0.1", "n4: this host cannot run the node", "10.244.0.0/16"];
    expect(deploy(cluster, ""), 1, &words);
    hosts[3].sh("ip addr del 10.244.0.9/16 dev eth0");
    hosts[0].sh("nft delete table ip test");

    let plan = expect(deploy(cluster, "--dry-run"), 0, &[]).stdout;
    assert!(plan.starts_with("1. create the cluster on n1\n2. join n2, n3, n4 as workers\n"), "{plan}");
    for (before, host) in before.iter().zip(hosts) {
        before.await_on(host);
    }
    cluster.outside().sh("test ! -e evenkeel.kubeconfig");
}

fn a_run_that_is_cut_off_is_finished_by_the_next(cluster: &Cluster) {
    for host in [cluster.node(1), cluster.node(2)] {
        let mut run = start_deploy(cluster, "");
        await_file(host, &mut run, "/var/lib/evenkeel/node/node.json");
        run.signal(rustix::process::Signal::KILL).unwrap();
        host.until("! pgrep -f 'site [s]erve'");
    }
    expect(deploy(cluster, ""), 0, &["Every node is verified", "evenkeel.kubeconfig"]);
    let operator = cluster.outside();
    let first = cluster.node(1);
    first.sh("evenkeel status");
    assert_eq!(operator.sh("stat -c %a evenkeel.kubeconfig"), "600");
    first.host.write("/root/written", operator.host.read("/root/evenkeel.kubeconfig").unwrap()).unwrap();
    assert_eq!(
        first.kubectl("--kubeconfig written get nodes -o name").lines().count().to_string(),
        operator.sh("grep -c Node site/site.yaml")
    );
}

fn a_second_run_changes_nothing(cluster: &Cluster) {
    let generation = cluster.await_one_generation();
    let members = cluster.members();
    let kubeconfig = || cluster.outside().sh("stat -c '%i %z' evenkeel.kubeconfig");
    let before = kubeconfig();
    let baselines = Vec::from_iter(members.iter().map(|node| Baseline::of(node)));
    let again = expect(deploy(cluster, "--prune"), 0, &["Nothing differs"]);
    assert!(!again.stderr.contains("sending"), "{again}");
    let on_a_terminal = cluster
        .outside()
        .sh("TERM=xterm script -qec 'stty cols 80 rows 24; evenkeel site deploy site --dry-run' /dev/null");
    assert!(on_a_terminal.contains("n2  it is a node") && !on_a_terminal.contains("n2: "), "{on_a_terminal}");
    for baseline in baselines.iter() {
        baseline.assert_after("a second deploy");
    }
    assert_eq!((kubeconfig(), cluster.admin().rollout().generation), (before, generation));
}

fn an_edit_is_rolled_out_and_a_host_goes_only_when_pruned(cluster: &Cluster) {
    let first = cluster.node(1);
    describe(cluster, json!({"components": {"kube-scheduler": {"args": {"v": 2}}}}), &[1, 2, 3], 1);
    let plan = ["1. roll out", "restart kube-scheduler", "the node n4 is not in the site, and stays"];
    assert!(expect(deploy(cluster, "--dry-run"), 0, &plan).stdout.ends_with("removed:   nothing\n"));
    let before = first.status();
    expect(deploy(cluster, "--prune"), 2, &["it removes the node n4", "--yes"]);
    assert_eq!((first.restarted_since(&before), names(first)), (vec![], "n1 n2 n3 n4".into()));
    expect(deploy(cluster, "--prune --yes"), 0, &["n4 is removed"]);
    assert_eq!(
        (first.restarted_since(&before), names(first)),
        (vec![evenkeel_config::Component::KubeScheduler], "n1 n2 n3".into())
    );
    assert!(!first.sh("evenkeel config show").contains("10.77.0.4"));
    expect(deploy(cluster, "--prune --dry-run"), 0, &["Nothing differs"]);

    describe(cluster, json!({}), &[1, 2, 3], 1);
    expect(deploy(cluster, ""), 2, &["it removes components.kube-scheduler.args.--v (was 2)", "nothing was changed"]);
    expect(deploy(cluster, "--yes"), 0, &["Every node is verified"]);
    assert_eq!(first.flag(evenkeel_config::Component::KubeScheduler, "--v"), None);
}

fn a_new_host_joins_and_a_wiped_first_one_returns(cluster: &Cluster) {
    let admin = cluster.node(2);
    admin.kubectl("create configmap kept");
    cluster.node(1).sh("evenkeel reset --yes; test ! -e /var/lib/evenkeel/evenkeel-bundles");
    describe(cluster, json!({}), &[1, 2, 3, 4], 3);
    expect(
        deploy(cluster, ""),
        0,
        &["remove the node n1, whose host is wiped", "join n1 as a controller, and n4 as a worker"],
    );
    assert_eq!((names(admin), cluster.voters()), ("n1 n2 n3 n4".into(), ["n1", "n2", "n3"].map(String::from).into()));
    cluster.node(1).kubectl("get configmap kept");
}

fn a_bad_edit_is_refused_or_rolled_back(cluster: &Cluster) {
    describe(cluster, json!({"network": {"serviceCIDRs": ["10.112.0.0/16"]}}), &[1, 2, 3, 4], 3);
    expect(deploy(cluster, ""), 2, &["site/site.yaml:10: network.serviceCIDRs", "nothing was changed"]);
    describe(cluster, json!({"components": {"kube-scheduler": {"args": {"no-such": 1}}}}), &[1, 2, 3, 4], 3);
    expect(deploy(cluster, ""), 1, &["--no-such comes from site/site.yaml:10", "rolled back"]);
    describe(cluster, json!({}), &[1, 2, 3, 4], 3);
    cluster.await_one_generation();
    expect(deploy(cluster, ""), 0, &[]);
}
