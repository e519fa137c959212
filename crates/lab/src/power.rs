//! A host's power supply: the parent of its process 1. It ends the host with the lab, and restarts it on a reboot.

use std::{os::unix::process::ExitStatusExt, process, thread};

use anyhow::{Context, Result, anyhow};
use rustix::{process::Signal, thread::UnshareFlags};

use crate::{
    Host, cgroups,
    claim::{self, Claim, Process},
    daemon, disk,
    internal::Role,
    network, sys,
};

pub fn supply(host: &Host) -> Result<()> {
    let _claim = Claim::new(&host.files().power_claim(), process::id())?;
    let keeper = claim::holder(&host.directory.keeper_claim())?.context("the lab is down")?;
    disk::ensure(&host.files(), &host.record.spec, host.number)?;
    loop {
        clear(host)?;
        // A thread can make only one process namespace, and can start nothing outside it afterwards.
        let ended = thread::scope(|scope| scope.spawn(|| run_once(host, &keeper)).join());
        clear(host)?;
        // The kernel reports a reboot from inside the namespace as this signal.
        if ended.map_err(|_| anyhow!("the boot panicked"))?? != Some(Signal::HUP.as_raw()) {
            return Ok(());
        }
    }
}

/// Boots the host, and returns the signal that ended it.
fn run_once(host: &Host, keeper: &Process) -> Result<Option<i32>> {
    sys::unshare(UnshareFlags::NEWPID).context("cannot make a process namespace")?;
    let mut command =
        Role::Init { directory: host.directory.0.clone(), number: host.number }.command(&host.directory.binary())?;
    let mut child = daemon::start_and_listen(&mut command)?.context("the boot stopped there")?;
    let init = Process::open(child.id())?.context("process 1 is gone")?;
    let claim = Claim::new(&host.files().init_claim(), init.pid)?;
    daemon::announce();
    claim::wait_for_any(&[keeper, &init])?;
    drop(claim);
    init.kill()?;
    cgroups::remove(&host.record.cgroups, host.number)?;
    Ok(child.wait()?.signal())
}

/// Removes what a host has outside its directory.
fn clear(host: &Host) -> Result<()> {
    if let Ok(switch) = host.switch() {
        network::unplug(&switch, host.number);
    }
    cgroups::remove(&host.record.cgroups, host.number)
}
