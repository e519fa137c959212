//! Making, finding and removing labs.

use std::{
    fs::DirBuilder,
    io,
    net::{Ipv4Addr, SocketAddr},
    os::unix::fs::DirBuilderExt,
    path::{self, Path},
    process,
    sync::atomic::{AtomicU32, Ordering},
};

use anyhow::{Context, Result, anyhow, ensure};

use crate::{
    Host, Loss, Name, Spec, cgroups, claim, daemon,
    directory::{Directory, Labs, Record, write},
    internal::Role,
    mounts, network, wait,
};

const API_PORT: u16 = 6443;

/// A set of hosts on one switch.
#[derive(Debug)]
pub struct Lab {
    name: Name,
    directory: Directory,
    record: Record,
    temporary: bool,
}

impl Lab {
    /// Boots a lab that stays until [`Lab::remove`]. `binary` is the `evenkeel` that the hosts get.
    pub fn create(name: &Name, binary: &Path, spec: &Spec) -> Result<Self> {
        let mut lab = Self::boot(name.clone(), binary, spec, None)?;
        lab.temporary = false;
        Ok(lab)
    }

    /// Boots a lab that goes away when it is dropped, or when this process ends in any way.
    pub fn temporary(binary: &Path, spec: &Spec) -> Result<Self> {
        static COUNT: AtomicU32 = AtomicU32::new(1);
        let name = format!("temporary-{}-{}", process::id(), COUNT.fetch_add(1, Ordering::Relaxed));
        Self::boot(name.parse().map_err(|error: String| anyhow!(error))?, binary, spec, Some(process::id()))
    }

    fn boot(name: Name, binary: &Path, spec: &Spec, owner: Option<u32>) -> Result<Self> {
        let labs = Labs::locate()?;
        let spec = spec.checked()?;
        // A dead lab that cannot be removed is in the way only if it has this name.
        let _ = Self::sweep();
        let lock = labs.lock()?;
        let directory = labs.directory(&name);
        ensure!(!claim::is_held(&directory.keeper_claim())?, "the lab {name} is up already");
        remove(&directory)?;
        DirBuilder::new().mode(0o700).create(&directory.0)?;
        let record = start_keeper(&directory, &path::absolute(binary)?, spec, owner)
            .inspect_err(|_| drop(remove(&directory)))
            .context("cannot start the lab")?;
        // Unlocked by hand, because a child that another thread is starting shares the open file for a moment.
        lock.unlock()?;
        let lab = Self { name, directory, record, temporary: true };
        lab.forward_api_to(API_PORT)?;
        lab.hosts().iter().try_for_each(Host::power_on)?;
        Ok(lab)
    }

    /// The lab of that name, if it is up.
    pub fn open(name: &Name) -> Result<Option<Self>> {
        let directory = Labs::locate()?.directory(name);
        if !claim::is_held(&directory.keeper_claim())? {
            return Ok(None);
        }
        Ok(Some(Self { name: name.clone(), record: directory.record()?, directory, temporary: false }))
    }

    /// Every lab that is up, except those that are just now being made or removed.
    pub fn list() -> Result<Vec<Self>> {
        Ok(Labs::locate()?.names().iter().filter_map(|name| Self::open(name).ok().flatten()).collect())
    }

    /// Removes the lab with its disks, whatever state it is in, and says whether there was one.
    pub fn remove(name: &Name) -> Result<bool> {
        let labs = Labs::locate()?;
        let directory = labs.directory(name);
        let exists = directory.0.symlink_metadata().is_ok_and(|found| found.is_dir());
        if exists {
            let _lock = labs.lock()?;
            remove(&directory)?;
        }
        Ok(exists)
    }

    /// Removes the files of labs whose keeper was killed, or ended with the machine.
    pub fn sweep() -> Result<()> {
        let labs = Labs::locate()?;
        if labs.names().is_empty() {
            return Ok(());
        }
        let _lock = labs.lock()?;
        let sweep =
            |directory: Directory| if claim::is_held(&directory.keeper_claim())? { Ok(()) } else { remove(&directory) };
        let results: Vec<_> = labs.names().iter().map(|name| sweep(labs.directory(name))).collect();
        results.into_iter().collect()
    }

    pub fn name(&self) -> &Name {
        &self.name
    }

    pub fn spec(&self) -> &Spec {
        &self.record.spec
    }

    pub fn hosts(&self) -> Vec<Host> {
        hosts(&self.directory, &self.record)
    }

    /// The host `nN`. Numbers start at 1.
    pub fn host(&self, number: u8) -> Result<Host> {
        self.host_named(&format!("n{number}"))
    }

    pub fn host_named(&self, name: &str) -> Result<Host> {
        self.hosts().into_iter().find(|host| host.name() == name).with_context(|| match self.record.spec.hosts {
            1 => format!("the lab {} has no host {name}; its one host is n1", self.name),
            last => format!("the lab {} has no host {name}; its hosts are n1 to n{last}", self.name),
        })
    }

    /// The address on the machine's loopback that leads to the first API server that can be reached.
    pub fn api_address(&self) -> SocketAddr {
        (Ipv4Addr::LOCALHOST, self.record.api_port).into()
    }

    /// Says at which port the API servers are, if that is not 6443.
    pub fn forward_api_to(&self, port: u16) -> Result<()> {
        let draft = self.directory.api_target().with_extension(process::id().to_string());
        write(&draft, port.to_string())?;
        Ok(std::fs::rename(draft, self.directory.api_target())?)
    }

    /// Loses these packets between the hosts, and no others, until the next call. This needs `nft`.
    pub fn lose_packets(&self, losses: &[Loss]) -> Result<()> {
        network::lose(&self.host(1)?.switch()?, losses)
    }

    /// Does the work in the switch's network, at [`crate::SWITCH`]. Sockets and processes that it makes stay there.
    pub fn on_switch<T: Send>(&self, work: impl FnOnce() -> T + Send) -> Result<T> {
        network::within(&self.host(1)?.switch()?, work)
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        if self.temporary {
            // Whatever stays is tried again by the keeper or by the next sweep.
            let _ = remove(&self.directory);
        }
    }
}

pub(crate) fn hosts(directory: &Directory, record: &Record) -> Vec<Host> {
    (1..=record.spec.hosts)
        .map(|number| Host { directory: directory.clone(), record: record.clone(), number })
        .collect()
}

fn start_keeper(directory: &Directory, binary: &Path, spec: Spec, owner: Option<u32>) -> Result<Record> {
    // Under cgroup v2 the tree is systemd's, and only a part that it has delegated is safe to use.
    let has_own_scope = cgroups::machine_is_v2() && Path::new("/run/systemd/system").exists();
    let role = Role::Keeper { directory: directory.0.clone(), spec, owner, has_own_scope };
    let command = if has_own_scope {
        let mut scope = daemon::command("systemd-run");
        scope.args(["--scope", "--quiet", "--collect", "--property=Delegate=yes", "--property=TasksMax=infinity"]);
        scope.arg("--description=evenkeel lab").arg(binary).args(role.args()?);
        scope
    } else {
        role.command(binary)?
    };
    daemon::start(command, &directory.0.join("keeper.log"))?;
    directory.record()
}

/// A process that a killed `up` had just started can still make files, until it finds itself alone.
pub(crate) fn remove(directory: &Directory) -> Result<()> {
    let is_disturbed = |error: &io::Error| error.kind() == io::ErrorKind::DirectoryNotEmpty;
    wait::until("the lab's directory to stay empty", || match try_to_remove(directory) {
        Err(error) if error.downcast_ref().is_some_and(is_disturbed) => Ok(false),
        removed => removed.map(|()| true),
    })
}

fn try_to_remove(directory: &Directory) -> Result<()> {
    mounts::refuse_link(&directory.0)?;
    // The keeper goes first, so that no host can start meanwhile.
    if let Some(keeper) = claim::holder(&directory.keeper_claim())?.filter(|keeper| keeper.pid != process::id()) {
        keeper.kill()?;
        wait::until("the lab's keeper to end", || Ok(!claim::is_held(&directory.keeper_claim())?))?;
    }
    // Without a record no host was ever started; if it is damaged, the hosts end with the keeper.
    if let Ok(record) = directory.record() {
        hosts(directory, &record).iter().try_for_each(Host::power_off)?;
    }
    mounts::remove_tree(&directory.0)
}
