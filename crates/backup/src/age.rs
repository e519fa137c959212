//! The age file format, version 1, for X25519 keys: <https://c2sp.org/age>.
//!
//! Only the framing is here, and the tests check it against the `age` program in both directions. The crate of that
//! name would bring a hundred more crates, and a second implementation of each cipher.

use std::io::{self, BufRead, ErrorKind, Read, Write};

use base64::{Engine, prelude::BASE64_STANDARD_NO_PAD as BASE64};
use evenkeel_config::{Recipient, age_key};
use ring::{
    aead::{Aad, CHACHA20_POLY1305, LessSafeKey, Nonce, UnboundKey},
    hkdf::{self, HKDF_SHA256, KeyType, Okm},
    hmac::{self, HMAC_SHA256},
    rand::{SecureRandom, SystemRandom},
};
use x25519_dalek::{X25519_BASEPOINT_BYTES, x25519};

pub const MAGIC: &[u8] = b"age-encryption.org/v1\n";
const CHUNK: usize = 64 << 10;
const TAG: usize = 16;
const LONGEST_HEADER: u64 = 1 << 20;

type FileKey = [u8; 16];

/// What a backup is opened with.
pub enum Key {
    None,
    Identities(Vec<[u8; 32]>),
    /// Known only to the writer, and only until it has read the file back.
    OfFile(FileKey),
}

impl Key {
    /// The private keys in a file from `age-keygen`.
    pub fn identities(text: &str) -> Option<Self> {
        let keys: Vec<_> =
            text.split(['\n', '\r']).filter_map(|line| age_key(line.trim(), "AGE-SECRET-KEY-")).collect();
        (!keys.is_empty()).then_some(Self::Identities(keys))
    }
}

/// Writes to `out` what `fill` writes: encrypted, unless there are no recipients.
pub fn encrypt(
    out: &mut dyn Write,
    recipients: &[Recipient],
    fill: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> io::Result<Key> {
    if recipients.is_empty() {
        return fill(out).map(|()| Key::None);
    }
    let (file_key, salt): (FileKey, [u8; 16]) = (random()?, random()?);
    let mut header = MAGIC.to_vec();
    for Recipient(recipient) in recipients {
        let secret = random()?;
        let (share, mut wrapped) = (x25519(secret, X25519_BASEPOINT_BYTES), file_key.to_vec());
        wrapping(x25519(secret, *recipient), share, *recipient)?.seal(&mut wrapped, false)?;
        write!(header, "-> X25519 {}\n{}\n", BASE64.encode(share), BASE64.encode(wrapped))?;
    }
    header.extend(b"---");
    let mac = hmac::sign(&header_key(&file_key)?, &header);
    writeln!(header, " {}", BASE64.encode(mac))?;
    out.write_all(&[&header[..], &salt].concat())?;
    let mut writer = Encrypting { out, cipher: Cipher::new(&file_key, &salt, b"payload")?, chunk: Vec::new() };
    fill(&mut writer)?;
    writer.emit(true)?;
    Ok(Key::OfFile(file_key))
}

/// `None` if the key is not one of the file's.
pub fn decrypt<R: BufRead>(mut input: R, key: &Key) -> io::Result<Option<Decrypting<R>>> {
    let mut header = String::new();
    let mut limited = input.by_ref().take(LONGEST_HEADER);
    let mac = loop {
        let start = header.len();
        if limited.read_line(&mut header).map_err(|_| bad_header())? == 0 || !header.ends_with('\n') {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        if let Some(mac) = header[start..header.len() - 1].strip_prefix("--- ") {
            let mac = BASE64.decode(mac).map_err(|_| bad_header())?;
            header.truncate(start + "---".len());
            break mac;
        }
    };
    let file_key = match key {
        Key::None => None,
        Key::OfFile(file_key) => Some(*file_key),
        Key::Identities(identities) => identities.iter().find_map(|identity| unwrap_file_key(&header, *identity)),
    };
    let Some(file_key) = file_key else { return Ok(None) };
    hmac::verify(&header_key(&file_key)?, header.as_bytes(), &mac).map_err(|_| bad_header())?;
    let mut salt = [0; 16];
    input.read_exact(&mut salt)?;
    let cipher = Cipher::new(&file_key, &salt, b"payload")?;
    Ok(Some(Decrypting { input, cipher, chunk: io::Cursor::default(), has_ended: false }))
}

/// Entries for other kinds of key are passed over. The header's MAC vouches for them afterwards.
fn unwrap_file_key(header: &str, identity: [u8; 32]) -> Option<FileKey> {
    let recipient = x25519(identity, X25519_BASEPOINT_BYTES);
    header.lines().zip(header.lines().skip(1)).find_map(|(line, body)| {
        let share = BASE64.decode(line.strip_prefix("-> X25519 ")?).ok()?.try_into().ok()?;
        let mut wrapped = BASE64.decode(body).ok().filter(|bytes| bytes.len() == size_of::<FileKey>() + TAG)?;
        wrapping(x25519(identity, share), share, recipient).ok()?.open(&mut wrapped, false).ok()?;
        wrapped.try_into().ok()
    })
}

fn wrapping(shared: [u8; 32], share: [u8; 32], recipient: [u8; 32]) -> io::Result<Cipher> {
    if shared == [0; 32] {
        return Err(io::Error::other("an age public key is one that anyone could open"));
    }
    Cipher::new(&shared, &[share, recipient].concat(), b"age-encryption.org/v1/X25519")
}

fn header_key(file_key: &FileKey) -> io::Result<hmac::Key> {
    derive(file_key, &[], b"header", HMAC_SHA256)
}

fn derive<T: KeyType, K: for<'a> From<Okm<'a, T>>>(secret: &[u8], salt: &[u8], label: &[u8], kind: T) -> io::Result<K> {
    let (extracted, label) = (hkdf::Salt::new(HKDF_SHA256, salt).extract(secret), [label]);
    extracted.expand(&label, kind).map(K::from).map_err(|_| io::Error::other("a key cannot be derived"))
}

fn random<const SIZE: usize>() -> io::Result<[u8; SIZE]> {
    let mut bytes = [0; SIZE];
    SystemRandom::new().fill(&mut bytes).map_err(|_| io::Error::other("the system gives no random bytes"))?;
    Ok(bytes)
}

fn bad_header() -> io::Error {
    io::Error::other("the header of its encryption is altered")
}

/// Each nonce is the chunk's number and whether it is the last, so chunks cannot be moved or dropped.
struct Cipher {
    key: LessSafeKey,
    chunks: u64,
}

impl Cipher {
    fn new(secret: &[u8], salt: &[u8], label: &[u8]) -> io::Result<Self> {
        let key: UnboundKey = derive(secret, salt, label, &CHACHA20_POLY1305)?;
        Ok(Self { key: LessSafeKey::new(key), chunks: 0 })
    }

    fn next_nonce(&mut self, is_last: bool) -> Nonce {
        let mut nonce = [0; 12];
        nonce[3..11].copy_from_slice(&self.chunks.to_be_bytes());
        nonce[11] = is_last.into();
        self.chunks += 1;
        Nonce::assume_unique_for_key(nonce)
    }

    fn seal(&mut self, chunk: &mut Vec<u8>, is_last: bool) -> io::Result<()> {
        let nonce = self.next_nonce(is_last);
        self.key.seal_in_place_append_tag(nonce, Aad::empty(), chunk).map_err(|_| io::Error::other("cannot encrypt"))
    }

    fn open(&mut self, chunk: &mut Vec<u8>, is_last: bool) -> io::Result<()> {
        let nonce = self.next_nonce(is_last);
        let opened = self.key.open_in_place(nonce, Aad::empty(), chunk);
        let size = opened.map_err(|_| io::Error::other("it is altered or cut short"))?.len();
        chunk.truncate(size);
        Ok(())
    }
}

struct Encrypting<'a> {
    out: &'a mut dyn Write,
    cipher: Cipher,
    chunk: Vec<u8>,
}

impl Encrypting<'_> {
    fn emit(&mut self, is_last: bool) -> io::Result<()> {
        let mut chunk = std::mem::replace(&mut self.chunk, Vec::with_capacity(CHUNK + TAG));
        self.cipher.seal(&mut chunk, is_last)?;
        self.out.write_all(&chunk)
    }
}

impl Write for Encrypting<'_> {
    /// A full chunk is held back until more comes, because it may be the last.
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.chunk.len() == CHUNK && !bytes.is_empty() {
            self.emit(false)?;
        }
        let taken = bytes.len().min(CHUNK - self.chunk.len());
        self.chunk.extend_from_slice(&bytes[..taken]);
        Ok(taken)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }
}

pub struct Decrypting<R> {
    input: R,
    cipher: Cipher,
    chunk: io::Cursor<Vec<u8>>,
    has_ended: bool,
}

impl<R: BufRead> Read for Decrypting<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.chunk.fill_buf()?.is_empty() && !self.has_ended {
            let mut chunk = Vec::with_capacity(CHUNK + TAG);
            self.input.by_ref().take((CHUNK + TAG) as u64).read_to_end(&mut chunk)?;
            let is_last = self.input.fill_buf()?.is_empty();
            self.cipher.open(&mut chunk, is_last)?;
            (self.chunk, self.has_ended) = (io::Cursor::new(chunk), is_last);
        }
        self.chunk.read(buffer)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_length_around_a_chunks_end_comes_back_and_no_whole_chunk_can_be_dropped() {
        let identity = [7; 32];
        let (to, key) = ([Recipient(x25519(identity, X25519_BASEPOINT_BYTES))], Key::Identities(vec![identity]));
        let opened = |sealed: &[u8]| io::read_to_string(decrypt(sealed, &key)?.unwrap());
        for size in [0, 1, CHUNK - 1, CHUNK, CHUNK + 1, 2 * CHUNK] {
            let (plain, mut sealed) = ("x".repeat(size), Vec::new());
            encrypt(&mut sealed, &to, |out| out.write_all(plain.as_bytes())).unwrap();
            assert!(opened(&sealed).unwrap() == plain, "{size}");
            let last_chunk = size - size.saturating_sub(1) / CHUNK * CHUNK + TAG;
            assert!(opened(&sealed[..sealed.len() - last_chunk]).is_err(), "{size}");
        }
    }

    #[test]
    fn a_public_key_that_hides_nothing_is_refused() {
        assert!(encrypt(&mut Vec::new(), &[Recipient([0; 32])], |_| Ok(())).is_err());
    }
}
