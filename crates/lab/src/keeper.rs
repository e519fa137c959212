//! The process whose life is the lab's. It holds the switch, forwards the API port, and outlives a killed owner.

use std::{
    fs::{self, Permissions},
    io,
    net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream},
    os::unix::fs::PermissionsExt,
    process, thread,
    time::Duration,
};

use anyhow::{Context, Result};

use crate::{
    Spec, cgroups,
    claim::{self, Claim, Process},
    daemon,
    folder::{Folder, RECORD_VERSION, Record, make_dir},
    lab, network,
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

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

fn forward(listener: &TcpListener, folder: &Folder) -> ! {
    loop {
        match listener.accept() {
            Ok((client, _)) => {
                let target = folder.api_target();
                // A client that cannot be served sees its connection close.
                let _ = thread::Builder::new().spawn(move || relay(&client, fs::read_to_string(target)?.parse()?));
            }
            // Out of files, most likely: give the open connections time to end.
            Err(_) => thread::sleep(Duration::from_millis(100)),
        }
    }
}

fn relay(client: &TcpStream, target: SocketAddr) -> Result<()> {
    let server = TcpStream::connect_timeout(&target, CONNECT_TIMEOUT)?;
    let pump = |mut from: &TcpStream, mut to: &TcpStream| {
        let _ = to.set_nodelay(true);
        let _ = to.shutdown(if io::copy(&mut from, &mut to).is_ok() { Shutdown::Write } else { Shutdown::Both });
    };
    thread::scope(|scope| {
        thread::Builder::new().spawn_scoped(scope, || pump(&server, client))?;
        pump(client, &server);
        Ok(())
    })
}
