//! Where everything lives on a node.

use std::path::{Path, PathBuf};

use evenkeel_config::{Component, Paths, Sha256};

pub const DEFAULT_STATE: &str = "/var/lib/evenkeel";
/// Holds the node's [`Paths`] when the config moves them, so that every command finds the state with no flag.
pub const LOCATION_FILE: &str = "/var/lib/evenkeel/location.json";
/// Stays in place when the state moves: operators and image pipelines fill it before there is a config.
pub const IMAGES: &str = "/var/lib/evenkeel/images";
/// In the state directory. It is filled before that directory is claimed, so its name is one that nobody else would
/// use.
pub const BUNDLES: &str = "evenkeel-bundles";
pub const RUN: &str = "/run/evenkeel";
pub const LOGS: &str = "/var/log/evenkeel";
pub const AGENT_SOCKET: &str = "/run/evenkeel/agent/agent.sock";
pub const AGENT_LOCK: &str = "/run/evenkeel/agent/lock";
pub const AGENT_RECORD: &str = "/run/evenkeel/processes/agent";
pub const AGENT_LOG: &str = "/var/log/evenkeel/agent.log";
/// containerd's volatile state, with the pods' address leases.
pub const CONTAINERD_STATE: &str = "/run/evenkeel/containerd";
pub const CONTAINERD_SOCKET: &str = "/run/evenkeel/containerd/containerd.sock";
pub const KUBELET_ROOT: &str = "/var/lib/kubelet";
pub const CNI_CONFIG_DIR: &str = "/etc/cni/net.d";
pub const CNI_CONFIG: &str = "/etc/cni/net.d/10-evenkeel.conflist";
pub const CNI_BIN: &str = "/opt/cni/bin";
pub const UNIT_NAME: &str = "evenkeel.service";
pub const UNIT_FILE: &str = "/etc/systemd/system/evenkeel.service";
/// The link that `systemctl enable` makes.
pub const UNIT_LINK: &str = "/etc/systemd/system/multi-user.target.wants/evenkeel.service";
/// The search path of every process that we start.
pub const SYSTEM_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
pub const BRIDGE: &str = "cni0";
/// Our one nftables table, in the `ip` family.
pub const NFT_TABLE: &str = "evenkeel";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layout {
    pub state: PathBuf,
    pub etcd: PathBuf,
}

impl Layout {
    pub fn new(paths: &Paths) -> Self {
        let state = paths.state.clone().unwrap_or_else(|| DEFAULT_STATE.into());
        Self { etcd: paths.etcd.clone().unwrap_or_else(|| state.join("etcd")), state }
    }

    /// The data directory of one etcd member.
    pub fn etcd_directory(&self, member: Component) -> PathBuf {
        if member == Component::Etcd { self.etcd.clone() } else { self.state.join(member.to_string()) }
    }

    /// Holds `node.json` and `secrets.json`, which cannot be derived from anything else. Both contain secrets.
    pub fn node_directory(&self) -> PathBuf {
        self.state.join("node")
    }

    /// What this node is and should run.
    pub fn node_file(&self) -> PathBuf {
        self.node_directory().join("node.json")
    }

    /// The other nodes' addresses, for the packet filter of a host that boots while the API is away.
    pub fn guard_file(&self) -> PathBuf {
        self.node_directory().join("guard.json")
    }

    /// Records what evenkeel owns outside its own directories.
    pub fn claims_file(&self) -> PathBuf {
        self.state.join("claims.json")
    }

    /// The cluster's CAs and keys. Everything in [`Self::pki`] can be derived from it.
    pub fn secrets_file(&self) -> PathBuf {
        self.node_directory().join("secrets.json")
    }

    /// Second copies of what is in [`Self::node_directory`].
    pub fn copies(&self) -> PathBuf {
        self.state.join("copies")
    }

    /// Links to the binaries that must be found by name.
    pub fn links(&self) -> PathBuf {
        self.state.join("bin")
    }

    pub fn pki(&self) -> PathBuf {
        self.state.join("pki")
    }

    /// Rendered config files and kubeconfigs.
    pub fn rendered(&self) -> PathBuf {
        self.state.join("config")
    }

    pub fn static_pods(&self) -> PathBuf {
        self.rendered().join("static-pods")
    }

    /// Lists the host files, static pods and tools that we have placed.
    pub fn managed_files_file(&self) -> PathBuf {
        self.node_directory().join("guests.json")
    }

    pub fn admin_kubeconfig(&self) -> PathBuf {
        self.rendered().join("admin.kubeconfig")
    }

    pub fn balancer_backends(&self) -> PathBuf {
        self.rendered().join("balancer.json")
    }

    pub fn containerd_root(&self) -> PathBuf {
        self.state.join("containerd")
    }

    /// The agent's own copy of the binary, which outlasts the file that `up` was run from.
    pub fn agent_binary(&self) -> PathBuf {
        self.state.join("agent/evenkeel")
    }

    pub fn store(&self) -> PathBuf {
        self.state.join("assets")
    }

    /// Bundles that came from a site, each under its digest.
    pub fn bundles(&self) -> PathBuf {
        self.state.join(BUNDLES)
    }

    pub fn asset(&self, sha256: Sha256, name: &str) -> PathBuf {
        stored_asset(&self.store(), sha256, name)
    }
}

/// A file keeps its own name below its digest, because that becomes its process name.
pub fn stored_asset(store: &Path, sha256: Sha256, name: &str) -> PathBuf {
    store.join("sha256").join(sha256.to_string()).join(name)
}

pub fn component_log(component: Component) -> PathBuf {
    Path::new(LOGS).join(format!("{component}.log"))
}

/// Proves which process is the component's. It is volatile, like the process.
pub fn process_record(component: Component) -> PathBuf {
    Path::new(RUN).join("processes").join(component.to_string())
}

/// In the data directory of the first etcd member on each disk.
pub const DISK_RESERVE: &str = "evenkeel-reserve";

/// Where the remains of an interrupted bootstrap or join are kept, in the data directory.
pub const UNFINISHED: &str = "unfinished";

/// Scratch space for a restore or recovery, in the state directory and in each member's data directory. Those may be
/// shared with other software.
pub const RECOVERY: &str = "evenkeel-recovery";

/// Holds an etcd member's set-aside data, in its data directory.
pub const SET_ASIDE: &str = "set-aside";
