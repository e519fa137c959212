//! Repairs the files that containerd, the kubelet and the CNI plugins keep.

pub mod checkpoints;
pub mod cni;
pub mod store;
