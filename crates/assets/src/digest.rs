//! SHA-256 of streams.

use std::{
    fs::File,
    io::{self, BufReader, Write},
    path::Path,
};

use evenkeel_api::assets::Asset;
use evenkeel_config::Sha256;
use ring::digest::{Context, SHA256};
use serde::{Deserialize, Serialize};

pub(crate) const BUFFER: usize = 64 * 1024;

/// What identifies a file's bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Content {
    pub sha256: Sha256,
    pub size: u64,
}

impl Content {
    pub fn of(bytes: &[u8]) -> Self {
        let mut hashing = Hashing::new(io::sink());
        hashing.update(bytes);
        hashing.finish()
    }

    pub fn of_file(path: &Path) -> io::Result<Self> {
        let mut hashing = Hashing::new(io::sink());
        io::copy(&mut BufReader::with_capacity(BUFFER, File::open(path)?), &mut hashing)?;
        Ok(hashing.finish())
    }
}

impl From<&Asset> for Content {
    fn from(asset: &Asset) -> Self {
        Self { sha256: asset.sha256, size: asset.size }
    }
}

pub fn sha256_of_file(path: &Path) -> io::Result<Sha256> {
    Ok(Content::of_file(path)?.sha256)
}

/// Passes bytes on and hashes them.
pub(crate) struct Hashing<W> {
    inner: W,
    context: Context,
    size: u64,
}

impl<W> Hashing<W> {
    pub fn new(inner: W) -> Self {
        Self { inner, context: Context::new(&SHA256), size: 0 }
    }

    fn update(&mut self, bytes: &[u8]) {
        self.context.update(bytes);
        self.size += bytes.len() as u64;
    }

    pub fn finish(self) -> Content {
        let mut bytes = [0; 32];
        bytes.copy_from_slice(self.context.finish().as_ref());
        Content { sha256: Sha256(bytes), size: self.size }
    }
}

impl<W: Write> Write for Hashing<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = self.inner.write(bytes)?;
        self.update(&bytes[..written]);
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.inner.flush()
    }
}
