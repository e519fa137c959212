//! Checks a bundle and unpacks it into the store.

use std::{
    cmp::Reverse,
    collections::BTreeMap,
    fmt::Display,
    fs::File,
    io::{self, Read, Seek, SeekFrom},
    path::{Path, PathBuf},
};

use evenkeel_api::assets::{Arch, Asset, AssetSet, Binary, Source};
use evenkeel_config::{Sha256, VersionSpec, text};
use url::Url;

use super::{MANIFEST, Manifest, VERSION, member};
use crate::{
    archive::Format,
    digest::{Content, sha256_of_file},
    download,
    error::{Cannot, Error, Result},
    index::{Index, Unpacked},
    job::Job,
    releases::REQUIRED_CNI_PLUGINS,
    request::{Remote, describe_source},
    store::{Intake, is_plain_name},
    version,
};

const LARGEST_MANIFEST: u64 = 1 << 20;

/// Whether the request names a file, with no digest, that is now another bundle than the one unpacked from it.
pub(crate) fn is_replaced(index: &Index, source: &Source) -> bool {
    let Source::Bundle { location, sha256: None } = source else { return false };
    let path = Path::new(location);
    let is_same = |known: &Unpacked| Bundle::open(path, String::new()).is_ok_and(|now| now.manifest == known.manifest);
    path.exists() && !index.bundles.get(location).is_some_and(is_same)
}

/// Puts all of the bundle into the store. The bundle itself is not needed if that has been done before.
pub(crate) fn unpack(
    job: &Job,
    intake: &Intake,
    location: &str,
    sha256: Option<Sha256>,
    arch: Arch,
    kubernetes: Option<VersionSpec>,
) -> Result<AssetSet> {
    let source = Source::Bundle { location: location.into(), sha256 };
    let name = describe_source(&source);
    let key = sha256.map_or(location.into(), String::from);
    let index = Index::read(intake.store)?;
    if let Some(known) = index.bundles.get(&key)
        && !is_replaced(&index, &source)
        && intake.store.is_intact(&known.set)
    {
        return check_compatible(&name, &known.set, arch, kubernetes).map(|()| known.set.clone());
    }
    let path = locate(job, intake, location, sha256, &name)?;
    let bundle = Bundle::open(&path, name)?;
    check_compatible(&bundle.name, &bundle.set, arch, kubernetes)?;
    job.working(format!("unpacking {}", bundle.name));
    let mut files: Vec<_> = bundle.set.files().collect();
    files.sort_by_key(|(_, asset)| Reverse(asset.size));
    let confirmed = job.each(&files, |&(name, asset)| {
        if !intake.store.has_binary(name, asset) {
            bundle.extract(job, intake, name, asset)?;
        }
        Ok((name, version::confirm(job, intake, name, asset, arch)?))
    })?;
    let confirmed = BTreeMap::from_iter(confirmed);
    let mut set = bundle.set.clone();
    for (binary, asset) in &mut set.binaries {
        asset.version = confirmed.get(binary.name()).map_or(asset.version, |confirmed| confirmed.version);
    }
    let unpacked = Unpacked { manifest: bundle.manifest, set: set.clone() };
    Index::update(intake.store, |index| {
        index.bundles.insert(key, unpacked);
    })?;
    Ok(set)
}

fn locate(job: &Job, intake: &Intake, location: &str, sha256: Option<Sha256>, name: &str) -> Result<PathBuf> {
    if let (Ok(url), Some(sha256)) = (Url::parse(location), sha256) {
        let remote = Remote { name: "bundle", url, sha256, url_field: None, sha256_field: None, awaited: true };
        return download::fetch(job, intake, &remote);
    }
    let path = PathBuf::from(location);
    download::open_regular(&path)
        .map_err(|error| error.with_hint("put the bundle there, or name another with --bundle"))?;
    if let Some(wanted) = sha256 {
        job.working(format!("checking {name}"));
        let found = sha256_of_file(&path).cannot("read", &path)?;
        if found != wanted {
            return Err(download::wrong_digest(name, found, wanted));
        }
    }
    Ok(path)
}

fn check_compatible(name: &str, set: &AssetSet, arch: Arch, kubernetes: Option<VersionSpec>) -> Result<()> {
    if set.arch != arch {
        return Err(Error::permanent(format!("{name} is for {}, not {}", set.arch.name(), arch.name()))
            .with_hint(format!("make one with `evenkeel assets bundle --arch {}`", arch.name())));
    }
    match kubernetes {
        Some(wanted) if !wanted.matches(set.kubernetes) => {
            Err(Error::permanent(format!("{name} holds Kubernetes {}, not {wanted}", set.kubernetes))
                .with_hint(format!("make one with `evenkeel assets bundle --kubernetes {wanted}`"))
                .at(Some("kubernetes.version".into())))
        }
        _ => Ok(()),
    }
}

struct Bundle {
    path: PathBuf,
    name: String,
    manifest: Sha256,
    set: AssetSet,
    members: BTreeMap<String, Span>,
}

#[derive(Clone, Copy)]
struct Span {
    start: u64,
    length: u64,
}

impl Span {
    fn open(self, path: &Path) -> io::Result<impl Read + use<>> {
        let mut file = File::open(path)?;
        file.seek(SeekFrom::Start(self.start))?;
        Ok(file.take(self.length))
    }
}

impl Bundle {
    /// Reads the manifest and the table of members, and none of the binaries.
    fn open(path: &Path, name: String) -> Result<Self> {
        let not_a_bundle = |why: &str| {
            Error::permanent(format!("{name} is not an evenkeel bundle: {why}"))
                .with_hint("`evenkeel assets bundle --output FILE` makes one")
        };
        match Format::of(download::open_regular(path)?).cannot("read", path)?.0 {
            Format::Tar => {}
            Format::Binary => return Err(not_a_bundle("it is a binary")),
            Format::Other(what) => return Err(not_a_bundle(&format!("it is {what}"))),
            Format::Gzip | Format::Zstd => {
                return Err(not_a_bundle("it is compressed").with_hint("if it is a compressed bundle, decompress it"));
            }
        }
        let members = members(path).map_err(|error| damaged(&name, error))?;
        let span = members.get(MANIFEST).ok_or_else(|| not_a_bundle(&format!("it holds no {MANIFEST}")))?;
        let mut bytes = Vec::new();
        span.open(path).and_then(|file| file.take(LARGEST_MANIFEST).read_to_end(&mut bytes)).cannot("read", path)?;
        let set = parse_manifest(&name, &bytes)?;
        if let Some((file, _)) = set.files().find(|(_, asset)| !members.contains_key(&member(asset.sha256))) {
            return Err(damaged(&name, format_args!("{file} is missing from it")));
        }
        Ok(Self { path: path.into(), name, manifest: Content::of(&bytes).sha256, set, members })
    }

    fn extract(&self, job: &Job, intake: &Intake, name: &str, asset: &Asset) -> Result<()> {
        let broken = |why: &dyn Display| damaged(&self.name, format_args!("{name} {why}"));
        let span = self.members.get(&member(asset.sha256)).ok_or_else(|| broken(&"is missing from it"))?;
        let stream = span.open(&self.path).and_then(zstd::Decoder::new).cannot("read", &self.path)?;
        let stream = stream.take(asset.size.saturating_add(1));
        let staged = intake.stage(job, stream, |error| broken(&format_args!("cannot be unpacked ({error})")))?;
        if staged.content != asset.into() {
            return Err(broken(&"does not match its digest"));
        }
        intake.add_binary(staged, name, asset.version).map(drop)
    }
}

fn members(path: &Path) -> io::Result<BTreeMap<String, Span>> {
    let file = File::open(path)?;
    let size = file.metadata()?.len();
    let mut members = BTreeMap::new();
    for entry in tar::Archive::new(file).entries_with_seek()? {
        let entry = entry?;
        let span = Span { start: entry.raw_file_position(), length: entry.size() };
        if span.start.saturating_add(span.length) > size {
            return Err(io::Error::other("it is cut short"));
        }
        members.insert(entry.path()?.to_string_lossy().trim_start_matches("./").to_owned(), span);
    }
    Ok(members)
}

fn parse_manifest(name: &str, bytes: &[u8]) -> Result<AssetSet> {
    let unreadable = |error| damaged(name, format_args!("{MANIFEST}: {error}"));
    let text = text::decode(bytes).map_err(|error| damaged(name, format_args!("{MANIFEST}: {}", error.message)))?;
    let json: serde_json::Value = serde_json::from_str(&text).map_err(unreadable)?;
    if let Some(version) = json["version"].as_u64().filter(|version| *version > VERSION) {
        return Err(Error::permanent(format!("{name} has format {version}, from a newer evenkeel"))
            .with_hint("use that release here, or make the bundle with this one"));
    }
    let Manifest { assets: set, .. } = serde_json::from_value(json).map_err(unreadable)?;
    let binaries = Binary::ALL.into_iter().filter(|binary| !set.binaries.contains_key(binary)).map(Binary::name);
    let plugins = REQUIRED_CNI_PLUGINS.into_iter().filter(|plugin| !set.cni_plugins.contains_key(*plugin));
    if let Some(missing) = binaries.chain(plugins).next() {
        return Err(damaged(name, format_args!("it lists no {missing}")));
    }
    let invalid = set.files().map(|(file, _)| file.to_owned()).find(|file| !is_plain_name(file));
    match invalid {
        Some(file) => Err(damaged(name, format_args!("`{file}` cannot be a file's name"))),
        None => Ok(set),
    }
}

fn damaged(name: &str, why: impl Display) -> Error {
    Error::permanent(format!("{name} is damaged: {}", why.to_string().replace(char::is_control, "")))
        .with_hint("copy it again, or make a new one with `evenkeel assets bundle`")
}
