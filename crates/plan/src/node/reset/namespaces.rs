//! Which of the host's network namespaces are those of our pods.

use aho_corasick::{AhoCorasick, BuildError};

use crate::host::containerd::NETWORK_NAMESPACES;

/// Every containerd names a pod's namespace `cni-` and 128 random bits. So a name is ours if `record`, which is a file
/// of our own containerd, has its path.
pub fn named_in<'a>(record: &[u8], names: &[&'a str]) -> Result<Vec<&'a str>, BuildError> {
    let names = Vec::from_iter(names.iter().copied().filter(|name| is_of_a_pod(name)));
    let paths = AhoCorasick::new(names.iter().map(|name| format!("{NETWORK_NAMESPACES}/{name}")))?;
    Ok(paths.find_iter(record).map(|found| names[found.pattern().as_usize()]).collect())
}

pub fn is_of_a_pod(name: &str) -> bool {
    name.strip_prefix("cni-").is_some_and(|id| id.len() == 36 && id.chars().all(|c| c.is_ascii_hexdigit() || c == '-'))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_pods_namespace_that_our_containerd_has_recorded_is_ours() {
        let ours = "cni-0a1b2c3d-0000-1111-2222-333344445555";
        let theirs = "cni-ffffffff-0000-1111-2222-333344445555";
        let record = format!("\0\u{1}{{\"NetNSPath\":\"/var/run/netns/{ours}\",\"source\":\"/run/netns/vpn\"}}");
        assert_eq!(named_in(record.as_bytes(), &[theirs, "vpn", ours]).unwrap(), [ours]);
    }
}
