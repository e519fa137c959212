//! Gives freed memory back to the kernel. glibc keeps it otherwise, so one large job would raise an idle agent's
//! memory for good.

/// Call it before any thread starts. [`release`] cannot shrink the heaps that glibc gives to further threads, so a job
/// that runs on a pool of them would leave megabytes in each.
#[allow(unsafe_code)]
pub fn share_one_heap() {
    // SAFETY: it takes two numbers, and locks the allocator itself.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
    }
}

/// Call it before the job. glibc raises its thresholds with each large block that is freed, unless they have been set.
#[allow(unsafe_code)]
pub fn map_large_blocks() {
    // SAFETY: it takes two numbers, and locks the allocator itself.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 1 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 1 << 20);
    }
}

/// Call it after the job.
#[allow(unsafe_code)]
pub fn release() {
    // SAFETY: it takes a number, and locks the allocator itself.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0);
    }
}
