//! Finds the host ports that are ours to forward, in the runtime's notes on its pods.

use std::{collections::BTreeSet, path::Path};

use evenkeel_plan::{
    claims::CNI_RESULTS,
    network::host_ports::{Attachment, CNI_NETWORK, HostPort, leases_folder},
};

use crate::{facts::names_in, procfs};

#[derive(Debug, Default)]
pub struct HostPorts {
    /// The notes that `ports` come from. A whole note never changes.
    read: BTreeSet<String>,
    ports: Vec<HostPort>,
}

impl HostPorts {
    /// A pod has come or gone since [`Self::current`], or its note was not whole then.
    pub fn is_stale(&self) -> bool {
        notes() != self.read
    }

    pub fn current(&mut self) -> &[HostPort] {
        if self.is_stale() {
            *self = Self::default();
            for name in notes() {
                let text = procfs::text(Path::new(CNI_RESULTS).join(&name));
                let Ok(attachment) = serde_json::from_str::<Attachment>(&text) else { continue };
                // Notes outlast a reboot, after which the address may be another pod's. Leases do not.
                let lease = |port: &HostPort| procfs::text(format!("{}/{CNI_NETWORK}/{}", leases_folder(), port.pod));
                let is_live = |port: &HostPort| lease(port).lines().next() == Some(&attachment.container_id);
                self.ports.extend(attachment.host_ports().into_iter().filter(is_live));
                self.read.insert(name);
            }
            self.ports.sort();
        }
        &self.ports
    }
}

fn notes() -> BTreeSet<String> {
    let mut names = names_in(Path::new(CNI_RESULTS));
    names.retain(|name| name.starts_with(&format!("{CNI_NETWORK}-")));
    names
}
