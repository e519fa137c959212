//! The free disk space below which the kubelet evicts pods.

/// Upstream's percentages evict pods from a large disk that still has plenty of room.
pub fn eviction_threshold(disk_bytes: u64) -> u64 {
    const MIB: u64 = 1 << 20;
    (disk_bytes / 10).clamp(64 * MIB, 2048 * MIB)
}
