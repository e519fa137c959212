//! Keys that the operator supplies, as `evenkeel certs generate` makes them.

use base64::{Engine, prelude::BASE64_STANDARD};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{PLACEHOLDER, Secret, report::Report, schema};

pub(crate) const KEYS_FILE_KEYS: [&str; 3] = ["serviceAccount", "encryption", "hosts"];
const SHORTEST_HOSTS_KEY: usize = 32;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
#[schemars(transform = with_keys_for_files)]
pub struct OwnKeys {
    /// The key that signs service account tokens, as PKCS #8 in PEM.
    #[schemars(with = "Option<String>")]
    pub service_account: Option<Secret>,
    /// The key that encrypts Secrets at rest until the first rotation: 32 bytes in Base64.
    #[schemars(with = "Option<String>")]
    pub encryption: Option<Secret>,
    /// The secret from which `site build` derives each host's key. If it changes, files built earlier can no longer
    /// join.
    #[schemars(with = "Option<String>")]
    pub hosts: Option<Secret>,
}

fn with_keys_for_files(keys: &mut schemars::Schema) {
    schema::add_keys_for_files(keys, &KEYS_FILE_KEYS);
}

impl OwnKeys {
    pub(crate) fn check(&self, report: &mut Report) {
        let is_invalid = |key: &Option<Secret>, fits: fn(&str) -> bool| {
            key.as_ref().map(Secret::expose).is_some_and(|key| key != PLACEHOLDER && !fits(key.trim()))
        };
        let hint = "`head -c 32 /dev/urandom | base64` makes one, and so does `evenkeel certs generate`";
        if is_invalid(&self.encryption, |key| BASE64_STANDARD.decode(key).is_ok_and(|bytes| bytes.len() == 32)) {
            report.refuse("keys.encryption", "this is not 32 bytes in Base64", hint);
        }
        if is_invalid(&self.hosts, |key| key.len() >= SHORTEST_HOSTS_KEY) {
            report.refuse("keys.hosts", format!("it has fewer than {SHORTEST_HOSTS_KEY} characters"), hint);
        }
    }
}
