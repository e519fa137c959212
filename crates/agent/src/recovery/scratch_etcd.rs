//! Makes the data of a new etcd cluster with one member, in a private directory beside the data that it is to replace.

use std::{
    fs::{self, File},
    io::Write,
    os::fd::AsRawFd,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use evenkeel_host::{child::Child, files, logs, tree, walk};
use evenkeel_plan::{etcd::disk_reserve::LEAST_ROOM, recovery::epoch::first_revision};
use tokio::time::{sleep, timeout};
use tonic::transport::Endpoint;

use super::{log::Log, revision};
use crate::{
    clients::{
        Asking,
        etcd::{
            Etcd,
            api::{
                AlarmRequest, Ignored, ResponseHeader, alarm_request::Action, maintenance_client::MaintenanceClient,
            },
        },
    },
    unix_time,
};

/// Below the workshop's directory, the new `member` directory.
pub(super) const RESULT: &str = "new/member";
/// etcd takes a Unix socket's name only in the form of a host and a port.
const SOCKET: &str = "client:0";
/// It may have a large database to read, and a long log to apply.
const STARTS_WITHIN: Duration = Duration::from_secs(600);

pub struct ScratchEtcd {
    pub directory: PathBuf,
    pub etcd: PathBuf,
    /// `etcdutl`, or before 3.6 `etcdctl`.
    pub restorer: PathBuf,
}

/// A running etcd that has no network port and no certificate, so that it and its old peers cannot reach each other.
pub struct Private {
    pub(super) etcd: Etcd,
    /// In hexadecimal.
    pub member_id: String,
    _process: Child,
    _directory: File,
}

impl ScratchEtcd {
    /// Removes all that was made here.
    pub fn clear(&self) -> Result<()> {
        remove(&self.directory)
    }

    /// Makes a snapshot with every write that a stopped member has, in its database or only in its log.
    pub async fn salvage(&self, member: &Path) -> Result<PathBuf> {
        self.clear()?;
        let copy = self.directory.join("old");
        let snapshot = self.directory.join("snapshot.db");
        files::ensure_dir(&self.directory, 0o700)?;
        // Without a database etcd may begin an empty one, and apply to it what little the log still holds.
        let database = member.join("snap/db");
        ensure!(fs::metadata(&database).is_ok_and(|it| it.len() > 0), "{} is gone", database.display());
        let size = |path: &Path| fs::metadata(path).map_or(0, |it| it.len());
        self.ensure_room(walk::entries(member).iter().map(|entry| size(&entry.path)).sum::<u64>() + size(&database))?;
        copy_tree(member, &copy.join("member"))?;
        Log::read(&copy.join("member"))?.commit_all()?;
        let private = self.start("old", &["--force-new-cluster"]).await?;
        let mut maintenance = MaintenanceClient::new(private.etcd.channel.clone());
        let mut parts = maintenance.snapshot(Ignored {}).await.asking("read etcd's data")?.into_inner();
        let cannot_write = || format!("cannot write {}", snapshot.display());
        let mut file = File::create(&snapshot).with_context(cannot_write)?;
        while let Some(part) = parts.message().await.asking("read etcd's data")? {
            file.write_all(&part.blob).with_context(cannot_write)?;
        }
        drop(private);
        remove(&copy)?;
        Ok(snapshot)
    }

    /// Makes a cluster with a new ID from a snapshot, and starts it. What it has acknowledged is on the disk.
    pub async fn rebuild(&self, snapshot: &Path, name: &str, peer_url: &str) -> Result<Private> {
        files::ensure_dir(&self.directory, 0o700)?;
        remove(&self.directory.join("new"))?;
        self.ensure_room(fs::metadata(snapshot).with_context(|| format!("cannot read {}", snapshot.display()))?.len())?;
        let mut args = vec![
            std::path::absolute(snapshot)?.display().to_string(),
            "--data-dir=new".into(),
            format!("--name={name}"),
            format!("--initial-cluster={name}={peer_url}"),
            format!("--initial-advertise-peer-urls={peer_url}"),
            format!("--initial-cluster-token={}", evenkeel_pki::random_id()?),
        ];
        let can_leap = self.snapshot_command("restore", &["--help".into()])?.contains("--bump-revision");
        if can_leap {
            let from = self.revision_in(&args[0])?;
            let bump = first_revision(from, unix_time()) - from;
            args.extend([format!("--bump-revision={bump}"), "--mark-compacted".into()]);
        }
        self.snapshot_command("restore", &args)?;
        let private = self.start("new", &[]).await?;
        if can_leap { Ok(private) } else { self.leap(private).await }
    }

    async fn leap(&self, private: Private) -> Result<Private> {
        // A write in between, as when a lease runs out, does no harm: its revision is far below the new one too.
        let from = header(&private.etcd).await?.revision;
        private.etcd.compact(from).await?;
        drop(private);
        let to = first_revision(from, unix_time());
        revision::leap(&self.directory.join(RESULT).join("snap/db"), from, to)?;
        let private = self.start("new", &[]).await?;
        ensure!(header(&private.etcd).await?.revision >= to, "etcd has not taken up the raised revision");
        Ok(private)
    }

    fn revision_in(&self, snapshot: &str) -> Result<i64> {
        let printed = self.snapshot_command("status", &[snapshot.into(), "--write-out=json".into()])?;
        let revision = |line| serde_json::from_str::<serde_json::Value>(line).ok()?["revision"].as_i64();
        printed.lines().rev().find_map(revision).context("etcd does not say at which revision the data ends")
    }

    /// The old member may still be running on the same disk.
    fn ensure_room(&self, bytes: u64) -> Result<()> {
        let disk = rustix::fs::statvfs(&self.directory)?;
        let free = disk.f_bavail.saturating_mul(disk.f_frsize);
        let needed = bytes.saturating_add(LEAST_ROOM);
        let directory = self.directory.display();
        let lacking = needed.saturating_sub(free).div_ceil(1 << 20);
        ensure!(lacking == 0, "the disk of {directory} has too little room for the new data; free {lacking} MiB more");
        Ok(())
    }

    fn snapshot_command(&self, verb: &str, args: &[String]) -> Result<String> {
        let log = self.directory.join("restore.log");
        let args = [&["snapshot".into(), verb.into()], args].concat();
        let status = Child::spawn(&self.restorer, &args, &self.directory, &log)?.wait()?;
        ensure!(status.success(), "{} cannot restore the data: {}", self.restorer.display(), last_words(&log));
        Ok(logs::tail(&log, 0, 64 << 10)?)
    }

    async fn start(&self, data: &str, more: &[&str]) -> Result<Private> {
        let fixed = [
            "--listen-peer-urls=unix://peer:0",
            "--enable-grpc-gateway=false",
            "--logger=zap",
            "--heartbeat-interval=20",
            "--election-timeout=200",
            // A full quota is the running member's to deal with.
            "--quota-backend-bytes=-1",
        ];
        let mut args: Vec<_> = fixed.iter().chain(more).map(ToString::to_string).collect();
        args.push(format!("--data-dir={data}"));
        args.extend(["listen", "advertise"].map(|what| format!("--{what}-client-urls=unix://{SOCKET}")));
        // 3.4 does not replace the sockets of a process that was killed.
        tree::clear(&self.directory, |name| name.ends_with(":0"))?;
        let log = self.directory.join("etcd.log");
        let mut process = Child::spawn(&self.etcd, &args, &self.directory, &log)?;
        // A socket's path is short, and the directory's need not be.
        let directory = File::open(&self.directory)?;
        let endpoint = Endpoint::from_shared(format!("unix:///proc/self/fd/{}/{SOCKET}", directory.as_raw_fd()))?;
        let etcd = Etcd::at(endpoint);
        let began = Instant::now();
        loop {
            let why = match timeout(Duration::from_secs(2), serves(&etcd)).await {
                Ok(Ok(id)) => {
                    return Ok(Private {
                        etcd,
                        member_id: format!("{id:x}"),
                        _process: process,
                        _directory: directory,
                    });
                }
                Ok(Err(error)) => error,
                Err(_) => anyhow!("it does not answer"),
            };
            if process.has_ended()? {
                bail!("etcd does not start on the data: {}", last_words(&log));
            } else if began.elapsed() > STARTS_WITHIN {
                return Err(why.context("etcd does not come to serve the data"));
            }
            sleep(Duration::from_millis(50)).await;
        }
    }
}

/// Gives the member's ID once it has applied its whole log. The old cluster's alarms would refuse every write.
async fn serves(etcd: &Etcd) -> Result<u64> {
    let mut maintenance = MaintenanceClient::new(etcd.channel.clone());
    let raised = maintenance.alarm(AlarmRequest::default()).await.asking("list etcd's alarms")?.into_inner().alarms;
    for alarm in raised {
        let end = AlarmRequest { action: Action::Deactivate.into(), member_id: alarm.member_id, alarm: alarm.alarm };
        maintenance.alarm(end).await.asking("end an alarm of etcd's")?;
    }
    etcd.prove_quorum().await?;
    Ok(header(etcd).await?.member_id)
}

async fn header(etcd: &Etcd) -> Result<ResponseHeader> {
    etcd.status().await.asking("ask etcd")?.header.context("etcd does not say who it is")
}

/// The line that says why it ended. A panic is followed by stack traces.
fn last_words(log: &Path) -> String {
    let text = logs::tail(log, 0, 1 << 20).unwrap_or_default();
    let is_cause = |line: &&str| ["panic:", "fatal error:", "Error:"].iter().any(|sign| line.starts_with(sign));
    let line = text.lines().find(is_cause).or(text.lines().last()).unwrap_or("it said nothing");
    let logged = serde_json::from_str::<serde_json::Value>(line).ok();
    let parts = logged.iter().flat_map(|logged| ["msg", "error"].map(|key| logged[key].as_str())).flatten();
    Some(parts.collect::<Vec<_>>().join(": ")).filter(|said| !said.is_empty()).unwrap_or(line.into())
}

fn copy_tree(from: &Path, to: &Path) -> Result<()> {
    files::ensure_dir(to, 0o700)?;
    for entry in walk::entries(from) {
        let target = to.join(entry.path.strip_prefix(from)?);
        let copied =
            if entry.is_directory { fs::create_dir_all(&target) } else { fs::copy(&entry.path, &target).map(drop) };
        copied.with_context(|| format!("cannot copy {} to {}", entry.path.display(), target.display()))?;
    }
    Ok(())
}

pub(super) fn remove(directory: &Path) -> Result<()> {
    let (parent, name) = directory.parent().zip(directory.file_name()).context("the root is no work directory")?;
    tree::clear(parent, |found| name == found).map(drop)
}
