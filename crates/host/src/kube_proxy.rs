//! Watches over kube-proxy's rules, and keeps a copy of its table for the time that it cannot write them.

use std::{
    collections::BTreeMap,
    os::fd::AsRawFd,
    path::Path,
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use evenkeel_config::IpFamily;
use evenkeel_plan::components::kube_proxy_repair::{
    COPIES, Damage, Mode, ObservedTable, RESTART_WINDOW, RESTARTS, TABLE, copy_window, damage, loads_copy,
    reading_interval,
};
use rustix::net::{AddressFamily, SocketFlags, SocketType, ipproto, socket_with};
use serde::{Deserialize, Serialize};

use crate::{
    binaries, files,
    netlink::{self, nftables},
    network::legacy_iptables,
    nft::apply,
    procfs,
};

/// A reading that a transaction cuts into can look like damage, which therefore has to show twice.
const CONFIRM_AFTER: Duration = Duration::from_millis(300);

#[derive(Clone, Copy, PartialEq)]
pub struct KubeProxy {
    pub pid: u32,
    /// An earlier agent started it.
    pub is_adopted: bool,
    /// The API answers, and the node is not in maintenance.
    pub can_restart: bool,
}

/// What is known of one process.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
struct Record {
    pid: u32,
    /// Until then, missing rules are no damage.
    has_written: bool,
    handle: Option<u64>,
    needs_restart: bool,
}

/// Those of one family. kube-proxy writes each family's rules on its own.
pub struct KubeProxyTables {
    family: IpFamily,
    record: Record,
    mode: Option<Mode>,
    is_legacy: bool,
    rules: u32,
    /// The ruleset's generation at the last reading of the chains, unless that found damage, and when it was.
    read: Option<(Option<u32>, Instant)>,
    /// The table as `nft` listed it, and the ruleset's generation then.
    copy: Option<(Option<u32>, String)>,
    recent_copies: Vec<Instant>,
    /// The processes whose restart was lately asked for.
    restarts: BTreeMap<u32, Instant>,
}

pub struct Checked {
    pub mode: Mode,
    pub restart: bool,
    /// Something was put off, or sends no events, so the next check must not wait for one.
    pub is_due_again: bool,
}

impl KubeProxyTables {
    pub fn new(family: IpFamily) -> Self {
        Self {
            family,
            record: Record::default(),
            mode: None,
            is_legacy: false,
            rules: 0,
            read: None,
            copy: None,
            recent_copies: Vec::new(),
            restarts: BTreeMap::new(),
        }
    }

    pub fn check(&mut self, process: KubeProxy, report: &dyn Fn(String)) -> Result<Checked> {
        let mode = self.follow(process)?;
        let before = self.record;
        let is_due_again = self.inspect(mode, process.can_restart, report);
        if self.record != before {
            self.save_record();
        }
        self.restarts.retain(|_, at| at.elapsed() < RESTART_WINDOW);
        let wants_restart = self.record.needs_restart && process.can_restart;
        if wants_restart && self.restarts.len() < RESTARTS {
            self.restarts.entry(process.pid).or_insert_with(Instant::now);
        }
        let restart = wants_restart && self.restarts.contains_key(&process.pid);
        Ok(Checked { mode, restart, is_due_again: is_due_again? || wants_restart || self.is_legacy })
    }

    /// Begins anew with each process, and returns its mode.
    fn follow(&mut self, KubeProxy { pid, is_adopted, .. }: KubeProxy) -> Result<Mode> {
        if let Some(mode) = self.mode.filter(|_| self.record.pid == pid) {
            return Ok(mode);
        }
        let command = procfs::text(format!("/proc/{pid}/cmdline"));
        let mode = Mode::of(&Vec::from_iter(command.split('\0')), |path| procfs::text(path));
        let mode = mode.context("cannot tell kube-proxy's mode")?;
        // A copy outlasts only the restart that it is there to bridge.
        if mode != Mode::Nftables || !self.record.needs_restart {
            self.copy = None;
        }
        let stored = serde_json::from_str::<Record>(&procfs::text(self.record_file())).ok();
        let new = Record { pid, has_written: is_adopted, ..Record::default() };
        self.record = stored.filter(|stored| is_adopted && stored.pid == pid).unwrap_or(new);
        self.mode = Some(mode);
        self.read = None;
        self.save_record();
        Ok(mode)
    }

    /// Volatile like the rules. It lets a new agent repair what happened while none ran.
    fn record_file(&self) -> &'static Path {
        Path::new(match self.family {
            IpFamily::V4 => "/run/evenkeel/agent/kube-proxy.json",
            IpFamily::V6 => "/run/evenkeel/agent/kube-proxy-ipv6.json",
        })
    }

    /// A full /run must not hold up a repair.
    fn save_record(&self) {
        if let Ok(content) = serde_json::to_vec(&self.record) {
            let _ = files::ensure_file(self.record_file(), &content, 0o600);
        }
    }

    /// Returns whether something was put off.
    fn inspect(&mut self, mode: Mode, can_restart: bool, report: &dyn Fn(String)) -> Result<bool> {
        let family = self.family;
        let generation = if self.is_legacy { legacy_size(family, mode) } else { netlink::ruleset_generation() };
        let may_read = self.read.is_none_or(|(_, at)| at.elapsed() >= reading_interval(self.rules));
        let is_read = generation.is_some() && self.read.is_some_and(|(then, _)| then == generation);
        self.recent_copies.retain(|at| at.elapsed() < copy_window(self.rules));
        let is_copied = mode != Mode::Nftables || self.copy.as_ref().is_some_and(|(then, _)| *then == generation);
        let handle = if self.is_legacy { self.record.handle } else { handle(family, mode)? };
        let copies = !is_copied && handle.is_some() && (self.recent_copies.len() < COPIES || !can_restart);
        if is_read && !copies {
            return Ok(!is_copied);
        }
        // Asking for the table alone costs next to nothing, so its deletion never has to wait.
        if !may_read && handle == self.record.handle {
            return Ok(true);
        }
        // Listed first, so that the reading vouches for it. A failure must not keep the damage from being found.
        let listing = copies.then(|| binaries::run("nft", &["list", "table", family.nft_name(), TABLE]));
        let mut tables = self.read_tables(mode)?;
        self.read = Some((None, Instant::now()));
        if let Some(found) = damage(mode, &tables, self.record.handle) {
            if matches!(found, Damage::Flushed(_) | Damage::Unreachable(_)) {
                sleep(CONFIRM_AFTER);
                if damage(mode, &self.read_tables(mode)?, self.record.handle).as_ref() != Some(&found) {
                    return Ok(true);
                }
            }
            self.repair(mode, &found, can_restart, report)?;
            return Ok(false);
        }
        self.read = Some((generation, Instant::now()));
        self.record.has_written = true;
        self.record.handle = tables.remove(mode.tables()[0]).map(|table| table.handle);
        let Some(listing) = listing else { return Ok(!is_copied) };
        self.recent_copies.push(Instant::now());
        self.copy = Some((generation, listing?));
        Ok(false)
    }

    fn read_tables(&mut self, mode: Mode) -> Result<BTreeMap<&'static str, ObservedTable>> {
        let family = self.family;
        let mut tables = BTreeMap::new();
        for &name in mode.tables() {
            if let Some(mut table) = nftables::table(family, name).context("cannot list the tables")? {
                nftables::read_chains(family, name, &mut table)
                    .with_context(|| format!("cannot read the table {} {name}", family.nft_name()))?;
                tables.insert(name, table);
            }
        }
        let is_in_nftables = tables.values().any(|table| table.chains.contains_key("KUBE-SERVICES"));
        let legacy = if mode == Mode::Iptables && !is_in_nftables { legacy_iptables(family, "nat") } else { None };
        self.is_legacy = legacy.is_some();
        if let Some(iptables) = legacy {
            for &name in mode.tables() {
                tables.insert(name, ObservedTable::of_iptables(&binaries::run(iptables, &["-w", "-t", name, "-S"])?));
            }
        }
        self.rules = tables.values().map(ObservedTable::rules).sum();
        Ok(tables)
    }

    fn repair(&mut self, mode: Mode, damage: &Damage, can_restart: bool, report: &dyn Fn(String)) -> Result<()> {
        let is_new = self.record.has_written && !self.record.needs_restart;
        self.record.needs_restart |= self.record.has_written;
        let copy = self.copy.as_ref().filter(|_| loads_copy(damage, self.record.has_written, can_restart));
        let loaded = copy.map(|(_, copy)| load_copy(self.family, copy, damage));
        let damage = damage.describe(self.family);
        if matches!(loaded, Some(Ok(()))) {
            report(format!("{damage}; its last copy serves until kube-proxy has written its rules again"));
            self.record.handle = handle(self.family, mode)?;
        } else if is_new {
            report(format!("{damage}; a restart of kube-proxy writes its rules again"));
        }
        match loaded {
            // A restart does not depend on the copy.
            Some(Err(error)) if !can_restart => Err(error),
            _ => Ok(()),
        }
    }
}

fn handle(family: IpFamily, mode: Mode) -> Result<Option<u64>> {
    Ok(nftables::table(family, mode.tables()[0]).context("cannot list the tables")?.map(|table| table.handle))
}

/// The bytes that the rules of legacy iptables take. It has no generation and no events, and this costs no process.
#[allow(unsafe_code)]
fn legacy_size(family: IpFamily, mode: Mode) -> Option<u32> {
    // ip6tables has the same number and the same struct.
    const IPT_SO_GET_INFO: i32 = 64;
    let (domain, level) = match family {
        IpFamily::V4 => (AddressFamily::INET, libc::IPPROTO_IP),
        IpFamily::V6 => (AddressFamily::INET6, libc::IPPROTO_IPV6),
    };
    let socket = socket_with(domain, SocketType::RAW, SocketFlags::CLOEXEC, Some(ipproto::RAW)).ok()?;
    let mut total = 0u32;
    for table in mode.tables() {
        // `struct ipt_getinfo` begins with the table's name, and ends with its size.
        let mut info = [0u8; 84];
        info[..table.len()].copy_from_slice(table.as_bytes());
        let mut length = info.len() as libc::socklen_t;
        // SAFETY: the kernel writes at most `length` bytes to `info`, and both outlive the call.
        let status = unsafe {
            libc::getsockopt(socket.as_raw_fd(), level, IPT_SO_GET_INFO, info.as_mut_ptr().cast(), &mut length)
        };
        if status != 0 {
            return None;
        }
        total = total.wrapping_add(u32::from_ne_bytes(*info.last_chunk()?));
    }
    Some(total)
}

fn load_copy(family: IpFamily, copy: &str, damage: &Damage) -> Result<()> {
    let family = family.nft_name();
    let make_room = match damage {
        // It fails if kube-proxy has been faster.
        Damage::Deleted(_) => format!("create table {family} {TABLE}"),
        _ => format!("delete table {family} {TABLE}"),
    };
    apply(&[make_room, copy.into()]).context("cannot load the copy of kube-proxy's table")
}
