//! Takes secrets out of text that is to leave the cluster: those that a node knows, and what looks like one.

use std::{collections::BTreeSet, ops::Range};

use aho_corasick::{AhoCorasick, BuildError};
use base64::{Engine, prelude::BASE64_STANDARD};
use evenkeel_api::node_state::{NodeState, cluster_view::JoinState};
use evenkeel_config::PLACEHOLDER;
use evenkeel_pki::Secrets;
use url::Url;

use crate::components::render::ProcessSpec;

/// Anything shorter would blank out ordinary words.
const SHORTEST: usize = 4;
const SHORTEST_LINE: usize = 12;
/// A shorter secret counts only as a whole word, so that the value `node` leaves `nodes` alone.
const SHORTEST_WITHIN_A_WORD: usize = 8;

/// Finds the secret in what follows a mark. If it finds none, it must not have read far: a text can be all marks.
type Finder = fn(&str) -> Option<Range<usize>>;

const MARKS: [(&[&str], Finder); 8] = [
    // etcd logs its variables, and the kubelet those of a container that cannot start. They may be an earlier config's.
    (&[r#""variable-value":""#], json_string),
    (&["environment variable ETCD_", r#""environment-variable":"ETCD_"#], |rest| value_after(rest, "=", "\"}")),
    (&["EnvVar{Name:"], |rest| value_after(rest, ",Value:", ",ValueFrom:")),
    (&["PRIVATE KEY-----"], pem_body),
    (&["://"], url_password),
    // The beginnings of a join token, a JSON Web Token, an age key, and a PEM file in Base64.
    (&["ek1_", "eyJ", "AGE-SECRET-KEY-", "LS0tLS1CRUdJTi"], |rest| Some(word(rest)).filter(|word| word.len() > 16)),
    (&["Bearer ", "Basic "], |rest| Some(word(rest))),
    (&["password", "passwd", "token", "secret", "auth", "authorization"], assigned_value),
];
/// A bare `key` names much that is no secret, such as a taint's.
const KEYS: [&str; 6] = ["_key", "-key", "apikey", "accesskey", "secretkey", "privatekey"];

pub struct Redactor {
    known: AhoCorasick,
    marks: AhoCorasick,
    /// One for each of `marks`.
    finders: Vec<Finder>,
}

impl Redactor {
    pub fn of(node: &NodeState, secrets: Option<&Secrets>) -> Result<Self, BuildError> {
        Self::knowing(&Self::known_to(node, secrets))
    }

    pub fn known_to(node: &NodeState, secrets: Option<&Secrets>) -> Vec<String> {
        let mut known = vec![node.key.expose_pem().to_owned()];
        let generations = &node.generations;
        for generation in
            [&generations.desired].into_iter().chain(&generations.last_good).chain(&generations.following.before)
        {
            known.extend(generation.config.secrets());
            known.extend(generation.keys.iter().flat_map(|keys| keys.all()).map(|key| key.key.expose().into()));
        }
        if let Some(Secrets { cas, service_account, at_rest, record, cluster_id: _ }) = secrets {
            let signers = cas.values().flat_map(|ring| ring.all()).map(|signer| &signer.key);
            let symmetric = at_rest.all().chain(record.all()).map(|key| &key.key);
            known.extend(signers.chain(service_account.all()).chain(symmetric).map(|key| key.expose().into()));
        }
        known.extend(generations.rejected_secrets.iter().map(|secret| secret.expose().into()));
        let of_s3 = node.fetch_environment.iter().filter(|(name, _)| name.contains("KEY") || name.contains("TOKEN"));
        known.extend(of_s3.map(|(_, value)| value.clone()));
        if let JoinState::Joining { token_secret, .. } = &node.cluster.join_state {
            known.push(token_secret.secret.expose().into());
        }
        known
    }

    pub fn knowing(secrets: &[String]) -> Result<Self, BuildError> {
        let forms = BTreeSet::from_iter(secrets.iter().flat_map(|secret| forms_of(secret)));
        let groups = MARKS.into_iter().chain([(&KEYS[..], assigned_value as Finder)]);
        let (marks, finders): (Vec<&str>, _) =
            groups.flat_map(|(marks, finder)| marks.iter().map(move |mark| (*mark, finder))).unzip();
        Ok(Self {
            known: AhoCorasick::new(forms)?,
            marks: AhoCorasick::builder().ascii_case_insensitive(true).build(marks)?,
            finders,
        })
    }

    /// Known and marked secrets are both searched for in the original text, so that hiding one cannot spoil the mark of
    /// another.
    pub fn clean(&self, text: &str) -> String {
        let mut secrets = self.find_known(text);
        let mut reached = vec![0; self.finders.len()];
        for mark in self.marks.find_overlapping_iter(text) {
            let index = mark.pattern().as_usize();
            let start = mark.end();
            if start >= reached[index]
                && let Some(secret) = self.finders[index](&text[start..])
            {
                reached[index] = start + secret.end;
                secrets.push(start + secret.start..reached[index]);
            }
        }
        replace(text, secrets)
    }

    fn find_known(&self, text: &str) -> Vec<Range<usize>> {
        let counts = |found: &Range<usize>| {
            let touches_a_word = text[..found.start].ends_with(char::is_alphanumeric)
                || text[found.end..].starts_with(char::is_alphanumeric);
            found.len() >= SHORTEST_WITHIN_A_WORD || !touches_a_word
        };
        self.known.find_overlapping_iter(text).map(|found| found.range()).filter(counts).collect()
    }
}

/// Hides only these secrets. It is for an error message, whose other words must stay as they are.
pub fn without(secrets: &[String], message: &str) -> String {
    // Manifests can hold megabytes of secrets, and a searcher takes many times the size of its patterns.
    let is_quoted = |secret: &&String| forms_of(secret).iter().any(|form| message.contains(form));
    match Redactor::knowing(&Vec::from_iter(secrets.iter().filter(is_quoted).cloned())) {
        Ok(redactor) => replace(message, redactor.find_known(message)),
        Err(_) => PLACEHOLDER.into(),
    }
}

/// A component's log, without the values that the config has under its `env`.
pub fn without_env(log: &str, spec: &ProcessSpec) -> String {
    let given = spec.settings.iter().filter(|setting| setting.section.ends_with(".env"));
    let values: Vec<_> = given.filter_map(|setting| spec.env.get(&setting.key).cloned()).collect();
    without(&values, log)
}

fn replace(text: &str, mut secrets: Vec<Range<usize>>) -> String {
    secrets.retain(|secret| !secret.is_empty());
    secrets.sort_by_key(|secret| secret.start);
    let mut cleaned = String::with_capacity(text.len());
    let mut done = 0;
    for secret in secrets {
        if secret.start >= done {
            cleaned.extend([&text[done..secret.start], PLACEHOLDER]);
        }
        done = done.max(secret.end);
    }
    cleaned + &text[done..]
}

/// The forms in which a secret may appear: as it is, in Base64, inside JSON, and line by line.
/// A key's first and last lines are left out, because they serve as marks.
fn forms_of(secret: &str) -> Vec<String> {
    let lines = secret.lines().map(str::trim).filter(|line| line.len() >= SHORTEST_LINE && !line.starts_with("-----"));
    let mut forms = Vec::from_iter(lines.map(String::from));
    if secret.len() < SHORTEST || ["true", "false"].contains(&secret) {
        return forms;
    }
    let quoted = serde_json::Value::from(secret).to_string();
    forms.extend([secret.into(), BASE64_STANDARD.encode(secret), quoted[1..quoted.len() - 1].into()]);
    forms.extend(as_go_prints_a_float(secret));
    let password = Url::parse(secret).ok().and_then(|url| url.password().map(String::from));
    forms.extend(password.filter(|password| password.len() >= SHORTEST));
    forms
}

/// Helm reads every number as a float, so a template prints 12345678 as 1.2345678e+07.
fn as_go_prints_a_float(secret: &str) -> Option<String> {
    let scientific = format!("{:e}", secret.parse::<f64>().ok()?);
    let (digits, exponent) = scientific.split_once('e')?;
    Some(format!("{digits}e{:+03}", exponent.parse::<i32>().ok()?))
}

/// Up to the quote that ends it.
fn json_string(rest: &str) -> Option<Range<usize>> {
    let mut is_escaped = false;
    let end = rest.find(|c| {
        let is_end = c == '\n' || (c == '"' && !is_escaped);
        is_escaped = c == '\\' && !is_escaped;
        is_end
    });
    Some(0..end.unwrap_or(rest.len()))
}

/// What lies between `separator`, which follows a variable's name, and `end`.
fn value_after(rest: &str, separator: &str, end: &str) -> Option<Range<usize>> {
    let name = up_to(rest, |c| !c.is_ascii_alphanumeric() && !"_.-".contains(c));
    let value = rest[name.end..].strip_prefix(separator)?;
    let start = rest.len() - value.len();
    let length = value.char_indices().find(|(at, c)| *c == '\n' || value[*at..].starts_with(end));
    Some(start..start + length.map_or(value.len(), |(at, _)| at))
}

fn up_to(text: &str, is_end: impl Fn(char) -> bool) -> Range<usize> {
    0..text.find(is_end).unwrap_or(text.len())
}

fn ends_a_word(c: char) -> bool {
    c.is_whitespace() || "\"'\\,}]".contains(c)
}

fn word(text: &str) -> Range<usize> {
    up_to(text, ends_a_word)
}

fn pem_body(rest: &str) -> Option<Range<usize>> {
    let is_in_body = |c: char| c.is_ascii_alphanumeric() || c.is_whitespace() || "+/=\\".contains(c);
    Some(up_to(rest, |c| !is_in_body(c))).filter(|body| body.len() > 32)
}

fn url_password(rest: &str) -> Option<Range<usize>> {
    let authority = &rest[up_to(rest, |c| c == '/' || ends_a_word(c))];
    Some(authority.find(':')? + 1..authority.rfind('@')?)
}

/// Paths, switches and nested values are no secrets.
fn assigned_value(rest: &str) -> Option<Range<usize>> {
    let is_padding = |c: char| "\"'\\ ".contains(c);
    let padded = rest.trim_start_matches(is_padding).strip_prefix([':', '='])?;
    let value = padded.trim_start_matches(is_padding);
    if ["/", "{", "[", "true", "false"].iter().any(|harmless| value.starts_with(harmless)) {
        return None;
    }
    let quote = padded[..padded.len() - value.len()].chars().rfind(|c| "\"'".contains(*c));
    let start = rest.len() - value.len();
    let own = quote.map_or_else(|| word(value), |quote| up_to(value, |c| c == quote || c == '\n'));
    Some(start..start + own.end)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        components::render,
        rollout::{diff::tests, generation::tests::running},
    };

    #[test]
    fn a_known_secret_is_found_encoded_quoted_and_by_the_line() {
        let known = ["hunter\"2", "first line of a file\nx\n", "abc", "token"].map(String::from);
        let redactor = Redactor::knowing(&known).unwrap();
        assert_eq!(redactor.clean("token=unknown"), "(hidden)=(hidden)");
        let text = r#"hunter"2 hunter\"2 aHVudGVyIjI= <first line of a file> x abc"#;
        assert_eq!(redactor.clean(text), "(hidden) (hidden) (hidden) <(hidden)> x abc");
    }

    #[test]
    fn every_value_of_a_chart_and_of_env_is_known_whatever_its_name_and_type() {
        let config = tests::config(
            "addons:
  shop: {chartFiles: {Chart.yaml: a}, values: {pin: 12345678, id: /AKIAx, tier: node, on: true}}
  plain: {manifests: '{apiVersion: v1, kind: Pod, metadata: {name: a}, spec: {containers: [{env: [{value: inpod}]}]}}'}
components: {etcd: {env: {DB: 'postgres://me:tiger@db/x'}}}",
        );
        let message = "12345678 1.2345678e+07 /AKIAx node nodes true inpod postgres://me:tiger@db/x tiger";
        let cleaned = without(&config.config.secrets(), message).replace(PLACEHOLDER, "_");
        assert_eq!(cleaned, "_ _ _ _ nodes true _ _ _");
    }

    #[test]
    fn a_component_that_fails_is_not_quoted_with_its_variables() {
        let config = tests::config("components: {etcd: {env: {ETCD_QUOTA: tiger}}}").config;
        let node = running();
        let rendered = render::preview(&config, None, &node.identity, node.role).unwrap();
        let etcd = &rendered.processes[&evenkeel_config::Component::Etcd];
        assert_eq!(
            without_env("invalid value \"tiger\" for ETCD_QUOTA", etcd),
            "invalid value \"(hidden)\" for ETCD_QUOTA"
        );
    }

    #[test]
    fn a_variable_that_etcd_or_the_kubelet_logs_is_hidden_though_it_is_not_known() {
        for (logged, cleaned) in [
            (
                r#"{"variable-name":"ETCD_A","variable-value":"/a\"b"}"#,
                r#"{"variable-name":"ETCD_A","variable-value":"_"}"#,
            ),
            ("used environment variable ETCD_A=/a b\nnext", "used environment variable ETCD_A=_\nnext"),
            ("EnvVar{Name:A,Value:/a, b,ValueFrom:nil,}", "EnvVar{Name:A,Value:_,ValueFrom:nil,}"),
        ] {
            assert_eq!(Redactor::knowing(&[]).unwrap().clean(logged).replace(PLACEHOLDER, "_"), cleaned);
        }
    }

    #[test]
    fn a_secret_that_a_rollout_is_replacing_is_still_known() {
        let mut node = running();
        let mut before = node.generations.desired.clone();
        before.config.cluster.keys.hosts = Some(evenkeel_config::Secret::new("swordfish"));
        node.generations.following.before = Some(before);
        assert_eq!(Redactor::of(&node, None).unwrap().clean("a swordfish"), "a (hidden)");
    }

    #[test]
    fn what_looks_like_a_secret_goes_and_the_rest_stays() {
        let body = "MIGHAgEAMBMGByqGSM49AgEGCCqGSM49\nAwEHBG0wawIBAQQg\n";
        let long = "0123456789abcdefgh";
        let key = |body: &str| format!("-----BEGIN PRIVATE KEY-----{body}-----END PRIVATE KEY-----\nnext");
        let clean = |text: &str| Redactor::knowing(&[]).unwrap().clean(text);
        assert_eq!(clean(&key(&format!("\n{body}"))), key("(hidden)"));
        assert_eq!(clean(&format!("join ek1_{long}_x, eyJ{long}.b.c é")), "join ek1_(hidden), eyJ(hidden) é");
        assert_eq!(clean("https://ada:p@ss@host:1/a@b"), "https://ada:(hidden)@host:1/a@b");
        assert_eq!(clean(r#"{"Password": "x1", "A_KEY":"é"}"#), r#"{"Password": "(hidden)", "A_KEY":"(hidden)"}"#);
        assert_eq!(
            clean("Authorization: Bearer abc\n--token=abc"),
            "Authorization: (hidden) (hidden)\n--token=(hidden)"
        );
        assert_eq!(clean("secretAccessKey='a b,c' next"), "secretAccessKey='(hidden)' next");
        assert_eq!(clean(&key(&format!("\n{body}").replace('\n', "\n\t"))), key("(hidden)"));
        for harmless in ["https://host:6443/api", "--client-cert-auth=true --secret=/a/b", "a token is due", "keyJar"] {
            assert_eq!(clean(harmless), harmless);
        }
    }

    #[test]
    fn a_text_of_nothing_but_marks_is_read_once() {
        for mark in ["://", "token=/", "eyJ", "token='"] {
            let text = mark.repeat(50_000);
            assert!(Redactor::knowing(&[]).unwrap().clean(&text).starts_with(mark));
        }
    }

    proptest::proptest! {
        #[test]
        fn no_text_is_a_panic(text in "(token|://|eyJ|PRIVATE KEY-----|é|[:=@/'\" \na]){0,30}") {
            Redactor::knowing(&["é:é".into()]).unwrap().clean(&text);
        }
    }
}
