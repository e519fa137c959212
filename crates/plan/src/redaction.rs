//! Takes secrets out of text that is to leave the cluster: those that a node knows, and what looks like one.

use std::{cmp::Reverse, collections::BTreeSet};

use base64::{Engine, prelude::BASE64_STANDARD};
use evenkeel_config::PLACEHOLDER;
use evenkeel_pki::Secrets;

use crate::{node_state::NodeState, standing::Standing};

/// Anything shorter would blank out ordinary words.
const SHORTEST: usize = 4;
const SHORTEST_LINE: usize = 12;
/// The beginnings of a join token, a JSON Web Token and an age key.
const PREFIXES: [&str; 3] = ["ek1_", "eyJ", "AGE-SECRET-KEY-"];
/// What follows one of these and a `:` or `=` is hidden.
const NAMES: [&str; 8] = ["password", "passwd", "token", "secret", "apikey", "api-key", "_key", "auth"];
/// What follows one of these is hidden.
const SCHEMES: [&str; 2] = ["Bearer ", "Basic "];

#[derive(Default)]
pub struct Redactor {
    known: BTreeSet<String>,
}

impl Redactor {
    pub fn of(node: &NodeState, secrets: Option<&Secrets>) -> Self {
        let mut redactor = Self::default();
        for generation in [&node.desired].into_iter().chain(&node.last_good) {
            generation.config.secrets().iter().for_each(|secret| redactor.learn(secret));
            generation.keys.iter().flat_map(|keys| keys.all()).for_each(|key| redactor.learn(key.key.expose()));
        }
        let symmetric = secrets.into_iter().flat_map(|secrets| secrets.at_rest.all().chain(secrets.record.all()));
        symmetric.for_each(|key| redactor.learn(key.key.expose()));
        let of_s3 = node.fetch_environment.iter().filter(|(name, _)| name.contains("KEY") || name.contains("TOKEN"));
        of_s3.for_each(|(_, value)| redactor.learn(value));
        if let Standing::Joining { ticket, .. } = &node.standing {
            redactor.learn(ticket.secret.expose());
        }
        redactor
    }

    fn learn(&mut self, secret: &str) {
        let lines = secret.lines().map(str::trim).filter(|line| line.len() >= SHORTEST_LINE);
        self.known.extend(lines.map(String::from));
        if secret.len() >= SHORTEST {
            let quoted = serde_json::Value::from(secret).to_string();
            self.known.extend([secret.into(), BASE64_STANDARD.encode(secret), quoted[1..quoted.len() - 1].into()]);
        }
    }

    pub fn clean(&self, text: &str) -> String {
        let mut longest_first = Vec::from_iter(&self.known);
        longest_first.sort_by_key(|secret| Reverse(secret.len()));
        let mut text = without_private_keys(text);
        for secret in longest_first {
            text = text.replace(secret, PLACEHOLDER);
        }
        text = hide_after(&text, "://", url_password);
        for prefix in PREFIXES {
            text = hide_after(&text, prefix, |rest| Some(0..word_length(rest)).filter(|word| word.len() > 16));
        }
        for scheme in SCHEMES {
            text = hide_after(&text, scheme, |rest| Some(0..word_length(rest)));
        }
        NAMES.into_iter().fold(text, |text, name| hide_after(&text, name, assigned_value))
    }
}

fn without_private_keys(text: &str) -> String {
    const MARK: &str = "PRIVATE KEY-----";
    // Up to the next dash, which is that of its last line, or to the end of a text that was cut off.
    hide_after(text, MARK, |rest| {
        let body = &rest[..rest.find("-----").unwrap_or(rest.len())];
        let is_key = |c: char| c.is_ascii_alphanumeric() || "+/=\\\r\n ".contains(c);
        Some(0..body.find(|c| !is_key(c)).unwrap_or(body.len())).filter(|key| key.len() > 32)
    })
}

/// `secret_in` is given what follows each `mark`, in whichever case that is written.
fn hide_after(text: &str, mark: &str, secret_in: impl Fn(&str) -> Option<std::ops::Range<usize>>) -> String {
    let (mut cleaned, mut done) = (String::with_capacity(text.len()), 0);
    for (at, _) in text.to_ascii_lowercase().match_indices(&mark.to_ascii_lowercase()) {
        let start = at + mark.len();
        if let Some(secret) = (start >= done).then(|| secret_in(&text[start..])).flatten().filter(|it| !it.is_empty()) {
            cleaned.extend([&text[done..start + secret.start], PLACEHOLDER]);
            done = start + secret.end;
        }
    }
    cleaned + &text[done..]
}

fn word_length(text: &str) -> usize {
    text.find(|c: char| c.is_whitespace() || "\"'\\,}]".contains(c)).unwrap_or(text.len())
}

fn url_password(rest: &str) -> Option<std::ops::Range<usize>> {
    let authority = rest[..word_length(rest)].split('/').next()?;
    Some(authority.find(':')? + 1..authority.rfind('@')?)
}

/// Paths and switches are no secrets.
fn assigned_value(rest: &str) -> Option<std::ops::Range<usize>> {
    let is_padding = |c: char| "\"'\\ ".contains(c);
    let value = rest.trim_start_matches(is_padding).strip_prefix([':', '='])?.trim_start_matches(is_padding);
    let (start, word) = (rest.len() - value.len(), &value[..word_length(value)]);
    let is_harmless = word.starts_with(['/', '{', '[']) || ["true", "false"].contains(&word);
    (!is_harmless).then_some(start..start + word.len())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_known_secret_is_found_encoded_quoted_and_by_the_line() {
        let mut redactor = Redactor::default();
        ["hunter\"2", "first line of a file\nx\n", "abc"].into_iter().for_each(|secret| redactor.learn(secret));
        let text = r#"hunter"2 hunter\"2 aHVudGVyIjI= <first line of a file> x abc"#;
        assert_eq!(redactor.clean(text), "(hidden) (hidden) (hidden) <(hidden)> x abc");
    }

    #[test]
    fn what_looks_like_a_secret_goes_and_the_rest_stays() {
        let (body, long) = ("MIGHAgEAMBMGByqGSM49AgEGCCqGSM49\nAwEHBG0wawIBAQQg\n", "0123456789abcdefgh");
        let key = |body: &str| format!("-----BEGIN PRIVATE KEY-----{body}-----END PRIVATE KEY-----\nnext");
        let clean = |text: &str| Redactor::default().clean(text);
        assert_eq!(clean(&key(&format!("\n{body}"))), key("(hidden)"));
        assert_eq!(clean(&format!("join ek1_{long}_x, eyJ{long}.b.c é")), "join ek1_(hidden), eyJ(hidden) é");
        assert_eq!(clean("https://ada:p@ss@host:1/a@b"), "https://ada:(hidden)@host:1/a@b");
        assert_eq!(clean(r#"{"Password": "x1", "A_KEY":"é"}"#), r#"{"Password": "(hidden)", "A_KEY":"(hidden)"}"#);
        assert_eq!(clean("Authorization: Bearer abc\n--token=abc"), "Authorization: Bearer (hidden)\n--token=(hidden)");
        for harmless in ["https://host:6443/api", "--client-cert-auth=true --secret=/a/b", "a token is due", "keyJar"] {
            assert_eq!(clean(harmless), harmless);
        }
    }
}
