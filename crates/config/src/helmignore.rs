//! A chart's `.helmignore`, by the rules of Helm 3.21 and 4.2. Its patterns are those of Go's `filepath.Match`.

use std::{iter::Peekable, ops::RangeInclusive, str::Chars};

#[derive(Debug, Default)]
pub struct HelmIgnore(Vec<Rule>);

#[derive(Debug)]
struct Rule {
    pattern: Vec<Token>,
    is_negated: bool,
    is_for_directories: bool,
    /// Otherwise it is matched against the last part of a path, at any depth.
    is_for_whole_path: bool,
}

#[derive(Debug)]
enum Token {
    Literal(char),
    AnyCharacter,
    AnyText,
    Class { ranges: Vec<RangeInclusive<char>>, is_negated: bool },
}

impl HelmIgnore {
    pub const FILE: &str = ".helmignore";

    pub fn parse(text: &str) -> Result<Self, String> {
        let mut rules = Vec::new();
        for (index, line) in text.lines().map(str::trim).enumerate() {
            if !line.is_empty() && !line.starts_with('#') {
                rules.push(Rule::parse(line).map_err(|why| format!("line {}: {why}", index + 1))?);
            }
        }
        Ok(Self(rules))
    }

    /// `path` starts from the chart's directory. All that is in an ignored directory is ignored with it.
    pub fn ignores(&self, path: &str, is_directory: bool) -> bool {
        // Unlike in git, `!` brings nothing back: it ignores all that does not match.
        self.0.iter().any(|rule| rule.matches(path, is_directory) != rule.is_negated)
    }
}

impl Rule {
    fn parse(line: &str) -> Result<Self, String> {
        if line.contains("**") {
            return Err("Helm does not support `**`".into());
        }
        let is_negated = line.starts_with('!');
        let text = line.strip_prefix('!').unwrap_or(line);
        let is_for_directories = text.ends_with('/');
        let text = text.strip_suffix('/').unwrap_or(text);
        let is_for_whole_path = text.contains('/');
        let pattern = tokens(text.strip_prefix('/').unwrap_or(text));
        let pattern = pattern.ok_or_else(|| format!("`{line}` is not a valid pattern"))?;
        Ok(Self { pattern, is_negated, is_for_directories, is_for_whole_path })
    }

    fn matches(&self, path: &str, is_directory: bool) -> bool {
        if self.is_for_directories && !is_directory {
            return false;
        }
        let name = if self.is_for_whole_path { path } else { path.rsplit('/').next().unwrap_or(path) };
        let name: Vec<_> = name.chars().collect();
        // For each length, whether the tokens so far can match that much of the name.
        let mut reached = vec![false; name.len() + 1];
        reached[0] = true;
        for token in &self.pattern {
            let is_star = matches!(token, Token::AnyText);
            let mut next = if is_star { reached.clone() } else { vec![false; reached.len()] };
            for (at, character) in name.iter().enumerate() {
                let is_reached = if is_star { next[at] } else { reached[at] };
                next[at + 1] |= is_reached && token.accepts(*character);
            }
            reached = next;
        }
        reached[name.len()]
    }
}

impl Token {
    fn accepts(&self, character: char) -> bool {
        match self {
            Self::Literal(literal) => *literal == character,
            Self::AnyCharacter | Self::AnyText => character != '/',
            Self::Class { ranges, is_negated } => ranges.iter().any(|range| range.contains(&character)) != *is_negated,
        }
    }
}

/// `None` if the pattern is malformed.
fn tokens(pattern: &str) -> Option<Vec<Token>> {
    let mut rest = pattern.chars().peekable();
    let mut tokens = Vec::new();
    while let Some(character) = rest.next() {
        tokens.push(match character {
            '*' => Token::AnyText,
            '?' => Token::AnyCharacter,
            '[' => class(&mut rest)?,
            '\\' => Token::Literal(rest.next()?),
            other => Token::Literal(other),
        });
    }
    Some(tokens)
}

/// Reads what follows a `[`.
fn class(rest: &mut Peekable<Chars>) -> Option<Token> {
    let member = |rest: &mut Peekable<Chars>| match rest.next()? {
        '-' | ']' => None,
        '\\' => rest.next(),
        other => Some(other),
    };
    let is_negated = rest.next_if_eq(&'^').is_some();
    let mut ranges = Vec::new();
    while ranges.is_empty() || rest.next_if_eq(&']').is_none() {
        let first = member(rest)?;
        let last = if rest.next_if_eq(&'-').is_some() { member(rest)? } else { first };
        ranges.push(first..=last);
    }
    Some(Token::Class { ranges, is_negated })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A path that ends in `/` is a directory.
    fn ignores(rules: &str, path: &str) -> bool {
        HelmIgnore::parse(rules).unwrap().ignores(path.trim_end_matches('/'), path.ends_with('/'))
    }

    #[test]
    fn patterns_match_as_in_helm() {
        for (rules, ignored, kept) in [
            ("# a.txt\r\n\r\n  *.md  \r\n", "docs/a.md", "a.txt"),
            ("/*.txt", "a.txt", "files/a.txt"),
            ("files/*.txt", "files/a.txt", "files/deep/a.txt"),
            ("files/a.txt", "files/a.txt", "charts/b/files/a.txt"),
            ("tests/", "templates/tests/", "files/tests"),
            ("tests", "files/tests", "files/tests.txt"),
            ("a?c", "aéc", "ac"),
            ("a[b-dx].txt", "ax.txt", "ae.txt"),
            ("a[^b].txt", "ac.txt", "ab.txt"),
            ("a[!b].txt", "a!.txt", "ac.txt"),
            (r"a\*", "a*", "ab"),
            ("*a*b", "xaayab", "xaaya"),
            ("!*.yaml", "README.md", "Chart.yaml"),
            ("!templates/", "Chart.yaml", "templates/"),
        ] {
            assert_eq!([ignores(rules, ignored), ignores(rules, kept)], [true, false], "{rules}");
        }
        assert!(ignores("*.md\n!README.md", "README.md"));
    }

    #[test]
    fn what_helm_refuses_is_refused_with_its_line() {
        for rule in ["**/a", "a[", "a[]", "a[b-]", "a[^]", "a\\"] {
            assert!(HelmIgnore::parse(&format!("fine\n{rule}")).unwrap_err().starts_with("line 2: "), "{rule}");
        }
    }
}
