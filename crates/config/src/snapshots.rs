//! When backups are made, and where they go.

use std::{fmt, path::PathBuf, str::FromStr, time::Duration};

use bech32::{Bech32, Hrp, primitives::decode::CheckedHrpstring};
use schemars::{JsonSchema, Schema};
use serde::{Deserialize, Serialize};
use url::Url;

use crate::{Secret, Span, schema};

/// The keys of [`SnapshotsInS3`] that can be read from a file, which is named under `KEYFile`.
pub(crate) const S3_FILE_KEYS: [&str; 4] = ["ca", "accessKeyID", "secretAccessKey", "sessionToken"];

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Snapshots {
    /// Whether each controller makes backups on a schedule.
    pub enabled: bool,
    /// The time between two backups.
    pub every: Span,
    /// How many of its backups each controller keeps.
    pub keep: u32,
    /// The directory for backups. It must exist, and `reset` does not touch it. Default: `snapshots` in the state
    /// directory.
    #[serde(rename = "folder")]
    pub directory: Option<PathBuf>,
    /// The age public keys for which backups that leave the host are encrypted. Any one of the private keys decrypts
    /// them.
    pub encrypt_to: Vec<String>,
    /// Allows backups to leave the host unencrypted. They contain the cluster's keys.
    pub allow_unencrypted: bool,
    /// An S3 bucket that gets a copy of each backup.
    pub s3: Option<SnapshotsInS3>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
#[schemars(transform = add_file_keys)]
pub struct SnapshotsInS3 {
    /// The bucket and prefix, as in `s3://BUCKET/FOLDER`.
    pub url: String,
    /// The URL of the S3 service. Default: Amazon's.
    pub endpoint: Option<Url>,
    /// The bucket's region. Default: `us-east-1`.
    pub region: Option<String>,
    /// Put the bucket's name in the URL's path instead of the host name. This is the default with an `endpoint`.
    pub path_style: Option<bool>,
    /// The ID of the access key.
    #[serde(rename = "accessKeyID")]
    #[schemars(with = "Option<schema::Text>")]
    pub access_key_id: Option<Secret>,
    /// The secret of the access key.
    #[schemars(with = "Option<schema::Text>")]
    pub secret_access_key: Option<Secret>,
    /// The session token of a temporary access key.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<schema::Text>")]
    pub session_token: Option<Secret>,
    /// The PEM certificates of a private CA.
    pub ca: Option<String>,
    /// An HTTP proxy to reach the service through.
    pub proxy: Option<Url>,
    /// How many of its backups each controller keeps in the bucket. Default: as many as on its disk.
    pub keep: Option<u32>,
}

impl Default for Snapshots {
    fn default() -> Self {
        Self {
            enabled: true,
            every: Span(Duration::from_hours(6)),
            keep: 12,
            directory: None,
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

    /// The object of that name, with this URL taken as a directory.
    pub fn join(&self, name: &str) -> Self {
        let directory = self.key.trim_end_matches('/');
        let key = if directory.is_empty() { name.into() } else { format!("{directory}/{name}") };
        Self { bucket: self.bucket.clone(), key }
    }

    pub fn is_directory(&self) -> bool {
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
