//! A backup's outer layer: the age format, for X25519 keys.

#![expect(deprecated, reason = "these are the keys that `age-keygen` makes, and that its older releases can open")]

use std::io::{self, BufRead, Read, Write};

use age::{
    DecryptError, Decryptor, Encryptor,
    x25519::{self, Identity},
};
use evenkeel_config::Recipient;

pub const MAGIC: &[u8] = b"age-encryption.org/v1\n";

/// What a backup is opened with.
#[derive(Default)]
pub struct Keys(Vec<Identity>);

impl Keys {
    /// The private keys in a file from `age-keygen`.
    pub fn in_file(text: &str) -> Self {
        Self(text.split(['\n', '\r']).filter_map(|line| line.trim().parse().ok()).collect())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

/// Writes to `out` what `fill` writes: encrypted, unless there are no recipients.
///
/// The host has no recipient's private key, so a temporary recipient is added. Its key is returned, to verify the file
/// once.
pub fn encrypt(
    out: &mut dyn Write,
    recipients: &[Recipient],
    fill: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> io::Result<Keys> {
    if recipients.is_empty() {
        return fill(out).map(|()| Keys::default());
    }
    let own = Identity::generate();
    let all: Vec<_> = recipients.iter().map(usable).chain([Ok(own.to_public())]).collect::<io::Result<_>>()?;
    let encryptor = Encryptor::with_recipients(all.iter().map(|one| one as _)).map_err(io::Error::other)?;
    let mut writer = encryptor.wrap_output(out)?;
    fill(&mut writer)?;
    writer.finish()?;
    Ok(Keys(vec![own]))
}

/// The library panics on a point of low order, which gives zero with any secret.
fn usable(recipient: &Recipient) -> io::Result<x25519::Recipient> {
    if x25519_dalek::x25519([1; 32], recipient.0) == [0; 32] {
        return Err(io::Error::other("an age public key is one that anyone could open"));
    }
    recipient.to_string().parse().map_err(io::Error::other)
}

/// `None` if no key is one of the file's.
pub fn decrypt<R: BufRead>(input: R, keys: &Keys) -> io::Result<Option<impl Read + use<R>>> {
    match Decryptor::new_buffered(input).and_then(|file| file.decrypt(keys.0.iter().map(|key| key as _))) {
        Ok(plain) => Ok(Some(Explained(plain))),
        Err(DecryptError::NoMatchingKeys) => Ok(None),
        Err(DecryptError::Io(error)) => Err(error),
        Err(_) => Err(io::Error::other("the header of its encryption is altered")),
    }
}

/// The library says only "decryption error".
struct Explained<R>(R);

impl<R: Read> Read for Explained<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).map_err(|error| match error.kind() {
            io::ErrorKind::InvalidData => io::Error::other("it is altered or cut short"),
            _ => error,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_public_key_that_hides_nothing_is_refused() {
        let one = std::array::from_fn(|place| u8::from(place == 0));
        for key in [[0; 32], one] {
            assert!(encrypt(&mut Vec::new(), &[Recipient(key)], |_| Ok(())).is_err());
        }
    }
}
