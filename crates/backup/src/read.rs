//! Reads a backup from a stream, and verifies all of it.

use std::{
    collections::BTreeMap,
    fs::{self, DirBuilder, File, OpenOptions},
    io::{self, BufReader, ErrorKind, Read, Write},
    os::unix::fs::{DirBuilderExt, OpenOptionsExt},
    path::{Path, PathBuf},
};

use evenkeel_api::node_state::NodeState;
use evenkeel_config::{Component, EtcdCluster, Sha256, text};
use evenkeel_pki::Secrets;
use evenkeel_plan::etcd::disk_reserve::LEAST_ROOM;
use serde::de::DeserializeOwned;

use crate::{
    disk::free_bytes,
    encryption::{self, Keys},
    error::{Cannot, Error, Result},
    format::{DIGESTS, Digesting, FORMAT, MANIFEST, Manifest, NODE, SECRETS, ZSTD_MAGIC, content_name, database_name},
};

const LARGEST_TEXT: u64 = 32 << 20;
const LARGEST_IDENTITY_FILE: u64 = 1 << 20;
/// The zeros that end a tar archive fill one record at most.
const LONGEST_PADDING: usize = 10240;
/// Where a database file says what it is, and what it says on a little-endian machine.
const BOLT_MAGIC: (usize, &[u8]) = (16, &[0xed, 0xda, 0x0c, 0xed]);

#[derive(Debug)]
pub struct Opened {
    pub manifest: Manifest,
    pub secrets: Secrets,
    /// The state of the node that made the backup.
    pub node: NodeState,
    /// Each as `etcdctl snapshot save` writes it.
    pub databases: BTreeMap<EtcdCluster, PathBuf>,
    /// The add-ons' charts and manifests, for the asset store.
    pub content: BTreeMap<Sha256, PathBuf>,
}

/// A part that is unpacked to a file.
#[derive(Clone, Copy)]
enum LargePart {
    Database(EtcdCluster),
    Content(Sha256),
}

/// Verifies the backup, and unpacks its databases into a directory that is the caller's to remove.
pub fn open(file: &Path, identity_file: Option<&Path>, into: &Path) -> Result<Opened> {
    let keys = identity_file.map(identities).transpose()?.unwrap_or_default();
    let input = open_regular(file)?;
    private_directory(into)?;
    let mut databases = BTreeMap::new();
    let mut content = BTreeMap::new();
    let outcome = read(input, &file.display().to_string(), &keys, &mut |part, size| {
        let (name, what) = match part {
            LargePart::Database(cluster) => (database_name(cluster.component()), "a database"),
            LargePart::Content(digest) => (content_name(digest), "an add-on"),
        };
        let path = into.join(name);
        if free_bytes(into).is_ok_and(|free| free < size.saturating_add(LEAST_ROOM)) {
            let message = format!("{} has no room for {what} of {} MiB", into.display(), size >> 20);
            return Err(Error::failed(message).with_hint("make room on that disk"));
        }
        let _ = fs::remove_file(&path);
        let created = OpenOptions::new().write(true).create_new(true).mode(0o600).open(&path);
        let created = created.cannot("write", path.display())?;
        match part {
            LargePart::Database(cluster) => databases.insert(cluster, path),
            LargePart::Content(digest) => content.insert(digest, path),
        };
        Ok(Box::new(created))
    });
    match outcome {
        Ok(opened) => Ok(Opened { databases, content, ..opened }),
        Err(error) => {
            for path in databases.values().chain(content.values()) {
                let _ = fs::remove_file(path);
            }
            Err(error)
        }
    }
}

/// As [`open`], but nothing is kept.
pub(crate) fn verify(input: impl Read, name: &str, keys: &Keys) -> Result<()> {
    read(input, name, keys, &mut |_, _| Ok(Box::new(io::sink()))).map(drop)
}

pub(crate) fn private_directory(path: &Path) -> Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path).cannot("make the directory", path.display())
}

/// Refuses pipes and devices, which could block or never end.
pub(crate) fn open_regular(path: &Path) -> Result<File> {
    let opened = fs::metadata(path).and_then(|found| {
        if found.is_file() { File::open(path) } else { Err(io::Error::other("it is not a regular file")) }
    });
    opened.map_err(|error| Error::bad_input(format!("cannot read {}: {error}", path.display()), "check the path"))
}

/// It may be a pipe, so that the key need not touch the disk.
fn identities(path: &Path) -> Result<Keys> {
    let refuse = |why: String| {
        Error::bad_input(format!("cannot use {}: {why}", path.display()), "give the file that `age-keygen` wrote")
    };
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(LARGEST_IDENTITY_FILE).read_to_end(&mut bytes));
    read.map_err(|error| refuse(error.to_string()))?;
    let keys = Keys::in_file(&text::decode(&bytes).map_err(|error| refuse(error.message))?);
    if keys.is_empty() { Err(refuse("it holds no age private key".into())) } else { Ok(keys) }
}

/// The first bytes of a stream, and the whole stream again.
pub(crate) fn peek<R: Read>(mut input: R, count: usize) -> io::Result<(Vec<u8>, impl Read + use<R>)> {
    let mut start = Vec::new();
    input.by_ref().take(count as u64).read_to_end(&mut start)?;
    Ok((start.clone(), io::Cursor::new(start).chain(input)))
}

type Sinks<'a> = dyn FnMut(LargePart, u64) -> Result<Box<dyn Write>> + 'a;

fn read(input: impl Read, name: &str, keys: &Keys, sinks: &mut Sinks) -> Result<Opened> {
    read_layers(input, keys, sinks).map_err(|error| match error {
        ReadError::NotABackup => Error::bad_input(
            format!("{name} is not a backup by evenkeel"),
            "`evenkeel etcd snapshot list` shows the backups that there are",
        ),
        ReadError::Damaged(why) => {
            Error::bad_input(format!("{name} is damaged: {why}"), "use another copy of it, or an older backup")
        }
        ReadError::Newer(format) => Error::bad_input(
            format!("{name} was written by a newer evenkeel, in format {format}"),
            format!("use that evenkeel; this one reads format {FORMAT}"),
        ),
        ReadError::NoKey => {
            Error::bad_input(format!("{name} is encrypted"), "name its private key with --identity FILE")
        }
        ReadError::WrongKey => Error::bad_input(
            format!("the key does not open {name}"),
            "give the private half of a key that was in `encryptTo` when the backup was made",
        ),
        ReadError::Unrelated(error) => error,
    })
}

enum ReadError {
    NotABackup,
    Damaged(String),
    Newer(u64),
    NoKey,
    WrongKey,
    /// A failure that is not the backup's fault, such as a full disk.
    Unrelated(Error),
}

impl From<io::Error> for ReadError {
    fn from(error: io::Error) -> Self {
        Self::Damaged(match error.kind() {
            ErrorKind::UnexpectedEof => "it is cut short".into(),
            // The libraries quote what they could not parse.
            _ => error.to_string().chars().take_while(|c| !c.is_control()).take(100).collect(),
        })
    }
}

fn read_layers(input: impl Read, keys: &Keys, sinks: &mut Sinks) -> Result<Opened, ReadError> {
    let (start, input) = peek(input, encryption::MAGIC.len())?;
    let plain: Box<dyn Read> = if start != encryption::MAGIC {
        Box::new(input)
    } else if keys.is_empty() {
        return Err(ReadError::NoKey);
    } else {
        Box::new(encryption::decrypt(BufReader::new(input), keys)?.ok_or(ReadError::WrongKey)?)
    };
    let (start, plain) = peek(plain, ZSTD_MAGIC.len())?;
    if start != ZSTD_MAGIC {
        return Err(if start.is_empty() { ReadError::Damaged("it is empty".into()) } else { ReadError::NotABackup });
    }
    // A tar archive begins with the name of its first part.
    let (start, unpacked) = peek(zstd::Decoder::new(plain)?, MANIFEST.len())?;
    if start != MANIFEST.as_bytes() {
        return Err(ReadError::NotABackup);
    }
    let mut archive = tar::Archive::new(unpacked);
    let opened = Parts { entries: archive.entries()?.raw(true), digests: String::new() }.read(sinks)?;
    // zstd and age verify their checksums only at the end of the stream.
    let (rest, _) = peek(archive.into_inner(), LONGEST_PADDING + 1)?;
    if rest.len() > LONGEST_PADDING || rest.iter().any(|&byte| byte != 0) {
        return Err(ReadError::Damaged("something follows its end".into()));
    }
    Ok(opened)
}

struct Parts<'a, R: Read> {
    entries: tar::Entries<'a, R>,
    /// Of the parts so far.
    digests: String,
}

impl<'a, R: Read> Parts<'a, R> {
    fn read(mut self, sinks: &mut Sinks) -> Result<Opened, ReadError> {
        let text = self.text(MANIFEST)?;
        let format = parse::<serde_json::Value>(MANIFEST, &text)?["format"].as_u64();
        if let Some(newer) = format.filter(|&format| format > FORMAT.into()) {
            return Err(ReadError::Newer(newer));
        }
        let manifest: Manifest = parse(MANIFEST, &text)?;
        let secrets: Secrets = parse(SECRETS, &self.text(SECRETS)?)?;
        let node: NodeState = parse(NODE, &self.text(NODE)?)?;
        let mismatch = || ReadError::Damaged("its parts do not belong together".into());
        if manifest.format != FORMAT
            || !manifest.revisions.contains_key(&Component::Etcd)
            || [&secrets.cluster_id, &node.cluster_id] != [&manifest.cluster_id; 2]
        {
            return Err(mismatch());
        }
        for &member in manifest.revisions.keys() {
            self.database(
                member.etcd_cluster().filter(|cluster| cluster.component() == member).ok_or_else(mismatch)?,
                sinks,
            )?;
        }
        for &digest in &manifest.content {
            self.content(digest, sinks)?;
        }
        let found = self.digests.clone();
        if self.text(DIGESTS)? != found.as_bytes() {
            return Err(ReadError::Damaged("a part does not match its digest".into()));
        }
        Ok(Opened { manifest, secrets, node, databases: BTreeMap::new(), content: BTreeMap::new() })
    }

    fn next(&mut self, name: &str) -> Result<(u64, Digesting<tar::Entry<'a, R>>), ReadError> {
        let entry = self.entries.next().transpose()?.filter(|entry| *entry.path_bytes() == *name.as_bytes());
        let entry = entry.ok_or_else(|| ReadError::Damaged(format!("{name} is missing")))?;
        Ok((entry.size(), Digesting::new(entry)))
    }

    fn text(&mut self, name: &str) -> Result<Vec<u8>, ReadError> {
        let (size, mut part) = self.next(name)?;
        if size > LARGEST_TEXT {
            return Err(ReadError::Damaged(format!("{name} is too large")));
        }
        let mut bytes = vec![0; size as usize];
        part.read_exact(&mut bytes)?;
        self.digests += &part.line(name);
        Ok(bytes)
    }

    fn content(&mut self, digest: Sha256, sinks: &mut Sinks) -> Result<(), ReadError> {
        let name = content_name(digest);
        let (size, mut part) = self.next(&name)?;
        let mut sink = sinks(LargePart::Content(digest), size).map_err(ReadError::Unrelated)?;
        let mut buffer = vec![0; 1 << 16];
        while part.size < size {
            let piece = &mut buffer[..(size - part.size).min(1 << 16) as usize];
            part.read_exact(piece)?;
            sink.write_all(piece).cannot("unpack", &name).map_err(ReadError::Unrelated)?;
        }
        if part.digest() != digest {
            return Err(ReadError::Damaged(format!("{name} does not match its digest")));
        }
        self.digests += &part.line(&name);
        Ok(())
    }

    fn database(&mut self, cluster: EtcdCluster, sinks: &mut Sinks) -> Result<(), ReadError> {
        let name = database_name(cluster.component());
        let (size, mut part) = self.next(&name)?;
        let mut sink = sinks(LargePart::Database(cluster), size).map_err(ReadError::Unrelated)?;
        let mut keep = |bytes: &[u8]| sink.write_all(bytes).cannot("unpack", &name).map_err(ReadError::Unrelated);
        let mut buffer = vec![0; 1 << 16];
        let mut etcd_digest = [0; 32];
        let mut is_database = None;
        let end = size.saturating_sub(etcd_digest.len() as u64);
        while part.size < end {
            let piece = &mut buffer[..(end - part.size).min(1 << 16) as usize];
            part.read_exact(piece)?;
            is_database.get_or_insert(piece.get(BOLT_MAGIC.0..).is_some_and(|rest| rest.starts_with(BOLT_MAGIC.1)));
            keep(piece)?;
        }
        let found = part.digest();
        part.read_exact(&mut etcd_digest)?;
        if found.0 != etcd_digest {
            return Err(ReadError::Damaged(format!("{name} does not match etcd's digest of it")));
        } else if is_database != Some(true) {
            return Err(ReadError::Damaged(format!("{name} is not a database of etcd's")));
        }
        self.digests += &part.line(&name);
        keep(&etcd_digest)
    }
}

/// The parser's message is left out, because it can quote a key.
fn parse<T: DeserializeOwned>(name: &str, bytes: &[u8]) -> Result<T, ReadError> {
    serde_json::from_slice(bytes).map_err(|_| ReadError::Damaged(format!("{name} cannot be read")))
}
