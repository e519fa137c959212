use evenkeel_config::Secret;
use evenkeel_pki::{Details, Secrets};
use evenkeel_site::encryption::{decrypt, encrypt, is_encrypted};

use crate::{
    config::{NOW, load},
    *,
};

const CLUSTER: &str = "---\nkind: Cluster\n";

fn catalogue(data: &str) -> String {
    of_schema("evenkeel/Catalogue/v1", "wanted", "site", "", data)
}

#[track_caller]
fn generate(documents: &[&str]) -> String {
    site(documents).generate(NOW).unwrap().yaml.expose().into()
}

fn without(secrets: &str, schema: &str, name: &str) -> String {
    let is_dropped =
        |text: &&str| text.contains(&format!("deckhand/{schema}/v1")) && text.contains(&format!("name: {name}\n"));
    secrets
        .split("---\nschema")
        .filter(|document| !document.is_empty() && !is_dropped(document))
        .map(|document| format!("---\nschema{document}"))
        .collect()
}

#[test]
fn what_is_generated_reaches_the_cluster_and_nothing_else_is_written() {
    let made = generate(&[CLUSTER]);
    assert!(made.lines().filter(|line| line.starts_with("schema:")).all(|line| line.contains(" deckhand/")));
    let site = site(&[CLUSTER, &made]);
    let cluster = load(&site).unwrap().config.cluster;
    let [one, other] = [(); 2].map(|()| {
        let mut secrets = Secrets::generate(NOW).unwrap();
        secrets.seed(&cluster).unwrap();
        (secrets.cas, secrets.service_account, secrets.at_rest)
    });
    assert!(one == other && cluster.keys.hosts.is_some());
    let shown = site.to_yaml(Detail::default())
        + &evenkeel_config::Config { cluster: cluster.clone(), nodes: vec![] }.show().unwrap();
    for secret in ["PRIVATE KEY", cluster.keys.hosts.unwrap().expose(), cluster.keys.encryption.unwrap().expose()] {
        assert!(!shown.contains(secret));
    }
}

#[test]
fn a_second_run_keeps_what_exists_and_adds_what_is_missing() {
    let wanted = catalogue(
        "{certificates: {web: {authority: own, names: [a.test, 192.0.2.1]}}, keyPairs: [k], passphrases: [p]}",
    );
    let first = generate(&[CLUSTER]);
    assert_eq!(generate(&[CLUSTER, &first]), "");
    let more = site(&[CLUSTER, &first, &wanted]).generate(NOW).unwrap();
    assert_eq!(more.names.len(), 7, "{:?}", more.names);
    let all = first + more.yaml.expose();
    assert_eq!(load(&site(&[CLUSTER, &wanted, &all])).unwrap().warnings, []);
    let certificate = output(&site(&[&all]), WHOLE)
        .into_iter()
        .find(|document| document["schema"] == "deckhand/Certificate/v1")
        .unwrap();
    assert!(Details::of(certificate["data"].as_str().unwrap()).unwrap().issuer.contains("CN=own"));

    let renamed = wanted.replace("a.test", "b.test");
    is_one(&load(&site(&[&renamed, &all])).unwrap().warnings, "`web` should be issued again");
    let rest = without(&all, "Certificate", "web");
    let again = generate(&[&renamed, &rest]);
    assert!(!again.contains("PRIVATE KEY"));
    assert_eq!(load(&site(&[&renamed, &rest, &again])).unwrap().warnings, []);
}

#[test]
fn half_a_pair_is_never_replaced_in_silence() {
    let made = generate(&[CLUSTER]);
    let faults = |schema, name| site(&[CLUSTER, &without(&made, schema, name)]).generate(NOW).err().unwrap();
    is_one(&faults("CertificateAuthority", "evenkeel-etcd"), "has a key and no certificate");
    is_one(&faults("PrivateKey", "evenkeel-service-account"), "has no key");
    is_one(&faults("CertificateAuthorityKey", "evenkeel-etcd"), "has no key");
    is_one(
        &load(&site(&[CLUSTER, &without(&made, "PrivateKey", "evenkeel-service-account")])).unwrap_err(),
        "has no key",
    );
}

#[test]
fn what_the_cluster_has_of_its_own_is_neither_made_nor_overwritten() {
    let own = "---\nkeys: {hostsFile: a-file-whose-name-is-long-enough-for-a-key}\n";
    assert!(!generate(&[own]).contains("evenkeel-hosts"));
    let loaded = load(&site(&[own, &generate(&[CLUSTER])])).unwrap();
    assert!(loaded.config.cluster.keys.hosts.unwrap().expose().starts_with("a-file"));
}

#[test]
fn a_certificate_must_match_its_key() {
    let made = generate(&[CLUSTER]);
    let mixed = without(
        &without(&made, "CertificateAuthority", "evenkeel-kubernetes"),
        "CertificateAuthorityKey",
        "evenkeel-etcd",
    );
    let mixed = mixed.replace("evenkeel-kubernetes", "x").replace("evenkeel-etcd", "x");
    is_one(&load(&site(&[&mixed])).unwrap_err(), "CertificateAuthority/v1 `x` does not match its key on line");
    refused(&[&of_schema("deckhand/Passphrase/v1", "p", "site", "", "{a: 1}")], "must be a string");
}

#[test]
fn a_catalogues_faults_are_named() {
    for (data, words) in [
        ("{certificate: {}}", "did you mean `certificates`?"),
        ("{certificates: {a: {names: [a.test]}}}", "`authority` is missing"),
        ("{certificates: {a: {authority: b, names: ['https://a']}}}", "is no DNS name"),
        ("{certificates: {a: {authority: b, lifetime: 7}}}", "no lifetime"),
    ] {
        is_one(&site(&[&catalogue(data)]).generate(NOW).err().unwrap(), words);
    }
}

#[test]
fn an_encrypted_file_opens_only_whole_and_with_its_passphrase() {
    let sealed = encrypt(b"hunter2", &Secret::new("right")).unwrap();
    assert!(is_encrypted(sealed.as_bytes()) && !is_encrypted(b"a: 1"));
    let windows = format!("\u{feff}{}", sealed.replace('\n', "\r\n"));
    let wide: Vec<_> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [windows.into_bytes(), wide] {
        assert!(is_encrypted(&bytes));
        assert_eq!(decrypt(&bytes, &Secret::new("right")).unwrap(), b"hunter2");
    }
    assert_eq!(decrypt(sealed.as_bytes(), &Secret::new("wrong")), Err("the passphrase is wrong"));
    assert_eq!(decrypt(&sealed.as_bytes()[..100], &Secret::new("right")), Err("it is altered or cut short"));
}
