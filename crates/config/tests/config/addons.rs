//! Add-ons, host files, tools and the recycler.

use crate::{config, mistakes, refused};

const POD: &str =
    "{apiVersion: v1, kind: Pod, metadata: {name: a, namespace: b}, spec: {containers: [{name: a, image: a}]}}";

#[test]
fn an_add_on_has_one_source_and_dependencies_that_can_be_met() {
    refused(&[
        ("addons: {a: {}}", "nothing to install"),
        ("addons: {A_b: {enabled: false}}", "not an add-on's name"),
        ("addons: {a: {chart: ./folder}}", "goes under `chartFrom`"),
        ("addons: {a: {chartFrom: missing}}", "c.yaml:1: addons.a.chartFrom: cannot use `missing`"),
        ("addons: {a: {chartFiles: {values.yaml: ''}}}", "no Chart.yaml"),
        ("addons: {a: {chart: a, repository: 'https://r.test', version: 1.2}}", "exact version"),
        ("addons: {a: {chart: 'oci://me:pw@r.test/a', version: 1.2.3}}", "cannot hold credentials"),
        ("addons: {a: {manifests: 'kind: Pod'}}", "object 1 has no apiVersion"),
        ("addons: {coredns: {namespace: dns}}", "built in"),
        ("addons: {coredns: {dependsOn: [local-storag]}}", "did you mean `local-storage`?"),
        ("addons: {coredns: {dependsOn: [coredns]}}", "depends on itself"),
        ("addons: {coredns: {enabled: false}, local-storage: {dependsOn: [coredns]}}", "turned off"),
    ]);
}

#[test]
fn a_long_chain_is_checked_and_one_that_cannot_be_stored_is_refused_for_that_alone() {
    let chain = |length: usize, first_needs: &str| {
        let link = |index: usize| format!("  a{index}: {{enabled: false, dependsOn: [a{}]}}\n", index - 1);
        format!(
            "addons:\n  a0: {{enabled: false, dependsOn: [{first_needs}]}}\n{}",
            String::from_iter((1..length).map(link))
        )
    };
    assert_eq!(config(chain(3000, "")).cluster.addons.len(), 3000);
    // What only hangs on the circle is not blamed for it.
    assert_eq!(mistakes(chain(3000, "a2")).len(), 3);
    let too_long = mistakes(chain(9000, "a2"));
    assert!(matches!(&too_long[..], [one] if one.contains("900 fit")), "{too_long:?}");
}

#[test]
fn what_goes_on_a_host_is_checked() {
    refused(&[
        ("host: {files: {etc/a: {content: a}}}", "no absolute path"),
        ("host: {files: {/var/lib/evenkeel/pki/ca.crt: {content: a}}}", "not for files of yours"),
        ("host: {files: {/etc/a: {content: a, mode: 999}}}", "no mode"),
        ("{kind: Node, host: {staticPods: {a: {}}}}", "nodes.0.host.staticPods.a: it has no Pod"),
        ("tools: {install: {calicoctl: {}}}", "needs `url` and `sha256`"),
        ("tools: {install: {helm: {env: {'A;B': c}}}}", "not a variable's name"),
        (&format!("recycler: {{nfs: '{POD}'}}"), "mounts no first volume"),
    ]);
}

#[test]
fn what_is_shown_holds_no_secret_and_loads_as_the_same_config() {
    let stored = config(
        "addons:
           a:
             chartFiles: {Chart.yaml: s3cret}
             values: {adminPassword: s3cret, env: [{name: A, value: s3cret}], removed: null}
           b: {manifests: '{apiVersion: v1, kind: Secret, metadata: {name: a}, stringData: {a: s3cret}}'}
host: {files: {/etc/a: {content: s3cret}}}",
    );
    let shown = stored.show().unwrap();
    assert!(!shown.contains("s3cret"), "{shown}");
    assert_eq!(config(&shown).with_secrets_of(&stored), Ok(stored));
}
