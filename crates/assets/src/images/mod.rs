//! The images that every node needs, built from its own binaries so that it starts with no registry.

pub mod elf;
pub mod oci;

use std::path::{Path, PathBuf};

use evenkeel_api::assets::{AssetSet, Binary};
use evenkeel_config::Sha256;

use self::oci::Builder;
use crate::{
    digest::{Content, Hashing},
    error::{Cannot, Error, Result},
    index::Index,
    store::{Staged, Store},
};

/// Its name is in containerd's config, so it changes only when the binary's behaviour does.
pub const PAUSE: &str = "localhost/evenkeel/pause:1";
/// A static binary for the host's architecture.
pub const PAUSE_BINARY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/pause"));
/// Numeric, so that the kubelet can check `runAsNonRoot`.
const USER: &str = "65535:65535";
pub(crate) const ARCHIVE_MODE: u32 = 0o644;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Image {
    pub name: String,
    pub archive: PathBuf,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BuiltIn {
    pub pause: Image,
    pub helper: Image,
    pub coredns: Image,
}

/// Builds the archives that the store lacks. A repeat hashes `evenkeel_binary` and its libraries, and writes nothing.
pub fn built_in(store: &Store, set: &AssetSet, evenkeel_binary: &Path) -> Result<BuiltIn, Error> {
    let base = || Builder::new().user(USER);
    let pause = base().bytes("/pause", PAUSE_BINARY, 0o755).entrypoint(&["/pause"]);

    // The loader is given the path, and would take /proc/self for itself. The link is kept: it outlasts the file.
    let evenkeel = match evenkeel_binary.strip_prefix("/proc/self") {
        Ok(rest) => Path::new("/proc/self").canonicalize().cannot("find", evenkeel_binary)?.join(rest),
        Err(_) => evenkeel_binary.canonicalize().cannot("find", evenkeel_binary)?,
    };
    let helper = base().binary("/evenkeel", &evenkeel)?.entrypoint(&["/evenkeel", "helper"]);
    let helper = helper.bytes("/etc/nsswitch.conf", "hosts: files dns\n", 0o644).directory("/tmp", 0o1777);

    let dns = set.binaries.get(&Binary::Coredns).ok_or_else(|| Error::permanent("the assets lack coredns"))?;
    let coredns = base().known_binary("/coredns", &store.path(dns, Binary::Coredns.name()), Some(dns.sha256));
    let coredns = coredns.map_err(|error| error.at(Some("assets.programs.coredns".into())))?.entrypoint(&["/coredns"]);

    // One Deployment names it for all nodes, so the host's loader, which is in the image, must not be in the name.
    let coredns_name = format!("localhost/evenkeel/coredns:{}-{}", dns.version, short(dns.sha256));

    Ok(BuiltIn {
        pause: cached(store, "pause", &pause, |_| PAUSE.into())?,
        helper: cached(store, "helper", &helper, |tag| format!("localhost/evenkeel/helper:{tag}"))?,
        coredns: cached(store, "coredns", &coredns, |_| coredns_name.clone())?,
    })
}

fn short(digest: Sha256) -> String {
    digest.to_string()[..12].into()
}

fn cached(store: &Store, kind: &str, builder: &Builder, name_for: impl Fn(&str) -> String) -> Result<Image> {
    let fingerprint = builder.fingerprint()?;
    let name = name_for(&short(fingerprint));
    let file_name = format!("{kind}.tar");
    let image = |content: Content| Image { name: name.clone(), archive: store.path_of(content, &file_name) };
    let known = Index::read(store)?.images.remove(&fingerprint);
    if let Some(content) = known.filter(|content| store.has(&file_name, *content, ARCHIVE_MODE)) {
        return Ok(image(content));
    }
    let intake = store.image_intake()?;
    let (mut file, path) = intake.scratch_file()?.into_parts();
    let mut hashing = Hashing::new(&mut file);
    builder.write_archive(&name, &mut hashing).cannot("write", &path)?;
    let staged = Staged { content: hashing.finish(), file: tempfile::NamedTempFile::from_parts(file, path) };
    let content = intake.add(staged, &file_name, ARCHIVE_MODE)?;
    Index::update(store, |index| {
        index.images.insert(fingerprint, content);
    })?;
    Ok(image(content))
}
