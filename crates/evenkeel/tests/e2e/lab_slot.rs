//! Shares the machine's cores among the tests, however many threads or processes the test runner uses.

use std::{
    cell::RefCell,
    fs::File,
    io::{self, Write},
    path::Path,
    rc::{Rc, Weak},
    thread,
    time::{Duration, Instant},
};

/// The right to run a lab. There is one for each core: a lab spends about half of its time waiting.
pub struct LabSlot {
    _lock: File,
    began: Instant,
}

impl LabSlot {
    /// A test with several labs at once has one slot for them all.
    pub fn take() -> Rc<Self> {
        thread_local!(static HELD: RefCell<Weak<LabSlot>> = const { RefCell::new(Weak::new()) });
        HELD.with_borrow(Weak::upgrade).unwrap_or_else(|| {
            let slot = Rc::new(Self::await_a_free_one());
            HELD.set(Rc::downgrade(&slot));
            slot
        })
    }

    fn await_a_free_one() -> Self {
        let slots = thread::available_parallelism().map_or(1, usize::from);
        let open =
            |slot| File::create(Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("lab-turn-{slot}"))).unwrap();
        loop {
            match (0..slots).map(open).find(|file| file.try_lock().is_ok()) {
                Some(free) => return Self { _lock: free, began: Instant::now() },
                None => thread::sleep(Duration::from_millis(100)),
            }
        }
    }
}

impl Drop for LabSlot {
    fn drop(&mut self) {
        let test = thread::current();
        // Written past the test runner, which hides what a passing test prints.
        let _ = writeln!(io::stderr(), "{} ran for {:.0?}", test.name().unwrap_or(""), self.began.elapsed());
    }
}
