//! A host's process 1, from its first moment until it becomes the real init.

use std::{
    env,
    fs::{self, File, Permissions},
    io,
    os::{
        fd::AsFd,
        unix::{
            fs::{PermissionsExt, symlink},
            process::CommandExt,
        },
    },
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use rustix::{
    fs::{CWD, FileType, Mode, makedev, mknodat},
    mount::{MountFlags, MountPropagationFlags as Propagation, UnmountFlags, mount_change, mount_remount, unmount},
    process::{Signal, pivot_root, set_parent_process_death_signal},
    thread::UnshareFlags,
};

use crate::{
    Host, Init, Share, cgroups, daemon,
    directory::{make_dir, write},
    image,
    mounts::{bind, make_private, make_read_only, mount},
    network, spec, sys,
};

/// Where the machine's root is while the host's mounts are made. The directory stays, so that a full disk can boot.
const MACHINE_ROOT: &str = "/.machine";
/// The machine's programs and libraries. Those that are not links into `/usr` are borrowed like it.
const BINARY_DIRECTORIES: [&str; 6] = ["usr", "bin", "sbin", "lib", "lib32", "lib64"];
/// The kubelet wants to read `kmsg`. It gets the null device, because the real one is the machine's.
const DEVICES: [(&str, u32, u32); 7] = [
    ("null", 1, 3),
    ("zero", 1, 5),
    ("full", 1, 7),
    ("random", 1, 8),
    ("urandom", 1, 9),
    ("tty", 5, 0),
    ("kmsg", 1, 3),
];
/// Loop devices are the machine's, and the kernel hands out the lowest free one, whoever has the others.
const LOOP_DEVICES: u32 = 256;
/// Machine-wide settings that the kubelet insists on writing. It gets ordinary files in their place.
const STAND_INS: [&str; 6] = [
    "vm/overcommit_memory",
    "vm/panic_on_oom",
    "kernel/panic",
    "kernel/panic_on_oops",
    "kernel/keys/root_maxkeys",
    "kernel/keys/root_maxbytes",
];

/// Returns only if the boot fails.
pub fn boot(host: &Host) -> Result<()> {
    set_parent_process_death_signal(Some(Signal::KILL))?;
    let record = &host.record;
    cgroups::make_and_join(&record.cgroups, host.number)?;
    let namespaces = UnshareFlags::NEWNS
        | UnshareFlags::NEWNET
        | UnshareFlags::NEWUTS
        | UnshareFlags::NEWIPC
        | UnshareFlags::NEWCGROUP;
    sys::unshare(namespaces).context("cannot make the namespaces")?;
    make_private()?;
    rustix::system::sethostname(host.name().as_bytes())?;
    network::plug_in(&host.switch()?, host.number, &record.spec, host.is_partitioned())?;

    enter_disk(host)?;
    mount_kernel_file_systems()?;
    cgroups::mount_in_host(&record.cgroups)?;
    for share in &record.spec.shares {
        mount_share(share).with_context(|| format!("cannot share {}", share.source.display()))?;
    }
    unmount(MACHINE_ROOT, UnmountFlags::DETACH)?;
    // As systemd leaves a real host, and as mount propagation into pods needs.
    mount_change("/", Propagation::SHARED | Propagation::REC)?;
    sys::drop_machine_wide_capabilities()?;
    become_init(record.spec.init)
}

fn enter_disk(host: &Host) -> Result<()> {
    let disk = host.files().disk();
    match host.record.spec.disk_gib {
        Some(_) => image::mount(&host.files().image(), &disk)?,
        None => bind(&disk, &disk, true)?,
    }
    for name in BINARY_DIRECTORIES {
        let lower = Path::new("/").join(name);
        let target = disk.join(name);
        if let Ok(link) = fs::read_link(&lower) {
            if !target.is_symlink() {
                symlink(link, target)?;
            }
        } else if lower.is_dir() {
            let ours = if name == "usr" { format!("{}:", host.directory.usr().display()) } else { String::new() };
            let [upper, work] = ["upper", "work"].map(|part| host.files().0.join(part).join(name));
            make_dir(&upper)?;
            make_dir(&work)?;
            let lower = lower.display();
            let upper = upper.display();
            let work = work.display();
            mount("overlay", &target, &format!("lowerdir={ours}{lower},upperdir={upper},workdir={work}"))
                .with_context(|| {
                    format!(
                        "the lab's directory must be on a file system such as ext4 or XFS; set {}",
                        crate::DIRECTORY_VARIABLE
                    )
                })?;
        }
    }
    let old_root = below(&disk, MACHINE_ROOT.as_ref());
    make_dir(&old_root)?;
    pivot_root(&disk, &old_root).context("cannot change to the host's root")?;
    Ok(env::set_current_dir("/")?)
}

fn mount_kernel_file_systems() -> Result<()> {
    mount("tmpfs", "/run".as_ref(), "mode=755")?;
    mount("tmpfs", "/tmp".as_ref(), "mode=1777")?;
    mount("sysfs", "/sys".as_ref(), "")?;
    make_read_only("/sys".as_ref())?;
    mount_dev()?;
    mount_proc()
}

fn mount_dev() -> Result<()> {
    let dev = Path::new("/dev");
    mount("tmpfs", dev, "mode=755")?;
    for (name, major, minor) in DEVICES {
        mknodat(CWD, dev.join(name), FileType::CharacterDevice, Mode::empty(), makedev(major, minor))?;
        fs::set_permissions(dev.join(name), Permissions::from_mode(0o666))?;
    }
    let private = Mode::RUSR | Mode::WUSR;
    mknodat(CWD, dev.join("loop-control"), FileType::CharacterDevice, private, makedev(10, 237))?;
    for number in 0..LOOP_DEVICES {
        mknodat(CWD, dev.join(format!("loop{number}")), FileType::BlockDevice, private, makedev(7, number))?;
    }
    mount("devpts", &dev.join("pts"), "newinstance,ptmxmode=666")?;
    mount("tmpfs", &dev.join("shm"), "mode=1777")?;
    let links =
        [("ptmx", "pts/ptmx"), ("fd", "/proc/self/fd"), ("stdin", "fd/0"), ("stdout", "fd/1"), ("stderr", "fd/2")];
    Ok(links.iter().try_for_each(|(name, target)| symlink(target, dev.join(name)))?)
}

/// Of the kernel's settings only the network's belong to the host, so only those can be written.
fn mount_proc() -> Result<()> {
    mount("proc", "/proc".as_ref(), "")?;
    for path in ["/proc/sys", "/proc/sysrq-trigger", "/proc/irq", "/proc/bus"].map(Path::new) {
        if path.exists() {
            bind(path, path, false)?;
        }
    }
    let net = Path::new("/proc/sys/net");
    bind(net, net, true)?;
    mount_remount(net, MountFlags::BIND, "")?;

    let scratch = Path::new("/run/stand-ins");
    mount("tmpfs", scratch, "mode=755")?;
    let stand_in = |setting: &str, content: Vec<u8>| {
        let file = scratch.join(setting.replace('/', "."));
        write(&file, content)?;
        bind(&file, &Path::new("/proc/sys").join(setting), true)
    };
    for setting in STAND_INS {
        if let Ok(content) = fs::read(Path::new("/proc/sys").join(setting)) {
            stand_in(setting, content)?;
        }
    }
    // Programs detect a reboot by this.
    stand_in("kernel/random/boot_id", fs::read("/proc/sys/kernel/random/uuid")?)?;
    unmount(scratch, UnmountFlags::DETACH)?;
    Ok(fs::remove_dir(scratch)?)
}

fn mount_share(share: &Share) -> Result<()> {
    let source = below(MACHINE_ROOT.as_ref(), &share.source);
    if fs::metadata(&source)?.is_dir() {
        make_dir(&share.target)?;
    } else if !share.target.exists() {
        make_dir(share.target.parent().unwrap_or(&share.target))?;
        File::create(&share.target)?;
    }
    bind(&source, &share.target, share.writable)
}

fn become_init(init: Init) -> Result<()> {
    let mut command = match init {
        Init::Systemd => {
            let mut systemd = daemon::command(spec::systemd()?);
            systemd.arg("--unit=multi-user.target").env("container", "evenkeel-lab");
            systemd
        }
        Init::Plain => {
            sys::reap_automatically();
            let mut sleep = daemon::command("sleep");
            sleep.arg("infinity");
            sleep
        }
    };
    command.stdout(io::stderr().as_fd().try_clone_to_owned()?);
    daemon::announce();
    Err(command.exec()).context("cannot start process 1")
}

fn below(root: &Path, path: &Path) -> PathBuf {
    root.join(path.strip_prefix("/").unwrap_or(path))
}
