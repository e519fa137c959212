//! The `etcd.snapshots` section.

use crate::{config, mistakes, refused};

const PUBLIC: &str = "age1ql3z7hjy54pw3hyww5ayyfg7zqgvc7w3j2elw8zmrj2kg5sfn9aqmcac8p";
const LOGIN: &str = "accessKeyID: 1234567, secretAccessKeyFile: password";

fn section(fields: &str) -> String {
    format!("etcd: {{snapshots: {{{fields}}}}}")
}

fn in_s3(fields: &str) -> String {
    section(&format!("encryptTo: [{PUBLIC}], s3: {{{fields}}}"))
}

#[test]
fn credentials_come_from_files_and_are_never_shown() {
    let loaded = config(in_s3(&format!("url: 's3://b/f', {LOGIN}, caFile: ca.pem")));
    let s3 = loaded.cluster.etcd.snapshots.s3.clone().unwrap();
    assert_eq!((s3.secret_access_key.unwrap().expose(), s3.ca.as_deref()), ("hunter 2", Some(crate::PEM)));
    let shown = loaded.show().unwrap();
    assert!(![&shown, &format!("{loaded:?}")].iter().any(|text| text.contains("hunter") || text.contains("1234567")));
    assert_eq!(config(shown).with_secrets_of(&loaded).unwrap(), loaded);
}

#[test]
fn a_session_token_is_a_secret_and_is_stored_only_if_it_is_given() {
    let loaded = config(in_s3("url: 's3://b', accessKeyID: id, secretAccessKey: key, sessionTokenFile: password"));
    let shown = loaded.show().unwrap();
    assert!(loaded.secrets().contains(&"hunter 2".into()) && !shown.contains("hunter"), "{shown}");
    assert_eq!(config(shown).with_secrets_of(&loaded).unwrap(), loaded);
    let without = config(in_s3(&format!("url: 's3://b', {LOGIN}")));
    assert!(!serde_json::to_string(&without).unwrap().contains("sessionToken"));
}

#[test]
fn a_private_key_is_refused_without_being_repeated() {
    let found = mistakes(section("encryptTo: [AGE-SECRET-KEY-1HUNTER2]")).concat();
    assert!(found.contains("private key") && !found.contains("HUNTER"), "{found}");
}

#[test]
fn mistakes_are_named() {
    config(section(&format!("allowUnencrypted: true, s3: {{url: 's3://b', {LOGIN}}}")));
    let cases = [
        (section(&format!("s3: {{url: 's3://b', {LOGIN}}}")), "would leave unencrypted"),
        (section(&format!("encryptTo: [{}]", PUBLIC.replace("8p", "8q"))), "not an age public key"),
        (section("every: 0s"), "cannot be made every"),
        (section("keep: 0"), "always kept"),
        (section("folder: backups"), "not an absolute path"),
        (section("folder: /var/lib/evenkeel/mine"), "a reset or a reboot empties"),
        (in_s3(LOGIN), "s3://BUCKET"),
        (in_s3(&format!("url: 's3://host:9000/b', {LOGIN}")), "the bucket's name alone"),
        (in_s3(&format!("url: 's3://b', endpoint: 'host:9000', {LOGIN}")), "start it with https://"),
        (in_s3(&format!("url: 's3://b', caFile: key.pem, {LOGIN}")), "not PEM certificates"),
        (in_s3(&format!("url: 's3://b', sessionToken: '', {LOGIN}")), "`sessionToken` is empty"),
        (in_s3("url: 's3://b', accessKeyID: id"), "`secretAccessKey` is missing"),
        (in_s3("url: 's3://b', accessKeyID: id, secretAccessKeyFile: absent"), "cannot use `absent`"),
    ];
    refused(&cases.each_ref().map(|(text, words)| (text.as_str(), *words)));
}
