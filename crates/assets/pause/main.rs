//! Process 1 of every pod: holds its namespaces, reaps orphans, and exits on SIGTERM or SIGINT.
//!
//! It waits for blocked signals instead of handling them, which takes four system calls and no C library.

#![no_std]
#![no_main]

use core::arch::{asm, global_asm};

#[cfg(target_arch = "x86_64")]
mod call {
    pub const SIGPROCMASK: usize = 14;
    pub const SIGTIMEDWAIT: usize = 128;
    pub const WAIT4: usize = 61;
    pub const EXIT_GROUP: usize = 231;
}

#[cfg(target_arch = "aarch64")]
mod call {
    pub const SIGPROCMASK: usize = 135;
    pub const SIGTIMEDWAIT: usize = 137;
    pub const WAIT4: usize = 260;
    pub const EXIT_GROUP: usize = 94;
}

const SIGINT: isize = 2;
const SIGTERM: isize = 15;
const SIGCHLD: isize = 17;
const SIG_BLOCK: usize = 0;
const ANY_CHILD: usize = -1_isize as usize;
const WNOHANG: usize = 1;

static AWAITED: u64 = 1 << (SIGINT - 1) | 1 << (SIGTERM - 1) | 1 << (SIGCHLD - 1);

#[cfg(target_arch = "x86_64")]
global_asm!(".globl _start", "_start:", "call {}", sym run);
#[cfg(target_arch = "aarch64")]
global_asm!(".globl _start", "_start:", "bl {}", sym run);

extern "C" fn run() -> ! {
    let awaited = &raw const AWAITED as usize;
let size = size_of::<u64>();
    // SAFETY: the only pointer passed is to a static that the kernel reads; the others are null.
    unsafe {
        syscall(call::SIGPROCMASK, [SIG_BLOCK, awaited, 0, size]);
        loop {
            while syscall(call::WAIT4, [ANY_CHILD, 0, WNOHANG, 0]) > 0 {}
            if let SIGINT | SIGTERM = syscall(call::SIGTIMEDWAIT, [awaited, 0, 0, size]) {
                exit(0);
            }
        }
    }
}

fn exit(status: usize) -> ! {
    loop {
        // SAFETY: it takes no pointer.
        unsafe { syscall(call::EXIT_GROUP, [status, 0, 0, 0]) };
    }
}

unsafe fn syscall(number: usize, [a, b, c, d]: [usize; 4]) -> isize {
    let result;
    // SAFETY: the registers are those of the kernel's calling convention, and the caller vouches for the arguments.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("syscall", inlateout("rax") number => result, in("rdi") a, in("rsi") b, in("rdx") c, in("r10") d,
             lateout("rcx") _, lateout("r11") _, options(nostack));
        #[cfg(target_arch = "aarch64")]
        asm!("svc 0", in("x8") number, inlateout("x0") a => result, in("x1") b, in("x2") c, in("x3") d,
             options(nostack));
    }
    result
}

#[panic_handler]
fn on_panic(_: &core::panic::PanicInfo) -> ! {
    exit(1)
}
