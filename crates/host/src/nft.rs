//! Runs `nft`, and keeps a table of ours as it should be.

use std::fmt;

use anyhow::Result;
use evenkeel_plan::network::{replace_table, ruleset};

use crate::binaries;

/// Runs the commands as one transaction.
pub fn apply(commands: &[String]) -> Result<()> {
    if !commands.is_empty() {
        binaries::feed("nft", &["-f", "-"], &(commands.join("\n") + "\n"))?;
    }
    Ok(())
}

/// Every table and chain, without rules and sets, which makes it cheap.
pub fn list_chains() -> Result<String> {
    binaries::run("nft", &["list", "chains"])
}

/// A table that is small enough to be listed and replaced as a whole.
#[derive(Debug)]
pub struct ManagedTable {
    /// With its family, as in `ip evenkeel`.
    name: String,
    /// The table that was last in place, and how this host's `nft` lists it.
    written: Option<(String, String)>,
    /// An earlier agent has written it since the host booted.
    is_expected: bool,
}

/// What was done to a table, as a line for the log.
#[derive(Debug)]
pub struct TableChange {
    /// Another program had changed or deleted the table.
    pub is_repair: bool,
    message: String,
}

impl fmt::Display for TableChange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl ManagedTable {
    pub fn new(name: impl Into<String>) -> Self {
        Self { name: name.into(), written: None, is_expected: false }
    }

    /// Makes it a repair if the next check finds no table.
    pub fn expect_present(&mut self) {
        self.is_expected = true;
    }

    /// `chains` is what [`list_chains`] gave.
    pub fn is_among(&self, chains: &str) -> bool {
        ruleset::tables(chains).any(|table| table == self.name)
    }

    /// Puts `wanted` in place if the table differs, or removes the table. `chains` is what [`list_chains`] gave.
    pub fn ensure(&mut self, wanted: Option<&str>, chains: &str) -> Result<Option<TableChange>> {
        let name = &self.name;
        let list = || binaries::run("nft", &["--stateless", &format!("list table {name}")]);
        let found = if self.is_among(chains) { Some(list()?) } else { None };
        let is_expected = std::mem::take(&mut self.is_expected);
        let is_as_written = self
            .written
            .as_ref()
            .is_some_and(|(written, listed)| wanted == Some(written.as_str()) && found.as_ref() == Some(listed));
        if found.as_deref() == wanted || is_as_written {
            self.written = wanted.map(String::from).zip(found);
            return Ok(None);
        }
        apply(&[replace_table(name, wanted)])?;
        let earlier = self.written.take();
        let Some(wanted) = wanted else {
            return Ok(Some(TableChange { is_repair: false, message: format!("removed the nftables table {name}") }));
        };
        // Another version of `nft` may word the same rules differently, which is no change.
        let listed = list()?;
        let has_changed = found.as_ref() != Some(&listed);
        self.written = Some((wanted.into(), listed));
        // A new agent cannot tell a changed table from one that an older evenkeel wrote.
        let is_repair = earlier.map_or(is_expected && found.is_none(), |(_, listed)| found.as_ref() != Some(&listed));
        if is_repair {
            let damage = if found.is_some() { "changed" } else { "deleted" };
            let message = format!("wrote the nftables table {name} again, because it was {damage}");
            return Ok(Some(TableChange { is_repair, message }));
        }
        Ok(has_changed.then(|| TableChange { is_repair, message: format!("wrote the nftables table {name}") }))
    }
}
