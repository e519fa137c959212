//! The roster's entries. Each change also writes one guard key, so changes happen one after the other.

use std::{collections::BTreeMap, ops::Range};

use serde::{Deserialize, Serialize};

use super::{
    Entries, Error, Nothing, Write, decode, encode,
    generations::{CLUSTER, Head},
    write,
};
use crate::{
    node_object::Marks,
    roster::{Member, Removed, Roster, TokenEntry},
};

const NODES: &str = "/evenkeel/nodes/";
const REMOVED: &str = "/evenkeel/removed/";
const FOUNDED: &str = "/evenkeel/stores/";
const TOKENS: &str = "/evenkeel/tokens/";
const CHANGES: &str = "/evenkeel/rollout";
/// Holds the guard alone, so that one small read or watch tells whether the roster has changed.
pub const GUARD_FOLDER: &str = "/evenkeel/roster/";
pub const GUARD: &str = "/evenkeel/roster/guard";
/// All of the above in one read. The generations sort before it.
pub const KEYS: Range<&str> = NODES.."/evenkeel/tokens0";

#[derive(PartialEq, Serialize, Deserialize)]
struct NodeEntry {
    #[serde(flatten)]
    member: Member,
    marks: Marks,
}

pub fn read(found: &Entries) -> Result<Roster, Error> {
    decode::<Nothing>(found, GUARD)?;
    read_entries(found)
}

/// The head is not among `KEYS`, as the generations lie between. Says whether it is from a later change than they are.
pub fn is_torn(found: &Entries) -> bool {
    found.get(CLUSTER).is_some_and(|head| head.revision > revision(found))
}

pub fn revision(found: &Entries) -> i64 {
    found.get(GUARD).map_or(0, |guard| guard.revision)
}

pub(super) fn read_entries(found: &Entries) -> Result<Roster, Error> {
    let mut roster = Roster { revision: revision(found), ..Roster::default() };
    for key in found.keys() {
        let own_id = |folder: &str, id: &str| match key.strip_prefix(folder) {
            Some(name) if name == id => Ok(id.to_owned()),
            _ => Err(Error::Unreadable { key: key.clone(), why: format!("it holds the ID `{}`", id.escape_debug()) }),
        };
        if key.starts_with(NODES) {
            let NodeEntry { member, marks } = decode(found, key)?;
            roster.marks.extend((marks != Marks::default()).then(|| (member.id.clone(), marks)));
            roster.members.insert(own_id(NODES, &member.id)?, member);
        } else if key.starts_with(REMOVED) {
            let removed: Removed = decode(found, key)?;
            roster.removed.insert(own_id(REMOVED, &removed.id)?, removed);
        } else if key.starts_with(TOKENS) {
            let token: TokenEntry = decode(found, key)?;
            roster.tokens.insert(own_id(TOKENS, &token.id)?, token);
        } else if let Some(name) = key.strip_prefix(FOUNDED) {
            roster.founded.insert(name.into(), decode(found, key)?);
        } else if key == CHANGES {
            roster.changes = decode(found, key)?;
        } else if key == CLUSTER {
            let head: Head = decode(found, key)?;
            (roster.epoch, roster.generation) = (head.epoch, head.last_good.unwrap_or(0));
        }
    }
    Ok(roster)
}

/// The writes that turn `before`, which was read from `found`, into `after`. There are none if nothing differs.
pub fn change(found: &Entries, before: &Roster, after: &Roster) -> Result<Vec<Write>, Error> {
    let mut writes = differences(found, before, after)?;
    if !writes.is_empty() {
        writes.push(guard(found)?);
    }
    Ok(writes)
}

pub(super) fn guard(found: &Entries) -> Result<Write, Error> {
    if found.contains_key(GUARD) {
        decode::<Nothing>(found, GUARD)?;
    }
    Ok(write(found, GUARD.into(), Some(encode(Nothing {})?)))
}

pub(super) fn differences(found: &Entries, before: &Roster, after: &Roster) -> Result<Vec<Write>, Error> {
    let mut writes = differences_in(found, NODES, &node_entries(before), &node_entries(after))?;
    writes.extend(differences_in(found, REMOVED, &before.removed, &after.removed)?);
    writes.extend(differences_in(found, TOKENS, &before.tokens, &after.tokens)?);
    writes.extend(differences_in(found, FOUNDED, &before.founded, &after.founded)?);
    if before.changes != after.changes {
        writes.push(write(found, CHANGES.into(), Some(encode(&after.changes)?)));
    }
    if before.generation != after.generation {
        let head = decode::<Head>(found, CLUSTER)?.at(after.generation, Some(after.generation));
        writes.push(write(found, CLUSTER.into(), Some(encode(head)?)));
    }
    Ok(writes)
}

fn node_entries(roster: &Roster) -> BTreeMap<String, NodeEntry> {
    let entry = |member: &Member| NodeEntry { member: member.clone(), marks: roster.marks_of(&member.id) };
    roster.members.iter().map(|(id, member)| (id.clone(), entry(member))).collect()
}

fn differences_in<T: PartialEq + Serialize>(
    found: &Entries,
    folder: &str,
    before: &BTreeMap<String, T>,
    after: &BTreeMap<String, T>,
) -> Result<Vec<Write>, Error> {
    let changed =
        after.iter().filter(|(id, entry)| before.get(*id) != Some(entry)).map(|(id, entry)| (id, Some(entry)));
    let gone = before.keys().filter(|id| !after.contains_key(*id)).map(|id| (id, None));
    changed
        .chain(gone)
        .map(|(id, entry)| Ok(write(found, format!("{folder}{id}"), entry.map(encode).transpose()?)))
        .collect()
}
