//! Damage to etcd's files. Each function that returns a `bool` says whether there was anything to damage.

use std::{fs::OpenOptions, os::unix::fs::FileExt, path::PathBuf};

use anyhow::Result;
use evenkeel_api::layout::Layout;
use evenkeel_config::{Component, Paths};
use evenkeel_lab::Host;
use fastrand::Rng;

use crate::{
    checker::{self, Write},
    fault::{Corruption, Process},
    processes,
};

const PAGE: u64 = 4096;

pub(crate) fn layout() -> Layout {
    Layout::new(&Paths::default())
}

/// `earlier` is a write that every member has held for a while.
pub(crate) fn corrupt(host: &Host, corruption: Corruption, earlier: Option<&Write>) -> Result<bool> {
    match corruption {
        Corruption::GarbledDatabase => garble_database(host, u64::MAX),
        Corruption::GarbledLog => garble_log(host),
        Corruption::AlteredValue => earlier.map_or(Ok(false), |write| alter_value(host, &checker::mark(&write.name))),
        Corruption::DeletedDirectory => delete_etcd_directory(host),
    }
}

/// Overwrites up to `max_bytes` of etcd's database, and kills etcd.
pub fn garble_database(host: &Host, max_bytes: u64) -> Result<bool> {
    freeze_damage_and_kill_etcd(host, || {
        let Ok(metadata) = host.path(database()).metadata() else { return Ok(false) };
        // The first two pages only point at the others.
        let length = metadata.len().saturating_sub(2 * PAGE).min(max_bytes);
        overwrite(host, database(), &[2 * PAGE], &noise(length.try_into()?))
    })
}

/// Overwrites part of one entry in etcd's write-ahead log, and kills etcd. Damage to the frames around an entry can
/// pass for a torn write, which etcd truncates by itself.
pub fn garble_log(host: &Host) -> Result<bool> {
    freeze_damage_and_kill_etcd(host, || {
        let newest = host.sh(&format!("ls {}/member/wal/*.wal | tail -n 1", layout().etcd.display()))?.stdout;
        let file = PathBuf::from(newest.trim());
        let first = offsets(&host.read(&file).unwrap_or_default(), b"/registry/").next();
        overwrite(host, file, first.as_slice(), &noise(8))
    })
}

/// Changes the first byte of `text` in etcd's database, which the running member does not notice. It changes every
/// occurrence, because pages that are no longer in use can hold the text too.
pub fn alter_value(host: &Host, text: &str) -> Result<bool> {
    let content = host.read(database()).unwrap_or_default();
    overwrite(host, database(), &Vec::from_iter(offsets(&content, text.as_bytes())), b"X")
}

pub fn delete_etcd_directory(host: &Host) -> Result<bool> {
    // The move takes it all at once, whatever etcd is writing.
    Ok(host.sh(&format!("mv {0} {0}.doomed && rm -rf {0}.doomed", layout().etcd.display()))?.status == 0)
}

/// As with a failing disk, etcd gets no chance to write over the damage.
fn freeze_damage_and_kill_etcd(host: &Host, damage: impl FnOnce() -> Result<bool>) -> Result<bool> {
    let Some(etcd) = processes::find(host, Process::Component(Component::Etcd)) else { return damage() };
    processes::signal(host, etcd, "STOP")?;
    let damaged = damage();
    processes::signal(host, etcd, "KILL")?;
    damaged
}

fn database() -> PathBuf {
    layout().etcd.join("member/snap/db")
}

fn offsets<'a>(content: &'a [u8], text: &'a [u8]) -> impl Iterator<Item = u64> + 'a {
    (0..).zip(content.windows(text.len())).filter(move |(_, window)| *window == text).map(|(offset, _)| offset)
}

fn noise(length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    Rng::with_seed(length as u64).fill(&mut bytes);
    bytes
}

fn overwrite(host: &Host, file: PathBuf, offsets: &[u64], bytes: &[u8]) -> Result<bool> {
    let Ok(file) = OpenOptions::new().write(true).open(host.path(file)) else { return Ok(false) };
    // A hole in the file takes no write on a full disk.
    let written = offsets.iter().filter(|offset| file.write_all_at(bytes, **offset).is_ok()).count();
    Ok(written > 0 && file.sync_data().is_ok())
}
