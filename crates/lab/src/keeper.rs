//! The process whose life is the lab's. It holds the switch, forwards the API port, and outlives a killed owner.

use std::{
    fs::{self, Permissions},
    net::{Ipv4Addr, TcpListener},
    os::unix::fs::PermissionsExt,
    process, thread,
};

use anyhow::{Context, Result};

use crate::{
    Spec, cgroups,
    claim::{self, Claim, Process},
    daemon,
    directory::{Directory, RECORD_VERSION, Record, make_dir},
    forward::forward,
    lab, network,
};

pub fn keep(directory: &Directory, spec: Spec, owner: Option<u32>, has_own_scope: bool) -> Result<()> {
    let name = directory.name().context("not a lab's directory")?;
    let owner = owner.map(|pid| Process::open(pid)?.context("the lab's owner is gone")).transpose()?;
    let _claim = Claim::new(&directory.keeper_claim(), process::id())?;
    let binary = directory.binary();
    make_dir(binary.parent().unwrap_or(&binary))?;
    fs::copy("/proc/self/exe", &binary).context("cannot copy evenkeel into the lab")?;
    fs::set_permissions(&binary, Permissions::from_mode(0o755))?;

    let cgroups = cgroups::choose(&format!("evenkeel-lab-{name}-{}", process::id()), has_own_scope)?;
    // The listener stays in the machine's network, and the connections that follow are made from the switch.
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).context("cannot listen on loopback")?;
    let _uplink = network::become_switch(&spec)?;
    directory.save(&Record { version: RECORD_VERSION, spec, api_port: listener.local_addr()?.port(), cgroups })?;
    if !daemon::announce() {
        return lab::remove(directory);
    }

    let Some(owner) = owner else { forward(&listener, directory) };
    let forwarded = directory.clone();
    thread::spawn(move || forward(&listener, &forwarded));
    claim::wait_for_any(&[&owner])?;
    lab::remove(directory)
}
