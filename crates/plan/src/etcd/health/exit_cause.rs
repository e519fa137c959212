//! Reads from etcd's log why it exited. The data is blamed only where that is certain.

use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExitCause {
    Damaged,
    /// It was told that it is no member. It then exits with status 0.
    Removed,
    /// Its `--initial-cluster` no longer matches the cluster.
    StaleInitialCluster,
    Blocked(Obstacle),
}

/// What a rebuild cannot cure.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Obstacle {
    BadFlag,
    TakenPort,
    FullDisk,
    /// The host's disk, memory or permissions.
    Host,
    NoPeer,
    Unknown,
}

/// The first match in the fatal line decides. The host's faults come first, as etcd reports them much like damage.
const MARKS: &[(ExitCause, &[&str])] = &[
    (ExitCause::Blocked(Obstacle::FullDisk), &["no space left on device", "disk quota exceeded"]),
    (ExitCause::Blocked(Obstacle::TakenPort), &["address already in use", "cannot assign requested address"]),
    (
        ExitCause::Blocked(Obstacle::Host),
        &[
            "input/output error",
            "read-only file system",
            "permission denied",
            "operation not permitted",
            "too many open files",
            "cannot allocate memory",
            "out of memory",
            "resource temporarily unavailable",
            "file already locked",
        ],
    ),
    (ExitCause::Blocked(Obstacle::NoPeer), &["cannot fetch cluster info from peer urls"]),
    (ExitCause::StaleInitialCluster, &["error validating peerURLs", "has already been bootstrapped"]),
    (
        ExitCause::Damaged,
        &[
            // The database.
            "invalid database",
            "checksum error",
            "file size too small",
            "failed to get all reachable pages",
            "failed to find database snapshot file",
            "failed to recover v3 backend",
            "of the backend is missing",
            "does not match with snapshot",
            "failed to find a bucket",
            "failed to unmarshal",
            "range failed to find revision pair",
            "unexpected smaller revision",
            // The log.
            "crc mismatch",
            "max entry size limit exceeded",
            "wal: conflicting metadata",
            "wal: file not found",
            "wal: snapshot",
            "wal: slice bounds",
            "failed to read WAL",
            "failed to repair WAL",
            "proto: ",
            // The protobuf library of 3.7 puts a no-break space there in some builds.
            "proto:\u{a0}",
            "unexpected EOF",
            "cannot use none as id",
            // Raft, on a log that has lost entries.
            "is out of range [",
            "missing log entry",
            "need non-empty snapshot",
        ],
    ),
];

/// A garbled page often makes etcd panic without a message of its own, in one of these functions.
const READERS: [&str; 3] = ["go.etcd.io/bbolt", "mvcc.bytesToRev", "mvcc.BytesTo"];
const BAD_FLAGS: [&str; 3] = ["flag provided but not defined", "invalid value ", "failed to verify flags"];

impl ExitCause {
    /// `log` is the end of what one run has logged.
    pub fn of(log: &str) -> Self {
        let mut from_fatal = log.lines().skip_while(|line| !is_fatal(line));
        let Some(fatal) = from_fatal.next() else {
            if log.contains("permanently removed from the cluster") {
                return Self::Removed;
            }
            let has_bad_flag = BAD_FLAGS.iter().any(|mark| log.contains(mark));
            return Self::Blocked(if has_bad_flag { Obstacle::BadFlag } else { Obstacle::Unknown });
        };
        let message = fatal.split("\"stacktrace\"").next().unwrap_or(fatal);
        if let Some((exit_cause, _)) = MARKS.iter().find(|(_, marks)| marks.iter().any(|mark| message.contains(mark))) {
            return *exit_cause;
        }
        // Only the first goroutine is the one that failed, and only the first of its frames that is not Go's own.
        let trace = from_fatal.skip_while(|line| !line.starts_with("goroutine ")).skip(1);
        let mut frames =
            trace.take_while(|line| !line.is_empty()).filter(|line| !line.starts_with(char::is_whitespace));
        match frames.find(|frame| frame.contains("etcd.io/") || frame.contains("uber.org/")) {
            Some(frame) if READERS.iter().any(|reader| frame.contains(reader)) => Self::Damaged,
            _ => Self::Blocked(Obstacle::Unknown),
        }
    }

    /// Whether etcd exited because its cluster's members had changed, or could not be listed just then.
    pub fn is_due_to_other_members(self) -> bool {
        matches!(self, Self::Removed | Self::StaleInitialCluster | Self::Blocked(Obstacle::NoPeer))
    }
}

fn is_fatal(line: &str) -> bool {
    let starts = ["panic: ", "fatal error: ", r#"{"level":"fatal""#, r#"{"level":"panic""#];
    // With `--log-format=console` the level is the second column.
    let console_level = line.split('\t').nth(1);
    starts.iter().any(|start| line.starts_with(start)) || matches!(console_level, Some("fatal" | "panic"))
}

impl fmt::Display for Obstacle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::BadFlag => "it refuses a flag",
            Self::TakenPort => "it cannot listen on its address",
            Self::FullDisk => "its disk is full",
            Self::Host => "the host denies it a file or memory",
            Self::NoPeer => "it reaches no other member",
            Self::Unknown => "it ends for a reason that is not known to be its data",
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fatal(message: &str, error: &str) -> String {
        format!(r#"{{"level":"fatal","msg":"{message}","error":"{error}","stacktrace":"go.etcd.io/bbolt.Open"}}"#)
    }

    fn panic(message: &str, frames: &[&str]) -> String {
        let trace: String = frames.iter().map(|frame| format!("{frame}(...)\n\tfile.go:1\n")).collect();
        format!("{message}\n\ngoroutine 7 [running]:\n{trace}\ngoroutine 8 [select]:\ngo.etcd.io/bbolt.(*DB).Begin()\n")
    }

    #[test]
    fn a_garbled_database_or_log_is_damage() {
        let logs = [
            fatal("failed to open database", "invalid database"),
            fatal("failed to recover v3 backend from snapshot", "failed to find database snapshot file"),
            fatal("failed to unmarshal mvccpb.KeyValue", "proto: KeyValue: illegal tag 0 (wire type 3)"),
            fatal("discovery failed", "wal: max entry size limit exceeded"),
            fatal("discovery failed", "proto: Record: wiretype end group for non-group"),
            fatal("discovery failed", "walpb: crc mismatch"),
            fatal("discovery failed", "database file (member/snap/db) of the backend is missing"),
            fatal("tocommit(512) is out of range [lastIndex(9)]. Was the raft log corrupted, truncated, or lost?", ""),
            panic("panic: cannot use none as id", &["go.etcd.io/etcd/raft.newRaft"]),
            panic("panic: freepages: failed to get all reachable pages (page 0: invalid type: unknown<00>)", &[]),
            panic("fatal error: fault", &["runtime.throw", "runtime.sigpanic", "go.etcd.io/bbolt.(*Tx).checkBucket"]),
            panic("panic: runtime error: slice bounds out of range", &["go.etcd.io/bbolt.unsafeByteSlice"]),
            panic("panic: assertion failed: Page expected to be: 5", &["go.etcd.io/bbolt/internal/common.Assert"]),
        ];
        for log in logs {
            assert_eq!(ExitCause::of(&format!("{{\"level\":\"info\"}}\n{log}")), ExitCause::Damaged, "{log}");
        }
    }

    #[test]
    fn the_words_of_3_6_and_3_7_are_known() {
        let damaged = [
            fatal("discovery failed", "proto:\u{a0}cannot parse invalid wire-format data"),
            fatal("discovery failed", "proto: cannot parse invalid wire-format data"),
            fatal("discovery failed", "walpb: crc mismatch: in file '0-0.wal' at position: 88"),
            fatal("failed to read WAL, cannot be repaired", "unexpected EOF: [wal] max entry size limit exceeded"),
            panic("panic: unmarshal should never fail (proto:\u{a0}cannot parse invalid wire-format data)", &[]),
            panic("panic: invalid revision length: 3", &["go.etcd.io/etcd/server/v3/storage/mvcc.BytesToBucketKey"]),
        ];
        for log in damaged {
            assert_eq!(ExitCause::of(&log), ExitCause::Damaged, "{log}");
        }
        // A rebuild would set aside sound data that a newer etcd has written.
        let newer = fatal("discovery failed", "version 3.7.0 is not supported");
        assert_eq!(ExitCause::of(&newer), ExitCause::Blocked(Obstacle::Unknown));
        let both_names = r#"{"level":"warn","msg":"failed to verify flags","error":"cannot set --a and --b"}"#;
        assert_eq!(ExitCause::of(both_names), ExitCause::Blocked(Obstacle::BadFlag));
    }

    #[test]
    fn the_hosts_faults_are_never_damage() {
        let cases = [
            (fatal("failed to read WAL, cannot be repaired", "read 0.wal: input/output error"), Obstacle::Host),
            (fatal("failed to repair WAL", "no space left on device"), Obstacle::FullDisk),
            (fatal("failed to open WAL", "fileutil: file already locked"), Obstacle::Host),
            (fatal("discovery failed", "listen tcp 10.0.0.1:2380: bind: address already in use"), Obstacle::TakenPort),
            (fatal("discovery failed", "cannot fetch cluster info from peer urls: unexpected EOF"), Obstacle::NoPeer),
            (fatal("failed to open database", "timeout"), Obstacle::Unknown),
            (panic("fatal error: runtime: out of memory", &["go.etcd.io/bbolt.(*DB).allocate"]), Obstacle::Host),
            (
                panic("panic: nil map", &["go.etcd.io/etcd/lease.f", "go.etcd.io/bbolt.(*Bucket).ForEach"]),
                Obstacle::Unknown,
            ),
            ("flag provided but not defined: -foo\nUsage:".into(), Obstacle::BadFlag),
            // It was killed, after it had got over a torn write.
            (r#"{"level":"warn","msg":"repaired WAL","error":"unexpected EOF"}"#.into(), Obstacle::Unknown),
            (String::new(), Obstacle::Unknown),
        ];
        for (log, obstacle) in cases {
            assert_eq!(ExitCause::of(&log), ExitCause::Blocked(obstacle), "{log}");
        }
    }

    #[test]
    fn a_removed_member_and_an_outdated_member_id_are_recognised() {
        let removed = r#"{"level":"warn","error":"the member has been permanently removed from the cluster"}"#;
        assert_eq!(ExitCause::of(removed), ExitCause::Removed);
        let unequal = fatal("discovery failed", "error validating peerURLs {ClusterID:1}: member count is unequal");
        assert_eq!(ExitCause::of(&unequal), ExitCause::StaleInitialCluster);
    }

    #[test]
    fn a_fatal_line_is_read_in_the_console_format_too() {
        let line = |level| {
            format!("2027-01-03T02:00:00.000Z\t{level}\tetcdmain/etcd.go:204\tcannot fetch cluster info from peer urls")
        };
        assert_eq!(ExitCause::of(&line("fatal")), ExitCause::Blocked(Obstacle::NoPeer));
        assert_eq!(ExitCause::of(&line("warn")), ExitCause::Blocked(Obstacle::Unknown));
    }
}
