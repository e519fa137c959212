//! Add-ons come, change, fail and go.

use evenkeel_lab::{Init, SWITCH, Spec};
use serde_json::{Value, json};

use crate::{
    assets::serve_at,
    changes::{removals, secrets},
    charts::{config_map, gated_chart, head},
    cluster::Cluster,
    content,
    fixtures::BUSYBOX,
    harness::{Node, await_output, expect, scenarios},
    host_files, kube_proxy, power,
    rolling::finish_rollout,
    volumes,
};

/// The config that each scenario leaves, with what `change` does to it.
pub fn config(change: impl FnOnce(&mut Value)) -> String {
    let mut config = json!({
        "tools": {"install": {"helm": {}}},
        "addons": {
            "base": {"chartFrom": "base.tgz"},
            "app": {"chartFrom": "app", "dependsOn": ["base", "local-storage"]},
            "extras": {"manifestsFrom": "extras", "namespace": "extras"},
        },
    });
    change(&mut config);
    config.to_string()
}

fn vanilla_node() -> Node {
    let node = Node::boot(Init::Systemd).with_busybox();
    node.write_charts();
    node.sh(&format!("{} --vanilla", node.up_command(&config(|_| ()))));
    node
}

#[test]
fn add_ons_are_kept_as_the_config_says() {
    scenarios!(
        vanilla_node(),
        vanilla_has_only_dns_and_a_later_apply_brings_the_rest_in_order,
        only_other_values_make_a_revision,
        removals::a_removal_is_asked_for,
        secrets::values_stay_hidden_and_survive_an_edit,
        deleted_and_changed_objects_come_back,
        a_failed_upgrade_goes_back_and_a_broken_add_on_holds_up_only_its_dependents,
        long(a_chart_arrives_once_its_repository_is_up),
        content::large_content_is_installed_changed_from_a_url_and_undone,
        long(crate::helm::crds_are_upgraded_though_the_chart_needs_the_cluster),
        dns_takes_values,
        crate::dns_over_tls::dns_forwards_over_tls_with_a_ca_that_the_host_trusts,
        host_files::files_pods_and_tools_come_and_go,
        a_pod_writes_to_its_volume,
        long(a_pods_data_survives_a_reboot),
        volumes::a_released_volume_is_emptied_and_no_link_is_followed,
        long(volumes::an_nfs_volume_gets_our_template_which_goes_with_the_controller_manager),
        a_removed_add_on_is_pruned_and_its_claim_is_kept,
    );
}

#[test]
#[ignore = "a long variation: controllers die among three"]
fn add_ons_and_the_recycler_outlast_a_controller() {
    let config = json!({"tools": {"install": {"helm": {}}}}).to_string();
    scenarios!(
        Cluster::create(Spec { hosts: 3, init: Init::Systemd, ..Spec::default() }, &config).grown_to(3, 0),
        volumes::only_the_volumes_host_is_scrubbed_also_after_a_failover,
        volumes::a_volume_whose_host_is_unknown_fails_with_an_event,
        |cluster| volumes::a_watch_that_names_no_version_starts_on_a_quiet_resource(cluster.node(1)),
        volumes::volumes_that_are_released_together_are_each_scrubbed_on_their_own_host,
        another_controller_finishes_an_install,
    );
}

/// A config with a DaemonSet as its CNI.
pub fn own_cni() -> Value {
    let ipam = json!({"type": "host-local", "subnet": "10.244.0.0/24", "routes": [{"dst": "0.0.0.0/0"}]});
    let bridge = json!({"type": "bridge", "bridge": "own0", "isGateway": true, "ipMasq": false, "ipam": ipam});
    let network = json!({"cniVersion": "0.4.0", "name": "own", "plugins": [bridge]});
    let script = format!("echo '{network}' > /net.d/.new; busybox mv /net.d/.new /net.d/20-own.conflist; sleep 9999");
    let mount = json!({"name": "net", "mountPath": "/net.d"});
    let container = json!({"name": "cni", "image": BUSYBOX, "command": ["sh", "-c", script], "volumeMounts": [mount]});
    let volume = json!({"name": "net", "hostPath": {"path": "/etc/cni/net.d", "type": "DirectoryOrCreate"}});
    let pod = json!({
        "hostNetwork": true,
        "tolerations": [{"operator": "Exists"}],
        "containers": [container],
        "volumes": [volume],
    });
    let labels = json!({"app": "cni"});
    let spec = json!({"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}});
    let set = json!({"apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": {"name": "cni"}, "spec": spec});
    let addons = json!({"cni": {"manifests": set.to_string(), "namespace": "kube-system", "providesNetwork": true}});
    json!({"network": {"provider": "none"}, "addons": addons})
}

#[test]
fn a_cni_from_an_add_on_makes_the_node_ready() {
    let node = Node::boot(Init::Plain).with_busybox();
    let config = own_cni().to_string();
    let up = expect(node.run(&format!("{} --vanilla", node.up_command(&config))), 0, &[]);
    assert!(!up.stderr.contains("awaits a CNI"), "{up}");
    node.sh("evenkeel check; ip link show own0");
    scenarios!(node, kube_proxy::what_cannot_work_is_refused, kube_proxy::it_is_turned_off_and_on_again);
}

fn vanilla_has_only_dns_and_a_later_apply_brings_the_rest_in_order(node: &Node) {
    assert_eq!(node.sh("helm list --all-namespaces --short"), "coredns");
    assert_eq!(node.kubectl("get crds,storageclasses,deployments -o name"), "");
    let before = node.status();
    node.roll_out(&config(|_| ()));
    assert_eq!(["base", "app", "local-storage"].map(|release| node.revision(release)), [1; 3]);
    assert_eq!(node.kubectl("get widget one -o jsonpath={.colour}"), "red");
    assert_eq!(node.kubectl("get deployment web -o jsonpath={.status.readyReplicas}"), "1");
    let managed = "-n extras get gadget one --show-managed-fields -o jsonpath={..managedFields..operation}";
    assert_eq!(node.kubectl(managed), "Apply");
    assert_eq!(node.sh("grep -c 'cannot install' /var/log/evenkeel/agent.log || true"), "0");
    assert_eq!(node.restarted_since(&before), []);
    expect(node.run("evenkeel status"), 0, &["ADD-ON", "extras"]);
}

fn only_other_values_make_a_revision(node: &Node) {
    let blue = config(|config| config["addons"]["app"]["values"] = json!({"colour": "blue"}));
    node.roll_out(&blue);
    assert_eq!((node.revision("app"), node.kubectl("get widget one -o jsonpath={.colour}")), (2, "blue".into()));
    node.sh("touch app/*/* base/*; tar czf base.tgz base; systemctl restart evenkeel");
    node.up(&blue);
    node.sh("evenkeel config show > shown.yaml");
    expect(node.run("evenkeel apply -c shown.yaml"), 0, &["Nothing differs"]);
    assert_eq!(["base", "app", "coredns"].map(|release| node.revision(release)), [1, 2, 1]);
    node.roll_out(&config(|_| ()));
}

fn deleted_and_changed_objects_come_back(node: &Node) {
    let revision = node.revision("app");
    node.kubectl("delete service web");
    node.kubectl("patch widget one --type merge -p '{\"colour\": \"green\"}'");
    node.kubectl("-n extras delete gadget one");
    node.recovers("evenkeel kubectl get service web; evenkeel kubectl -n extras get gadget one");
    node.recovers("evenkeel kubectl get widget one -o jsonpath={.colour} | grep -x red");
    assert_eq!(node.revision("app"), revision);
}

fn a_failed_upgrade_goes_back_and_a_broken_add_on_holds_up_only_its_dependents(node: &Node) {
    let pod = node.kubectl("get pods -l app=web -o name");
    let broken = config(|config| {
        let addons = &mut config["addons"];
        addons["app"]["values"] = json!({"command": "exit 7"});
        addons["app"]["timeout"] = "20s".into();
        addons["typo"] =
            json!({"chartFiles": {"Chart.yaml": head("typo"), "templates/a.yaml": "{{ .Values.no.such }}"}});
        addons["free"] = config_map("free");
        addons["held"] = config_map("held");
        addons["held"]["dependsOn"] = json!(["typo"]);
    });
    let words = ["the add-on app has failed", "exited with status 7", "typo/templates/a.yaml", "held", "for typo"];
    expect(node.try_with("apply", &broken), 1, &words);
    expect(node.run("evenkeel status"), 1, &["exited with status 7", "its last good release runs"]);
    node.recovers(&format!("test \"$(evenkeel kubectl get pods -l app=web -o name)\" = {pod}"));
    assert_eq!(node.kubectl("get configmaps free held --ignore-not-found -o name"), "configmap/free");
    node.roll_out(&config(|_| ()));
    assert_eq!(node.kubectl("get configmaps free --ignore-not-found"), "");
    node.sh("evenkeel status");
}

/// Packs a chart of one ConfigMap, and returns the files of a repository that has it.
pub fn repository_files(node: &Node, name: &str) -> [(String, Vec<u8>); 2] {
    node.host.write(format!("/root/{name}/Chart.yaml"), head(name)).unwrap();
    node.host.write(format!("/root/{name}/templates/a.yaml"), config_map(name)["manifests"].as_str().unwrap()).unwrap();
    node.sh(&format!("tar czf {name}.tgz {name}"));
    let entry = json!({"apiVersion": "v2", "name": name, "version": "1.0.0", "urls": [format!("{name}-1.0.0.tgz")]});
    [
        (format!("{name}-1.0.0.tgz"), node.host.read(format!("/root/{name}.tgz")).unwrap()),
        ("index.yaml".into(), json!({"apiVersion": "v1", "entries": {name: [entry]}}).to_string().into()),
    ]
}

fn a_chart_arrives_once_its_repository_is_up(node: &Node) {
    let remote = |version| json!({"chart": "far", "repository": format!("http://{SWITCH}:8879"), "version": version});
    let files = repository_files(node, "far");
    let wanted = config(|config| config["addons"]["far"] = remote("1.0.0"));
    let apply = node.start_with("apply", &wanted);
    node.until("(evenkeel status || true) | grep 'far .*retrying .*connection refused'");
    // A server that has yet to get its files would refuse the chart for good.
    node.block("output", "tcp dport 8879");
    let server = serve_at(node, 8879);
    for (path, content) in files {
        server.put(&path, content);
    }
    node.unblock();
    expect(finish_rollout(apply), 0, &[]);
    node.kubectl("get configmap far");

    let missing = config(|config| config["addons"]["far"] = remote("2.0.0"));
    expect(node.try_with("apply", &missing), 1, &["the add-on far has failed", "2.0.0"]);
    drop(server);
    node.roll_out(&config(|_| ()));
}

fn dns_takes_values(node: &Node) {
    let with = |values: Value, timeout: &str| {
        config(|config| config["addons"]["coredns"] = json!({"values": values, "timeout": timeout}))
    };
    expect(node.try_with("apply", &with(json!({"host": {}}), "15s")), 2, &["addons.coredns.values.host", "`hosts`"]);
    let server = ".:5300 {\n  hosts /dev/null {\n    192.0.2.8 a.stub.test\n    192.0.2.9 far.example.test\n  }\n}";
    let values = json!({
        "hosts": {"printer.lab.test": "192.0.2.7"},
        "stubZones": {"stub.test": ["127.0.0.1:5300"]},
        "upstreams": ["127.0.0.1:5300"],
        "extraServers": server,
    });
    node.roll_out(&with(values, "3m"));
    let resolves = |name: &str, address: &str| {
        node.recovers(&format!(
            "evenkeel kubectl exec deploy/web -- busybox nslookup -type=a {name}. | grep -F {address}"
        ));
    };
    resolves("printer.lab.test", "192.0.2.7");
    resolves("a.stub.test", "192.0.2.8");
    resolves("far.example.test", "192.0.2.9");
    let broken = with(json!({"extraPlugins": "nonsense"}), "15s");
    expect(node.try_with("apply", &broken), 1, &["the add-on coredns has failed"]);
    resolves("printer.lab.test", "192.0.2.7");
    node.roll_out(&config(|_| ()));
}

fn a_pod_writes_to_its_volume(node: &Node) {
    node.recovers("evenkeel kubectl exec deploy/web -- sh -c 'echo kept > /data/file; busybox sync'");
    assert_eq!(node.sh("cat /var/lib/evenkeel-volumes/*/data/file"), "kept");
}

fn a_pods_data_survives_a_reboot(node: &Node) {
    power::reboot(node);
    node.sh("evenkeel up");
    assert_eq!(node.recovers("evenkeel kubectl exec deploy/web -- cat /data/file"), "kept");
}

fn a_removed_add_on_is_pruned_and_its_claim_is_kept(node: &Node) {
    let on_request = json!({"enabled": false, "prune": ["CustomResourceDefinition"]});
    node.roll_out(&config(|config| config["addons"] = json!({"extras": on_request})));
    assert_eq!(node.sh("helm list --all-namespaces --short | xargs"), "coredns local-storage");
    let left = node.kubectl("get deployments,services,widgets,pvc,crds -o name");
    let kept = [
        "service/kubernetes",
        "persistentvolumeclaim/data",
        "customresourcedefinition.apiextensions.k8s.io/widgets.lab.test",
    ];
    assert_eq!(Vec::from_iter(left.lines()), kept);
    assert_eq!(node.sh("cat /var/lib/evenkeel-volumes/*/data/file"), "kept");

    node.recovers("evenkeel kubectl delete pvc data --ignore-not-found --timeout 20s");
    node.recovers("left=$(ls /var/lib/evenkeel-volumes; evenkeel kubectl get pv -o name); test -z \"$left\"");
}

fn another_controller_finishes_an_install(cluster: &Cluster) {
    let admin = cluster.node(1);
    let members = cluster.members();
    let config = json!({"tools": {"install": {"helm": {}}}, "addons": {"gated": gated_chart()}});
    let apply = admin.start_with("apply", &config.to_string());
    await_output(&apply, "generation");
    admin.recovers("evenkeel kubectl get pod gate; helm list --pending --short | grep -x gated");
    drop(apply);
    let installer = members.iter().find(|node| node.run("pgrep -x helm").status == 0).unwrap();
    installer.host.power_off().unwrap();
    let others: Vec<_> = members.iter().filter(|node| node.name() != installer.name()).collect();
    for node in others.iter() {
        node.host.write("/srv/gate/open", "").unwrap();
    }
    // Its hook's pod may have been on the host that is off.
    others[0].recovers(&format!(
        "evenkeel kubectl cordon {}; evenkeel kubectl delete pod gate --force --ignore-not-found",
        installer.name()
    ));
    others[0].recovers("(evenkeel status --local || true) | grep 'gated  *ready'");
    others[0].kubectl("get configmap gated");
    assert_eq!(others[0].sh("helm list --pending --short"), "");
}
