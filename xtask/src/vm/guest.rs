//! The emulated machine while it is on. It reaches nothing outside itself.

use std::{
    fs,
    io::{BufRead, BufReader, Write},
    os::unix::net::{UnixListener, UnixStream},
    path::Path,
    process::{Child, Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};

use super::disk::{DISK, INITRD, KERNEL, Stock};

pub const SUPPLIES: &str = "supplies.tar";
/// Only bounds a run that is failing anyway.
const TIMEOUT: Duration = Duration::from_mins(40);

/// Dropping it cuts the power: what the guest's kernel had not written is lost.
pub struct Guest {
    emulator: Emulator,
    port: BufReader<UnixStream>,
}

struct Emulator(Child);

impl Guest {
    /// `work` has the disk and [`SUPPLIES`], and gets the console's log. `stock` has the kernel.
    pub fn boot(work: &Path, stock: &Stock) -> Result<Self> {
        let mut guest = Self::power_on(work, stock)?;
        ensure!(guest.answer()? == "ready", "the machine has not booted");
        Ok(guest)
    }

    /// For a boot that takes no scripts and ends by itself, as one that relabels the disk does.
    pub fn run_until_reboot(work: &Path, stock: &Stock) -> Result<()> {
        let mut rest = String::new();
        Self::power_on(work, stock)?.port.read_line(&mut rest).context("the machine has not rebooted")?;
        ensure!(rest.is_empty(), "the machine has booted as usual");
        Ok(())
    }

    fn power_on(work: &Path, stock: &Stock) -> Result<Self> {
        let _ = fs::remove_file(work.join("port"));
        let listener = UnixListener::bind(work.join("port"))?;
        let mut qemu = Command::new("qemu-system-x86_64");
        qemu.current_dir(work).stdin(Stdio::null());
        qemu.args(["-accel", "tcg,thread=multi", "-cpu", "max", "-smp", "2", "-m", "4096", "-no-reboot"]);
        qemu.args(["-nodefaults", "-display", "none", "-nic", "user,restrict=on,model=virtio-net-pci"]);
        qemu.arg("-kernel").arg(stock.directory.join(KERNEL)).arg("-initrd").arg(stock.directory.join(INITRD));
        let options = format!("root=/dev/vda console=ttyS0 {}", stock.kernel_options);
        qemu.args(["-append", &options, "-device", "virtio-rng-pci"]);
        qemu.args(["-drive", &format!("file={DISK},format=raw,if=virtio")]);
        qemu.args(["-drive", &format!("file={SUPPLIES},format=raw,if=virtio,readonly=on")]);
        qemu.args(["-chardev", "file,id=console,path=console.log,append=on", "-serial", "chardev:console"]);
        qemu.args(["-chardev", "socket,id=port,path=port", "-device", "virtio-serial-pci"]);
        qemu.args(["-device", "virtserialport,chardev=port,name=commands"]);
        let mut emulator = Emulator(qemu.spawn().context("cannot run QEMU")?);
        listener.set_nonblocking(true)?;
        let port = loop {
            match (listener.accept(), emulator.0.try_wait()?) {
                (Ok((port, _)), _) => break port,
                (_, Some(status)) => bail!("QEMU has ended ({status})"),
                _ => thread::sleep(Duration::from_millis(50)),
            }
        };
        port.set_read_timeout(Some(TIMEOUT))?;
        Ok(Self { emulator, port: BufReader::new(port) })
    }

    fn answer(&mut self) -> Result<String> {
        let mut line = String::new();
        ensure!(self.port.read_line(&mut line).context("the machine does not answer")? > 0, "the machine is off");
        Ok(line.trim_end_matches('\n').into())
    }

    fn send(&mut self, script: &str) -> Result<()> {
        Ok(writeln!(self.port.get_mut(), "{}", BASE64_STANDARD.encode(script))?)
    }

    /// Runs a script that must succeed, and gives all that it has printed.
    pub fn sh(&mut self, script: &str) -> Result<String> {
        self.send(script)?;
        let answer = self.answer()?;
        let (status, printed) = answer.split_once(' ').context("the machine's answer has no status")?;
        let printed = String::from_utf8_lossy(&BASE64_STANDARD.decode(printed)?).trim().to_owned();
        ensure!(status == "0", "`{script}` ended with status {status}:\n{printed}");
        Ok(printed)
    }

    /// Each try costs the guest much of a core, so there are few.
    pub fn until(&mut self, script: &str) -> Result<String> {
        let began = Instant::now();
        loop {
            match self.sh(script) {
                Err(_) if began.elapsed() < TIMEOUT / 4 && self.emulator.0.try_wait()?.is_none() => {
                    thread::sleep(Duration::from_secs(5));
                }
                outcome => return outcome,
            }
        }
    }

    /// Has it reboot, which ends the emulator.
    pub fn shut_down(mut self) -> Result<()> {
        self.send("systemctl reboot")?;
        while self.answer().is_ok() {}
        Ok(())
    }
}

impl Drop for Emulator {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}
