//! One verified file from a server that may fail, stall or hang up.

use std::{
    fs::{self, File, OpenOptions},
    io::Write,
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use evenkeel_config::Sha256;
use evenkeel_host::{files, mounts};
use reqwest::{Client, Response, StatusCode, header};

use crate::{
    digest::{Content, sha256_of_file},
    error::{Cannot, Error, Result},
    http::{cause, refusal},
    job::{Event, Job, TICK},
    request::{Remote, is_http, s3_url, shown},
    s3::{self, Bucket},
    store::{DOWNLOADS, Intake},
};

pub(crate) const PROGRESS_INTERVAL: Duration = Duration::from_millis(250);
/// A caching mirror can be silent until it has the whole file, so each stall doubles the timeout, up to this factor.
const MAX_TIMEOUT_FACTOR: u32 = 32;

/// What a download leaves free, or a twentieth of a smaller disk: etcd may be on it.
const RESERVE: u64 = 256 << 20;

/// Returns a file with the right digest. It stays until [`discard`], so that a kill loses none of it.
pub(crate) fn fetch(job: &Job, intake: &Intake, remote: &Remote) -> Result<PathBuf> {
    let in_s3 = s3_url(&remote.url).transpose().map_err(Error::permanent)?;
    if !is_http(&remote.url) && in_s3.is_none() {
        return local(remote);
    }
    let path = intake.store.open_directory(DOWNLOADS)?.0.join(format!("{}-{}", remote.name, remote.sha256));
    if sha256_of_file(&path).is_ok_and(|found| found == remote.sha256) {
        return Ok(path);
    }
    // Asynchronous inside, because a blocking read could not be cancelled.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().cannot("start on", &path)?;
    let object = in_s3.map(|url| Bucket::from_environment(&url).map(|bucket| (bucket, url.key))).transpose()?;
    let client = match &object {
        Some((bucket, _)) => bucket.client_builder()?.build().map_err(s3::unusable)?,
        None => job.clients.get(&remote.url)?,
    };
    let mut download = Download {
        job,
        remote,
        object,
        client,
        path: &path,
        timeout_factor: 1,
        mismatch_size: 0,
        mismatches: 0,
        transfer: Transfer::Pieces,
    };
    let mut delays = job.pace.backoff();
    let mut furthest = 0;
    let outcome = loop {
        let Err(error) = runtime.block_on(download.attempt()) else { break Ok(()) };
        if size_of(&path) > furthest {
            delays = job.pace.backoff();
            furthest = size_of(&path);
        }
        if let Err(error) = job.back_off(remote.name, error, &mut delays) {
            break Err(error);
        }
    };
    // A name lookup cannot be interrupted, and need not be waited for.
    runtime.shutdown_background();
    outcome.map(|()| path)
}

/// Removes a download whose binaries are in the store. A file of the operator's own is left alone.
pub(crate) fn discard(intake: &Intake, path: &Path) {
    if path.starts_with(intake.store.root().join(DOWNLOADS)) {
        let _ = fs::remove_file(path);
    }
}

/// Removes what abandoned requests left half done.
pub(crate) fn discard_all(intake: &Intake) {
    let _ = fs::remove_dir_all(intake.store.root().join(DOWNLOADS));
}

fn local(remote: &Remote) -> Result<PathBuf> {
    let path = remote.url.to_file_path().unwrap_or_default();
    let found = open_regular(&path).and_then(|_| sha256_of_file(&path).cannot("read", &path));
    match found.map_err(|error| error.at(remote.url_field.clone()))? {
        found if found == remote.sha256 => Ok(path),
        found => Err(wrong_digest(&path.display().to_string(), found, remote.sha256).at(remote.sha256_field.clone())),
    }
}

/// Refuses pipes and devices, which could block or never end.
pub(crate) fn open_regular(path: &Path) -> Result<File> {
    if !fs::metadata(path).cannot("read", path)?.is_file() {
        return Err(Error::permanent(format!("{} is not a regular file", path.display())));
    }
    File::open(path).cannot("read", path)
}

pub(crate) fn wrong_digest(what: &str, found: Sha256, wanted: Sha256) -> Error {
    Error::permanent(format!("{what} has the wrong digest: its sha256 is {found}, not {wanted}"))
        .with_hint("nothing from it was used; check that it is the file you meant, and that the digest is that file's")
}

pub(crate) fn size_of(path: &Path) -> u64 {
    fs::metadata(path).map_or(0, |found| found.len())
}

/// How a file arrived, which decides whether the transfer may be to blame for a wrong digest.
#[derive(Clone, Copy)]
enum Transfer {
    /// In one response that said where it ended.
    Whole,
    /// The pieces may be of different files, or damaged by a power cut.
    Pieces,
    /// In a response with no length, whose end cannot be told from a cut.
    Unframed,
}

struct Download<'a> {
    job: &'a Job<'a>,
    remote: &'a Remote<'a>,
    /// The bucket and the key, if it is in S3.
    object: Option<(Bucket, String)>,
    client: Client,
    path: &'a Path,
    timeout_factor: u32,
    /// The size of the last download that had a wrong digest.
    mismatch_size: u64,
    /// How many downloads in a row have had that size and a wrong digest.
    mismatches: u32,
    /// How the file on the disk was transferred.
    transfer: Transfer,
}

impl Download<'_> {
    async fn attempt(&mut self) -> Result<()> {
        let have = size_of(self.path);
        let url =
            self.object.as_ref().map_or_else(|| self.remote.url.clone(), |(bucket, key)| bucket.download_url(key));
        let mut request = self.client.get(url);
        if have > 0 {
            request = request.header(header::RANGE, format!("bytes={have}-"));
        }
        let response = self.watch(request.send()).await?;
        let range = content_range(&response);
        let (start, total) = match response.status() {
            StatusCode::OK => (0, response.content_length()),
            StatusCode::PARTIAL_CONTENT => match range {
                Some((start, total)) if start <= have => (start, total),
                _ => return self.start_over(self.transient_error("sent another range than the one asked for")),
            },
            StatusCode::RANGE_NOT_SATISFIABLE if have > 0 => return self.verify(self.transfer),
            status if self.object.is_some() => return Err(self.refused_by_s3(status, response).await),
            status => return Err(self.refused(status)),
        };
        let is_chunked = response.headers().contains_key(header::TRANSFER_ENCODING);
        self.transfer = Transfer::Pieces;
        self.receive(response, start, total).await?;
        self.verify(match start {
            _ if total.is_none() && !is_chunked => Transfer::Unframed,
            0 => Transfer::Whole,
            _ => Transfer::Pieces,
        })
    }

    async fn receive(&mut self, mut response: Response, start: u64, total: Option<u64>) -> Result<()> {
        let opened = OpenOptions::new().create(true).append(true).mode(0o600).open(self.path);
        let mut file = opened.and_then(|file| file.set_len(start).map(|()| file)).cannot("write", self.path)?;
        let job = self.job;
        let name = self.remote.name;
        let report = |done, total| job.event(Event::Progress { name: name.into(), done, total });
        let mut done = start;
        let mut reported = Instant::now();
        report(done, total);
        while let Some(chunk) = self.watch(response.chunk()).await? {
            // A wrong digest shows only at the end of the file, and a server could send forever.
            self.check_free_space(total.unwrap_or(0).saturating_sub(done).max(chunk.len() as u64))?;
            file.write_all(&chunk).cannot("write", self.path)?;
            done += chunk.len() as u64;
            if reported.elapsed() >= PROGRESS_INTERVAL {
                report(done, total);
                reported = Instant::now();
            }
        }
        if total.is_some_and(|total| done < total) {
            return Err(self.transient_error("sent only a part of the file"));
        }
        report(done, Some(done));
        Ok(())
    }

    fn check_free_space(&self, bytes: u64) -> Result<()> {
        let disk = mounts::disk(self.path, &[])?;
        if fits(bytes, disk.free_bytes, disk.total_bytes) {
            return Ok(());
        }
        let size = size_of(self.path).saturating_add(bytes).div_ceil(1 << 20);
        let directory = self.path.display();
        self.start_over(
            self.transient_error(&format!(
                "takes {size} MiB or more, and would fill the disk at {directory}; make room"
            )),
        )
    }

    /// Awaits the server, but not beyond a stall or a cancellation.
    async fn watch<T>(&mut self, answer: impl Future<Output = reqwest::Result<T>>) -> Result<T> {
        let since = Instant::now();
        let limit = self.job.pace.stall * self.timeout_factor;
        let mut answer = std::pin::pin!(answer);
        while since.elapsed() < limit {
            self.job.check_cancelled()?;
            if let Ok(answer) = tokio::time::timeout(TICK, &mut answer).await {
                return answer.map_err(|error| {
                    let what = if error.is_body() || error.is_decode() { "was cut off" } else { "cannot be reached" };
                    self.transient_error(&format!("{what}: {}", cause(error)))
                });
            }
        }
        if size_of(self.path) == 0 {
            self.timeout_factor = (self.timeout_factor * 2).min(MAX_TIMEOUT_FACTOR);
        }
        Err(self.transient_error(&format!("stalled for {:.0} s", limit.as_secs_f64())))
    }

    fn verify(&mut self, transfer: Transfer) -> Result<()> {
        let Content { sha256: found, size } = Content::of_file(self.path).cannot("read", self.path)?;
        if found == self.remote.sha256 {
            return Ok(());
        }
        self.transfer = transfer;
        self.mismatches = if size == self.mismatch_size { self.mismatches + 1 } else { 1 };
        self.mismatch_size = size;
        let tries = match transfer {
            Transfer::Whole if !self.remote.awaited => 1,
            Transfer::Pieces => 4,
            Transfer::Whole => 5,
            Transfer::Unframed => 10,
        };
        let error = wrong_digest(&shown(&self.remote.url), found, self.remote.sha256);
        match transfer {
            _ if self.mismatches >= tries => self.start_over(error.at(self.remote.sha256_field.clone())),
            Transfer::Unframed => Err(self.transient_error("has the wrong digest, or was cut off")),
            // It may be half uploaded. Asking for the rest finds that out without another whole download.
            Transfer::Whole => Err(self.transient_error("has the wrong digest, or is still being uploaded")),
            Transfer::Pieces => self.start_over(Error::transient(error.to_string())),
        }
    }

    fn start_over(&self, error: Error) -> Result<()> {
        files::remove_file(self.path)?;
        Err(error)
    }

    fn transient_error(&self, what: &str) -> Error {
        Error::transient(format!("{} {what}", shown(&self.remote.url)))
    }

    /// A missing object is waited for, but wrong credentials are a permanent error.
    async fn refused_by_s3(&mut self, status: StatusCode, mut response: Response) -> Error {
        let answer = self.watch(response.chunk()).await.ok().flatten().unwrap_or_default();
        let answer = String::from_utf8_lossy(&answer);
        match &self.object {
            Some((bucket, key)) if !bucket.may_lack_object(&answer) => bucket.refusal(key, status, &answer),
            _ => self.refused(status),
        }
    }

    fn refused(&self, status: StatusCode) -> Error {
        let error = refusal(&self.remote.url, status);
        if self.remote.awaited && error.is_not_found() {
            return self.transient_error(&format!("is not there yet ({status})"));
        }
        error.at(self.remote.url_field.clone())
    }
}

fn fits(bytes: u64, free: u64, disk_size: u64) -> bool {
    // Some file systems tell no size at all.
    disk_size == 0 || bytes <= free.saturating_sub(RESERVE.min(disk_size / 20))
}

/// The first byte and the whole length, from `bytes 100-199/200`.
fn content_range(response: &Response) -> Option<(u64, Option<u64>)> {
    let range = response.headers().get(header::CONTENT_RANGE)?.to_str().ok()?.strip_prefix("bytes ")?;
    Some((range.split_once('-')?.0.parse().ok()?, range.split_once('/')?.1.parse().ok()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_download_leaves_a_reserve_that_suits_the_disk() {
        let fits = |bytes: u64, free: u64, size: u64| fits(bytes << 20, free << 20, size << 20);
        assert_eq!([fits(100, 356, 50_000), fits(100, 355, 50_000)], [true, false]);
        assert_eq!([fits(100, 150, 1000), fits(100, 149, 1000)], [true, false]);
        assert!(fits(100, 0, 0));
    }
}
