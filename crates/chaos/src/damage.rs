//! Damage to a host's files. Each function that returns a `bool` says whether there was anything to damage.

use std::{fs::OpenOptions, os::unix::fs::FileExt, path::PathBuf};

use anyhow::Result;
use evenkeel_api::layout::{CNI_BIN, CNI_CONFIG_DIR, Layout};
use evenkeel_config::{Component, Paths};
use evenkeel_lab::Host;
use fastrand::Rng;

use crate::{
    checker::{self, Write},
    fault::{Corruption, Process},
    processes,
};

const FILES_IN_A_CUT: usize = 6;
const PAGE: u64 = 4096;

pub fn layout() -> Layout {
    Layout::new(&Paths::default())
}

/// Cuts the power, and then does to some files what a disk that ignores flushes would.
pub fn cut_the_power_and_files(host: &Host, seed: u64) -> Result<()> {
    let layout = layout();
    let mut random = Rng::with_seed(seed);
    let places = [layout.pki(), layout.rendered(), layout.node_file(), CNI_CONFIG_DIR.into(), CNI_BIN.into()];
    let places: Vec<_> = places.iter().map(|place| place.display().to_string()).collect();
    // `node.json` cannot be derived, and comes back only from its copy, which is written first.
    let listed = host.sh(&format!("find {} -type f 2>/dev/null | sort", places.join(" ")))?.stdout;
    host.power_off()?;
    for file in random.choose_multiple(listed.lines(), FILES_IN_A_CUT) {
        // The cut may have taken the whole file.
        if let Ok(mut content) = host.read(file) {
            content.truncate(if random.bool() { 0 } else { random.usize(..=content.len()) });
            host.write(file, content)?;
        }
    }
    Ok(())
}

/// `earlier` is a write that every member has held for a while.
pub fn corrupt(host: &Host, corruption: Corruption, earlier: Option<&Write>) -> Result<bool> {
    let directory = layout().etcd;
    match corruption {
        Corruption::GarbledDatabase => with_etcd_dead(host, || garble_the_database(host)),
        Corruption::GarbledLog => with_etcd_dead(host, || garble_the_log(host)),
        Corruption::AlteredValue => earlier.map_or(Ok(false), |write| alter(host, write)),
        Corruption::DeletedDirectory => {
            // The move takes it all at once, whatever etcd is writing.
            Ok(host.sh(&format!("mv {0} {0}.doomed && rm -rf {0}.doomed", directory.display()))?.status == 0)
        }
    }
}

/// As a failing disk would: the process does not get to write over the damage.
fn with_etcd_dead(host: &Host, damage: impl FnOnce() -> Result<bool>) -> Result<bool> {
    let etcd = processes::find(host, Process::Component(Component::Etcd));
    etcd.map(|id| processes::signal(host, id, "STOP")).transpose()?;
    let damaged = damage();
    etcd.map(|id| processes::signal(host, id, "KILL")).transpose()?;
    damaged
}

fn garble_the_database(host: &Host) -> Result<bool> {
    let file = database();
    let Ok(length) = host.path(&file).metadata().map(|found| found.len()) else { return Ok(false) };
    // The first two pages only point at the others.
    overwrite(host, file, &[2 * PAGE], &noise(length.saturating_sub(2 * PAGE).try_into()?))
}

/// Within one entry. Damage to the frames around it can pass for a torn write, which etcd cuts off by itself.
fn garble_the_log(host: &Host) -> Result<bool> {
    let newest = host.sh(&format!("ls {}/member/wal/*.wal | tail -n 1", layout().etcd.display()))?.stdout;
    let file = PathBuf::from(newest.trim());
    let first = places(&host.read(&file).unwrap_or_default(), b"/registry/").next();
    overwrite(host, file, first.as_slice(), &noise(8))
}

/// The running member notices nothing. Pages that are no longer in use can hold the value too.
fn alter(host: &Host, write: &Write) -> Result<bool> {
    let content = host.read(database()).unwrap_or_default();
    let mark = checker::mark(&write.name);
    overwrite(host, database(), &Vec::from_iter(places(&content, mark.as_bytes())), b"X")
}

fn database() -> PathBuf {
    layout().etcd.join("member/snap/db")
}

fn places<'a>(content: &'a [u8], text: &'a [u8]) -> impl Iterator<Item = u64> + 'a {
    (0..).zip(content.windows(text.len())).filter(move |(_, window)| *window == text).map(|(place, _)| place)
}

fn noise(length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    Rng::with_seed(length as u64).fill(&mut bytes);
    bytes
}

fn overwrite(host: &Host, file: PathBuf, places: &[u64], bytes: &[u8]) -> Result<bool> {
    let Ok(file) = OpenOptions::new().write(true).open(host.path(file)) else { return Ok(false) };
    // A hole in the file takes no write on a full disk.
    let written = places.iter().filter(|place| file.write_all_at(bytes, **place).is_ok()).count();
    Ok(written > 0 && file.sync_data().is_ok())
}
