//! Join tokens as the cluster sees them: making one, judging one, and counting its uses.

use std::{net::SocketAddr, ops::RangeInclusive};

use evenkeel_api::{
    diagnosis::Diagnosis,
    membership::{MOST_PRUNED, Membership, Role, tokens::TokenEntry},
    node_api::{Code, Refusal, TokenInfo, TokenRequest, TokenState},
};
use evenkeel_config::Sha256;

const DAY: u64 = 24 * 3600;
const LIFETIMES: RangeInclusive<u64> = 1..=3650 * DAY;
/// For this many seconds after its expiry, the holder of a token is still told why it is refused.
const REMEMBERED: i64 = 7 * DAY.cast_signed();
/// Every token is read with the membership.
const MOST_TOKENS: usize = 2000;
/// Each abandoned join leaves a tombstone, and costs the token no use.
const MOST_ABANDONED: u32 = 20;
const MAKE_ANOTHER: &str = "make another on a controller with `evenkeel token create`";

/// Adds a token, and forgets those that expired long ago.
pub fn create(
    membership: &mut Membership,
    order: &TokenRequest,
    id: &str,
    hash: Sha256,
    now: i64,
) -> Result<(), Refusal> {
    if !LIFETIMES.contains(&order.ttl_seconds) {
        let message = format!("a token cannot last {} s", order.ttl_seconds);
        return Err(Code::Invalid.because(message).hint("give a --ttl from 1s to 3650d"));
    }
    if order.uses == Some(0) {
        return Err(Code::Invalid.because("a token with no uses admits nobody").hint("give --uses 1 or more"));
    }
    let is_forgotten = |token: &&TokenEntry| now - REMEMBERED > token.expires_at && holders(membership, token) == 0;
    let old: Vec<_> =
        membership.tokens.values().filter(is_forgotten).take(MOST_PRUNED).map(|old| old.id.clone()).collect();
    membership.tokens.retain(|id, _| !old.contains(id));
    if membership.tokens.len() >= MOST_TOKENS {
        let hint = "each is forgotten a week after it expires or is revoked; one token can admit many nodes";
        return Err(Code::Conflict.because(format!("the cluster already keeps {MOST_TOKENS} tokens")).hint(hint));
    }
    if membership.tokens.contains_key(id) {
        return Err(Code::Unavailable.because("the new token's random ID is taken").hint("try again"));
    }
    let default_uses = if order.role == Role::Controller { Some(1) } else { None };
    let token = TokenEntry {
        id: id.into(),
        hash,
        role: order.role,
        created_at: now,
        expires_at: now.saturating_add_unsigned(order.ttl_seconds),
        uses: order.uses.or(default_uses),
        used: 0,
        abandoned: 0,
        revoked: false,
    };
    membership.tokens.insert(id.into(), token);
    Ok(())
}

/// Joins that the token has already admitted continue.
pub fn revoke(membership: &mut Membership, id: &str, now: i64) -> Result<(), Refusal> {
    let unknown = || Code::NotFound.because("there is no token with that ID").hint("`evenkeel token list` shows them");
    let token = membership.tokens.get_mut(id).ok_or_else(unknown)?;
    token.revoked = true;
    token.expires_at = token.expires_at.min(now);
    Ok(())
}

/// The oldest first.
pub fn list(membership: &Membership, now: i64) -> Vec<TokenInfo> {
    let mut tokens: Vec<_> = membership.tokens.values().collect();
    tokens.sort_by_key(|token| token.created_at);
    let info = |token: &TokenEntry| TokenInfo {
        id: token.id.clone(),
        role: token.role,
        state: state(membership, token, now),
        expires_at: token.expires_at,
        uses: token.uses,
        used: token.used.saturating_add(holders(membership, token)),
        abandoned: token.abandoned,
    };
    tokens.into_iter().map(info).collect()
}

/// The role that a token grants now. Without its secret, a caller does not even learn that it exists.
pub fn judge(membership: &Membership, id: &str, hash: Sha256, now: i64) -> Result<Role, Refusal> {
    let Some(token) = membership.tokens.get(id).filter(|token| is_same(token.hash, hash)) else {
        return Err(Code::Token.because("the cluster does not know this token").hint(MAKE_ANOTHER));
    };
    let diagnosis = match state(membership, token, now) {
        TokenState::Valid => return Ok(token.role),
        TokenState::Revoked => Diagnosis::new("the token has been revoked"),
        TokenState::Blocked => {
            Diagnosis::new(format!("the token is blocked, as {} of its joins were abandoned", token.abandoned))
        }
        TokenState::Expired => Diagnosis::new("the token has expired"),
        TokenState::Used => {
            let holders = membership.members.values().filter(|member| member.token.as_deref() == Some(id));
            let details = holders.map(|member| format!("the unfinished join of {} holds a use", member.identity.name));
            Diagnosis { details: details.collect(), ..Diagnosis::new("the token is used up") }
        }
    };
    Err(Refusal { code: Code::Token, diagnosis: diagnosis.hint(MAKE_ANOTHER) })
}

/// Where a new token sends its holder: the serving controllers, the one that made it first.
pub fn addresses(membership: &Membership, maker_id: &str) -> Vec<SocketAddr> {
    let mut serving: Vec<_> = membership.controllers().into_iter().filter(|member| member.phase.serves()).collect();
    serving.sort_by_key(|member| member.id != maker_id);
    serving.into_iter().map(|member| member.profile.endpoints.node_api).collect()
}

/// A join that is being undone still counts, because its certificates are not denied yet.
fn holders(membership: &Membership, token: &TokenEntry) -> u32 {
    let holders = membership.members.values().filter(|member| member.token.as_ref() == Some(&token.id));
    holders.count().try_into().unwrap_or(u32::MAX)
}

fn state(membership: &Membership, token: &TokenEntry, now: i64) -> TokenState {
    if token.revoked {
        TokenState::Revoked
    } else if token.abandoned >= MOST_ABANDONED {
        TokenState::Blocked
    } else if token.uses.is_some_and(|uses| token.used.saturating_add(holders(membership, token)) >= uses) {
        TokenState::Used
    } else if now >= token.expires_at {
        TokenState::Expired
    } else {
        TokenState::Valid
    }
}

/// Takes the same time wherever the two differ.
fn is_same(one: Sha256, other: Sha256) -> bool {
    subtle::ConstantTimeEq::ct_eq(&one.0[..], &other.0[..]).into()
}

#[cfg(test)]
mod tests {
    use evenkeel_api::membership::{Member, Phase, tokens::spend};

    use super::*;
    use crate::membership::{
        admission::tests::{member, membership_of},
        departure::NodeAction,
    };

    const HASH: Sha256 = Sha256([7; 32]);

    fn with_token(role: Role, uses: Option<u32>) -> Membership {
        let mut membership = Membership::default();
        create(&mut membership, &TokenRequest { role, ttl_seconds: 60, uses }, "t", HASH, 0).unwrap();
        membership
    }

    fn hold(membership: &mut Membership, number: u8) -> String {
        let joiner = Member { token: Some("t".into()), ..member(number, Role::Worker, Phase::Admitted) };
        membership.members.insert(joiner.id.clone(), joiner.clone());
        joiner.id
    }

    fn refusal(membership: &Membership, hash: Sha256, now: i64) -> String {
        judge(membership, "t", hash, now).unwrap_err().diagnosis.message
    }

    #[test]
    fn each_refusal_has_its_own_message_but_only_for_a_caller_that_knows_the_secret() {
        let [expired, mut used, mut revoked] = [(); 3].map(|()| with_token(Role::Controller, None));
        assert_eq!(judge(&expired, "t", HASH, 59), Ok(Role::Controller));
        hold(&mut used, 2);
        revoke(&mut revoked, "t", 1).unwrap();
        let memberships = [&expired, &used, &revoked];
        assert_eq!(
            memberships.map(|membership| refusal(membership, HASH, 60)),
            ["the token has expired", "the token is used up", "the token has been revoked"]
        );
        let unknown = refusal(&Membership::default(), HASH, 60);
        assert_eq!(
            memberships.map(|membership| refusal(membership, Sha256([8; 32]), 60)),
            [(); 3].map(|()| unknown.clone())
        );
    }

    #[test]
    fn a_use_is_held_during_a_join_and_spent_only_by_one_that_completes() {
        let mut membership = with_token(Role::Worker, Some(1));
        let failed = hold(&mut membership, 2);
        assert_eq!((list(&membership, 0)[0].state, list(&membership, 0)[0].used), (TokenState::Used, 1));
        membership.members.remove(&failed);
        assert_eq!(judge(&membership, "t", HASH, 0), Ok(Role::Worker));

        let joined = hold(&mut membership, 3);
        spend(&mut membership, &joined);
        spend(&mut membership, &joined);
        membership.members.clear();
        assert_eq!((list(&membership, 0)[0].state, list(&membership, 0)[0].used), (TokenState::Used, 1));
    }

    #[test]
    fn a_worker_token_admits_any_number_by_default() {
        let mut membership = with_token(Role::Worker, None);
        (2..9).for_each(|number| drop(hold(&mut membership, number)));
        assert_eq!(judge(&membership, "t", HASH, 0), Ok(Role::Worker));
    }

    #[test]
    fn a_token_that_could_never_work_is_not_made() {
        for (ttl_seconds, uses) in [(0, None), (u64::MAX, None), (60, Some(0))] {
            let order = TokenRequest { role: Role::Worker, ttl_seconds, uses };
            assert_eq!(create(&mut Membership::default(), &order, "t", HASH, 0).unwrap_err().code, Code::Invalid);
        }
        assert_eq!(revoke(&mut Membership::default(), "t", 0).unwrap_err().code, Code::NotFound);
    }

    #[test]
    fn a_token_is_forgotten_a_week_after_its_end_unless_a_join_holds_it() {
        let is_kept = |mut membership: Membership, now| {
            let order = TokenRequest { role: Role::Worker, ttl_seconds: 1, uses: None };
            create(&mut membership, &order, "next", HASH, now).unwrap();
            membership.tokens.contains_key("t")
        };
        let mut membership = with_token(Role::Worker, None);
        assert_eq!([60, 61].map(|end| is_kept(membership.clone(), end + REMEMBERED)), [true, false]);
        hold(&mut membership, 2);
        assert!(is_kept(membership, 61 + REMEMBERED));
    }

    #[test]
    fn a_token_names_the_serving_controllers_with_its_maker_first() {
        let phases = [Phase::Member, Phase::Prepared, Phase::Member, Phase::Departing];
        let controllers = (1..).zip(phases).map(|(number, phase)| member(number, Role::Controller, phase));
        let membership = membership_of(controllers.chain([member(5, Role::Worker, Phase::Member)]));
        let found = addresses(&membership, &membership.named("n3").unwrap().id);
        assert_eq!(found, ["192.0.2.3:6442", "192.0.2.1:6442"].map(|text| text.parse().unwrap()));
    }

    #[test]
    fn twenty_abandoned_joins_block_a_token_and_a_completed_one_does_not_count() {
        let mut membership = with_token(Role::Worker, None);
        for number in 2..=22 {
            assert_eq!(judge(&membership, "t", HASH, 0), Ok(Role::Worker));
            let id = hold(&mut membership, number);
            if number == 2 {
                spend(&mut membership, &id);
            }
            membership.members.get_mut(&id).unwrap().phase = Phase::Expelled;
            assert!(NodeAction::ShutOut.finish(&id, &mut membership, Default::default(), 0));
        }
        let info = list(&membership, 0).remove(0);
        assert_eq!((info.state, info.used, info.abandoned), (TokenState::Blocked, 1, 20));
        assert_eq!(refusal(&membership, HASH, 0), "the token is blocked, as 20 of its joins were abandoned");
    }
}
