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
pub struct Turn {
    _lock: File,
    began: Instant,
}

impl Turn {
    /// A test with several labs at once has one turn for them all.
    pub fn take() -> Rc<Self> {
        thread_local!(static HELD: RefCell<Weak<Turn>> = const { RefCell::new(Weak::new()) });
        HELD.with_borrow(Weak::upgrade).unwrap_or_else(|| {
            let turn = Rc::new(Self::await_a_free_one());
            HELD.set(Rc::downgrade(&turn));
            turn
        })
    }

    fn await_a_free_one() -> Self {
        let turns = thread::available_parallelism().map_or(1, usize::from);
        let open =
            |turn| File::create(Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("lab-turn-{turn}"))).unwrap();
        loop {
            match (0..turns).map(open).find(|file| file.try_lock().is_ok()) {
                Some(free) => return Self { _lock: free, began: Instant::now() },
                None => thread::sleep(Duration::from_millis(100)),
            }
        }
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        let test = thread::current();
        // Written past the test runner, which hides what a passing test prints.
        let _ = writeln!(io::stderr(), "{} ran for {:.0?}", test.name().unwrap_or(""), self.began.elapsed());
    }
}
