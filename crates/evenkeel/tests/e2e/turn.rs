//! Shares the machine's cores among the tests, however many threads or processes the test runner uses.

use std::{
    cell::RefCell,
    fs::File,
    path::Path,
    rc::{Rc, Weak},
    thread,
    time::Duration,
};

/// The right to run a lab. There is one for every two cores: with less, components lose their leases to mere load.
pub struct Turn(#[expect(dead_code, reason = "holds the lock")] File);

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
        let turns = thread::available_parallelism().map_or(1, |cores| cores.get().div_ceil(2));
        let open =
            |turn| File::create(Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("lab-turn-{turn}"))).unwrap();
        loop {
            match (0..turns).map(open).find(|file| file.try_lock().is_ok()) {
                Some(free) => return Self(free),
                None => thread::sleep(Duration::from_millis(100)),
            }
        }
    }
}
