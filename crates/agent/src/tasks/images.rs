//! Keeps images that no registry can bring back in containerd: ours, and those in the operator's archives.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{self, BufRead, BufReader, Read},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use evenkeel_host::files;
use evenkeel_plan::{
    layout::{CONTAINERD_SOCKET, IMAGES},
    stages::Imports,
    status::Progress,
    volumes::HELPER_IMAGE,
};
use serde::{Deserialize, Serialize};
use tokio::task::spawn_blocking;
use tracing::{info, warn};

use crate::{
    clients::{
        Asking, SharedClients,
        cri::{ImageSpec, ImageStatusRequest, RemoveImageRequest, image_service_client::ImageServiceClient},
    },
    fetch::{BuiltIn, Image},
    worker::{Fault, Report, Task, eager_pause},
};

/// What was imported since the host booted, so that a restarted agent need not do it again.
const LEDGER: &str = "/run/evenkeel/agent/imports.json";
/// In containerd's root: the names of built-in images whose files may not be on the disk yet.
const UNSYNCED: &str = "evenkeel-unsynced";
const ENDINGS: [&str; 5] = [".tar", ".tar.gz", ".tgz", ".tar.zst", ".tzst"];
/// The pause before a failed import is tried again grows to this. It starts short, as the fault may be containerd's.
const LONGEST_PAUSE: Duration = Duration::from_secs(300);
/// The kubelet learns of an import through an event, a moment after it.
const SHOWS_UP_WITHIN: Duration = Duration::from_secs(10);

#[derive(Clone, PartialEq)]
pub struct Runtime {
    pub ctr: PathBuf,
    /// From 2.0 on, ctr hands imports to a service unless it is told not to, and reports them in other words.
    pub needs_local_flag: bool,
    pub pid: u32,
}

pub struct OwnImages {
    pub clients: SharedClients,
    pub containerd_root: PathBuf,
    /// The helper image that has been given the name by which volumes' pods know it.
    pub tagged: Option<String>,
}

impl Task for OwnImages {
    type Input = (Runtime, BuiltIn);
    type Output = Imports;
    const DOING: &'static str = "importing the built-in images";
    const EVERY: Duration = Duration::from_secs(5);

    /// containerd does not sync what it unpacks, so a power cut can leave an image that is listed and has empty files.
    /// An import is therefore noted until it is on the disk, and one that is still noted is done again.
    async fn run(&mut self, (runtime, images): &Self::Input, report: &Report<'_, Imports>) -> Result<Imports, Fault> {
        for name in fs::read_to_string(self.note()).unwrap_or_default().lines() {
            let request = RemoveImageRequest { image: Some(ImageSpec { image: name.into() }) };
            ImageServiceClient::new(self.clients.get()?.cri.clone())
                .remove_image(request)
                .await
                .asking("remove an image")?;
        }
        self.import_durably(runtime, &self.missing(&[&images.pause, &images.helper]).await?).await?;
        let rest = self.missing(&[&images.coredns]).await?;
        if !rest.is_empty() {
            report(Progress::Done(Imports::ForTheProbe));
            self.import_durably(runtime, &rest).await?;
        }
        if self.tagged.as_ref() != Some(&images.helper.name) || !is_present(&self.clients, HELPER_IMAGE).await? {
            report(Progress::Done(Imports::All));
            let (runtime, helper) = (runtime.clone(), images.helper.name.clone());
            spawn_blocking(move || tag_helper(&runtime, &helper)).await??;
            self.tagged = Some(images.helper.name.clone());
        }
        Ok(Imports::All)
    }
}

impl OwnImages {
    fn note(&self) -> PathBuf {
        self.containerd_root.join(UNSYNCED)
    }

    async fn missing(&self, images: &[&Image]) -> Result<Vec<Image>> {
        let mut missing = Vec::new();
        for &image in images {
            if !is_present(&self.clients, &image.name).await? {
                missing.push(image.clone());
            }
        }
        Ok(missing)
    }

    async fn import_durably(&self, runtime: &Runtime, images: &[Image]) -> Result<()> {
        if !images.is_empty() {
            let (note, names) =
                (self.note(), images.iter().map(|image| format!("{}\n", image.name)).collect::<String>());
            spawn_blocking(move || files::ensure_file(&note, names.as_bytes(), 0o600)).await??;
            for Image { archive, name } in images {
                if let Err(error) = import(&self.clients, runtime, archive, Some(name)).await {
                    let archive = archive.clone();
                    spawn_blocking(move || remove_if_damaged(&archive)).await??;
                    return Err(error);
                }
            }
            let root = File::open(&self.containerd_root)?;
            spawn_blocking(move || rustix::fs::syncfs(root)).await??;
        }
        let note = self.note();
        if files::remove_file(&note)? {
            spawn_blocking(move || files::sync_parent(&note)).await??;
        }
        Ok(())
    }
}

/// The assets task builds a missing archive again. An intact one stays: on a full disk it could not be.
fn remove_if_damaged(archive: &Path) -> Result<()> {
    let digest = evenkeel_assets::sha256_of_file(archive)?.to_string();
    if !archive.parent().is_some_and(|folder| folder.ends_with(digest)) {
        files::remove_file(archive)?;
    }
    Ok(())
}

pub struct Archives {
    clients: SharedClients,
    imported: BTreeMap<PathBuf, Imported>,
    refused: BTreeMap<PathBuf, Refused>,
}

struct Refused {
    stamp: Stamp,
    at: Instant,
    pause: Duration,
    message: String,
}

/// Size and time of change.
type Stamp = (u64, i64, i64);

#[derive(Serialize, Deserialize)]
struct Imported {
    stamp: Stamp,
    names: Vec<String>,
}

impl Archives {
    pub fn new(clients: SharedClients) -> Self {
        let imported = fs::read(LEDGER).ok().and_then(|bytes| serde_json::from_slice(&bytes).ok()).unwrap_or_default();
        Self { clients, imported, refused: BTreeMap::new() }
    }

    async fn is_settled(&self, path: &Path, stamp: Stamp) -> Result<bool> {
        if self.refused.get(path).is_some_and(|last| last.stamp == stamp && last.at.elapsed() < last.pause) {
            return Ok(true);
        }
        let Some(imported) = self.imported.get(path).filter(|imported| imported.stamp == stamp) else {
            return Ok(false);
        };
        for name in &imported.names {
            if !is_present(&self.clients, name).await? {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

impl Task for Archives {
    /// With the archives that the config names.
    type Input = (Runtime, Vec<PathBuf>);
    /// A warning for each archive that cannot be imported. One bad file must not make the node unhealthy.
    type Output = Vec<String>;
    const DOING: &'static str = "importing the images folder";
    const EVERY: Duration = Duration::from_secs(3);

    async fn run(
        &mut self,
        (runtime, named): &Self::Input,
        report: &Report<'_, Vec<String>>,
    ) -> Result<Vec<String>, Fault> {
        let archives = list_archives(named);
        self.refused.retain(|path, _| archives.contains_key(path));
        self.imported.retain(|path, _| archives.contains_key(path));
        for (path, stamp) in archives {
            if self.is_settled(&path, stamp).await? {
                continue;
            }
            report(Progress::Working(format!("importing {}", path.display())));
            match import(&self.clients, runtime, &path, None).await {
                Ok(names) => {
                    self.refused.remove(&path);
                    self.imported.insert(path, Imported { stamp, names });
                    files::ensure_file(Path::new(LEDGER), &serde_json::to_vec(&self.imported)?, 0o600)?;
                }
                Err(error) => {
                    let message = format!("{error:#}");
                    let last = self.refused.remove(&path);
                    if last.as_ref().is_none_or(|last| last.message != message) {
                        warn!("{message}");
                    }
                    let pause = last.map_or(Self::EVERY, |last| (last.pause * 2).min(LONGEST_PAUSE));
                    self.refused.insert(path, Refused { stamp, at: Instant::now(), pause, message });
                }
            }
        }
        Ok(self.refused.values().map(|refused| refused.message.clone()).collect())
    }
}

fn list_archives(named: &[PathBuf]) -> BTreeMap<PathBuf, Stamp> {
    let stamped = |path: PathBuf| {
        let name = path.file_name()?.to_str()?;
        let found = fs::metadata(&path).ok().filter(fs::Metadata::is_file)?;
        let is_archive = !name.starts_with('.') && ENDINGS.iter().any(|ending| name.ends_with(ending));
        is_archive.then(|| (path.clone(), (found.len(), found.mtime(), found.mtime_nsec())))
    };
    let placed = fs::read_dir(IMAGES).into_iter().flatten().flatten().map(|entry| entry.path());
    placed.chain(named.iter().cloned()).filter_map(stamped).collect()
}

async fn is_present(clients: &SharedClients, name: &str) -> Result<bool> {
    let request = ImageStatusRequest { image: Some(ImageSpec { image: name.into() }) };
    let answer = ImageServiceClient::new(clients.get()?.cri.clone()).image_status(request).await;
    Ok(answer.asking("ask containerd for an image")?.into_inner().image.is_some())
}

/// Imports and pins an archive's images, and gives their names once the kubelet can see them.
async fn import(
    clients: &SharedClients,
    runtime: &Runtime,
    archive: &Path,
    known_name: Option<&str>,
) -> Result<Vec<String>> {
    let (runtime, path, known_name) = (runtime.clone(), archive.to_owned(), known_name.map(String::from));
    let names = spawn_blocking(move || import_with_ctr(&runtime, &path, known_name)).await?;
    let names = names.with_context(|| format!("cannot import {}", archive.display()))?;
    let since = Instant::now();
    for name in &names {
        while !is_present(clients, name).await? {
            if since.elapsed() > SHOWS_UP_WITHIN {
                bail!(
                    "{} was imported, but {name} cannot be used; is it built for this architecture?",
                    archive.display()
                );
            }
            tokio::time::sleep(eager_pause(since)).await;
        }
    }
    info!("imported {} from {}", names.join(", "), archive.display());
    Ok(names)
}

impl Runtime {
    fn images(&self) -> Command {
        let mut command = Command::new(&self.ctr);
        command.env_clear().args(["--address", CONTAINERD_SOCKET, "--namespace", "k8s.io", "images"]);
        command.stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }
}

fn tag_helper(runtime: &Runtime, helper: &str) -> Result<()> {
    let local = runtime.needs_local_flag.then_some("--local");
    let output = runtime.images().args(["tag", "--force"]).args(local).args([helper, HELPER_IMAGE]).output()?;
    if !output.status.success() {
        bail!("cannot name the helper image: {}", String::from_utf8_lossy(&output.stderr).trim());
    }
    Ok(())
}

fn import_with_ctr(runtime: &Runtime, archive: &Path, known_name: Option<String>) -> Result<Vec<String>> {
    let ctr = || runtime.images();
    let mut content = decompressed(archive)?;
    let mut child = ctr()
        .arg("import")
        .args(runtime.needs_local_flag.then_some("--local"))
        .arg("-")
        .stdin(Stdio::piped())
        .spawn()?;
    let mut stdin = child.stdin.take().context("ctr has no input")?;
    let feeding = std::thread::spawn(move || io::copy(&mut content, &mut stdin));
    let output = child.wait_with_output()?;
    if let Ok(Err(error)) = feeding.join()
        && error.kind() != io::ErrorKind::BrokenPipe
    {
        return Err(error.into());
    }
    if !output.status.success() {
        bail!("{}", String::from_utf8_lossy(&output.stderr).lines().last().unwrap_or("ctr failed"));
    }
    let said = String::from_utf8_lossy(&output.stdout);
    let names: Vec<String> =
        said.lines().filter_map(|line| Some(line.strip_prefix("unpacking ")?.split(' ').next()?.into())).collect();
    // ctr's wording is no contract, and the node's start must not hang on it.
    let names = known_name.map_or(names, |name| vec![name]);
    if names.is_empty() {
        bail!("it names no image; save the image by its name, not by its ID");
    }
    for name in &names {
        // The kubelet never collects a pinned image. Where containerd is too old to say so, it is imported again.
        ctr().args(["label", name, "io.cri-containerd.pinned=pinned"]).output()?;
    }
    Ok(names)
}

fn decompressed(archive: &Path) -> io::Result<Box<dyn Read + Send>> {
    let mut file = BufReader::new(File::open(archive)?);
    Ok(match file.fill_buf()? {
        [0x1f, 0x8b, ..] => Box::new(flate2::bufread::MultiGzDecoder::new(file)),
        [0x28, 0xb5, 0x2f, 0xfd, ..] => Box::new(zstd::Decoder::with_buffer(file)?),
        _ => Box::new(file),
    })
}
