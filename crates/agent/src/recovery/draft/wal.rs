//! Reads the end of etcd's write-ahead log, and marks it as committed.
//!
//! A member stores an entry before the cluster commits it, and notes the commit only with some later write. So its log
//! can end in writes that clients were told had succeeded, and `--force-new-cluster` would drop those.

use std::{
    fs::{self, OpenOptions},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};
use prost::Message;

const METADATA: i64 = 1;
const ENTRY: i64 = 2;
const STATE: i64 = 3;
/// Begins each file, with the checksum that the one before it ended in.
const CHECKSUM: i64 = 4;
const SNAPSHOT: i64 = 5;
const SECTOR: usize = 512;

#[derive(Message)]
struct Record {
    #[prost(int64, tag = 1)]
    kind: i64,
    /// Runs over the data of all records so far.
    #[prost(uint32, tag = 2)]
    checksum: u32,
    #[prost(bytes, tag = 3)]
    data: Vec<u8>,
}

#[derive(Clone, PartialEq, Message)]
struct Entry {
    /// Anything but 0 changes etcd's member list.
    #[prost(int32, tag = 1)]
    kind: i32,
    #[prost(uint64, tag = 2)]
    term: u64,
    #[prost(uint64, tag = 3)]
    index: u64,
    #[prost(bytes, tag = 4)]
    data: Vec<u8>,
}

#[derive(Clone, Copy, Message)]
struct State {
    #[prost(uint64, tag = 1)]
    term: u64,
    #[prost(uint64, tag = 2)]
    vote: u64,
    #[prost(uint64, tag = 3)]
    commit: u64,
}

#[derive(Default)]
pub struct Wal {
    last_file: PathBuf,
    /// Where the last whole record ends in it.
    end: usize,
    checksum: u32,
    state: State,
    last_term: u64,
    /// The entries beyond the stored commit index.
    tail: Vec<Entry>,
}

impl Wal {
    /// `member` is the directory that holds `wal`.
    pub fn read(member: &Path) -> Result<Self> {
        let directory = member.join("wal");
        let found = fs::read_dir(&directory).with_context(|| format!("cannot read {}", directory.display()))?;
        let mut files = found.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
        files.retain(|path| path.extension().is_some_and(|extension| extension == "wal"));
        files.sort();
        let last_file = files.last().with_context(|| format!("{} holds no log", directory.display()))?.clone();
        let mut log = Self { last_file, ..Self::default() };
        // The last file may have been begun just now. etcd checks the earlier ones that it needs.
        for path in &files[files.len().saturating_sub(2)..] {
            let bytes = fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
            log.read_records(&bytes, *path == log.last_file)
                .with_context(|| format!("{} is damaged", path.display()))?;
        }
        Ok(log)
    }

    /// The term and index of its last entry. Of two logs, the one that is greater by these has all that was committed.
    pub fn last_entry(&self) -> (u64, u64) {
        (self.last_term, self.tail.last().map_or(self.state.commit, |entry| entry.index))
    }

    /// Marks every entry as committed. Only ever do this to a copy.
    pub fn commit_all(self) -> Result<()> {
        let file = OpenOptions::new().write(true).open(&self.last_file);
        let written = file.and_then(|file| {
            file.set_len(self.end as u64)?;
            file.write_all_at(&self.commit_records(), self.end as u64)
        });
        written.with_context(|| format!("cannot write {}", self.last_file.display()))
    }

    fn read_records(&mut self, bytes: &[u8], is_last: bool) -> Result<()> {
        self.end = 0;
        while let Some((frame, rest)) = bytes[self.end..].split_first_chunk().filter(|(frame, _)| **frame != [0; 8]) {
            let frame = u64::from_le_bytes(*frame);
            let length = (frame << 8 >> 8) as usize;
            let padding = (frame >> 56 & 7) as usize;
            let Some(padded) = rest.get(..length + padding) else {
                // etcd makes a file far longer than its records, so only a corrupt length gets this far.
                if is_last && length < 64 << 20 && !rest.ends_with(&[0; SECTOR]) {
                    break;
                }
                bail!("the record at byte {} runs past the end", self.end);
            };
            match Record::decode(&padded[..length]).ok().filter(|record| self.checksum_matches(record)) {
                Some(record) => self.apply(record)?,
                None if is_last && is_torn(padded, self.end + 8) => break,
                None => bail!("the record at byte {} fails its checksum", self.end),
            }
            self.end += 8 + padded.len();
        }
        if self.end == 0 {
            bail!("it begins with no record");
        }
        Ok(())
    }

    fn checksum_matches(&self, record: &Record) -> bool {
        record.kind == CHECKSUM || record.checksum == crc32c::crc32c_append(self.checksum, &record.data)
    }

    fn apply(&mut self, record: Record) -> Result<()> {
        self.checksum = record.checksum;
        match record.kind {
            ENTRY => {
                let entry = Entry::decode(&record.data[..])?;
                // A new leader overwrites what it does not have.
                self.tail.truncate(self.tail.partition_point(|earlier| earlier.index < entry.index));
                self.last_term = entry.term;
                if entry.index > self.state.commit {
                    self.tail.push(entry);
                }
            }
            STATE => {
                self.state = State::decode(&record.data[..])?;
                self.tail.retain(|entry| entry.index > self.state.commit);
            }
            METADATA | CHECKSUM | SNAPSHOT => {}
            _ => bail!("the record at byte {} is of no known kind", self.end),
        }
        Ok(())
    }

    /// The records that commit the tail. Member changes become empty entries, as one may remove this very member.
    fn commit_records(&self) -> Vec<u8> {
        let emptied = |entry: &Entry| match entry.kind {
            0 => entry.clone(),
            _ => Entry { kind: 0, data: Vec::new(), ..*entry },
        };
        let entries = self.tail.iter().skip_while(|entry| entry.kind == 0).map(emptied);
        let state = State { term: self.state.term.max(self.last_term), commit: self.last_entry().1, ..self.state };
        let records = entries.map(|entry| (ENTRY, entry.encode_to_vec())).chain([(STATE, state.encode_to_vec())]);
        frames(self.checksum, records)
    }
}

fn frames(mut checksum: u32, records: impl IntoIterator<Item = (i64, Vec<u8>)>) -> Vec<u8> {
    let mut bytes = Vec::new();
    for (kind, data) in records {
        checksum = crc32c::crc32c_append(checksum, &data);
        let record = Record { kind, checksum, data }.encode_to_vec();
        let padding = record.len().next_multiple_of(8) - record.len();
        let mark = if padding == 0 { 0 } else { (0x80 | padding as u64) << 56 };
        bytes.extend((record.len() as u64 | mark).to_le_bytes());
        bytes.extend(record);
        bytes.resize(bytes.len() + padding, 0);
    }
    bytes
}

/// Whether a write was cut short, and so never acknowledged: the record's part of some sector is still empty.
fn is_torn(record: &[u8], offset: usize) -> bool {
    let (first, rest) = record.split_at((SECTOR - offset % SECTOR).min(record.len()));
    std::iter::once(first).chain(rest.chunks(SECTOR)).any(|part| part.iter().all(|byte| *byte == 0))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn entry(kind: i32, term: u64, index: u64) -> (i64, Vec<u8>) {
        (ENTRY, Entry { kind, term, index, data: vec![7; 700] }.encode_to_vec())
    }

    fn commit(commit: u64) -> (i64, Vec<u8>) {
        (STATE, State { term: 1, vote: 0, commit }.encode_to_vec())
    }

    fn read(bytes: &[u8]) -> Result<Wal> {
        let mut log = Wal::default();
        log.read_records(bytes, true).map(|()| log)
    }

    #[test]
    fn the_tail_is_committed_as_the_last_leader_left_it_and_changes_no_member() {
        let records = [entry(0, 1, 1), commit(1), entry(0, 1, 2), entry(0, 1, 3), entry(1, 2, 3), entry(0, 2, 4)];
        let mut bytes = frames(0, records);
        let log = read(&bytes).unwrap();
        assert_eq!(log.last_entry(), (2, 4));
        bytes.extend(log.commit_records());
        let committed = read(&bytes).unwrap();
        assert_eq!((committed.state.term, committed.state.commit, committed.tail.len()), (2, 4, 0));
        let state = frames(0, [commit(4)]).len();
        let tail = read(&bytes[..bytes.len() - state]).unwrap().tail;
        assert_eq!(
            Vec::from_iter(tail.iter().map(|entry| (entry.kind, entry.data.len()))),
            [(0, 700), (0, 0), (0, 700)]
        );
    }

    #[test]
    fn a_write_that_was_cut_short_is_left_out_and_other_damage_is_an_error() {
        let whole = frames(0, [entry(0, 1, 1), entry(0, 1, 2)]);
        let mut torn = whole.clone();
        torn[1024..].fill(0);
        assert_eq!([&torn[..], &whole[..1000]].map(|bytes| read(bytes).unwrap().last_entry()), [(1, 1); 2]);
        for at in 0..whole.len() {
            let mut garbled = [&whole[..], &[0; 4096]].concat();
            garbled[at] ^= 0x55;
            // Padding carries nothing, and a wrong length can look like a write that was cut short, to etcd too.
            assert!(read(&garbled).is_err() || read(&garbled).unwrap().last_entry() == (1, 2) || at % 728 < 8, "{at}");
        }
        assert!(read(&[]).is_err());
    }
}
