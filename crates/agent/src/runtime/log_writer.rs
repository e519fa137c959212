//! Writes the agent's log on a thread of its own, so that a hung disk stops neither heartbeats nor the node API.

use std::{
    fs::File,
    io::{self, Write},
    path::PathBuf,
    sync::{
        atomic::{AtomicBool, Ordering::Relaxed},
        mpsc::{Sender, SyncSender, channel, sync_channel},
    },
    thread,
    time::Duration,
};

use evenkeel_host::logs;

/// A line is waited for, so that it is in the file if the agent is killed next, but no longer than this.
const WRITTEN_WITHIN: Duration = Duration::from_millis(100);
/// Further lines are dropped while the disk hangs.
const MOST_QUEUED_LINES: usize = 256;

/// Is opened by the first line that it can take, so that the agent starts on a read-only disk and logs once that is fixed.
pub struct LogFile {
    path: PathBuf,
    open: Option<File>,
}

impl LogFile {
    pub fn new(path: PathBuf) -> Self {
        Self { path, open: None }
    }
}

impl Write for LogFile {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let mut file = self.open.take().map_or_else(|| logs::open(&self.path), Ok)?;
        let written = file.write(line)?;
        self.open = Some(file);
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub struct LogWriter {
    lines: SyncSender<(Vec<u8>, Sender<()>)>,
    is_behind: AtomicBool,
}

impl LogWriter {
    pub fn start(mut file: impl Write + Send + 'static) -> io::Result<Self> {
        let (lines, queue) = sync_channel::<(Vec<u8>, Sender<()>)>(MOST_QUEUED_LINES);
        thread::Builder::new().name("log".into()).spawn(move || {
            for (line, written) in queue {
                // A full disk must not end the log for good.
                let _ = file.write_all(&line);
                let _ = written.send(());
            }
        })?;
        Ok(Self { lines, is_behind: AtomicBool::new(false) })
    }
}

impl Write for &LogWriter {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let (written, confirmation) = channel();
        if self.lines.try_send((line.to_vec(), written)).is_ok() {
            // After one slow line, the next waits just long enough to notice that the disk is back.
            let timeout = if self.is_behind.load(Relaxed) { WRITTEN_WITHIN / 100 } else { WRITTEN_WITHIN };
            self.is_behind.store(confirmation.recv_timeout(timeout).is_err(), Relaxed);
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use super::*;

    #[test]
    fn a_log_that_cannot_be_opened_at_first_takes_later_lines() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("logs/agent.log");
        let mut log = LogFile::new(path.clone());
        assert!(log.write_all(b"lost").is_err());
        std::fs::create_dir(directory.path().join("logs")).unwrap();
        log.write_all(b"kept").unwrap();
        assert_eq!(std::fs::read(path).unwrap(), b"kept");
    }

    #[test]
    fn a_file_that_takes_no_writes_blocks_nobody_and_gets_the_queued_lines_later() {
        let (mut reader, pipe) = io::pipe().unwrap();
        let writer = LogWriter::start(pipe).unwrap();
        let more_than_a_pipe_holds = vec![b'a'; 2 << 20];
        (&writer).write_all(&more_than_a_pipe_holds).unwrap();
        for _ in 0..2 * MOST_QUEUED_LINES {
            (&writer).write_all(b"b").unwrap();
        }
        drop(writer);
        let mut log = Vec::new();
        reader.read_to_end(&mut log).unwrap();
        let later_lines = log.strip_prefix(more_than_a_pipe_holds.as_slice()).unwrap().len();
        assert!((MOST_QUEUED_LINES - 1..=MOST_QUEUED_LINES).contains(&later_lines), "{later_lines}");
    }
}
