//! A member's snapshot, as a stream that blocks.

use std::{
    io::{self, BufRead, Cursor, Read},
    time::Duration,
};

use evenkeel_backup::Database;
use tokio::{runtime::Runtime, time::timeout};
use tonic::Streaming;

use super::{
    Etcd,
    api::{Ignored, SnapshotResponse, maintenance_client::MaintenanceClient},
};
use crate::clients::root_cause;

const STALL: Duration = Duration::from_secs(60);
/// etcd sends a SHA-256 after the database, and does not count it.
const DIGEST_SIZE: u64 = 32;

pub struct Snapshot<'a> {
    runtime: &'a Runtime,
    pieces: Streaming<SnapshotResponse>,
    piece: Cursor<Vec<u8>>,
}

impl<'a> Snapshot<'a> {
    pub fn of(etcd: &Etcd, runtime: &'a Runtime) -> io::Result<Database<Self>> {
        let answer =
            runtime.block_on(MaintenanceClient::new(etcd.channel.clone()).snapshot(Ignored {})).map_err(failed)?;
        let mut snapshot = Self { runtime, pieces: answer.into_inner(), piece: Cursor::default() };
        let first = snapshot.next_piece()?.ok_or_else(|| io::Error::other("etcd sent an empty snapshot"))?;
        let size = first.remaining_bytes.saturating_add(first.blob.len() as u64 + DIGEST_SIZE);
        Ok(Database { size, bytes: Self { piece: Cursor::new(first.blob), ..snapshot } })
    }

    fn next_piece(&mut self) -> io::Result<Option<SnapshotResponse>> {
        let piece = self.runtime.block_on(async { timeout(STALL, self.pieces.message()).await });
        piece.map_err(|_| io::Error::other("etcd's snapshot stalled"))?.map_err(failed)
    }
}

impl Read for Snapshot<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.piece.fill_buf()?.is_empty() {
            let Some(next) = self.next_piece()? else { break };
            self.piece = Cursor::new(next.blob);
        }
        self.piece.read(buffer)
    }
}

fn failed(status: tonic::Status) -> io::Error {
    io::Error::other(format!("etcd's snapshot broke off: {}", root_cause(&status)))
}
