//! Join tokens, as the cluster record stores them.

use evenkeel_config::Sha256;
use serde::{Deserialize, Serialize};

use super::{Membership, Role};

/// A join token as the cluster keeps it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct TokenEntry {
    pub id: String,
    /// The digest of its secret.
    pub hash: Sha256,
    pub role: Role,
    /// Both in Unix seconds.
    pub created_at: i64,
    pub expires_at: i64,
    /// Absent: any number.
    pub uses: Option<u32>,
    /// Completed joins. Those under way are the members that name this token.
    pub used: u32,
    /// Joins that were admitted and then undone. Each has left a tombstone.
    pub abandoned: u32,
    pub revoked: bool,
}

/// Turns the use that a member holds into a spent one. It belongs in the change that makes it a `Member`.
pub fn spend(membership: &mut Membership, member_id: &str) {
    if let Some(token) = release(membership, member_id) {
        token.used = token.used.saturating_add(1);
    }
}

/// Frees the use that a member holds, if its join never completed. It belongs in the change that removes it.
pub fn abandon(membership: &mut Membership, member_id: &str) {
    if let Some(token) = release(membership, member_id) {
        token.abandoned = token.abandoned.saturating_add(1);
    }
}

fn release<'a>(membership: &'a mut Membership, member_id: &str) -> Option<&'a mut TokenEntry> {
    membership.tokens.get_mut(&membership.members.get_mut(member_id)?.token.take()?)
}
