//! Add-ons, host files, tools and the recycler.

use base64::prelude::{BASE64_STANDARD, Engine};
use evenkeel_config::{Loaded, Packed};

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
        ("addons: {a: {manifestsFrom: 'https://a.test/a.yaml'}}", "under `manifestsURL`"),
        ("addons: {a: {manifestsURL: 'https://a.test/a.yaml'}}", "give it as addons.a.sha256"),
        ("addons: {a: {manifestsURL: 'ftp://a.test/a.yaml'}}", "not an HTTP URL"),
        (&format!("addons: {{a: {{enabled: false, sha256: {}}}}}", "ab".repeat(32)), "is for a `manifestsURL`"),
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

/// The file `NUMBER` is a ConfigMap with that many KiB that do not compress.
fn load_with_noise(text: &str) -> Loaded {
    let read = |name: &str| {
        let kibibytes: usize = name.parse().map_err(|_| std::io::ErrorKind::NotFound)?;
        let mut state = kibibytes as u64;
        let mut next = || {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            (state >> 56) as u8
        };
        let noise = BASE64_STANDARD.encode(Vec::from_iter((0..kibibytes << 10).map(|_| next())));
        Ok(format!("{{apiVersion: v1, kind: ConfigMap, metadata: {{name: a}}, data: {{a: '{noise}'}}}}").into_bytes())
    };
    evenkeel_config::load("c.yaml", text.as_bytes(), &read).unwrap()
}

#[test]
fn content_leaves_a_config_only_if_that_does_not_fit_and_the_largest_first() {
    let fitting = load_with_noise("addons: {a: {manifestsFrom: '400'}, b: {manifestsFrom: '200'}}");
    assert!(fitting.content.is_empty() && fitting.config.cluster.stored_content().is_empty());

    let large =
        load_with_noise("addons: {a: {manifestsFrom: '400'}, b: {manifestsFrom: '200'}, c: {manifestsFrom: '300'}}");
    let [before, after] = [&fitting, &large].map(|loaded| &loaded.config.cluster.addons);
    let digest = after["a"].stored_content().unwrap();
    assert_eq!(Vec::from_iter(large.content.keys()), [&digest]);
    assert_eq!(after["a"].with_content(large.content[&digest].clone()), before["a"]);
    assert_eq!(after["b"], before["b"]);

    assert_eq!(config(large.config.show().unwrap()).with_secrets_of(&large.config).as_ref(), Ok(&large.config));
    let in_full = format!("addons: {{a: {{packedManifests: '{}'}}}}", Packed::stored(digest).as_str());
    let beside = |_: &str| Ok(large.content[&digest].compressed().unwrap());
    assert_eq!(evenkeel_config::load("c.yaml", in_full.as_bytes(), &beside).unwrap().content, large.content);
}

#[test]
fn a_url_overrules_the_content_that_was_shown_with_it() {
    let digest = "ab".repeat(32);
    let text =
        format!("addons: {{a: {{manifestsURL: 'https://a.test', sha256: {digest}, packedManifests: (hidden)}}}}");
    assert_eq!(config(text).cluster.addons["a"].packed_manifests, None);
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
