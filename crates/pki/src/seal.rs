//! Encryption of what the cluster record holds.

use base64::{Engine, prelude::BASE64_STANDARD};
use ring::aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use serde::{Deserialize, Serialize};

use crate::{Error, Keyring, SymmetricKey, random};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sealed {
    /// The name of the key.
    pub key: String,
    /// In Base64: the nonce, then the AES-256-GCM ciphertext with its tag.
    pub data: String,
}

impl Keyring<SymmetricKey> {
    /// `place` is authenticated as associated data, so the result cannot be moved to another etcd key.
    pub fn seal(&self, place: &str, mut plain: Vec<u8>) -> Result<Sealed, Error> {
        let nonce = random::<NONCE_LEN>()?;
        (cipher(&self.active)?.seal_in_place_append_tag(
            Nonce::assume_unique_for_key(nonce),
            Aad::from(place),
            &mut plain,
        ))
        .map_err(|_| Error::Unsealable)?;
        Ok(Sealed { key: self.active.name.clone(), data: BASE64_STANDARD.encode([&nonce[..], &plain].concat()) })
    }

    pub fn open(&self, place: &str, sealed: &Sealed) -> Result<Vec<u8>, Error> {
        let key = self.all().find(|key| key.name == sealed.key).ok_or(Error::Unsealable)?;
        let mut bytes = BASE64_STANDARD.decode(&sealed.data).map_err(|_| Error::Unsealable)?;
        let (nonce, body) = bytes.split_first_chunk_mut::<NONCE_LEN>().ok_or(Error::Unsealable)?;
        let plain = cipher(key)?.open_in_place(Nonce::assume_unique_for_key(*nonce), Aad::from(place), body);
        plain.map(|plain| plain.to_vec()).map_err(|_| Error::Unsealable)
    }
}

fn cipher(key: &SymmetricKey) -> Result<LessSafeKey, Error> {
    let bytes = BASE64_STANDARD.decode(key.key.expose()).ok();
    let key = bytes.and_then(|bytes| UnboundKey::new(&AES_256_GCM, &bytes).ok());
    key.map(LessSafeKey::new).ok_or_else(|| Error::Missing("a usable record key".into()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Secrets;

    #[test]
    fn a_seal_opens_only_whole_in_its_place_and_with_its_key() {
        let Secrets { record, at_rest: other, .. } = Secrets::generate(0).unwrap();
        let sealed = record.seal("/a", b"password".to_vec()).unwrap();
        assert_eq!(record.open("/a", &sealed).unwrap(), b"password");
        assert!(record.open("/b", &sealed).is_err());
        assert!(other.open("/a", &sealed).is_err());
        assert!(record.open("/a", &Sealed { data: sealed.data[..8].into(), ..sealed.clone() }).is_err());
        let rotated = Keyring { active: other.active, accepted: vec![record.active] };
        assert_eq!(rotated.open("/a", &sealed).unwrap(), b"password");
    }
}
