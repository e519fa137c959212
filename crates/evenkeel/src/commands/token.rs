//! `evenkeel token`: what a host needs in order to join.

use std::{
    io::{self, BufRead, IsTerminal, Read},
    num::NonZeroU32,
    process::ExitCode,
    time::Duration,
};

use evenkeel_api::{
    membership::Role,
    node_api::{TOKENS, TokenInfo, TokenRequest},
};
use evenkeel_pki::{Token, TokenError};
use evenkeel_plan::recovery::backups::timestamp;
use serde::de::IgnoredAny;

use crate::{
    cluster::Cluster,
    failure::{Failure, Outcome},
    listing::{Listing, table},
    output,
};

/// Far more than any token. It keeps a wrong pipe from filling the memory.
const LONGEST_INPUT: u64 = 1 << 20;

#[derive(clap::Subcommand)]
pub enum Action {
    /// Print a new token for `evenkeel join`. It cannot be shown again
    Create {
        /// What a host becomes with it. A controller gets all of the cluster's keys
        #[arg(long, default_value = "worker")]
        role: RoleFlag,
        /// How long it is valid
        #[arg(long, default_value = "1h", value_parser = lifetime)]
        ttl: Duration,
        /// How many hosts can join with it [default: one controller, or any number of workers]
        #[arg(long, value_name = "N")]
        uses: Option<NonZeroU32>,
    },
    /// List the tokens, without their secrets
    List(Listing),
    /// Make a token useless. Nodes that have joined with it stay
    Revoke {
        /// Its ID, the whole token, or - to read either from stdin
        #[arg(value_name = "ID|TOKEN|-")]
        token: String,
    },
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum RoleFlag {
    Worker,
    Controller,
}

impl Action {
    pub fn run(self) -> Outcome {
        match self {
            Self::Create { role: RoleFlag::Worker, ttl, uses } => create(Role::Worker, ttl, uses),
            Self::Create { role: RoleFlag::Controller, ttl, uses } => create(Role::Controller, ttl, uses),
            Self::List(listing) => {
                let tokens: Vec<TokenInfo> = Cluster::as_member()?.ask(async |client| client.get(TOKENS).await)?;
                listing.print(&tokens, token_table)
            }
            Self::Revoke { token } => {
                let id = id_in(&text_of(token)?)?;
                let path = format!("{TOKENS}/{id}");
                Cluster::as_member()?.ask(async |client| client.delete::<IgnoredAny>(&path).await)?;
                output::note(format_args!("Token {id} is revoked."));
                Ok(ExitCode::SUCCESS)
            }
        }
    }
}

fn create(role: Role, ttl: Duration, uses: Option<NonZeroU32>) -> Outcome {
    let order = TokenRequest { role, ttl_seconds: ttl.as_secs(), uses: uses.map(NonZeroU32::get) };
    let token: String = Cluster::as_member()?.ask(async |client| client.post(TOKENS, &order).await)?;
    output::data(format!("{token}\n"))?;
    if io::stdout().is_terminal() {
        let ttl = humantime::format_duration(ttl);
        output::note(format_args!("\nTo add a {role}, run `evenkeel join TOKEN` on it within {ttl}."));
    }
    Ok(ExitCode::SUCCESS)
}

fn lifetime(text: &str) -> Result<Duration, String> {
    let lifetime = humantime::parse_duration(text).ok().filter(|lifetime| lifetime.as_secs() > 0);
    lifetime.ok_or_else(|| "give a number and a unit that come to a second or more, as in 30m or 7d".into())
}

/// The argument itself, or stdin if it is `-`.
pub fn text_of(argument: String) -> Result<String, Failure> {
    if argument != "-" {
        return Ok(argument);
    }
    let mut stdin = io::stdin().lock().take(LONGEST_INPUT);
    let mut bytes = Vec::new();
    let read = if io::stdin().is_terminal() {
        output::note("Paste the token, and press Enter:");
        stdin.read_until(b'\n', &mut bytes)
    } else {
        stdin.read_to_end(&mut bytes)
    };
    read.map_err(|error| Failure::bad_input(format!("cannot read the token from stdin: {error}")))?;
    let text = evenkeel_config::text::decode(&bytes);
    Ok(text.map_err(|error| Failure::bad_input(format!("the token on stdin is not text: {}", error.message)))?.into())
}

fn id_in(text: &str) -> Result<String, Failure> {
    match Token::parse(text) {
        Ok(token) => Ok(token.id),
        Err(_) if Token::is_id(text.trim()) => Ok(text.trim().to_ascii_lowercase()),
        Err(error) => {
            let is_foreign = error == TokenError::NotAToken;
            let message =
                if is_foreign { "that is neither a token nor a token's ID".into() } else { error.to_string() };
            Err(Failure::bad_input(message).hint("`evenkeel token list` shows the IDs"))
        }
    }
}

fn token_table(tokens: &[TokenInfo]) -> String {
    let row = |token: &TokenInfo| {
        [
            token.id.clone(),
            token.role.to_string(),
            format!("{:?}", token.state).to_lowercase(),
            token.uses.map_or(token.used.to_string(), |uses| format!("{} of {uses}", token.used)),
            token.abandoned.to_string(),
            timestamp(token.expires_at),
        ]
    };
    table(["ID", "ROLE", "STATE", "USED", "ABANDONED", "EXPIRES"], tokens.iter().map(row))
}

#[cfg(test)]
mod tests {
    use evenkeel_api::node_api::TokenState;
    use evenkeel_config::Sha256;

    use super::*;

    #[test]
    fn a_token_is_named_by_its_id_or_by_itself_and_no_error_repeats_it() {
        let token = Token::generate(vec![([192, 0, 2, 1], 6442).into()], vec![Sha256([0; 32])]).unwrap();
        let text = token.encode();
        assert_eq!(id_in(&format!("{text}\n")).unwrap(), token.id);
        assert_eq!(id_in(" 00C0FFEE\n").unwrap(), "00c0ffee");
        for wrong in [&text[1..], &text[..text.len() - 1], "../secrets"] {
            assert!(!format!("{:?}", id_in(wrong).unwrap_err()).contains(wrong));
        }
    }

    #[test]
    fn any_expiry_can_be_shown() {
        let role = Role::Worker;
        let state = TokenState::Valid;
        let token = |expires_at, uses| TokenInfo {
            id: "00c0ffee".into(),
            role,
            state,
            expires_at,
            uses,
            used: 1,
            abandoned: 3,
        };
        let lines = [
            "ID         ROLE     STATE   USED     ABANDONED   EXPIRES\n",
            "00c0ffee   worker   valid   1 of 2   3           1970-01-01T00:00:00Z\n",
            "00c0ffee   worker   valid   1        3           9999-12-31T23:59:59Z\n",
        ];
        assert_eq!(token_table(&[token(-1, Some(2)), token(i64::MAX, None)]), lines.concat());
    }
}
