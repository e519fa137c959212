//! Makes the data of a new etcd cluster with one member, in a directory beside the data that it is to replace.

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

use super::{revision, wal::Wal};
use crate::{
    clients::{
        RequestContext,
        etcd::{
            Etcd,
            api::{
                AlarmRequest, Ignored, ResponseHeader, alarm_request::Action, maintenance_client::MaintenanceClient,
            },
        },
    },
    unix_time,
};

/// Where the new data is, below a [`ScratchEtcd`]'s directory.
pub const NEW_MEMBER_DIRECTORY: &str = "new/member";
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
pub struct ScratchMember {
    pub(super) etcd: Etcd,
    /// In hexadecimal.
    pub member_id: String,
    _process: Child,
    _directory: File,
}

impl ScratchEtcd {
    /// Makes a snapshot with every write that a stopped member has, in its database or only in its log.
    pub async fn salvage(&self, member: &Path) -> Result<PathBuf> {
        remove_directory(&self.directory)?;
        let copy = self.directory.join("old");
        let snapshot = self.directory.join("snapshot.db");
        files::ensure_dir(&self.directory, 0o700)?;
        // Without a database etcd may begin an empty one, and apply to it what little the log still holds.
        let database = member.join("snap/db");
        ensure!(fs::metadata(&database).is_ok_and(|file| file.len() > 0), "{} is gone", database.display());
        let size = |path: &Path| fs::metadata(path).map_or(0, |file| file.len());
        self.ensure_room(walk::entries(member).iter().map(|entry| size(&entry.path)).sum::<u64>() + size(&database))?;
        copy_tree(member, &copy.join("member"))?;
        Wal::read(&copy.join("member"))?.commit_all()?;
        let running = self.start("old", &["--force-new-cluster"]).await?;
        let mut maintenance = MaintenanceClient::new(running.etcd.channel.clone());
        let mut parts = maintenance.snapshot(Ignored {}).await.failed_to("read etcd's data")?.into_inner();
        let cannot_write = || format!("cannot write {}", snapshot.display());
        let mut file = File::create(&snapshot).with_context(cannot_write)?;
        while let Some(part) = parts.message().await.failed_to("read etcd's data")? {
            file.write_all(&part.blob).with_context(cannot_write)?;
        }
        drop(running);
        remove_directory(&copy)?;
        Ok(snapshot)
    }

    /// Makes a cluster with a new ID from a snapshot, and starts it. What it has acknowledged is on the disk.
    pub async fn rebuild(&self, snapshot: &Path, name: &str, peer_url: &str) -> Result<ScratchMember> {
        files::ensure_dir(&self.directory, 0o700)?;
        remove_directory(&self.directory.join("new"))?;
        self.ensure_room(fs::metadata(snapshot).with_context(|| format!("cannot read {}", snapshot.display()))?.len())?;
        let mut args = vec![
            std::path::absolute(snapshot)?.display().to_string(),
            "--data-dir=new".into(),
            format!("--name={name}"),
            format!("--initial-cluster={name}={peer_url}"),
            format!("--initial-advertise-peer-urls={peer_url}"),
            format!("--initial-cluster-token={}", evenkeel_pki::random_id()?),
        ];
        let can_bump = self.snapshot_command("restore", &["--help".into()])?.contains("--bump-revision");
        if can_bump {
            let from = self.revision_in(&args[0])?;
            let bump = first_revision(from, unix_time()) - from;
            args.extend([format!("--bump-revision={bump}"), "--mark-compacted".into()]);
        }
        self.snapshot_command("restore", &args)?;
        let running = self.start("new", &[]).await?;
        if can_bump { Ok(running) } else { self.bump_revision(running).await }
    }

    /// For an etcd whose restore has no `--bump-revision`.
    async fn bump_revision(&self, running: ScratchMember) -> Result<ScratchMember> {
        // A write in between, as when a lease runs out, does no harm: its revision is far below the new one too.
        let from = header(&running.etcd).await?.revision;
        running.etcd.compact(from).await?;
        drop(running);
        let to = first_revision(from, unix_time());
        revision::bump(&self.directory.join(NEW_MEMBER_DIRECTORY).join("snap/db"), from, to)?;
        let running = self.start("new", &[]).await?;
        ensure!(header(&running.etcd).await?.revision >= to, "etcd has not taken up the raised revision");
        Ok(running)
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
        ensure!(status.success(), "{} cannot restore the data: {}", self.restorer.display(), exit_reason(&log));
        Ok(logs::tail(&log, 0, 64 << 10)?)
    }

    async fn start(&self, data: &str, more: &[&str]) -> Result<ScratchMember> {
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
        // A socket's path has a length limit, so the directory is reached through its descriptor.
        let directory = File::open(&self.directory)?;
        let endpoint = Endpoint::from_shared(format!("unix:///proc/self/fd/{}/{SOCKET}", directory.as_raw_fd()))?;
        let etcd = Etcd::at(endpoint);
        let began = Instant::now();
        loop {
            let why = match timeout(Duration::from_secs(2), check_serving(&etcd)).await {
                Ok(Ok(id)) => {
                    return Ok(ScratchMember {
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
                bail!("etcd does not start on the data: {}", exit_reason(&log));
            } else if began.elapsed() > STARTS_WITHIN {
                return Err(why.context("etcd does not come to serve the data"));
            }
            sleep(Duration::from_millis(50)).await;
        }
    }
}

/// Returns the member's ID once it has applied its whole log. It clears the old cluster's alarms, which refuse writes.
async fn check_serving(etcd: &Etcd) -> Result<u64> {
    let mut maintenance = MaintenanceClient::new(etcd.channel.clone());
    let raised = maintenance.alarm(AlarmRequest::default()).await.failed_to("list etcd's alarms")?.into_inner().alarms;
    for alarm in raised {
        let end = AlarmRequest { action: Action::Deactivate.into(), member_id: alarm.member_id, alarm: alarm.alarm };
        maintenance.alarm(end).await.failed_to("end an alarm of etcd's")?;
    }
    etcd.prove_quorum().await?;
    Ok(header(etcd).await?.member_id)
}

async fn header(etcd: &Etcd) -> Result<ResponseHeader> {
    etcd.status().await.failed_to("ask etcd")?.header.context("etcd does not say who it is")
}

/// The line of the log that says why the process ended. A panic is followed by stack traces.
fn exit_reason(log: &Path) -> String {
    let text = logs::tail(log, 0, 1 << 20).unwrap_or_default();
    let is_cause = |line: &&str| ["panic:", "fatal error:", "Error:"].iter().any(|sign| line.starts_with(sign));
    let line = text.lines().find(is_cause).or(text.lines().last()).unwrap_or("it said nothing");
    let json = serde_json::from_str::<serde_json::Value>(line).unwrap_or_default();
    let message = Vec::from_iter(["msg", "error"].into_iter().filter_map(|key| json[key].as_str())).join(": ");
    if message.is_empty() { line.into() } else { message }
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

pub fn remove_directory(directory: &Path) -> Result<()> {
    let (Some(parent), Some(name)) = (directory.parent(), directory.file_name()) else {
        bail!("the root is no work directory");
    };
    tree::clear(parent, |found| name == found).map(drop)
}
