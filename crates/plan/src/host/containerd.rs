//! What other software on a host provides for containerd, and who gets containerd's usual socket.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
};

use serde::{Deserialize, Serialize};

pub const DROP_INS: &str = "/etc/containerd/conf.d";
pub const REGISTRY_HOSTS: &str = "/etc/containerd/certs.d";
pub const USUAL_SOCKET: &str = "/run/containerd/containerd.sock";
/// Where every container runtime on the host, and `ip netns`, keeps network namespaces.
pub const NETWORK_NAMESPACES: &str = "/run/netns";

/// A runtime that gets a handler and a RuntimeClass on a host that has it.
pub struct Runtime {
    pub handler: &'static str,
    pub binary: &'static str,
    /// Its own shim's binary and `runtime_type`. The others take runc's place under runc's shim.
    pub shim: Option<(&'static str, &'static str)>,
}

pub const RUNTIMES: [Runtime; 3] = [
    Runtime { handler: "crun", binary: "crun", shim: None },
    Runtime { handler: "nvidia", binary: "nvidia-container-runtime", shim: None },
    Runtime { handler: "runsc", binary: "runsc", shim: Some(("containerd-shim-runsc-v1", "io.containerd.runsc.v1")) },
];

impl Runtime {
    /// Each Node whose containerd has the handler carries it, with the value `true`.
    pub fn label(&self) -> String {
        format!("evenkeel/runtime-{}", self.handler)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ContainerdFacts {
    /// In the order of their names.
    pub drop_ins: Vec<DropIn>,
    /// The directories in [`REGISTRY_HOSTS`], by name.
    pub registries: BTreeMap<String, HostDirectory>,
    /// Those binaries and shims of [`RUNTIMES`] that are installed.
    pub binaries: BTreeMap<&'static str, PathBuf>,
    /// The host has Docker, or a containerd that systemd starts.
    pub has_another: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DropIn {
    pub path: PathBuf,
    /// Changes whenever the file is written or touched.
    pub stamp: String,
    /// Or why it cannot be read.
    pub content: Result<String, String>,
    pub state: DropInState,
}

/// Whether containerd starts with a drop-in.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum DropInState {
    #[default]
    New,
    Works,
    /// It is left out, because containerd did not start with it and perhaps others.
    Suspected,
    /// containerd has started without it, and now gets it again.
    Testing,
    /// It is left out, with containerd's reason.
    Broken(String),
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct HostDirectory {
    pub files: BTreeSet<String>,
    /// Its `hosts.toml`, or why that cannot be read.
    pub hosts: Option<Result<String, String>>,
}

/// What is at [`USUAL_SOCKET`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum UsualSocket {
    Absent,
    Ours,
    /// Of an earlier run of our containerd.
    Outdated,
    /// Another's socket, on which nothing listens.
    Abandoned,
    Foreign,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SocketStep {
    Keep,
    Link,
    Replace,
    Remove,
    /// It is another's.
    Leave,
}

/// `is_reserved` says that the host has Docker or an enabled containerd service. Their clients would take our containerd
/// for theirs whenever theirs is down.
pub fn socket_step(found: UsualSocket, is_reserved: bool) -> SocketStep {
    match found {
        UsualSocket::Ours | UsualSocket::Outdated if is_reserved => SocketStep::Remove,
        _ if is_reserved => SocketStep::Leave,
        UsualSocket::Ours => SocketStep::Keep,
        UsualSocket::Absent => SocketStep::Link,
        UsualSocket::Outdated | UsualSocket::Abandoned => SocketStep::Replace,
        UsualSocket::Foreign => SocketStep::Leave,
    }
}

#[cfg(test)]
mod tests {
    use super::{SocketStep::*, UsualSocket::*, socket_step};

    #[test]
    fn the_usual_socket_is_taken_only_while_no_other_containerd_has_it_or_is_to_come() {
        let found = [Absent, Ours, Outdated, Abandoned, Foreign];
        assert_eq!(found.map(|found| socket_step(found, false)), [Link, Keep, Replace, Replace, Leave]);
        assert_eq!(found.map(|found| socket_step(found, true)), [Leave, Remove, Remove, Leave, Leave]);
    }
}
