//! Shares the machine's cores among the tests, however many threads or processes the test runner uses.

use std::{
    cell::RefCell,
    fs::File,
    path::Path,
    rc::{Rc, Weak},
    thread,
    time::Duration,
};

use evenkeel_lab::Spec;

/// The right to run a lab: a locked file for each core that it counts as using.
pub struct Turn(#[expect(dead_code, reason = "holds the locks")] Vec<File>);

impl Turn {
    /// A test with several labs at once has one turn for them all.
    pub fn take(spec: &Spec) -> Rc<Self> {
        thread_local!(static HELD: RefCell<Weak<Turn>> = const { RefCell::new(Weak::new()) });
        HELD.with_borrow(Weak::upgrade).unwrap_or_else(|| {
            let turn = Rc::new(Self::await_cores(if spec.hosts > 2 { 2 } else { 1 }));
            HELD.set(Rc::downgrade(&turn));
            turn
        })
    }

    fn await_cores(wanted: usize) -> Self {
        let open = |name: String| File::create(Path::new(env!("CARGO_TARGET_TMPDIR")).join(name)).unwrap();
        // Only the head of the queue collects cores, so small labs cannot keep a large one waiting.
        let queue = open("lab-queue".into());
        queue.lock().unwrap();
        let cores = thread::available_parallelism().map_or(1, usize::from);
        let (mut busy, mut held) = (Vec::from_iter((0..cores).map(|core| open(format!("lab-core-{core}")))), vec![]);
        while held.len() < wanted.min(cores) {
            match busy.iter().position(|core| core.try_lock().is_ok()) {
                Some(free) => held.push(busy.swap_remove(free)),
                None => thread::sleep(Duration::from_millis(100)),
            }
        }
        Self(held)
    }
}
