//! Writes a backup to a stream.

use std::{
    fs::File,
    io::{self, Read, Write},
    path::Path,
};

use evenkeel_api::node_state::NodeState;
use evenkeel_config::Component;
use evenkeel_pki::Secrets;

use crate::format::{DIGESTS, Digesting, MANIFEST, Manifest, NODE, SECRETS, content_name, database_name};

/// etcd holds a transaction open until its snapshot has been taken in, so speed counts for more than size.
const ZSTD_LEVEL: i32 = 1;

pub struct Contents<'a> {
    pub manifest: &'a Manifest,
    pub secrets: &'a Secrets,
    pub node: &'a NodeState,
    /// Has a file for each digest of the manifest's `content`.
    pub content_directory: &'a Path,
}

/// A snapshot as etcd sends it: the database, and then its SHA-256.
pub struct Database<R> {
    pub size: u64,
    pub bytes: R,
}

impl Contents<'_> {
    /// Calls `snapshot` for each database of the manifest, just before that database is written.
    pub fn write<R: Read>(
        &self,
        out: &mut dyn Write,
        mut snapshot: impl FnMut(Component) -> io::Result<Database<R>>,
    ) -> io::Result<()> {
        let mut compressed = zstd::Encoder::new(out, ZSTD_LEVEL)?;
        compressed.include_checksum(true)?;
        let mut archive = tar::Builder::new(compressed);
        let mut append = |name: &str, size: u64, bytes: &mut dyn Read| {
            let mut header = tar::Header::new_ustar();
            let mut bytes = Digesting::new(bytes);
            header.set_size(size);
            header.set_mode(0o600);
            header.set_mtime(self.manifest.created_at.try_into().unwrap_or(0));
            archive.append_data(&mut header, name, &mut bytes)?;
            match bytes.size {
                read if read == size => Ok(bytes.line(name)),
                read => Err(io::Error::other(format!("{name} came to {read} bytes, where {size} were announced"))),
            }
        };
        // The fetch environment can hold a shell's credentials, and means nothing on another host.
        let node = NodeState { fetch_environment: Default::default(), ..self.node.clone() };
        let mut digests = String::new();
        for (name, json) in [
            (MANIFEST, serde_json::to_vec_pretty(self.manifest)?),
            (SECRETS, serde_json::to_vec_pretty(self.secrets)?),
            (NODE, serde_json::to_vec_pretty(&node)?),
        ] {
            digests += &append(name, json.len() as u64, &mut &json[..])?;
        }
        for &member in self.manifest.revisions.keys() {
            let Database { size, mut bytes } = snapshot(member)?;
            digests += &append(&database_name(member), size, &mut bytes)?;
        }
        for &digest in &self.manifest.content {
            let mut file = File::open(self.content_directory.join(digest.to_string()))?;
            digests += &append(&content_name(digest), file.metadata()?.len(), &mut file)?;
        }
        append(DIGESTS, digests.len() as u64, &mut digests.as_bytes())?;
        archive.into_inner()?.finish().map(drop)
    }
}
