//! Kubernetes', DNS's and the shell's rules for names.

pub const DNS_RULE: &str = "use lower-case letters, digits and `-`, in parts of at most 63 that are joined by `.` \
    and neither start nor end with `-`";
pub const LABEL_RULE: &str = "use at most 63 letters, digits, `-`, `_` and `.`, with a letter or digit at each end";
pub const KEY_RULE: &str = "write NAME or example.com/NAME, where NAME is at most 63 letters, digits, `-`, `_` and `.`";
pub const VARIABLE_RULE: &str = "use letters, digits and `_`";

pub fn is_not(text: &str, what: &str) -> String {
    format!("`{}` is not {what}", text.escape_debug())
}

fn is_word(text: &str, end: fn(char) -> bool, inner: &[char]) -> bool {
    text.len() <= 63
        && text.starts_with(end)
        && text.ends_with(end)
        && text.chars().all(|c| end(c) || inner.contains(&c))
}

pub fn is_dns_label(text: &str) -> bool {
    is_dns_name(text) && !text.contains('.')
}

pub fn is_dns_name(text: &str) -> bool {
    text.len() <= 253 && text.split('.').all(|part| is_word(part, |c| matches!(c, 'a'..='z' | '0'..='9'), &['-']))
}

/// A DNS name that is not a mistyped address, as `10.0.0.256` is.
pub fn is_host_name(text: &str) -> bool {
    is_dns_name(text) && !text.chars().all(|c| c.is_ascii_digit() || c == '.')
}

pub fn is_variable_name(text: &str) -> bool {
    text.starts_with(|c: char| !c.is_ascii_digit()) && text.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
}

pub fn is_label_value(text: &str) -> bool {
    text.is_empty() || is_word(text, |c| c.is_ascii_alphanumeric(), &['-', '_', '.'])
}

pub fn is_label_key(text: &str) -> bool {
    let (prefix, name) = text.split_once('/').map_or((None, text), |(prefix, name)| (Some(prefix), name));
    prefix.is_none_or(is_dns_name) && !name.is_empty() && is_label_value(name)
}
