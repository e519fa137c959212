//! Puts an archive's images into containerd with `ctr`, and asks whether the kubelet can see them.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Read},
    path::{Path, PathBuf},
    process::{ChildStdin, Command, Output, Stdio},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use evenkeel_api::layout::CONTAINERD_SOCKET;
use evenkeel_host::process::priority;
use evenkeel_plan::storage::HELPER_IMAGE;
use tokio::task::spawn_blocking;
use tracing::info;

use crate::{
    clients::{
        RequestContext, SharedClients,
        cri::{ImageSpec, ImageStatusRequest, image_service_client::ImageServiceClient},
    },
    runtime::reconciler::eager_pause,
};

/// The kubelet learns of an import through an event, a moment after it.
const VISIBLE_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, PartialEq)]
pub struct Runtime {
    pub ctr: PathBuf,
    /// From 2.0 on, ctr hands imports to a service unless it is told not to, and reports them in other words.
    pub needs_local_flag: bool,
    pub pid: u32,
}

pub async fn is_present(clients: &SharedClients, name: &str) -> Result<bool> {
    let request = ImageStatusRequest { image: Some(ImageSpec { image: name.into() }) };
    let answer = ImageServiceClient::new(clients.get()?.cri.clone()).image_status(request).await;
    Ok(answer.failed_to("ask containerd for an image")?.into_inner().image.is_some())
}

/// Imports and pins an archive's images, and gives their names once the kubelet can see them.
pub async fn import(
    clients: &SharedClients,
    runtime: &Runtime,
    archive: &Path,
    known_name: Option<&str>,
) -> Result<Vec<String>> {
    let runtime = runtime.clone();
    let path = archive.to_owned();
    let known_name = known_name.map(String::from);
    let names = spawn_blocking(move || import_with_ctr(&runtime, &path, known_name)).await?;
    let names = names.with_context(|| format!("cannot import {}", archive.display()))?;
    let since = Instant::now();
    for name in &names {
        while !is_present(clients, name).await? {
            if since.elapsed() > VISIBLE_TIMEOUT {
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
    fn command(&self, subject: &str) -> Command {
        let mut command = Command::new(&self.ctr);
        command.env_clear().args(["--address", CONTAINERD_SOCKET, "--namespace", "k8s.io", subject]);
        command.stdout(Stdio::piped()).stderr(Stdio::piped());
        priority::drop_oom_protection(&mut command);
        command
    }

    /// Imports the archive that `write` writes, and returns what ctr has printed.
    pub fn import(&self, write: impl FnOnce(&mut ChildStdin) -> io::Result<()> + Send) -> Result<String> {
        let local = self.needs_local_flag.then_some("--local");
        let mut child = self.command("images").arg("import").args(local).arg("-").stdin(Stdio::piped()).spawn()?;
        let mut stdin = child.stdin.take().context("ctr has no input")?;
        let (output, written) = thread::scope(|scope| {
            let feeding = scope.spawn(move || write(&mut stdin));
            (child.wait_with_output(), feeding.join())
        });
        if let Ok(Err(error)) = written
            && error.kind() != io::ErrorKind::BrokenPipe
        {
            return Err(error.into());
        }
        printed(output?)
    }

    /// The kubelet never garbage-collects a pinned image. If containerd is too old for pins, a collected image is
    /// imported again.
    pub fn pin(&self, name: &str) -> Result<()> {
        self.command("images").args(["label", name, "io.cri-containerd.pinned=pinned"]).output()?;
        Ok(())
    }

    /// `subject` is `images` or `content`. What is already gone is no error.
    pub fn remove<'a>(&self, subject: &str, names: impl IntoIterator<Item = &'a String>) -> Result<()> {
        let mut names = names.into_iter().peekable();
        if names.peek().is_some() {
            printed(self.command(subject).arg("rm").args(names).output()?)?;
        }
        Ok(())
    }
}

fn printed(output: Output) -> Result<String> {
    if !output.status.success() {
        bail!("{}", String::from_utf8_lossy(&output.stderr).lines().last().unwrap_or("ctr failed"));
    }
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

/// containerd does not sync what an import unpacks.
pub fn sync_store(root: &Path) -> Result<()> {
    Ok(rustix::fs::syncfs(File::open(root)?)?)
}

pub fn tag_helper(runtime: &Runtime, helper: &str) -> Result<()> {
    let local = runtime.needs_local_flag.then_some("--local");
    let output =
        runtime.command("images").args(["tag", "--force"]).args(local).args([helper, HELPER_IMAGE]).output()?;
    printed(output).context("cannot name the helper image")?;
    Ok(())
}

fn import_with_ctr(runtime: &Runtime, archive: &Path, known_name: Option<String>) -> Result<Vec<String>> {
    let mut content = decompressed(archive)?;
    let stdout = runtime.import(move |input| io::copy(&mut content, input).map(drop))?;
    let names: Vec<String> =
        stdout.lines().filter_map(|line| Some(line.strip_prefix("unpacking ")?.split(' ').next()?.into())).collect();
    // ctr's output is not a stable interface, so the node's start must not depend on it.
    let names = known_name.map_or(names, |name| vec![name]);
    if names.is_empty() {
        bail!("it names no image; save the image by its name, not by its ID");
    }
    for name in &names {
        runtime.pin(name)?;
    }
    Ok(names)
}

pub fn decompressed(archive: &Path) -> io::Result<Box<dyn Read + Send>> {
    let mut file = BufReader::new(File::open(archive)?);
    Ok(match file.fill_buf()? {
        [0x1f, 0x8b, ..] => Box::new(flate2::bufread::MultiGzDecoder::new(file)),
        [0x28, 0xb5, 0x2f, 0xfd, ..] => Box::new(zstd::Decoder::with_buffer(file)?),
        _ => Box::new(file),
    })
}
