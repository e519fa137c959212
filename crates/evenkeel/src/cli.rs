//! The command line's grammar: the commands, with their examples and the options that they share.

use clap::{Arg, ArgAction, ArgMatches, CommandFactory, FromArgMatches, Parser};

use crate::{commands, output::Verbosity};

/// One command line each, with a comment on it where that helps. A command shows those that begin with its name.
const EXAMPLES: &str = include_str!("examples.txt");
/// All that follows these is another program's.
const PASSING_ON: [&str; 2] = ["evenkeel kubectl", "evenkeel lab exec"];

/// Turns Linux hosts into an upstream Kubernetes cluster and keeps it healthy.
#[derive(Parser)]
#[command(name = "evenkeel", version, max_term_width = 100)]
struct Cli {
    #[command(subcommand)]
    command: commands::Command,
}

pub fn grammar() -> clap::Command {
    completed(Cli::command(), "evenkeel")
}

/// Ends the binary on bad usage, and after `--help`.
pub fn parse() -> (commands::Command, Verbosity) {
    let matches = grammar().get_matches();
    let cli = Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    (cli.command, verbosity(&matches))
}

fn completed(mut command: clap::Command, path: &str) -> clap::Command {
    if !PASSING_ON.contains(&path) {
        let switch = |name: &'static str, short| Arg::new(name).long(name).short(short).action(ArgAction::SetTrue);
        let quiet = switch("quiet", 'q').help("Print only data, warnings and errors");
        let verbose = switch("verbose", 'v').help("Print each step and each retry too").conflicts_with("quiet");
        command = command.args([quiet, verbose].map(|arg| arg.help_heading("Output")));
    }
    let examples: String = examples_of(path).map(|line| format!("\n  {line}")).collect();
    if !command.has_subcommands() && !examples.is_empty() {
        command = command.after_help(format!("Examples:{examples}"));
    }
    command.mut_subcommands(|inner| {
        let path = format!("{path} {}", inner.get_name());
        completed(inner, &path)
    })
}

pub fn examples_of(path: &str) -> impl Iterator<Item = &'static str> {
    let is_of_it =
        move |line: &&str| line.strip_prefix(path).is_some_and(|rest| rest.is_empty() || rest.starts_with(' '));
    EXAMPLES.lines().filter(is_of_it)
}

/// The last command that has a word on it decides.
fn verbosity(matches: &ArgMatches) -> Verbosity {
    let levels = std::iter::successors(Some(matches), |outer| Some(outer.subcommand()?.1));
    let chosen = |level: &ArgMatches| {
        let choices = [("quiet", Verbosity::Quiet), ("verbose", Verbosity::Verbose)];
        choices.into_iter().find(|(name, _)| matches!(level.try_get_one(name), Ok(Some(true)))).map(|(_, it)| it)
    };
    levels.filter_map(chosen).last().unwrap_or(Verbosity::Normal)
}

/// The commands that do something and are not hidden, each with all the words that lead to it.
pub fn certificate_specs(command: &clap::Command, path: &str) -> Vec<(String, clap::Command)> {
    if !command.has_subcommands() {
        return vec![(path.into(), command.clone())];
    }
    let shown = command.get_subcommands().filter(|inner| !inner.is_hide_set() && inner.get_name() != "help");
    shown.flat_map(|inner| certificate_specs(inner, &format!("{path} {}", inner.get_name()))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn matches(line: &str) -> ArgMatches {
        let words = line.split_whitespace().take_while(|word| !["#", ">", "<", "|"].contains(word));
        grammar().try_get_matches_from(words).unwrap_or_else(|error| panic!("{line}: {error}"))
    }

    #[test]
    fn every_command_has_an_example_and_every_example_is_understood() {
        grammar().debug_assert();
        for (path, _) in certificate_specs(&grammar(), "evenkeel") {
            assert!(examples_of(&path).next().is_some(), "{path} has no example");
        }
        EXAMPLES.lines().for_each(|line| drop(Cli::from_arg_matches(&matches(line)).unwrap()));
    }

    #[test]
    fn quiet_and_verbose_stand_anywhere_but_among_another_binaries_words() {
        for (line, expected) in [
            ("evenkeel -q up", Verbosity::Quiet),
            ("evenkeel node -q list -v", Verbosity::Verbose),
            ("evenkeel kubectl -v 6 get pods", Verbosity::Normal),
            ("evenkeel -q lab exec n1 grep -v x", Verbosity::Quiet),
        ] {
            assert_eq!(verbosity(&matches(line)), expected, "{line}");
        }
    }
}
