//! A file of secrets under a passphrase, in the age format, so that the `age` binary opens it too.

use std::{borrow::Cow, io::Read};

use age::{DecryptError, Decryptor, armor::ArmoredReader, scrypt};
use evenkeel_config::{Secret, yaml};

/// scrypt's cost, as a power of two. This takes 256 MiB, and the most takes 4 GiB.
const WORK: u8 = 18;
const MOST_WORK: u8 = 22;

/// An editor may have saved the text form with a byte order mark, or as UTF-16. The binary form is no text.
fn as_written(bytes: &[u8]) -> Cow<'_, [u8]> {
    match yaml::decode(bytes) {
        Ok(Cow::Borrowed(text)) => text.as_bytes().into(),
        Ok(Cow::Owned(text)) => text.into_bytes().into(),
        Err(_) => bytes.into(),
    }
}

pub fn is_encrypted(bytes: &[u8]) -> bool {
    let bytes = as_written(bytes);
    let starts: [&[u8]; 2] = [b"age-encryption.org/v1\n", b"-----BEGIN AGE ENCRYPTED FILE-----"];
    starts.iter().any(|start| bytes.trim_ascii_start().starts_with(start))
}

/// As text, which survives version control.
pub fn encrypt(plain: &[u8], passphrase: &Secret) -> Result<String, String> {
    let mut recipient = scrypt::Recipient::new(passphrase.expose().into());
    recipient.set_work_factor(WORK);
    age::encrypt_and_armor(&recipient, plain).map_err(|error| error.to_string())
}

pub fn decrypt(bytes: &[u8], passphrase: &Secret) -> Result<Vec<u8>, &'static str> {
    const DAMAGED: &str = "it is altered or cut short";
    let bytes = as_written(bytes);
    let mut identity = scrypt::Identity::new(passphrase.expose().into());
    identity.set_max_work_factor(MOST_WORK);
    let file = Decryptor::new_buffered(ArmoredReader::new(bytes.trim_ascii_start())).map_err(|_| DAMAGED)?;
    let mut reader = file.decrypt([&identity as _].into_iter()).map_err(|error| match error {
        DecryptError::DecryptionFailed | DecryptError::KeyDecryptionFailed => "the passphrase is wrong",
        DecryptError::NoMatchingKeys => "it is encrypted for a key, and not with a passphrase",
        DecryptError::ExcessiveWork { .. } => "its passphrase would take too long to check",
        _ => DAMAGED,
    })?;
    let mut plain = Vec::new();
    reader.read_to_end(&mut plain).map(|_| plain).map_err(|_| DAMAGED)
}
