//! Keeps testing that the node's disks take writes.

use std::{collections::BTreeSet, os::unix::fs::MetadataExt, path::PathBuf, time::Duration};

use evenkeel_api::layout::Layout;
use evenkeel_host::{
    disks::{is_noexec, test},
    volumes,
};
use evenkeel_plan::node::disks::{self, Depth, DiskFault, HANGS_AFTER};
use tokio::{
    sync::watch,
    task::{JoinHandle, spawn_blocking},
    time::{Instant, timeout},
};

use crate::runtime::reconciler::{Fault, KnownFault, Reconciler, Report};

/// Often enough to report within 30 s.
const TEST_FILE_SYSTEMS_EVERY: Duration = Duration::from_secs(20);
/// A real write finds a broken device that nothing else writes to. It also wears flash, so it is rare.
const WRITE_EVERY: Duration = Duration::from_secs(600);
/// How long each later run waits for a test that is known to hang.
const HUNG_TEST_ENDS_WITHIN: Duration = Duration::from_secs(1);

/// While a disk hangs, the sentence that says so.
pub type HungDisk = watch::Receiver<Option<String>>;

type Finding = Option<(PathBuf, DiskFault)>;

pub struct Disks {
    /// A thread that hangs in the kernel cannot be cancelled, so no other test starts until this one has ended.
    running: Option<JoinHandle<Finding>>,
    started_at: Instant,
    /// The directory that is being tested.
    directory: watch::Sender<PathBuf>,
    hung: watch::Sender<Option<String>>,
    file_systems_tested_at: Instant,
    written_at: Instant,
    /// It gets a real write each time, since a fault that one has found would pass the lighter tests.
    faulty: Option<PathBuf>,
}

impl Disks {
    pub fn new(hung: watch::Sender<Option<String>>) -> Self {
        let now = Instant::now();
        Self {
            running: None,
            started_at: now,
            directory: watch::Sender::default(),
            hung,
            file_systems_tested_at: now,
            written_at: now,
            faulty: None,
        }
    }

    fn next_depth(&mut self) -> Depth {
        let now = Instant::now();
        // A run that comes early is the first, or one that a command such as `check` has asked for.
        let is_early = self.started_at.elapsed() < Self::EVERY;
        self.started_at = now;
        if self.written_at.elapsed() >= WRITE_EVERY {
            self.written_at = now;
            Depth::Device
        } else if is_early || self.file_systems_tested_at.elapsed() >= TEST_FILE_SYSTEMS_EVERY {
            self.file_systems_tested_at = now;
            Depth::FileSystem
        } else {
            Depth::Mount
        }
    }

    fn start(&mut self, layout: Layout, of_etcd: Vec<PathBuf>) -> JoinHandle<Finding> {
        let due = self.next_depth();
        let faulty = self.faulty.clone();
        let tested = self.directory.clone();
        spawn_blocking(move || {
            // The list of the volumes' directories is read from there.
            tested.send_replace(layout.state.clone());
            let mut devices = BTreeSet::new();
            for directory in disks::directories(&layout, of_etcd.into_iter().chain(volumes::directories(&layout))) {
                tested.send_replace(directory.clone());
                let depth = if faulty.as_ref() == Some(&directory) {
                    Depth::Device
                } else if due != Depth::Mount && directory.metadata().ok().is_none_or(|it| devices.insert(it.dev())) {
                    due
                } else {
                    Depth::Mount
                };
                if let Some(fault) = test(&directory, depth) {
                    return Some((directory, fault));
                }
            }
            for directory in disks::directories_of_binaries(&layout) {
                tested.send_replace(directory.clone());
                if is_noexec(&directory) {
                    return Some((directory, DiskFault::NoExec));
                }
            }
            None
        })
    }
}

impl Reconciler for Disks {
    /// With the data directories of the node's etcd members.
    type Input = (Layout, Vec<PathBuf>);
    type Output = ();
    const DOING: &'static str = "testing the disks";
    const EVERY: Duration = Duration::from_secs(5);
    const RETRIES_WITHIN: Duration = Self::EVERY;

    async fn run(&mut self, (layout, of_etcd): &Self::Input, _: &Report<'_, ()>) -> Result<(), Fault> {
        let running = self.running.take().unwrap_or_else(|| self.start(layout.clone(), of_etcd.clone()));
        let limit = HANGS_AFTER.saturating_sub(self.started_at.elapsed()).max(HUNG_TEST_ENDS_WITHIN);
        let Ok(ended) = timeout(limit, self.running.insert(running)).await else {
            let fault = DiskFault::Hangs.describe(&self.directory.borrow());
            self.hung.send_replace(Some(fault.clone()));
            return Err(KnownFault { kind: DiskFault::Hangs.kind(), message: fault }.into());
        };
        self.running = None;
        self.hung.send_if_modified(|hung| hung.take().is_some());
        self.faulty = None;
        let Some((directory, fault)) = ended? else { return Ok(()) };
        Err(KnownFault { kind: fault.kind(), message: fault.describe(self.faulty.insert(directory)) }.into())
    }
}
