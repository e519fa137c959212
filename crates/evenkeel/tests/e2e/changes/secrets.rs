//! No command prints the value of a chart or of `env` unasked.

use serde_json::json;

use crate::{
    addons::config,
    charts::head,
    harness::{CONFIG, Node, expect},
    rolling::finish_rollout,
};

/// No name gives these away. Helm prints the number as 9.0817263e+07.
const PLANTED: [&str; 6] = ["90817263", "9.0817263", "/AKIAslash", "tiger-dsn", "in-a-list", "env-marker"];

fn with_vault(template: &str, id: &str) -> String {
    config(|config| {
        let values =
            json!({"pin": 90817263, "id": id, "db": "me:tiger-dsn@tcp(db)/x", "on": true, "list": ["in-a-list", 7]});
        let files = json!({"Chart.yaml": head("vault"), "templates/a.yaml": template});
        config["addons"]["vault"] = json!({"chartFiles": files, "values": values});
        // etcd logs each variable that it takes.
        config["components"] = json!({"etcd": {"env": {"ETCD_DISCOVERY_SRV_NAME": "env-marker"}}});
    })
}

/// For the node of the add-on tests.
pub fn values_stay_hidden_and_survive_an_edit(node: &Node) {
    let run = |command: &str, status: i32, words: &[&str]| {
        let finished = expect(finish_rollout(node.start(command)), status, words);
        for secret in PLANTED {
            assert!(
                !finished.to_string().contains(secret) && !finished.stdout.contains(secret),
                "{command} shows {secret}"
            );
        }
    };
    let sound =
        "{apiVersion: v1, kind: ConfigMap, metadata: {name: vault}, data: {all: {{ toJson .Values | quote }} }}";
    node.host.write(CONFIG, with_vault(sound, "/AKIAslash")).unwrap();
    run("evenkeel apply -c cluster.yaml", 0, &["ETCD_DISCOVERY_SRV_NAME"]);
    run("evenkeel config show; evenkeel config show -o json", 0, &["pin: (hidden)"]);
    expect(node.run("evenkeel config show --show-secrets"), 0, &["pin: 90817263", "env-marker"]);
    run("evenkeel logs etcd | grep ETCD_DISCOVERY_SRV_NAME", 0, &["(hidden)"]);
    expect(node.run("evenkeel logs etcd --show-secrets"), 0, &["env-marker"]);

    node.sh("evenkeel config show | sed 's/^\\( *\\)db: .*/&\\n\\1more: 1/' > shown.yaml");
    run("evenkeel apply -c shown.yaml", 0, &["added:     addons.vault.values.more"]);
    assert_eq!(
        node.kubectl("get configmap vault -o jsonpath={.data.all}"),
        r#"{"db":"me:tiger-dsn@tcp(db)/x","id":"/AKIAslash","list":["in-a-list",7],"more":1,"on":true,"pin":90817263}"#
    );

    let quoting = r#"{{ fail (printf "refused %v" .Values) }}"#;
    node.host.write(CONFIG, with_vault(quoting, "/AKIAslash2")).unwrap();
    run("evenkeel diff -c cluster.yaml", 0, &["~ addons.vault.values.id changes"]);
    run("evenkeel diff -c cluster.yaml -o json", 0, &["addons.vault.values.id"]);
    run("evenkeel apply --yes -c cluster.yaml", 1, &["the add-on vault has failed", "refused", "pin:(hidden)"]);
    run("evenkeel status -o json", 1, &["refused"]);
    run("cat /var/log/evenkeel/agent.log", 0, &["refused"]);
    let bundle = "evenkeel support-bundle --output vault.tar.gz; tar xzOf vault.tar.gz; rm vault.tar.gz";
    run(bundle, 0, &["ETCD_DISCOVERY_SRV_NAME", "refused"]);
    node.roll_out(&config(|_| ()));
}
