//! A joined node's binaries, from whichever controller has them.

use std::{
    fs::{File, OpenOptions},
    io::{self, Write},
    net::SocketAddr,
    os::unix::fs::OpenOptionsExt,
    path::Path,
    time::Instant,
};

use evenkeel_api::{
    assets::{Arch, Asset, AssetSet},
    node_api::{ASSETS, Code},
};
use evenkeel_config::Sha256;
use evenkeel_host::files;
use evenkeel_pki::NodeKey;
use evenkeel_transport::Client;
use serde::{Deserialize, Serialize};
use tempfile::{NamedTempFile, TempPath};

use crate::{
    digest::{Content, Hashing},
    download::{self, PROGRESS_INTERVAL, size_of},
    error::{Cannot, Error, Result},
    job::{Event, Job, Observer, Pace},
    store::{DOWNLOADS, Intake, Staged, Store, is_plain_name},
    version,
};

/// After this many tries with no progress the error is returned, because the caller may know of other controllers by
/// then.
const TRIES: usize = 6;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ClusterAccess {
    pub key: NodeKey,
    pub pins: Vec<Sha256>,
    pub controllers: Vec<SocketAddr>,
}

/// Downloads the files of `set` that the store lacks. After a transient error, the next call resumes from the last
/// byte.
pub fn obtain_from_cluster(
    store: &Store,
    set: &AssetSet,
    ClusterAccess { key, pins, controllers }: &ClusterAccess,
    observer: &dyn Observer,
    pace: Pace,
) -> Result<(), Error> {
    if set.arch != Arch::HOST {
        let theirs = set.arch.name();
        let ours = Arch::HOST.name();
        return Err(Error::permanent(format!("the cluster's binaries are for {theirs}, and this host is {ours}"))
            .with_hint("all nodes of a cluster have one architecture"));
    }
    if let Some((name, _)) = set.files().find(|(name, _)| !is_plain_name(name)) {
        return Err(Error::permanent(format!("the cluster names a binary {name:?}, which cannot be a file's name")));
    }
    if store.is_intact(set) {
        return Ok(());
    }
    let job = Job::new(observer, pace);
    let intake = store.intake(&job)?;
    let client = Client::to_controllers(key, pins.clone(), controllers.clone())?;
    let mut missing: Vec<_> = set.files().filter(|(name, asset)| !store.has_binary(name, asset)).collect();
    // The largest first, so that no large download is left to run alone at the end.
    missing.sort_by_key(|(_, asset)| std::cmp::Reverse(asset.size));
    let directory = store.open_directory(DOWNLOADS)?.0;
    job.each(&missing, |&(name, asset)| {
        let path = directory.join(format!("{name}-{}", asset.sha256));
        Transfer { job: &job, client: &client, name, asset, path: &path }.complete(&intake)
    })?;
    download::discard_all(&intake);
    Ok(())
}

struct Transfer<'a> {
    job: &'a Job<'a>,
    client: &'a Client,
    name: &'a str,
    asset: &'a Asset,
    /// The partial download, which survives a kill.
    path: &'a Path,
}

impl Transfer<'_> {
    fn complete(&self, intake: &Intake) -> Result<()> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        let runtime = runtime.cannot("start on", self.path)?;
        let mut delays = self.job.pace.backoff();
        let mut furthest = 0;
        let mut tries = 0;
        let file = loop {
            let error = match runtime.block_on(self.attempt()) {
                Ok(file) => break file,
                Err(error) => error,
            };
            if size_of(self.path) > furthest {
                delays = self.job.pace.backoff();
                furthest = size_of(self.path);
                tries = 0;
            }
            tries += 1;
            if tries == TRIES {
                return Err(self.job.abandon(error));
            }
            self.job.back_off(self.name, error, &mut delays)?;
        };
        let file = NamedTempFile::from_parts(file, TempPath::try_from_path(self.path).cannot("find", self.path)?);
        let asset = intake.add_binary(Staged { file, content: self.asset.into() }, self.name, self.asset.version)?;
        // What runs on the controllers may need a library that this host lacks.
        let runs = version::confirm(self.job, intake, self.name, &asset, Arch::HOST);
        if runs.is_err() {
            files::remove_file(&intake.store.path(&asset, self.name))?;
        }
        runs.map(drop)
    }

    async fn attempt(&self) -> Result<File> {
        let path = self.path;
        let wanted = Content::from(self.asset);
        let opened = OpenOptions::new().create(true).read(true).append(true).mode(0o600).open(path);
        let mut file = opened.cannot("write", path)?;
        let mut hashing = Hashing::new(io::sink());
        let mut done = io::copy(&mut file, &mut hashing).cannot("read", path)?;
        if done == wanted.size && Content::of_file(path).cannot("read", path)? == wanted {
            return Ok(file);
        }
        let mut download = self.watch(self.client.download(&format!("{ASSETS}/{}", wanted.sha256), done)).await?;
        if download.start != done {
            file.set_len(0).cannot("write", path)?;
            hashing = Hashing::new(io::sink());
            done = 0;
        }
        let mut reported = Instant::now();
        while done <= wanted.size
            && let Some(chunk) = self.watch(download.chunk()).await?
        {
            file.write_all(&chunk).and_then(|()| hashing.write_all(&chunk)).cannot("write", path)?;
            done += chunk.len() as u64;
            if reported.elapsed() >= PROGRESS_INTERVAL || done == wanted.size {
                self.job.event(Event::Progress { name: self.name.into(), done, total: Some(wanted.size) });
                reported = Instant::now();
            }
        }
        if hashing.finish() == wanted {
            return Ok(file);
        }
        // Either that controller's copy is damaged, or a power cut has spoiled the part that was here.
        files::remove_file(path)?;
        Err(Error::transient(format!("{} from {} has the wrong digest", self.name, download.distrust())))
    }

    async fn watch<T>(&self, answer: impl Future<Output = Result<T, evenkeel_transport::Error>>) -> Result<T> {
        self.job.unless_cancelled(answer).await?.map_err(|error| {
            let is_final = matches!(error.code(), Some(Code::Removed | Code::Forbidden));
            let message = format!("cannot get {} from the cluster: {error}", self.name);
            if is_final { Error::permanent(message) } else { Error::transient(message) }
        })
    }
}
