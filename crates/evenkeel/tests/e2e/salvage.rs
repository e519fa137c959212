//! What a recovery makes of a member's data, with real etcd processes on Unix sockets and no lab.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::{Command, Output},
};

use evenkeel_agent::recovery::ScratchEtcd;
use evenkeel_host::child::Child;
use serde_json::Value;

use crate::{harness::provided, wait::recovers};

const PEERS: &str = "a=unix://a-peer:0,b=unix://b-peer:0";
const NEVER_CAMPAIGNS: &str = "--election-timeout=50000 --initial-election-tick-advance=false";

/// Unpacks etcd's binaries alone, as all of a bundle takes long.
fn unpack_etcd(into: &Path) {
    let mut bundle = tar::Archive::new(File::open(provided("EVENKEEL_TEST_BUNDLE")).unwrap());
    let mut entries = bundle.entries_with_seek().unwrap().map(Result::unwrap);
    let manifest: Value = serde_json::from_reader(entries.next().unwrap()).unwrap();
    let binaries = &manifest["assets"]["programs"];
    for entry in entries {
        let path = entry.path().unwrap().into_owned();
        let is_it =
            |name: &&str| binaries[name]["sha256"].as_str().is_some_and(|sum| path.ends_with(format!("{sum}.zst")));
        if let Some(name) = ["etcd", "etcdctl", "etcdutl"].into_iter().find(is_it) {
            io::copy(&mut zstd::Decoder::new(entry).unwrap(), &mut File::create(into.join(name)).unwrap()).unwrap();
            fs::set_permissions(into.join(name), fs::Permissions::from_mode(0o700)).unwrap();
            // A child that another test is starting can hold the new binary open for a moment.
            recovers("a new binary to be runnable", || Command::new(into.join(name)).arg("--help").output());
        }
    }
}

struct Members(PathBuf);

impl Members {
    fn start(&self, name: &str, more: &str) -> Child {
        // 3.4 does not replace the sockets of a process that was killed.
        for socket in [format!("{name}:0"), format!("{name}-peer:0")] {
            let _ = fs::remove_file(self.0.join(socket));
        }
        let flags = format!(
            "--name={name} --data-dir={name} --initial-cluster={PEERS} --logger=zap --enable-grpc-gateway=false \
             --listen-peer-urls=unix://{name}-peer:0 --initial-advertise-peer-urls=unix://{name}-peer:0 \
             --listen-client-urls=unix://{name}:0 --advertise-client-urls=unix://{name}:0 {more}"
        );
        let flags: Vec<_> = flags.split_whitespace().map(String::from).collect();
        Child::spawn(&self.0.join("etcd"), &flags, &self.0, &self.0.join(format!("{name}.log"))).unwrap()
    }

    /// `socket` is a path below the directory, without its `:0`.
    fn try_ask(&self, socket: &str, words: &str) -> Result<String, String> {
        let socket = self.0.join(socket);
        let mut command = Command::new(self.0.join("etcdctl"));
        command.env_clear().current_dir(socket.parent().unwrap());
        command.arg(format!("--endpoints=unix://{}:0", socket.file_name().unwrap().display()));
        let Output { status, stdout, stderr } = command.args(words.split(' ')).output().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap().trim().to_owned();
        if status.success() { Ok(text(stdout)) } else { Err(text(stderr)) }
    }

    fn ask(&self, socket: &str, words: &str) -> String {
        recovers(words, || self.try_ask(socket, words))
    }

    fn status(&self, socket: &str) -> Value {
        serde_json::from_str::<Value>(&self.ask(socket, "endpoint status -w json")).unwrap()[0]["Status"].take()
    }
}

/// A leader whose follower is gone stores a write and cannot commit it. On the disk, that is just what a follower has
/// when the leader dies between acknowledging a write and telling of its commit.
#[test]
fn a_write_beyond_the_stored_commit_index_survives_in_a_cluster_with_a_new_id() {
    let directory = tempfile::tempdir().unwrap();
    unpack_etcd(directory.path());
    let etcd = Members(directory.path().into());
    // Only `a` ever campaigns, and it goes on leading for five seconds at least without `b`.
    let a = etcd.start("a", "--election-timeout=5000 --snapshot-count=5");
    let b = etcd.start("b", NEVER_CAMPAIGNS);
    for number in 0..8 {
        etcd.ask("a", &format!("put early-{number} yes"));
    }
    let before = etcd.status("a");
    let mut follower = Some(b);
    recovers("a write that is only in the log", || {
        drop(follower.take());
        assert!(etcd.try_ask("a", "put late-in-the-log yes --command-timeout=1s").is_err());
        let logs = fs::read_dir(etcd.0.join("a/member/wal")).unwrap().map(|log| log.unwrap().path());
        let logs = logs.filter(|log| log.extension().is_some_and(|ending| ending == "wal"));
        if Command::new("grep").args(["-q", "late-in-the-log"]).args(logs).status().unwrap().success() {
            return Ok(());
        }
        follower = Some(etcd.start("b", NEVER_CAMPAIGNS));
        etcd.ask("a", "put early-0 yes");
        Err("it had stopped leading")
    });
    drop(a);

    let restorer = ["etcdutl", "etcdctl"].map(|name| etcd.0.join(name)).into_iter().find(|path| path.exists());
    let scratch_etcd =
        ScratchEtcd { directory: etcd.0.join("work"), etcd: etcd.0.join("etcd"), restorer: restorer.unwrap() };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let snapshot = runtime.block_on(scratch_etcd.salvage(&etcd.0.join("a/member"))).unwrap();
    let new = runtime.block_on(scratch_etcd.rebuild(&snapshot, "a", "https://192.0.2.1:2380")).unwrap();
    assert_eq!(etcd.ask("work/client", "get --prefix early- --print-value-only").lines().count(), 8);
    assert_eq!(etcd.ask("work/client", "get late-in-the-log --print-value-only"), "yes");
    let members = etcd.ask("work/client", "member list");
    let after = etcd.status("work/client");
    assert!(members.starts_with(&new.member_id) && members.lines().count() == 1, "{members}");
    assert_ne!(after["header"]["cluster_id"], before["header"]["cluster_id"]);
    assert!(after["header"]["revision"].as_u64() > Some(1_000_000_000), "{after}");
    let old_revision = format!("get early-0 --rev={}", before["header"]["revision"]);
    assert!(etcd.try_ask("work/client", &old_revision).unwrap_err().contains("has been compacted"));

    // The original is as it was, and etcd's own way out loses the write.
    let _forced = etcd.start("a", "--force-new-cluster");
    assert_eq!(etcd.ask("a", "get early-7 --print-value-only"), "yes");
    assert_eq!(etcd.ask("a", "get late-in-the-log --print-value-only"), "");
}
