//! The one printer. Data goes to stdout and all else to stderr, and a closed pipe is no panic.

use std::{
    fmt::Display,
    io::{self, ErrorKind, Write},
};

use console::style;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::failure::Failure;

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
pub fn reader_has_left() -> bool {
    let stdout = io::stdout();
    let mut watched = [PollFd::new(&stdout, PollFlags::empty())];
    poll(&mut watched, Some(&Timespec::default())).is_ok_and(|ready| ready > 0)
}

/// Prints a line to stderr.
pub fn note(line: impl Display) {
    // There is nowhere left to report a broken stderr.
    let _ = writeln!(io::stderr(), "{line}");
}

pub fn warn(line: impl Display) {
    note(format_args!("{} {line}", style("warning:").for_stderr().yellow().bold()));
}
