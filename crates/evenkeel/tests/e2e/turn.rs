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

/// The right to run a lab. One host takes a core and several take two: with less, components lose their leases to mere
/// load.
pub struct Turn {
    _cores: Vec<File>,
    began: Instant,
}

impl Turn {
    /// A test with several labs at once has the first one's turn for them all.
    pub fn take(hosts: u8) -> Rc<Self> {
        thread_local!(static HELD: RefCell<Weak<Turn>> = const { RefCell::new(Weak::new()) });
        HELD.with_borrow(Weak::upgrade).unwrap_or_else(|| {
            let turn = Rc::new(Self { _cores: await_cores(usize::from(hosts).min(2)), began: Instant::now() });
            HELD.set(Rc::downgrade(&turn));
            turn
        })
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        // Written past the test runner, which hides what a passing test prints.
        let _ =
            writeln!(io::stderr(), "{} ran for {:.0?}", thread::current().name().unwrap_or(""), self.began.elapsed());
    }
}

fn await_cores(wanted: usize) -> Vec<File> {
    let cores = thread::available_parallelism().map_or(1, usize::from);
    let open = |core| File::create(Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("lab-turn-{core}"))).unwrap();
    let wanted = wanted.min(cores);
    loop {
        let free: Vec<_> = (0..cores).map(open).filter(|file| file.try_lock().is_ok()).take(wanted).collect();
        if free.len() == wanted {
            return free;
        }
        drop(free);
        // Two that want the same cores must not keep taking one each.
        thread::sleep(Duration::from_millis(fastrand::u64(50..150)));
    }
}
