//! The calls that have no safe wrapper.

#![allow(unsafe_code)]

use std::{
    fs::File,
    io,
    mem::MaybeUninit,
    os::unix::process::CommandExt,
    process::{Child, Command, ExitStatus},
    ptr,
};

use rustix::{
    ioctl::{Opcode, Setter, ioctl, opcode},
    process::{Pid, Signal, kill_process, set_parent_process_death_signal, setsid},
    thread::{CapabilitySet, UnshareFlags, move_into_link_name_space, remove_capability_from_bounding_set},
};

const RELAYED: [Signal; 6] = [Signal::HUP, Signal::INT, Signal::QUIT, Signal::TERM, Signal::USR1, Signal::USR2];
/// Has the relay kill its command and report the end. KILL itself would end the relay first, and the command a
/// moment later.
pub const RELAYED_KILL: Signal = Signal::ALARM;

/// Makes an ext4 file system fail every write from now on, and forget those that it has not made durable.
pub fn shut_down_file_system(any_file: &File) -> io::Result<()> {
    const SHUTDOWN: Opcode = opcode::read::<u32>(b'X', 125);
    const WITHOUT_FLUSHING: u32 = 2;
    // SAFETY: despite the direction in its number, this call only reads one `u32`.
    Ok(unsafe { ioctl(any_file, Setter::<SHUTDOWN, u32>::new(WITHOUT_FLUSHING)) }?)
}

/// Gives the calling thread new namespaces.
pub fn unshare(namespaces: UnshareFlags) -> io::Result<()> {
    // SAFETY: only unsharing the file table is unsound, and that flag is taken out.
    Ok(unsafe { rustix::thread::unshare_unsafe(namespaces - UnshareFlags::FILES) }?)
}

/// The command gets a session of its own, so no signal meant for its caller's terminal or group reaches it.
pub fn detach(command: &mut Command) {
    let prepare = || {
        setsid()?;
        close_inherited_files();
        Ok(())
    };
    // SAFETY: the closure makes only system calls.
    unsafe { command.pre_exec(prepare) };
}

/// The command runs in these cgroups (their open `cgroup.procs`) and namespaces, and ends with its caller.
pub fn confine(command: &mut Command, cgroups: Vec<File>, namespaces: Vec<File>) {
    let prepare = move || {
        for cgroup in &cgroups {
            rustix::io::write(cgroup, b"0")?;
        }
        for namespace in &namespaces {
            move_into_link_name_space(std::os::fd::AsFd::as_fd(namespace), None)?;
        }
        rustix::process::chdir(c"/root")?;
        drop_machine_wide_capabilities()?;
        set_parent_process_death_signal(Some(Signal::KILL))?;
        close_inherited_files();
        for signal in RELAYED {
            // SAFETY: no handler is installed. A shell's background job would otherwise pass on an ignored SIGINT.
            unsafe { libc::signal(signal.as_raw(), libc::SIG_DFL) };
        }
        mask(libc::SIG_UNBLOCK);
        Ok(())
    };
    // SAFETY: the closure makes only system calls, and does not allocate.
    unsafe { command.pre_exec(prepare) };
}

/// The clock and the kernel's modules belong to the machine.
pub fn drop_machine_wide_capabilities() -> io::Result<()> {
    for capability in [CapabilitySet::SYS_TIME, CapabilitySet::SYS_MODULE] {
        remove_capability_from_bounding_set(capability)?;
    }
    Ok(())
}

/// The kernel reaps this process's children from now on, and still does after an exec.
pub fn reap_automatically() {
    // SAFETY: no handler is installed.
    unsafe { libc::signal(libc::SIGCHLD, libc::SIG_IGN) };
}

/// Runs the command, and passes on to it the signals that other processes send to this one, which must have one thread.
pub fn run_relaying_signals(command: &mut Command) -> io::Result<ExitStatus> {
    // SAFETY: no handler is installed. An inherited SIG_IGN would hide the command's end.
    unsafe { libc::signal(libc::SIGCHLD, libc::SIG_DFL) };
    let awaited = mask(libc::SIG_BLOCK);
    let mut child: Child = command.spawn()?;
    loop {
        if let Some(status) = child.try_wait()? {
            return Ok(status);
        }
        let mut info = MaybeUninit::<libc::siginfo_t>::zeroed();
        // SAFETY: both pointers are valid, and all zeroes is a valid `siginfo_t`.
        let (number, info) = unsafe { (libc::sigwaitinfo(&awaited, info.as_mut_ptr()), info.assume_init()) };
        if number == RELAYED_KILL.as_raw() {
            child.kill()?;
        }
        // The terminal signals the whole foreground group, so the command has had those already.
        if let Some(signal) = RELAYED.into_iter().find(|signal| signal.as_raw() == number)
            && info.si_code != libc::SI_KERNEL
        {
            kill_process(Pid::from_child(&child), signal)?;
        }
    }
}

fn mask(how: libc::c_int) -> libc::sigset_t {
    let mut set = MaybeUninit::<libc::sigset_t>::zeroed();
    // SAFETY: `sigemptyset` initialises the set before anything reads it.
    unsafe {
        libc::sigemptyset(set.as_mut_ptr());
        for signal in RELAYED.into_iter().chain([RELAYED_KILL, Signal::CHILD]) {
            libc::sigaddset(set.as_mut_ptr(), signal.as_raw());
        }
        libc::sigprocmask(how, set.as_ptr(), ptr::null_mut());
        set.assume_init()
    }
}

/// A lock or pipe of the caller's must not stay open for as long as the lab runs.
fn close_inherited_files() {
    // SAFETY: it only marks files to be closed by the coming exec. Kernels before 5.11 refuse, which is harmless.
    unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC) };
}
