//! The ports that a node needs, and the result of checking a host.

use std::net::SocketAddr;

/// A TCP address that a component will listen on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Port {
    /// The name of a component, or "the agent".
    pub user: String,
    pub address: SocketAddr,
    /// The config path that moves it.
    pub setting: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Finding {
    /// The node cannot work until it is fixed. The others are warnings.
    pub fatal: bool,
    pub message: String,
    pub fix: String,
}

impl Finding {
    pub(crate) fn failure(message: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { fatal: true, message: message.into(), fix: fix.into() }
    }

    pub(crate) fn warning(message: impl Into<String>, fix: impl Into<String>) -> Self {
        Self::failure(message, fix).fatal_if(false)
    }

    pub fn fatal_if(self, fatal: bool) -> Self {
        Self { fatal, ..self }
    }
}
