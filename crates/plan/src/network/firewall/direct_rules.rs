//! The operator's direct rules in firewalld, which a reload drops unless they are saved.

/// As in `--direct --get-all-KINDs` and `--direct --add-KIND`. A chain comes before its rules.
pub const KINDS: [&str; 3] = ["chain", "rule", "passthrough"];

/// The arguments of the `firewall-cmd` commands that turn one set of listings into the other. There is one listing for
/// each of [`KINDS`], and its order is kept, since that can be the order of the rules.
pub fn commands_for(present: &[String], wanted: &[String]) -> Vec<Vec<String>> {
    let mut commands = only_in(present, wanted, "remove");
    commands.reverse();
    commands.extend(only_in(wanted, present, "add"));
    commands
}

fn only_in(listings: &[String], others: &[String], verb: &str) -> Vec<Vec<String>> {
    let mut commands = Vec::new();
    for ((kind, listing), other) in KINDS.iter().zip(listings).zip(others) {
        for line in listing.lines().filter(|line| !line.is_empty() && other.lines().all(|known| known != *line)) {
            commands.push(words(&format!("--direct --{verb}-{kind} {line}")));
        }
    }
    commands
}

/// firewalld quotes the words as for a shell, with no backslash.
fn words(line: &str) -> Vec<String> {
    let mut words = Vec::new();
    let mut word = String::new();
    let mut quote = None;
    for character in line.chars() {
        match (quote, character) {
            (None, ' ') => words.push(std::mem::take(&mut word)),
            (None, '\'' | '"') => quote = Some(character),
            (Some(open), _) if open == character => quote = None,
            _ => word.push(character),
        }
    }
    words.push(word);
    words
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_a_reload_has_changed_is_undone_in_order() {
        let quoted = r#"ipv4 filter b 0 --comment 'it'"'"'s banned'"#;
        let before = ["ipv4 filter b", quoted, "ipv4 -A z\nipv4 -A kept\nipv4 -A a"].map(String::from);
        let after = ["ipv4 filter c", "ipv4 filter c 0", "ipv4 -A kept"].map(String::from);
        assert_eq!(
            Vec::from_iter(commands_for(&after, &before).iter().map(|words| words.join("|"))),
            [
                "--direct|--remove-rule|ipv4|filter|c|0",
                "--direct|--remove-chain|ipv4|filter|c",
                "--direct|--add-chain|ipv4|filter|b",
                "--direct|--add-rule|ipv4|filter|b|0|--comment|it's banned",
                "--direct|--add-passthrough|ipv4|-A|z",
                "--direct|--add-passthrough|ipv4|-A|a",
            ]
        );
    }
}
