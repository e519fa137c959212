//! The schedule of backups, their directory and their bucket.

use std::{
    path::{Component, PathBuf},
    time::Duration,
};

use crate::{Config, Recipient, S3Url, Secret, SnapshotsInS3, report::Report};

const AT: &str = "etcd.snapshots";

pub fn check(config: &Config, report: &mut Report) {
    let snapshots = &config.cluster.etcd.snapshots;
    let every = snapshots.every.0;
    let every_at = format!("{AT}.every");
    if !(Duration::from_secs(1)..=Duration::from_hours(8760)).contains(&every) || every.subsec_nanos() != 0 {
        let message = format!("backups cannot be made every {}", humantime::format_duration(every));
        report.refuse(&every_at, message, "give whole seconds, from 1s to 365d; `enabled: false` turns them off");
    } else if every < Duration::from_mins(5) {
        let message = format!("a backup every {} keeps etcd busy", snapshots.every);
        report.warn(&every_at, message, "each one reads the whole database");
    }
    for (key, keep) in [("keep", Some(snapshots.keep)), ("s3.keep", snapshots.s3.as_ref().and_then(|s3| s3.keep))] {
        if keep == Some(0) {
            report.refuse(&format!("{AT}.{key}"), "the newest backup is always kept", "give 1 or more");
        }
    }
    for (index, key) in snapshots.encrypt_to.iter().enumerate() {
        if let Err(why) = key.parse::<Recipient>() {
            report.refuse(&format!("{AT}.encryptTo.{index}"), why, "`age-keygen -y FILE` prints a key's public half");
        }
    }
    check_directory(config, report);
    let Some(s3) = &snapshots.s3 else { return };
    if snapshots.encrypt_to.is_empty() && !snapshots.allow_unencrypted {
        let hint = format!("put the public key from `age-keygen` in {AT}.encryptTo, or set {AT}.allowUnencrypted");
        report.refuse(&format!("{AT}.s3"), "backups hold the cluster's keys, and would leave unencrypted", hint);
    }
    check_s3(s3, report);
}

fn check_directory(config: &Config, report: &mut Report) {
    let Some(directory) = &config.cluster.etcd.snapshots.directory else { return };
    let at = format!("{AT}.folder");
    let shown = directory.display();
    let moved = config.nodes.iter().flat_map(|node| [&node.paths.state, &node.paths.etcd]).flatten().cloned();
    let mut emptied = ["/var/lib/evenkeel", "/var/lib/kubelet", "/run"].map(PathBuf::from).into_iter().chain(moved);
    if !directory.is_absolute() || directory.components().any(|part| part == Component::ParentDir) {
        report.refuse(&at, format!("`{shown}` is not an absolute path"), "start it with `/`, and use no `..`");
    } else if let Some(outer) = emptied.find(|outer| directory.starts_with(outer)) {
        let message = format!("{shown} is in {}, which a reset or a reboot empties", outer.display());
        report.refuse(&at, message, "choose another, such as /var/backups/evenkeel");
    }
}

fn check_s3(s3: &SnapshotsInS3, report: &mut Report) {
    let at = |key: &str| format!("{AT}.s3.{key}");
    if let Err(why) = s3.url.parse::<S3Url>() {
        report.refuse(&at("url"), why, "write s3://BUCKET/FOLDER, and the service's address in `endpoint`");
    }
    for (key, url) in [("endpoint", &s3.endpoint), ("proxy", &s3.proxy)] {
        if url.as_ref().is_some_and(|url| !matches!(url.scheme(), "http" | "https")) {
            report.refuse(&at(key), "this kind of URL cannot be used", "start it with https:// or http://");
        }
    }
    if s3.endpoint.as_ref().is_some_and(|url| url.authority().contains('@') || url.query().is_some()) {
        let hint = "credentials go in `accessKeyID` and `secretAccessKey`";
        report.refuse(&at("endpoint"), "an endpoint has no user, password or query", hint);
    }
    let is_usable = |secret: &Secret| !secret.expose().is_empty() && !secret.expose().contains(char::is_control);
    for (key, secret) in [("accessKeyID", &s3.access_key_id), ("secretAccessKey", &s3.secret_access_key)] {
        if !secret.as_ref().is_some_and(is_usable) && !report.has_refused(&at(&format!("{key}File"))) {
            let hint = format!("give it, or name its file in `{key}File`");
            report.refuse(&at(key), format!("`{key}` is missing, or holds a line break"), hint);
        }
    }
    if s3.session_token.as_ref().is_some_and(|token| !is_usable(token)) {
        let hint = "give it on one line, or leave it out for an access key that is not temporary";
        report.refuse(&at("sessionToken"), "`sessionToken` is empty, or holds a line break", hint);
    }
    if s3.ca.as_ref().is_some_and(|ca| !ca.contains("-----BEGIN CERTIFICATE-----") || ca.contains("PRIVATE KEY")) {
        let hint = "paste the certificates after `ca: |`, or name their file in `caFile`";
        report.refuse(&at("ca"), "this is not PEM certificates alone", hint);
    }
}
