//! `evenkeel logs`.

use std::{
    fs::File,
    io::{self, Read, Seek},
    path::PathBuf,
    process::ExitCode,
    thread,
    time::Duration,
};

use anyhow::Context;
use evenkeel_config::Component;
use evenkeel_host::logs;
use evenkeel_plan::layout;

use crate::{
    failure::{Failure, Outcome},
    output, session,
};

const FOLLOW_EVERY: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
pub struct Args {
    /// A component such as `kubelet` or a datastore's `etcd-NAME`, or `agent`
    #[arg(value_name = "COMPONENT", value_parser = log_of)]
    log: PathBuf,
    /// Keep printing lines as they come
    #[arg(short, long)]
    follow: bool,
    /// Begin with only the last N lines
    #[arg(short = 'n', long, value_name = "N")]
    lines: Option<usize>,
}

fn log_of(name: &str) -> Result<PathBuf, String> {
    match name {
        "agent" => Ok(layout::AGENT_LOG.into()),
        name => name.parse::<Component>().map(layout::component_log).map_err(|error| format!("{error}, agent")),
    }
}

impl Args {
    pub fn run(self) -> Outcome {
        session::require_root()?;
        let unreadable = || format!("cannot read {}", self.log.display());
        let Some(mut file) = evenkeel_host::files::absent_as_none(File::open(&self.log)).with_context(unreadable)?
        else {
            session::this_node()?;
            return Err(Failure::new("it has not been started on this node, so it has no log")
                .hint("`evenkeel status` lists the components, and what each waits for"));
        };
        // Just after a rotation the log is empty, and what led up to it is in its predecessor.
        let mut bytes = std::fs::read(logs::rotated(&self.log, 1)).unwrap_or_default();
        file.read_to_end(&mut bytes).with_context(unreadable)?;
        output::data(last_lines(&bytes, self.lines.unwrap_or(usize::MAX)))?;
        while self.follow && !output::reader_has_left() {
            thread::sleep(FOLLOW_EVERY);
            output::data(news(&mut file).with_context(unreadable)?)?;
        }
        Ok(ExitCode::SUCCESS)
    }
}

fn news(file: &mut File) -> io::Result<Vec<u8>> {
    if file.metadata()?.len() < file.stream_position()? {
        file.rewind()?;
    }
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes)?;
    Ok(bytes)
}

fn last_lines(bytes: &[u8], count: usize) -> &[u8] {
    let kept: usize = bytes.split_inclusive(|byte| *byte == b'\n').rev().take(count).map(<[u8]>::len).sum();
    &bytes[bytes.len() - kept..]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_last_line_counts_with_or_without_its_end() {
        assert_eq!([last_lines(b"a\nb\nc\n", 2), last_lines(b"a\nb\nc", 2)], [&b"b\nc\n"[..], b"b\nc"]);
        assert_eq!([last_lines(b"a\n", 0), last_lines(b"a\n", 9)], [&b""[..], b"a\n"]);
    }
}
