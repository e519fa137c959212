//! Keeps the node's rules in firewalld and ufw.

mod firewalld;
pub(crate) mod ufw;

use anyhow::{Context, Result};
use evenkeel_plan::network::firewall::DesiredRules;

use self::firewalld::Firewalld;

/// Is told of each change as it is made.
pub type Log<'a> = &'a dyn Fn(String);

#[derive(Debug, Default)]
pub struct Firewalls {
    firewalld: Firewalld,
}

/// Which firewalls are turned on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Active {
    pub firewalld: bool,
    pub ufw: bool,
}

impl Active {
    pub fn now() -> Self {
        Self { firewalld: firewalld::find_daemon().is_some(), ufw: ufw::is_enabled() }
    }

    pub fn any(self) -> bool {
        self.firewalld || self.ufw
    }

    pub fn names(self) -> Vec<String> {
        let all = [("firewalld", self.firewalld), ("ufw", self.ufw)];
        all.into_iter().filter(|(_, is_active)| *is_active).map(|(name, _)| name.into()).collect()
    }
}

impl Firewalls {
    /// Gives each active firewall the rules. When none are desired, ours are removed from an inactive one too.
    /// While nothing has changed it runs no command.
    pub fn ensure(&mut self, desired: &DesiredRules, log: Log) -> Result<Active> {
        let firewalld = self.firewalld.ensure(desired, log).context("cannot change our rules in firewalld");
        let ufw = ufw::ensure(desired, log).context("cannot change our rules in ufw");
        Ok(Active { firewalld: firewalld?, ufw: ufw? })
    }

    /// Makes the next [`Self::ensure`] ask firewalld for its runtime config, which no file shows.
    pub fn recheck(&mut self) {
        self.firewalld.recheck();
    }
}

/// Removes all of our rules.
pub fn close() -> Result<()> {
    Firewalls::default().ensure(&DesiredRules::default(), &drop).map(drop)
}

pub(crate) fn has_our_rules() -> bool {
    firewalld::has_our_files() || ufw::changes(&DesiredRules::default()).is_ok_and(|changes| !changes.is_empty())
}
