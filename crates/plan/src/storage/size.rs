//! How large a local volume is, and how much of its node's disk it takes.

use evenkeel_api::eviction::eviction_threshold;
use serde_json::Value;

const MIB: u64 = 1 << 20;
/// ext4 needs this much room for data beside its smallest journal.
const SMALLEST: u64 = 5 * MIB;
pub const BLOCK_BYTES: u64 = 4096;
pub const INODE_BYTES: u64 = 256;
/// When ext4 grows, each new 128 MiB gets as many inodes as the first 128 MiB have.
const LEAST_INODES: u64 = 8192;

/// [`parse`] for a quantity in JSON.
pub fn bytes(quantity: &Value) -> Option<u64> {
    parse(quantity.as_str()?)
}

/// The bytes of a Kubernetes quantity, such as `10Mi`, `1500m` or `2e9`.
pub fn parse(text: &str) -> Option<u64> {
    let digits = text.trim_end_matches(|c: char| c.is_ascii_alphabetic());
    let unit = match &text[digits.len()..] {
        "" => 1.0,
        "m" => 1e-3,
        "k" => 1e3,
        "M" => 1e6,
        "G" => 1e9,
        "T" => 1e12,
        "P" => 1e15,
        "E" => 1e18,
        "Ki" => 2_f64.powi(10),
        "Mi" => 2_f64.powi(20),
        "Gi" => 2_f64.powi(30),
        "Ti" => 2_f64.powi(40),
        "Pi" => 2_f64.powi(50),
        "Ei" => 2_f64.powi(60),
        _ => return None,
    };
    let number: f64 = digits.parse().ok()?;
    // The cast saturates.
    (number > 0.0).then(|| (number * unit).ceil() as u64)
}

/// An ext4 image in which a pod can store about as much as its claim asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Geometry {
    pub image_bytes: u64,
    pub journal_mib: u64,
    pub inodes: u64,
}

impl Geometry {
    pub fn of(claimed: u64) -> Self {
        // No disk is this large, and the sums below stay in range.
        let data = claimed.clamp(SMALLEST, 1 << 62);
        let journal_mib = (data / 64 / MIB).clamp(4, 128);
        let inodes = (data / 16384).clamp(LEAST_INODES, 1 << 31);
        // The kernel keeps these blocks for extent trees.
        let kept_by_kernel = (data / 50).min(16 * MIB);
        let bitmaps_and_descriptors = data / 128 + MIB / 4;
        let total = data + journal_mib * MIB + inodes * INODE_BYTES + kept_by_kernel + bitmaps_and_descriptors;
        Self { image_bytes: total.next_multiple_of(BLOCK_BYTES), journal_mib, inodes }
    }
}

/// How many files a volume under a project quota may hold. Empty files would otherwise use up the disk's inodes.
pub fn inode_limit(claimed: u64) -> u64 {
    (claimed / BLOCK_BYTES).max(LEAST_INODES)
}

/// What images must leave free on a disk that the node itself runs from, so that no claim gets pods evicted.
pub fn headroom(disk_bytes: u64) -> u64 {
    2 * eviction_threshold(disk_bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_of_a_quantity_is_read() {
        assert_eq!(parse("10Mi"), Some(10 << 20));
        assert_eq!(parse("1.5Gi"), Some(3 << 29));
        assert_eq!(parse("2G"), parse("2e9"));
        assert_eq!(parse("1E"), Some(10_u64.pow(18)));
        assert_eq!(parse("1500m"), Some(2));
        assert_eq!(parse("99999Ei"), Some(u64::MAX));
        for bad in ["", "Mi", "-1", "0", "1Xi", "NaN", "1é"] {
            assert_eq!(parse(bad), None, "{bad}");
        }
    }

    #[test]
    fn an_image_grows_with_its_claim_and_no_size_overflows() {
        let claims = [1, 10 * MIB, 11 * MIB, 1 << 30, 1 << 40, u64::MAX];
        let images = claims.map(|claimed| Geometry::of(claimed).image_bytes);
        assert!(images.is_sorted_by(|smaller, larger| smaller < larger), "{images:?}");
        assert!(images[1] < 17 * MIB && images[3] < 1090 * MIB, "{images:?}");
    }
}
