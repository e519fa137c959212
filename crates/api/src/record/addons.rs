//! Each add-on's entry, and its last good manifests. Both are sealed: a reason or a manifest can hold a secret.

use evenkeel_pki::{Sealed, Secrets};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::{Entries, Error, Write, decode, encode, parse};

pub const ENTRIES: &str = "/evenkeel/addons/entries/";

pub fn entry_key(name: &str) -> String {
    format!("{ENTRIES}{name}")
}

/// The manifests are stored apart from the entry, which is read often.
pub fn manifests_key(name: &str) -> String {
    format!("/evenkeel/addons/manifests/{name}")
}

/// Held by the controller that is taking a step.
pub fn lease_key(name: &str) -> String {
    format!("/evenkeel/addons/leases/{name}")
}

#[derive(Serialize, Deserialize)]
struct Stored {
    sealed: Sealed,
}

pub fn read<T: DeserializeOwned>(found: &Entries, key: &str, secrets: &Secrets) -> Result<Option<T>, Error> {
    if !found.contains_key(key) {
        return Ok(None);
    }
    let stored: Stored = decode(found, key)?;
    parse(key, &secrets.record.open(key, &stored.sealed)?).map(Some)
}

/// With no value, the key is deleted.
pub fn write(found: &Entries, key: &str, value: Option<impl Serialize>, secrets: &Secrets) -> Result<Write, Error> {
    let seal = |value| encode(Stored { sealed: secrets.record.seal(key, serde_json::to_vec(&value)?)? });
    Ok(super::write(found, key.into(), value.map(seal).transpose()?))
}
