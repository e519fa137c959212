//! Reads what `nft --handle list` prints. The text form is used because `nft` can be built without JSON.

use std::fmt;

use evenkeel_config::IpFamily;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Chain {
    /// The family and the name, as in `ip filter`.
    pub table: String,
    pub name: String,
    /// Absent for a chain that is only jumped to.
    pub hook: Option<String>,
    /// The policy is drop.
    pub drops: bool,
    pub rules: Vec<Rule>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rule {
    pub text: String,
    pub handle: u64,
}

impl Chain {
    /// It is a forward chain for IP packets.
    pub fn forwards(&self) -> bool {
        self.hook.as_deref() == Some("forward") && IpFamily::ALL.into_iter().any(|family| self.sees(family))
    }

    pub fn sees(&self, family: IpFamily) -> bool {
        self.table.split_once(' ').is_some_and(|(kind, _)| kind == "inet" || kind == family.nft_name())
    }

    /// The name of its table, without the family.
    pub fn table_name(&self) -> &str {
        self.table.split_once(' ').map_or("", |(_, name)| name)
    }

    /// firewalld drops by policy only for the moment of a reload, in a table that no one else may change.
    pub fn is_firewallds(&self) -> bool {
        self.table.starts_with("inet firewalld")
    }

    /// The command that deletes one of the chain's rules.
    pub fn delete(&self, rule: &Rule) -> String {
        format!("delete rule {self} handle {}", rule.handle)
    }
}

impl fmt::Display for Chain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.table, self.name)
    }
}

/// The tables in a listing, each as its family and name.
pub fn tables(listing: &str) -> impl Iterator<Item = String> {
    listing.lines().filter_map(|line| line.strip_prefix("table ")).map(before_brace)
}

pub fn parse(listing: &str) -> Vec<Chain> {
    let mut chains = Vec::new();
    let mut table = String::new();
    let mut open = None::<Chain>;
    for line in listing.lines() {
        if let Some(rest) = line.strip_prefix("table ") {
            table = before_brace(rest);
        } else if let Some(rest) = line.strip_prefix("\tchain ") {
            open = Some(Chain { table: table.clone(), name: before_brace(rest), ..Chain::default() });
        } else if line == "\t}" {
            chains.extend(open.take());
        } else if let Some(chain) = &mut open {
            let line = line.trim();
            if line.starts_with("type ") {
                chain.hook = line.split(' ').skip_while(|word| *word != "hook").nth(1).map(String::from);
                chain.drops = line.contains("policy drop;");
            } else if let Some((text, handle)) = line.rsplit_once(" # handle ")
                && let Ok(handle) = handle.parse()
            {
                chain.rules.push(Rule { text: text.into(), handle });
            }
        }
    }
    chains
}

fn before_brace(text: &str) -> String {
    text.split_once(" {").map_or(text, |(name, _)| name).trim().into()
}
