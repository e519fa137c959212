//! The images that every node needs, built from its own programs so that it starts with no registry.

pub(crate) mod elf;
pub mod oci;

use std::path::{Path, PathBuf};

use evenkeel_config::Sha256;
use evenkeel_plan::assets::{AssetSet, Program};
use oci::Builder;

use crate::{
    digest::{Content, Hashing},
    error::{Cannot, Error, Result},
    index::Index,
    store::{Staged, Store},
};

/// Its name is in containerd's config, so it changes only when the program's behaviour does.
pub const PAUSE: &str = "localhost/evenkeel/pause:1";
/// A static program for the host's architecture.
pub const PAUSE_PROGRAM: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/pause"));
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

/// Builds the archives that the store lacks. A repeat hashes `evenkeel_program` and its libraries, and writes nothing.
pub fn built_in(store: &Store, set: &AssetSet, evenkeel_program: &Path) -> Result<BuiltIn, Error> {
    let base = || Builder::new().user(USER);
    let pause = base().bytes("/pause", PAUSE_PROGRAM, 0o755).entrypoint(&["/pause"]);

    // The loader is given the path, and would take /proc/self for itself. The link is kept: it outlasts the file.
    let evenkeel = match evenkeel_program.strip_prefix("/proc/self") {
        Ok(rest) => Path::new("/proc/self").canonicalize().cannot("find", evenkeel_program)?.join(rest),
        Err(_) => evenkeel_program.canonicalize().cannot("find", evenkeel_program)?,
    };
    let helper = base().program("/evenkeel", &evenkeel)?.entrypoint(&["/evenkeel", "helper"]);
    let helper = helper.bytes("/etc/nsswitch.conf", "hosts: files dns\n", 0o644).folder("/tmp", 0o1777);

    let dns = set.programs.get(&Program::Coredns).ok_or_else(|| Error::lasting("the assets lack coredns"))?;
    let coredns = base().known_program("/coredns", &store.path(dns, Program::Coredns.name()), Some(dns.sha256));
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
    let (name, file_name) = (name_for(&short(fingerprint)), format!("{kind}.tar"));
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
