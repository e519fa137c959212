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
    folder::{Folder, RECORD_VERSION, Record, make_dir},
    forward::forward,
    lab, network,
};

pub fn keep(folder: &Folder, spec: Spec, owner: Option<u32>, has_own_scope: bool) -> Result<()> {
    let name = folder.name().context("not a lab's folder")?;
    let owner = owner.map(|pid| Process::open(pid)?.context("the lab's owner is gone")).transpose()?;
    let _claim = Claim::new(&folder.keeper_claim(), process::id())?;
    let program = folder.program();
    make_dir(program.parent().unwrap_or(&program))?;
    fs::copy("/proc/self/exe", &program).context("cannot copy evenkeel into the lab")?;
    fs::set_permissions(&program, Permissions::from_mode(0o755))?;

    let cgroups = cgroups::choose(&format!("evenkeel-lab-{name}-{}", process::id()), has_own_scope)?;
    // The listener stays in the machine's network, and the connections that follow are made from the switch.
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).context("cannot listen on loopback")?;
    let _uplink = network::become_switch(&spec)?;
    folder.save(&Record { version: RECORD_VERSION, spec, api_port: listener.local_addr()?.port(), cgroups })?;
    if !daemon::announce() {
        return lab::remove(folder);
    }

    let Some(owner) = owner else { forward(&listener, folder) };
    let forwarded = folder.clone();
    thread::spawn(move || forward(&listener, &forwarded));
    claim::wait_for_any(&[&owner])?;
    lab::remove(folder)
}
