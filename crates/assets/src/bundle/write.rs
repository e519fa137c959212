//! Packs a set of the store into a bundle. The same set always gives the same bytes.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{self, BufWriter, Seek, Write},
    path::Path,
};

use evenkeel_api::assets::AssetSet;
use evenkeel_config::Sha256;
use evenkeel_host::files;

use super::{MANIFEST, Manifest, VERSION, member};
use crate::{
    archive::plain_header,
    digest::{BUFFER, sha256_of_file},
    error::{Cannot, Error},
    job::{Job, Observer, Pace},
    store::Store,
};

const LEVEL: i32 = 3;
/// A 1 MiB window is all the memory that each unpacking thread then needs.
const WINDOW_LOG: u32 = 20;

/// Writes `output` whole or not at all, and returns its digest.
pub fn write(store: &Store, set: &AssetSet, output: &Path, observer: &dyn Observer) -> Result<Sha256, Error> {
    let job = Job::new(observer, Pace::default());
    let intake = store.intake(&job)?;
    if !store.is_intact(set) {
        return Err(Error::permanent("the binaries to bundle are missing or damaged"));
    }
    job.working(format!("packing {}", output.display()));
    let members: BTreeMap<_, _> = set.files().map(|(name, asset)| (asset.sha256, store.path(asset, name))).collect();
    let compressed = job.each(&Vec::from_iter(members), |(sha256, path)| {
        let mut file = intake.scratch_file()?;
        compress(path, file.as_file_mut()).cannot("compress", path)?;
        Ok((member(*sha256), file))
    })?;
    // The operator's own charts and images may be private.
    files::replace(output, if set.extras.is_empty() { 0o644 } else { 0o600 }, |file| {
        let manifest = serde_json::to_vec_pretty(&Manifest { version: VERSION, assets: set.clone() })?;
        let mut tar = tar::Builder::new(BufWriter::with_capacity(BUFFER, file));
        tar.append_data(&mut plain_header(manifest.len() as u64, 0o644), MANIFEST, &manifest[..])?;
        for (name, mut file) in compressed {
            file.rewind()?;
            tar.append_data(&mut plain_header(file.as_file().metadata()?.len(), 0o644), name, file)?;
        }
        tar.into_inner()?.flush()
    })?;
    sha256_of_file(output).cannot("read", output)
}

fn compress(from: &Path, to: &mut File) -> io::Result<()> {
    let mut encoder = zstd::Encoder::new(to, LEVEL)?;
    encoder.window_log(WINDOW_LOG)?;
    io::copy(&mut io::BufReader::with_capacity(BUFFER, File::open(from)?), &mut encoder)?;
    encoder.finish().map(drop)
}
