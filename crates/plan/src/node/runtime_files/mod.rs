//! The files that containerd, the kubelet and the CNI plugins keep: which are damaged, and what can be saved.

pub mod bolt;
pub mod checkpoints;
pub mod cni;
pub mod images;
pub mod layers;
pub mod store;

/// A SHA-256 digest in hex, which is also the form of a sandbox's ID.
fn is_sha256(text: &str) -> bool {
    text.len() == 64 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}
