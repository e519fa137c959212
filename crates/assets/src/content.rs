//! Add-ons' charts and manifests in the store. They can hold Secrets, so they have a private directory, and are part of
//! no set of binaries.

use std::{
    collections::BTreeSet,
    fs::{self, File},
    io::Write,
    path::PathBuf,
    sync::atomic::{AtomicBool, Ordering},
    time::{Duration, SystemTime},
};

use evenkeel_api::addons::CONTENT_DIRECTORY;
use evenkeel_config::{LARGEST_CONTENT, Sha256};
use evenkeel_host::files;
use tempfile::NamedTempFile;
use url::Url;

use crate::{
    digest::{Content, sha256_of_file},
    download,
    error::{Cannot, Error, Result},
    job::{Event, Job, Observer, Pace},
    request::{Remote, shown},
    store::Store,
};

const MODE: u32 = 0o600;

impl Store {
    pub fn content_directory(&self) -> PathBuf {
        self.root().join(CONTENT_DIRECTORY)
    }

    pub fn content_path(&self, digest: Sha256) -> PathBuf {
        self.content_directory().join(digest.to_string())
    }

    /// Whether it is there and intact. It reads the whole file, and repairs its mode.
    pub fn has_content(&self, digest: Sha256) -> bool {
        let path = self.content_path(digest);
        sha256_of_file(&path).is_ok_and(|found| found == digest) && files::ensure_mode(&path, MODE).is_ok()
    }

    /// `None` if it is missing or damaged.
    pub fn read_content(&self, digest: Sha256) -> Result<Option<Vec<u8>>, Error> {
        Ok(files::read_if_present(&self.content_path(digest))?.filter(|bytes| Content::of(bytes).sha256 == digest))
    }

    /// It is on the disk when this returns. Several processes may add the same content at once.
    pub fn add_content(&self, digest: Sha256, bytes: &[u8]) -> Result<(), Error> {
        let found = Content::of(bytes).sha256;
        if found != digest {
            return Err(download::wrong_digest("an add-on's content", found, digest));
        }
        let (directory, _) = self.open_directory(CONTENT_DIRECTORY)?;
        let path = self.content_path(digest);
        let write = || {
            let mut file = NamedTempFile::new_in(&directory)?;
            file.write_all(bytes)?;
            file.as_file().sync_all()?;
            file.persist(&path)?;
            files::sync_parent(&path)
        };
        write().cannot("write", &path)?;
        files::ensure_mode(&path, MODE)?;
        Ok(())
    }

    /// Makes content count as just added, so that it is not collected before a change names it. False if it is missing
    /// or damaged.
    pub fn renew_content(&self, digest: Sha256) -> bool {
        let renewed = File::open(self.content_path(digest)).and_then(|file| file.set_modified(SystemTime::now()));
        renewed.is_ok() && self.has_content(digest)
    }

    /// Removes what is not `kept` and is older than `grace`, half-written files included. Returns how many files.
    pub fn collect_content(&self, kept: &BTreeSet<Sha256>, grace: Duration) -> Result<usize, Error> {
        let directory = self.content_directory();
        let entries = files::absent_as_none(fs::read_dir(&directory)).cannot("read", &directory)?;
        let mut removed = 0;
        for entry in entries.into_iter().flatten().flatten() {
            let is_kept = entry.file_name().to_string_lossy().parse().is_ok_and(|digest| kept.contains(&digest));
            let age = entry.metadata().and_then(|found| found.modified()).ok().and_then(|time| time.elapsed().ok());
            if !is_kept && age.is_some_and(|age| age >= grace) {
                files::remove_file(&entry.path())?;
                removed += 1;
            }
        }
        Ok(removed)
    }
}

/// Downloads the file of the add-on's `manifestsURL`. It needs no store, as the host may not be a node yet.
pub fn download_manifests(addon: &str, url: &Url, sha256: Sha256, observer: &dyn Observer) -> Result<Vec<u8>, Error> {
    let field = |key| Some(format!("addons.{addon}.{key}"));
    let too_large = || {
        let message = format!("{} is larger than {} MiB", shown(url), LARGEST_CONTENT >> 20);
        Error::permanent(message).with_hint("split it into several add-ons").at(field("manifestsURL"))
    };
    let scratch = tempfile::tempdir().cannot("write in", &std::env::temp_dir())?;
    let store = Store::new(scratch.path().join("store"));
    let limit = SizeLimit { observer, is_exceeded: AtomicBool::new(false) };
    let job = Job::new(&limit, Pace::default());
    let intake = store.intake(&job)?;
    let remote = Remote {
        name: addon,
        url: url.clone(),
        sha256,
        url_field: field("manifestsURL"),
        sha256_field: field("sha256"),
        awaited: false,
    };
    let fetched = download::fetch(&job, &intake, &remote);
    if limit.is_exceeded.load(Ordering::Relaxed) {
        return Err(too_large());
    }
    let path = fetched?;
    if download::size_of(&path) > LARGEST_CONTENT {
        return Err(too_large());
    }
    fs::read(&path).cannot("read", &path)
}

/// Cancels a download as soon as it is known to be too large.
struct SizeLimit<'a> {
    observer: &'a dyn Observer,
    is_exceeded: AtomicBool,
}

impl Observer for SizeLimit<'_> {
    fn event(&self, event: Event) {
        if let Event::Progress { done, total, .. } = &event
            && total.unwrap_or(*done) > LARGEST_CONTENT
        {
            self.is_exceeded.store(true, Ordering::Relaxed);
        }
        self.observer.event(event);
    }

    fn cancelled(&self) -> bool {
        self.is_exceeded.load(Ordering::Relaxed) || self.observer.cancelled()
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;
    use crate::Unobserved;

    fn added(store: &Store, bytes: &[u8]) -> Sha256 {
        let digest = Content::of(bytes).sha256;
        store.add_content(digest, bytes).unwrap();
        digest
    }

    #[test]
    fn content_is_private_and_damage_counts_as_absence() {
        let directory = tempfile::tempdir().unwrap();
        let store = Store::new(directory.path().join("assets"));
        let digest = added(&store, b"one");
        let mode = |path: PathBuf| fs::metadata(path).unwrap().permissions().mode() & 0o777;
        assert_eq!([mode(store.content_directory()), mode(store.content_path(digest))], [0o700, 0o600]);
        assert!(store.add_content(digest, b"other").is_err());
        assert_eq!(store.read_content(digest).unwrap().unwrap(), b"one");

        fs::write(store.content_path(digest), b"two").unwrap();
        assert_eq!((store.has_content(digest), store.read_content(digest).unwrap()), (false, None));
        assert!(store.has_content(added(&store, b"one")));
    }

    #[test]
    fn only_what_is_old_and_not_kept_is_collected() {
        let directory = tempfile::tempdir().unwrap();
        let store = Store::new(directory.path().join("assets"));
        let grace = Duration::from_secs(60);
        assert_eq!(store.collect_content(&BTreeSet::new(), grace).unwrap(), 0);
        let all @ [kept, renewed, _] = [b"a", b"b", b"c"].map(|bytes| added(&store, bytes));
        for digest in all {
            File::open(store.content_path(digest)).unwrap().set_modified(SystemTime::now() - grace * 2).unwrap();
        }
        assert!(store.renew_content(renewed));
        assert_eq!(store.collect_content(&[kept].into(), grace).unwrap(), 1);
        assert_eq!(all.map(|digest| store.has_content(digest)), [true, true, false]);
    }

    #[test]
    fn a_wrong_digest_is_reported_with_the_right_one_and_its_field() {
        let file = NamedTempFile::new().unwrap();
        fs::write(&file, b"objects").unwrap();
        let url = Url::from_file_path(file.path()).unwrap();
        let right = Content::of(b"objects").sha256;
        assert_eq!(download_manifests("a", &url, right, &Unobserved).unwrap(), b"objects");
        let error = download_manifests("a", &url, Sha256([0; 32]), &Unobserved).unwrap_err();
        assert!(error.to_string().contains(&right.to_string()), "{error}");
        assert_eq!(error.config_path().as_deref(), Some("addons.a.sha256"));
    }
}
