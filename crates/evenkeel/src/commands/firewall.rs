//! The firewalls between a host and its cluster, before the host is a node.

use std::net::SocketAddr;

use evenkeel_config::Network;
use evenkeel_host::{
    firewall::{self, Firewalls},
    netlink, state,
};
use evenkeel_plan::network::firewall::DesiredRules;

use crate::output;

/// Lets the controllers call this host back. When it is dropped the ports are closed again, unless the host has become
/// a node, whose agent takes the rules over.
pub struct CallbackPorts {
    desired: DesiredRules,
    firewalls: Firewalls,
    /// The nftables ruleset's generation when the ports were last opened.
    generation: Option<u32>,
}

impl CallbackPorts {
    pub fn open(network: &Network, controllers: &[SocketAddr], tcp: &[SocketAddr], udp: Option<u16>) -> Self {
        let mut ports = Self { desired: DesiredRules::default(), firewalls: Firewalls::default(), generation: None };
        if network.manage_firewall {
            ports.desired = DesiredRules::for_callback(controllers, tcp, udp);
            ports.ensure();
        }
        ports
    }

    /// For a long wait, in which a firewall may be turned on.
    pub fn keep_open(&mut self) {
        if !self.desired.is_empty() && netlink::ruleset_generation() != self.generation {
            self.firewalls.recheck();
            self.ensure();
        }
    }

    /// A failure is only a warning: the ports may be open anyway, and if they are not, the callback says so.
    fn ensure(&mut self) {
        self.generation = netlink::ruleset_generation();
        if let Err(error) = self.firewalls.ensure(&self.desired, &drop) {
            output::warn(format_args!("{error:#}"));
        }
    }
}

impl Drop for CallbackPorts {
    fn drop(&mut self) {
        if self.desired.is_empty() || state::locate().is_ok_and(|layout| layout.node_file().exists()) {
            return;
        }
        if let Err(error) = firewall::close() {
            output::warn(format_args!("{error:#}; `evenkeel reset` closes the ports that were opened for the join"));
        }
    }
}
