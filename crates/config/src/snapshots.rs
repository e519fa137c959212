//! When backups are made, and where they go.

use std::{
    fmt,
    path::{Component, PathBuf},
    str::FromStr,
    time::Duration,
};

use bech32::{Bech32, Hrp, primitives::decode::CheckedHrpstring};
use schemars::{JsonSchema, Schema};
use serde::{Deserialize, Serialize};
use url::Url;

use crate::{Config, Secret, Span, report::Report, schema};

/// The keys of [`SnapshotsInS3`] that can be read from a file, which is named under `KEYFile`.
pub(crate) const S3_FILE_KEYS: [&str; 3] = ["ca", "accessKeyID", "secretAccessKey"];
const AT: &str = "etcd.snapshots";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Snapshots {
    /// Whether each controller makes backups on a schedule.
    pub enabled: bool,
    pub every: Span,
    /// How many of its backups each controller keeps.
    pub keep: u32,
    /// Where they are kept, in place of `snapshots` in the state folder. It must exist, and `reset` leaves it alone.
    pub folder: Option<PathBuf>,
    /// age public keys. Any one of their private keys opens a backup that has left the host.
    pub encrypt_to: Vec<String>,
    /// Lets backups, and so the cluster's keys, leave the host unencrypted.
    pub allow_unencrypted: bool,
    /// A bucket that gets a copy of each.
    pub s3: Option<SnapshotsInS3>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
#[schemars(transform = add_file_keys)]
pub struct SnapshotsInS3 {
    /// As in `s3://BUCKET/FOLDER`.
    pub url: String,
    /// The service's address, if it is not Amazon's.
    pub endpoint: Option<Url>,
    /// `us-east-1`, unless it is given.
    pub region: Option<String>,
    /// Whether the bucket is named in the path and not in the host name. With an `endpoint` that is the default.
    pub path_style: Option<bool>,
    #[serde(rename = "accessKeyID")]
    #[schemars(with = "Option<schema::Text>")]
    pub access_key_id: Option<Secret>,
    #[schemars(with = "Option<schema::Text>")]
    pub secret_access_key: Option<Secret>,
    /// The PEM certificates of a private CA.
    pub ca: Option<String>,
    /// An HTTP proxy to reach the service through.
    pub proxy: Option<Url>,
    /// How many of its backups each controller keeps here, if not as many as on its disk.
    pub keep: Option<u32>,
}

impl Default for Snapshots {
    fn default() -> Self {
        Self {
            enabled: true,
            every: Span(Duration::from_hours(6)),
            keep: 12,
            folder: None,
            encrypt_to: Vec::new(),
            allow_unencrypted: false,
            s3: None,
        }
    }
}

fn add_file_keys(s3: &mut Schema) {
    schema::add_keys_for_files(s3, &S3_FILE_KEYS);
}

/// An age public key of the X25519 kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Recipient(pub [u8; 32]);

impl Recipient {
    const PREFIX: Hrp = Hrp::parse_unchecked("age");
}

impl fmt::Display for Recipient {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        bech32::encode_to_fmt::<Bech32, _>(out, Self::PREFIX, &self.0).map_err(|_| fmt::Error)
    }
}

impl FromStr for Recipient {
    type Err = &'static str;
    /// The text is not repeated, because it may be the private key.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parsed = CheckedHrpstring::new::<Bech32>(text).ok().filter(|parsed| parsed.hrp() == Self::PREFIX);
        let key = parsed.and_then(|parsed| parsed.byte_iter().collect::<Vec<_>>().try_into().ok());
        key.map(Self).ok_or(if text.contains("AGE-SECRET-KEY-") {
            "this is a private key, which belongs off the cluster"
        } else {
            "this is not an age public key of 62 characters that begins with `age1`"
        })
    }
}

/// `s3://BUCKET/KEY`. The key is taken as it is written, and may be empty.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct S3Url {
    pub bucket: String,
    pub key: String,
}

impl S3Url {
    pub const SCHEME: &str = "s3://";

    /// The object of that name, with this URL taken as a folder.
    pub fn join(&self, name: &str) -> Self {
        let folder = self.key.trim_end_matches('/');
        let key = if folder.is_empty() { name.into() } else { format!("{folder}/{name}") };
        Self { bucket: self.bucket.clone(), key }
    }

    pub fn is_folder(&self) -> bool {
        self.key.is_empty() || self.key.ends_with('/')
    }
}

impl FromStr for S3Url {
    type Err = &'static str;
    /// The text is not repeated, because someone may have put credentials in it.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let rest = text.strip_prefix(Self::SCHEME).ok_or("an S3 URL has the form s3://BUCKET/KEY")?;
        let (bucket, key) = rest.split_once('/').unwrap_or((rest, ""));
        if !bucket.starts_with(|first: char| first.is_ascii_alphanumeric())
            || !bucket.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte))
        {
            return Err("an S3 URL begins with the bucket's name alone, with no credentials, host or port");
        }
        // HTTP would resolve such a part, and so name another object.
        if key.split('/').any(|part| part == "." || part == "..") || key.contains(char::is_control) {
            return Err("an S3 URL can hold no control character, and no `.` or `..` between slashes");
        }
        Ok(Self { bucket: bucket.into(), key: key.into() })
    }
}

impl fmt::Display for S3Url {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}/{}", Self::SCHEME, self.bucket, self.key)
    }
}

pub(crate) fn check(config: &Config, report: &mut Report) {
    let snapshots = &config.cluster.etcd.snapshots;
    let (every, every_at) = (snapshots.every.0, format!("{AT}.every"));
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
    check_folder(config, report);
    let Some(s3) = &snapshots.s3 else { return };
    if snapshots.encrypt_to.is_empty() && !snapshots.allow_unencrypted {
        let hint = format!("put the public key from `age-keygen` in {AT}.encryptTo, or set {AT}.allowUnencrypted");
        report.refuse(&format!("{AT}.s3"), "backups hold the cluster's keys, and would leave unencrypted", hint);
    }
    check_s3(s3, report);
}

fn check_folder(config: &Config, report: &mut Report) {
    let Some(folder) = &config.cluster.etcd.snapshots.folder else { return };
    let (at, shown) = (format!("{AT}.folder"), folder.display());
    let moved = config.nodes.iter().flat_map(|node| [&node.paths.state, &node.paths.etcd]).flatten().cloned();
    let mut emptied = ["/var/lib/evenkeel", "/var/lib/kubelet", "/run"].map(PathBuf::from).into_iter().chain(moved);
    if !folder.is_absolute() || folder.components().any(|part| part == Component::ParentDir) {
        report.refuse(&at, format!("`{shown}` is not an absolute path"), "start it with `/`, and use no `..`");
    } else if let Some(outer) = emptied.find(|outer| folder.starts_with(outer)) {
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
    for (key, secret) in [("accessKeyID", &s3.access_key_id), ("secretAccessKey", &s3.secret_access_key)] {
        let is_usable = |secret: &Secret| !secret.expose().is_empty() && !secret.expose().contains(char::is_control);
        if !secret.as_ref().is_some_and(is_usable) && !report.has_refused(&at(&format!("{key}File"))) {
            let hint = format!("give it, or name its file in `{key}File`");
            report.refuse(&at(key), format!("`{key}` is missing, or holds a line break"), hint);
        }
    }
    if s3.ca.as_ref().is_some_and(|ca| !ca.contains("-----BEGIN CERTIFICATE-----") || ca.contains("PRIVATE KEY")) {
        let hint = "paste the certificates after `ca: |`, or name their file in `caFile`";
        report.refuse(&at("ca"), "this is not PEM certificates alone", hint);
    }
}
