//! The command line's grammar: the commands, with their examples and the options that they share.

use clap::{Arg, ArgAction, ArgMatches, CommandFactory, FromArgMatches, Parser};

use crate::{commands, output::Verbosity};

/// One command line each, with a comment on it where that helps. A command shows those that begin with its name.
const EXAMPLES: &str = include_str!("examples.txt");
/// These pass all their arguments on to another program.
const PASS_THROUGH: [&str; 2] = ["evenkeel kubectl", "evenkeel lab exec"];
/// How `evenkeel --help` groups the commands.
const HEADINGS: [(&str, &[&str]); 7] = [
    ("Create a cluster", &["up", "config", "assets", "site"]),
    ("Use it", &["kubectl", "kubeconfig"]),
    ("Change it", &["diff", "apply", "upgrade", "rollout"]),
    ("Add and remove nodes", &["token", "join", "node", "leave", "reset"]),
    ("Inspect and troubleshoot", &["status", "check", "doctor", "network", "logs", "metrics", "support-bundle"]),
    ("Maintain and recover", &["etcd", "certs", "secrets", "stop", "start", "restart"]),
    ("Other commands", &["lab", "completions", "manual", "agent"]),
];

/// Turns Linux hosts into an upstream Kubernetes cluster and keeps it healthy.
#[derive(Parser)]
#[command(name = "evenkeel", version, max_term_width = 100)]
struct Cli {
    #[command(subcommand)]
    command: commands::Command,
}

pub fn grammar() -> clap::Command {
    with_headings(with_shared_options(Cli::command(), "evenkeel"))
}

/// Exits on bad usage, and after `--help`.
pub fn parse() -> (commands::Command, Verbosity) {
    let matches = grammar().get_matches();
    let cli = Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    (cli.command, verbosity(&matches))
}

pub fn examples_of(path: &str) -> impl Iterator<Item = &'static str> {
    let is_for_path =
        move |line: &&str| line.strip_prefix(path).is_some_and(|rest| rest.is_empty() || rest.starts_with(' '));
    EXAMPLES.lines().filter(is_for_path)
}

/// The visible commands that have no subcommands, each with its full name.
pub fn leaf_commands(command: &clap::Command, path: &str) -> Vec<(String, clap::Command)> {
    if !command.has_subcommands() {
        return vec![(path.into(), command.clone())];
    }
    let shown = command.get_subcommands().filter(|inner| !inner.is_hide_set() && inner.get_name() != "help");
    shown.flat_map(|inner| leaf_commands(inner, &format!("{path} {}", inner.get_name()))).collect()
}

/// Adds `--quiet`, `--verbose` and the examples to the command and all its subcommands.
fn with_shared_options(mut command: clap::Command, path: &str) -> clap::Command {
    if !PASS_THROUGH.contains(&path) {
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
        with_shared_options(inner, &path)
    })
}

/// clap has only one heading for subcommands, so the list is written here and takes the place of `{before-help}`.
fn with_headings(command: clap::Command) -> clap::Command {
    let header = *command.get_styles().get_header();
    let literal = *command.get_styles().get_literal();
    let mut list = String::new();
    for (heading, names) in HEADINGS {
        list += &format!("\n{header}{heading}:{header:#}\n");
        for inner in names.iter().filter_map(|name| command.find_subcommand(name)) {
            let about = inner.get_about().unwrap_or_default();
            list += &format!("  {literal}{:14}{literal:#}  {about}\n", inner.get_name());
        }
    }
    command.before_help(list.trim().to_owned()).help_template(format!(
        "{{about}}\n\n{{usage-heading}} {{usage}}\n\n{{before-help}}{header}Options:{header:#}\n{{options}}"
    ))
}

/// The innermost command with `--quiet` or `--verbose` decides.
fn verbosity(matches: &ArgMatches) -> Verbosity {
    let mut verbosity = Verbosity::Normal;
    for level in std::iter::successors(Some(matches), |outer| Some(outer.subcommand()?.1)) {
        let is_set = |name| matches!(level.try_get_one(name), Ok(Some(true)));
        if is_set("quiet") {
            verbosity = Verbosity::Quiet;
        } else if is_set("verbose") {
            verbosity = Verbosity::Verbose;
        }
    }
    verbosity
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
        for (path, _) in leaf_commands(&grammar(), "evenkeel") {
            assert!(examples_of(&path).next().is_some(), "{path} has no example");
        }
        EXAMPLES.lines().for_each(|line| drop(Cli::from_arg_matches(&matches(line)).unwrap()));
    }

    #[test]
    fn the_help_lists_each_visible_command_once_and_on_one_line() {
        let help = grammar().term_width(100).render_help().to_string();
        for command in grammar().get_subcommands() {
            let line = format!("  {:14}  {}", command.get_name(), command.get_about().unwrap_or_default());
            let count = help.lines().filter(|shown| *shown == line).count();
            assert_eq!(count, usize::from(!command.is_hide_set()), "{line}\n{help}");
        }
        assert!(help.contains("\n\nCreate a cluster:\n  up ") && help.contains("--quiet"), "{help}");
    }

    #[test]
    fn quiet_and_verbose_work_anywhere_but_among_another_programs_arguments() {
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
