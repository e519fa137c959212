//! Shows a fetch on stderr: a bar for each download on a terminal, and a plain line now and then elsewhere.

use std::{
    collections::BTreeMap,
    sync::Mutex,
    time::{Duration, Instant},
};

use evenkeel_assets::{Event, Observer};
use indicatif::{MultiProgress, ProgressBar, ProgressStyle};

use crate::output;

pub struct Progress {
    bars: MultiProgress,
    /// Each download's bar, and when its last plain line was printed.
    downloads: Mutex<BTreeMap<String, (ProgressBar, Instant)>>,
}

impl Progress {
    const LINE_INTERVAL: Duration = Duration::from_secs(5);

    pub fn new() -> Self {
        Self { bars: output::live_lines(), downloads: Mutex::default() }
    }

    fn bar(&self, name: &str) -> ProgressBar {
        let style =
            ProgressStyle::with_template("{msg:24} {wide_bar} {bytes:>10} of {total_bytes:10} {bytes_per_sec:>12}");
        let bar = ProgressBar::no_length().with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()));
        self.bars.add(bar.with_message(name.to_owned()))
    }
}

impl Observer for Progress {
    fn event(&self, event: Event) {
        let Event::Progress { name, done, total } = &event else { return self.bars.suspend(|| output::note(&event)) };
        let Ok(mut downloads) = self.downloads.lock() else { return };
        let (bar, printed) = downloads.entry(name.clone()).or_insert_with(|| (self.bar(name), Instant::now()));
        bar.set_length(total.unwrap_or(*done));
        bar.set_position(*done);
        let is_done = Some(*done) == *total;
        if is_done || (self.bars.is_hidden() && printed.elapsed() >= Self::LINE_INTERVAL) {
            *printed = Instant::now();
            self.bars.suspend(|| output::note(&event));
        }
        if is_done && let Some((bar, _)) = downloads.remove(name) {
            bar.finish_and_clear();
        }
    }

    fn cancelled(&self) -> bool {
        false
    }
}
