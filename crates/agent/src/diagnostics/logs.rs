//! Reads a log, or what has been added to it.

use std::{
    fs::{self, File},
    io::{Read, Seek, SeekFrom},
};

use anyhow::{Context, Result};
use evenkeel_api::inspection::{LogPage, LogRequest};
use evenkeel_host::{files, logs};

/// Absent if there is no such log.
pub fn read_log(order: &LogRequest) -> Result<Option<LogPage>> {
    let path = order.log.file();
    let read = || {
        let Some(mut file) = files::absent_as_none(File::open(&path))? else { return Ok(None) };
        let mut bytes = Vec::new();
        match order.after {
            // Just after a rotation the log is empty, and what led up to it is in its predecessor.
            None => bytes = fs::read(logs::rotated(&path, 1)).unwrap_or_default(),
            Some(end) if end <= file.metadata()?.len() => _ = file.seek(SeekFrom::Start(end))?,
            Some(_) => {}
        }
        file.read_to_end(&mut bytes)?;
        let text = String::from_utf8_lossy(last_lines(&bytes, order.last_lines.unwrap_or(usize::MAX))).into();
        std::io::Result::Ok(Some(LogPage { text, end: file.stream_position()? }))
    };
    read().with_context(|| format!("cannot read {}", path.display()))
}

fn last_lines(bytes: &[u8], count: usize) -> &[u8] {
    let kept: usize = bytes.split_inclusive(|byte| *byte == b'\n').rev().take(count).map(<[u8]>::len).sum();
    &bytes[bytes.len() - kept..]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_last_line_counts_with_or_without_its_newline() {
        assert_eq!([last_lines(b"a\nb\nc\n", 2), last_lines(b"a\nb\nc", 2)], [&b"b\nc\n"[..], b"b\nc"]);
        assert_eq!([last_lines(b"a\n", 0), last_lines(b"a\n", 9)], [&b""[..], b"a\n"]);
    }
}
