//! One host: its power, its cable, its disk and commands in it.

use std::{
    ffi::OsStr,
    fs::{self, File},
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    path::PathBuf,
    process::Command,
};

use anyhow::{Context, Result, ensure};
use rustix::{
    fs::{AtFlags, FallocateFlags, Mode, OFlags, fallocate, fsync, openat, unlinkat},
    io::Errno,
};

use crate::{
    DIRECTORY_VARIABLE, Finished, Init, Name, Running, cgroups,
    claim::{self, Process},
    daemon,
    directory::{Directory, HostDirectory, Record, make_dir, write},
    enter, image,
    internal::Role,
    network, wait,
};

/// At the top of a disk that was filled.
const FILLER: &str = "lab-filler";

/// A handle on one host. It is cheap to clone, and stays valid across power cuts.
#[derive(Clone, Debug)]
pub struct Host {
    pub(crate) directory: Directory,
    pub(crate) record: Record,
    pub(crate) number: u8,
}

impl Host {
    pub fn name(&self) -> String {
        format!("n{}", self.number)
    }

    pub fn number(&self) -> u8 {
        self.number
    }

    /// The first of [`Host::addresses`].
    pub fn address(&self) -> IpAddr {
        self.addresses()[0]
    }

    /// One for each of the lab's families, with IPv4 first.
    pub fn addresses(&self) -> Vec<IpAddr> {
        network::addresses(self.record.spec.families, self.number)
    }

    /// What the host has if the lab has IPv4.
    pub fn ipv4_address(&self) -> Ipv4Addr {
        network::ipv4_address(self.number)
    }

    /// What the host has if the lab has IPv6.
    pub fn ipv6_address(&self) -> Ipv6Addr {
        network::ipv6_address(self.number)
    }

    pub fn is_on(&self) -> Result<bool> {
        claim::is_held(&self.files().init_claim())
    }

    /// Boots the host from its disk unless it is on. systemd has begun to start services when this returns.
    pub fn power_on(&self) -> Result<()> {
        let files = self.files();
        make_dir(&files.0)?;
        let button = File::open(&files.0)?;
        button.lock()?;
        // A host that is shutting down or rebooting has a power supply and no process 1.
        wait::until("the host to settle", || Ok(self.is_on()? || !claim::is_held(&files.power_claim())?))?;
        if !self.is_on()? {
            let role = Role::Power { directory: self.directory.0.clone(), number: self.number };
            daemon::start(role.command(&self.directory.binary())?, &files.console())
                .with_context(|| format!("cannot boot {}", self.name()))?;
        }
        button.unlock()?;
        if self.record.spec.init == Init::Systemd {
            wait::until("systemd to boot", || {
                let console = || fs::read_to_string(files.console()).unwrap_or_default();
                ensure!(self.is_on()?, "{} stopped while it booted: {}", self.name(), console().trim());
                Ok(self.run(["systemctl", "is-active", "--quiet", "basic.target"])?.status == 0)
            })?;
        }
        Ok(())
    }

    /// Cuts the power: every process dies at once, and no peer is told. A disk of a fixed size loses what was not
    /// synced, and any other keeps all that was written.
    pub fn power_off(&self) -> Result<()> {
        let files = self.files();
        wait::until("the host to stop", || {
            if let Some(init) = claim::holder(&files.init_claim())? {
                // Dying processes close their connections, which a host without power cannot.
                let _ = self.switch().and_then(|switch| network::connect(&switch, self.number, false));
                if self.has_image() {
                    // It fails only for a host that is going down already.
                    let _ = image::lose_power(&files.image(), &init.proc("root"));
                }
                init.kill()?;
                cgroups::remove(&self.record.cgroups, self.number)?;
            }
            Ok(!claim::is_held(&files.power_claim())?)
        })?;
        // The power supply has done this, unless it was killed.
        cgroups::remove(&self.record.cgroups, self.number)
    }

    pub fn is_partitioned(&self) -> bool {
        self.files().partition_mark().exists()
    }

    /// Whether the host is on, and not partitioned.
    pub fn is_reachable(&self) -> bool {
        self.is_on().unwrap_or(false) && !self.is_partitioned()
    }

    /// Loses every packet to and from the host until [`Host::heal`], across reboots too.
    pub fn partition(&self) -> Result<()> {
        write(&self.files().partition_mark(), "")?;
        self.reconnect()
    }

    pub fn heal(&self) -> Result<()> {
        if self.is_partitioned() {
            fs::remove_file(self.files().partition_mark())?;
        }
        self.reconnect()
    }

    fn reconnect(&self) -> Result<()> {
        if self.is_on()? { network::connect(&self.switch()?, self.number, !self.is_partitioned()) } else { Ok(()) }
    }

    /// Takes all free space of a disk of a fixed size, until [`Host::free_disk`], across reboots too.
    pub fn fill_disk(&self) -> Result<()> {
        ensure!(self.has_image(), "the disk of {} is the machine's own, and is not filled", self.name());
        let root = image::open_if_on_image(&self.files().image(), &self.init()?.proc("root"))?;
        let filler = openat(&root, FILLER, OFlags::WRONLY | OFlags::CREATE | OFlags::CLOEXEC, Mode::RUSR)?;
        // ext4 keeps what it could allocate before it ran out.
        match fallocate(&filler, FallocateFlags::empty(), 0, self.files().image().metadata()?.len()) {
            Ok(()) | Err(Errno::NOSPC) => Ok(fsync(&filler)?),
            Err(error) => Err(error).with_context(|| format!("cannot fill the disk of {}", self.name())),
        }
    }

    pub fn free_disk(&self) -> Result<()> {
        let root = self.open("/".as_ref(), OFlags::DIRECTORY)?;
        match unlinkat(&root, FILLER, AtFlags::empty()) {
            // A power cut must not bring the file back.
            Ok(()) => Ok(fsync(&root)?),
            Err(Errno::NOENT) => Ok(()),
            Err(error) => Err(error).with_context(|| format!("cannot free the disk of {}", self.name())),
        }
    }

    pub(crate) fn has_image(&self) -> bool {
        self.record.spec.disk_gib.is_some()
    }

    /// A command that runs in the host as root, in `/root`, with a clean environment: set variables with `env`.
    /// Signals sent to it are passed on. If signal N ends it, a power cut included, its status is 128 + N.
    pub fn command(&self, binary: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(self.directory.binary());
        let lab = self.directory.name();
        command.env(DIRECTORY_VARIABLE, self.directory.0.parent().unwrap_or(&self.directory.0));
        command.args(["lab", "exec", "--name", lab.as_ref().map_or("", Name::as_str), &self.name(), "--"]).arg(binary);
        command
    }

    /// Starts a program with its arguments, and collects what it prints.
    pub fn spawn(&self, argv: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Result<Running> {
        let argv: Vec<_> = argv.into_iter().map(|word| word.as_ref().to_owned()).collect();
        let (binary, args) = argv.split_first().context("no binary to run")?;
        let description = format!("`{}` on {}", argv.join(" ".as_ref()).display(), self.name());
        Running::start(self.command(binary).args(args), description)
    }

    /// Runs a program to its end. Its failure is no error until [`Finished::success`] is asked.
    pub fn run(&self, argv: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Result<Finished> {
        self.spawn(argv)?.wait()
    }

    /// Runs a script with `sh -e`.
    pub fn sh(&self, script: &str) -> Result<Finished> {
        self.run(["sh", "-ec", script])
    }

    /// Runs the command with this process's input and output, and returns its status. This is `lab exec`: the caller
    /// must have one thread, and can start nothing else afterwards.
    pub fn exec(&self, binary: &OsStr, args: &[impl AsRef<OsStr>]) -> Result<u8> {
        enter::run(&self.init()?, binary, args)
    }

    /// Does the work in the host's network. Sockets and processes that it makes stay there.
    pub fn on_network<T: Send>(&self, work: impl FnOnce() -> T + Send) -> Result<T> {
        network::within(&self.init()?.proc("ns/net"), work)
    }

    /// The same in a network that `ip netns add` has made in the host.
    pub fn on_named_network<T: Send>(&self, name: &str, work: impl FnOnce() -> T + Send) -> Result<T> {
        network::within(&self.path("/run/netns").join(name), work)
    }

    pub(crate) fn init(&self) -> Result<Process> {
        claim::holder(&self.files().init_claim())?.with_context(|| format!("{} is off", self.name()))
    }

    pub(crate) fn files(&self) -> HostDirectory {
        self.directory.host(self.number)
    }

    /// The switch's network namespace.
    pub(crate) fn switch(&self) -> Result<PathBuf> {
        Ok(format!("/proc/{}/ns/net", claim::pid(&self.directory.keeper_claim())?.context("the lab is down")?).into())
    }
}
