//! All output goes through here. Data goes to stdout and all else to stderr, and a closed pipe is no panic.

use std::{
    fmt::Display,
    io::{self, ErrorKind, Write},
    sync::{
        OnceLock,
        atomic::{AtomicBool, Ordering},
    },
};

use console::style;
use indicatif::{MultiProgress, ProgressDrawTarget};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::failure::Failure;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verbosity {
    Quiet,
    Normal,
    Verbose,
}

pub const WARNING_TAG: char = '\x01';

static VERBOSITY: OnceLock<Verbosity> = OnceLock::new();
static TAGS_WARNINGS: AtomicBool = AtomicBool::new(false);

pub fn set_verbosity(chosen: Verbosity) {
    VERBOSITY.get_or_init(|| chosen);
}

fn verbosity() -> Verbosity {
    VERBOSITY.get().copied().unwrap_or(Verbosity::Normal)
}

/// Prints the bytes to stdout as they are. A reader that has left is not an error.
pub fn data(bytes: impl AsRef<[u8]>) -> Result<(), Failure> {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(bytes.as_ref()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            Err(Failure::new(format!("cannot write the output: {error}")))
        }
        _ => Ok(()),
    }
}

/// Whether stdout is a pipe that nobody reads any more.
pub fn stdout_is_closed() -> bool {
    let stdout = io::stdout();
    let mut watched = [PollFd::new(&stdout, PollFlags::empty())];
    poll(&mut watched, Some(&Timespec::default())).is_ok_and(|ready| ready > 0)
}

/// Prints a line of progress to stderr, unless `--quiet`.
pub fn note(line: impl Display) {
    if verbosity() > Verbosity::Quiet {
        alert(line);
    }
}

/// As [`note`], but only with `--verbose`.
pub fn detail(line: impl Display) {
    if verbosity() == Verbosity::Verbose {
        alert(line);
    }
}

/// For progress on a terminal. While it is hidden, progress goes to [`note`] as plain lines.
pub fn live_lines() -> MultiProgress {
    match verbosity() {
        Verbosity::Normal => MultiProgress::new(),
        _ => MultiProgress::with_draw_target(ProgressDrawTarget::hidden()),
    }
}

/// Prints a line to stderr that the operator must see, also with `--quiet`.
pub fn alert(line: impl Display) {
    // There is nowhere left to report a broken stderr.
    let _ = writeln!(io::stderr(), "{line}");
}

pub fn warn(text: impl Display) {
    let text = format!("{} {text}", style("warning:").for_stderr().yellow().bold());
    if TAGS_WARNINGS.load(Ordering::Relaxed) {
        alert(format_args!("{WARNING_TAG}{}", text.replace('\n', &format!("\n{WARNING_TAG}"))));
    } else {
        alert(text);
    }
}

/// From now on, each line of a warning begins with [`WARNING_TAG`]. For when another evenkeel reads this one's stderr.
pub fn tag_warnings() {
    TAGS_WARNINGS.store(true, Ordering::Relaxed);
}
