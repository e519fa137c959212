//! Running other programs.

use std::{
    env,
    ffi::OsStr,
    io,
    path::PathBuf,
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};

pub trait Run {
    /// Runs the command with all of its output on stderr, and fails if it does.
    fn run(&mut self) -> Result<()>;
    /// Like `run`, but the command keeps stdout.
    fn show(&mut self) -> Result<()>;
    /// Like `run`, but returns what the command wrote to stdout.
    fn read(&mut self) -> Result<String>;
    fn succeeds_quietly(&mut self) -> bool;
}

impl Run for Command {
    fn run(&mut self) -> Result<()> {
        self.stdout(io::stderr()).show()
    }

    fn show(&mut self) -> Result<()> {
        let status = self.status().with_context(|| format!("cannot run `{}`", words(self)))?;
        ensure!(status.success(), "`{}` failed ({status})", words(self));
        Ok(())
    }

    fn read(&mut self) -> Result<String> {
        let output = self.stderr(Stdio::inherit()).output().with_context(|| format!("cannot run `{}`", words(self)))?;
        ensure!(output.status.success(), "`{}` failed ({})", words(self), output.status);
        Ok(String::from_utf8(output.stdout)?)
    }

    fn succeeds_quietly(&mut self) -> bool {
        self.output().is_ok_and(|output| output.status.success())
    }
}

fn words(command: &Command) -> String {
    let words: Vec<_> = [command.get_program()].into_iter().chain(command.get_args()).collect();
    words.join(" ".as_ref()).display().to_string()
}

pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

/// What to put before a command to run it as root: nothing, or sudo with the variables that sudo would drop.
pub fn root_prefix(variables: &[(&str, PathBuf)]) -> Vec<String> {
    if is_root() {
        return Vec::new();
    }
    let labs =
        env::var_os(evenkeel_lab::DIRECTORY_VARIABLE).map(|value| (evenkeel_lab::DIRECTORY_VARIABLE, value.into()));
    let assignments = variables.iter().chain(&labs).map(|(name, value)| format!("{name}={}", value.display()));
    ["sudo".into(), "env".into()].into_iter().chain(assignments).collect()
}

pub fn as_root(binary: impl AsRef<OsStr>) -> Command {
    let prefix = root_prefix(&[]);
    let Some((sudo, args)) = prefix.split_first() else { return Command::new(binary) };
    let mut command = Command::new(sudo);
    command.args(args).arg(binary);
    command
}

/// Looks on the search path, and where root's binaries are.
pub fn find(binary: &str) -> Option<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    let directories =
        env::split_paths(&path).chain(["/usr/sbin", "/sbin", "/usr/lib/systemd", "/lib/systemd"].map(PathBuf::from));
    directories.map(|directory| directory.join(binary)).find(|candidate| candidate.is_file())
}

pub fn quote(word: impl AsRef<OsStr>) -> String {
    let word = word.as_ref().to_string_lossy();
    let is_plain = !word.is_empty() && word.chars().all(|c| c.is_ascii_alphanumeric() || "/._-+".contains(c));
    if is_plain { word.into() } else { format!("'{}'", word.replace('\'', r"'\''")) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shell_reads_back_what_was_quoted() {
        for word in ["/plain/path", "", "it's $HOME `x` \"y\"\n*"] {
            let script = format!("printf '[%s]' {}", quote(word));
            assert_eq!(Command::new("sh").args(["-c", &script]).read().unwrap(), format!("[{word}]"));
        }
    }
}
