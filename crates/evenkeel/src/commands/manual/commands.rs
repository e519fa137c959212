//! The reference of all commands.

use clap::Arg;

use super::cell;
use crate::cli;

const HEAD: &str = "# Commands

This page is the output of `evenkeel manual commands`. Every command takes `--help`, and the
[conventions](operating.md#conventions) hold for all.
";

pub fn reference() -> String {
    let mut grammar = cli::grammar();
    grammar.build();
    let sections = cli::leaf_commands(&grammar, "evenkeel").into_iter().map(|(path, command)| section(&path, &command));
    std::iter::once(HEAD.into()).chain(sections).collect()
}

fn section(path: &str, command: &clap::Command) -> String {
    let about = command.get_about().map(ToString::to_string).unwrap_or_default();
    let examples: String = cli::examples_of(path).map(|line| format!("{line}\n")).collect();
    let is_own = |arg: &&Arg| !arg.is_hide_set() && !["help", "quiet", "verbose"].contains(&arg.get_id().as_str());
    let rows: String = command.get_arguments().filter(is_own).map(row).collect();
    let table =
        if rows.is_empty() { rows } else { format!("\n| argument | default | meaning |\n|---|---|---|\n{rows}") };
    format!("\n## {path}\n\n{about}.\n\n```sh\n{examples}```\n{table}")
}

fn row(arg: &Arg) -> String {
    let short = arg.get_short().map(|letter| format!("-{letter}, ")).unwrap_or_default();
    let mut defaults = Vec::new();
    let mut meaning = Vec::from_iter(arg.get_help().map(ToString::to_string));
    if arg.get_action().takes_values() {
        defaults.extend(arg.get_default_values().iter().map(|value| format!("`{}`", value.display())));
        let choices: Vec<_> = arg.get_possible_values().iter().map(|value| format!("`{}`", value.get_name())).collect();
        if !choices.is_empty() {
            meaning.push(format!("One of {}", choices.join(", ")));
        }
    }
    format!("| `{}` | {} | {} |\n", cell(&format!("{short}{arg}")), defaults.join(", "), cell(&meaning.join(". ")))
}
