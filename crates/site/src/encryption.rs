//! A file of secrets, encrypted with a passphrase. It is in the age format, so the `age` tool opens it too.

use std::io::Read;

use age::{DecryptError, Decryptor, armor::ArmoredReader, scrypt};
use evenkeel_config::{Secret, text};

/// scrypt's cost, as a power of two. `WORK` takes 256 MiB of memory, and `MAX_WORK` 4 GiB.
const WORK: u8 = 18;
const MAX_WORK: u8 = 22;

const BINARY_HEADER: &[u8] = b"age-encryption.org/v1\n";
/// The armored form is text, which an editor may have saved in another encoding.
const ARMOR_HEADER: &str = "-----BEGIN AGE ENCRYPTED FILE-----";

pub fn is_encrypted(bytes: &[u8]) -> bool {
    bytes.starts_with(BINARY_HEADER)
        || text::decode(bytes).is_ok_and(|text| text.trim_start().starts_with(ARMOR_HEADER))
}

/// Returns the armored form, which survives version control.
pub fn encrypt(plain: &[u8], passphrase: &Secret) -> Result<String, String> {
    let mut recipient = scrypt::Recipient::new(passphrase.expose().into());
    recipient.set_work_factor(WORK);
    age::encrypt_and_armor(&recipient, plain).map_err(|error| error.to_string())
}

pub fn decrypt(bytes: &[u8], passphrase: &Secret) -> Result<Vec<u8>, &'static str> {
    const DAMAGED: &str = "it is altered or cut short";
    let armored;
    let bytes = if bytes.starts_with(BINARY_HEADER) {
        bytes
    } else {
        armored = text::decode(bytes).map_err(|_| DAMAGED)?;
        armored.trim_start().as_bytes()
    };
    let mut identity = scrypt::Identity::new(passphrase.expose().into());
    identity.set_max_work_factor(MAX_WORK);
    let file = Decryptor::new_buffered(ArmoredReader::new(bytes)).map_err(|_| DAMAGED)?;
    let mut reader = file.decrypt([&identity as _].into_iter()).map_err(|error| match error {
        DecryptError::DecryptionFailed | DecryptError::KeyDecryptionFailed => "the passphrase is wrong",
        DecryptError::NoMatchingKeys => "it is encrypted for a key, and not with a passphrase",
        DecryptError::ExcessiveWork { .. } => "its passphrase would take too long to check",
        _ => DAMAGED,
    })?;
    let mut plain = Vec::new();
    reader.read_to_end(&mut plain).map(|_| plain).map_err(|_| DAMAGED)
}
