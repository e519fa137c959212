//! `evenkeel etcd recover`.

use evenkeel_recovery::{Recovered, Recovery};

use super::frontend::Flags;
use crate::{commands::setup, failure::Outcome, session};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    flags: Flags,
}

impl Args {
    pub fn run(self) -> Outcome {
        session::require_root()?;
        self.flags.consent.ensure_possible("a recovery gives up all other members of etcd", "etcd recover")?;
        let recovery = Recovery::begin(&self.flags)?;
        let prepared = setup::prepare_as_stored(&recovery.node)?;
        let layout = recovery.layout.clone();
        match recovery.run(&self.flags, &prepared)? {
            Recovered::Now(node) => self.flags.verify(&layout, &node, "etcd is recovered."),
            Recovered::ByEarlierRun(node) => self.flags.verify(&layout, &node, "The earlier run has done the work."),
        }
    }
}
