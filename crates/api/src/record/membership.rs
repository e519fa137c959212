//! The membership's entries. Each change also writes one guard key, so changes happen one after the other.

use std::{borrow::Cow, collections::BTreeMap, ops::Range};

use serde::{Deserialize, Serialize};

use super::{
    Entries, Error, Nothing, Write, decode, encode,
    generations::{CLUSTER, Head},
    write,
};
use crate::{
    membership::{Member, Membership, Removed, tokens::TokenEntry},
    node_object::Marks,
};

pub const NODES: &str = "/evenkeel/nodes/";
pub const REMOVED: &str = "/evenkeel/removed/";
const BOOTSTRAPPED: &str = "/evenkeel/stores/";
const TOKENS: &str = "/evenkeel/tokens/";
pub const CHANGES: &str = "/evenkeel/rollout";
/// Holds the guard alone, so that one small read or watch tells whether the membership has changed.
pub const GUARD_DIRECTORY: &str = "/evenkeel/roster/";
pub const GUARD: &str = "/evenkeel/roster/guard";
/// All of the above in one read. The generations sort before it.
pub const KEYS: Range<&str> = NODES.."/evenkeel/tokens0";

#[derive(PartialEq, Serialize, Deserialize)]
struct NodeEntry<'a> {
    #[serde(flatten)]
    member: Cow<'a, Member>,
    marks: Cow<'a, Marks>,
}

pub fn read(found: &Entries) -> Result<Membership, Error> {
    read_again(found, None)
}

/// As `read`, but a node's entry is not decoded if it is the same as in an `earlier` reading.
pub fn read_again(found: &Entries, earlier: Option<(&Entries, &Membership)>) -> Result<Membership, Error> {
    decode::<Nothing>(found, GUARD)?;
    read_entries(found, earlier)
}

/// Updates `earlier` entries without reading all of them again. `written` holds those of `KEYS` that are newer than
/// the earlier guard, `count` is how many `KEYS` that same read found, and `head` was read afterwards.
///
/// Absent: a full read is needed, because an entry was deleted or the head has changed, as it does in a restore.
pub fn apply_changes(earlier: &Entries, written: Entries, count: usize, head: &Entries) -> Option<Entries> {
    if head.get(CLUSTER) != earlier.get(CLUSTER) || revision(&written) <= revision(earlier) {
        return None;
    }
    let mut found = earlier.clone();
    found.extend(written);
    (found.len() == count + head.len()).then_some(found)
}

/// Whether the head is from a later change than the other entries. It needs a read of its own, because the
/// generations lie between it and `KEYS`.
pub fn is_torn(found: &Entries) -> bool {
    found.get(CLUSTER).is_some_and(|head| head.revision > revision(found))
}

pub fn revision(found: &Entries) -> i64 {
    found.get(GUARD).map_or(0, |guard| guard.revision)
}

pub fn read_entries(found: &Entries, earlier: Option<(&Entries, &Membership)>) -> Result<Membership, Error> {
    let mut membership = Membership { revision: revision(found), ..Membership::default() };
    for (key, entry) in found {
        let known = earlier.filter(|(entries, _)| entries.get(key) == Some(entry)).map(|(_, membership)| membership);
        let own_id = |directory: &str, id: &str| match key.strip_prefix(directory) {
            Some(name) if name == id => Ok(id.to_owned()),
            _ => Err(Error::Unreadable {
                key: key.clone(),
                why: format!("it holds the ID `{}`", id.escape_debug()).into(),
            }),
        };
        if let Some(id) = key.strip_prefix(NODES) {
            let known = known.and_then(|known| Some(node_entry(known, known.members.get(id)?)));
            let NodeEntry { member, marks } = known.map_or_else(|| decode(found, key), Ok)?;
            let member = member.into_owned();
            let marks = marks.into_owned();
            if marks != Marks::default() {
                membership.marks.insert(member.id.clone(), marks);
            }
            membership.members.insert(own_id(NODES, &member.id)?, member);
        } else if let Some(id) = key.strip_prefix(REMOVED) {
            let known = known.and_then(|known| known.removed.get(id).cloned());
            let removed: Removed = known.map_or_else(|| decode(found, key), Ok)?;
            membership.removed.insert(own_id(REMOVED, &removed.id)?, removed);
        } else if key.starts_with(TOKENS) {
            let token: TokenEntry = decode(found, key)?;
            membership.tokens.insert(own_id(TOKENS, &token.id)?, token);
        } else if let Some(name) = key.strip_prefix(BOOTSTRAPPED) {
            membership.bootstrapped.insert(name.into(), decode(found, key)?);
        } else if key == CHANGES {
            membership.changes = decode(found, key)?;
        } else if key == CLUSTER {
            let head: Head = decode(found, key)?;
            membership.epoch = head.epoch;
            membership.generation = head.last_good.unwrap_or(0);
        }
    }
    Ok(membership)
}

/// The writes that turn `before`, which was read from `found`, into `after`. There are none if nothing differs.
pub fn change(found: &Entries, before: &Membership, after: &Membership) -> Result<Vec<Write>, Error> {
    let mut writes = differences(found, before, after)?;
    if !writes.is_empty() {
        writes.push(guard(found)?);
    }
    Ok(writes)
}

pub fn guard(found: &Entries) -> Result<Write, Error> {
    if found.contains_key(GUARD) {
        decode::<Nothing>(found, GUARD)?;
    }
    Ok(write(found, GUARD.into(), Some(encode(Nothing {})?)))
}

pub fn differences(found: &Entries, before: &Membership, after: &Membership) -> Result<Vec<Write>, Error> {
    let mut writes = differences_in(found, NODES, &node_entries(before), &node_entries(after))?;
    writes.extend(differences_in(found, REMOVED, &before.removed, &after.removed)?);
    writes.extend(differences_in(found, TOKENS, &before.tokens, &after.tokens)?);
    writes.extend(differences_in(found, BOOTSTRAPPED, &before.bootstrapped, &after.bootstrapped)?);
    if before.changes != after.changes {
        writes.push(write(found, CHANGES.into(), Some(encode(&after.changes)?)));
    }
    if before.generation != after.generation {
        let head = decode::<Head>(found, CLUSTER)?.at(after.generation, Some(after.generation));
        writes.push(write(found, CLUSTER.into(), Some(encode(head)?)));
    }
    Ok(writes)
}

fn node_entries(membership: &Membership) -> BTreeMap<String, NodeEntry<'_>> {
    membership.members.iter().map(|(id, member)| (id.clone(), node_entry(membership, member))).collect()
}

fn node_entry<'a>(membership: &'a Membership, member: &'a Member) -> NodeEntry<'a> {
    let marks = membership.marks.get(&member.id).map(Cow::Borrowed).unwrap_or_default();
    NodeEntry { member: Cow::Borrowed(member), marks }
}

fn differences_in<T: PartialEq + Serialize>(
    found: &Entries,
    directory: &str,
    before: &BTreeMap<String, T>,
    after: &BTreeMap<String, T>,
) -> Result<Vec<Write>, Error> {
    let changed =
        after.iter().filter(|(id, entry)| before.get(*id) != Some(entry)).map(|(id, entry)| (id, Some(entry)));
    let gone = before.keys().filter(|id| !after.contains_key(*id)).map(|id| (id, None));
    changed
        .chain(gone)
        .map(|(id, entry)| Ok(write(found, format!("{directory}{id}"), entry.map(encode).transpose()?)))
        .collect()
}
