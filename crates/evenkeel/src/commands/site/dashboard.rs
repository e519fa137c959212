//! One line of progress for each host: live on a terminal, and plain ones elsewhere.

use std::time::Duration;

use indicatif::{MultiProgress, ProgressBar, ProgressStyle};

use crate::output;

pub struct Dashboard(MultiProgress);

impl Default for Dashboard {
    fn default() -> Self {
        Self(output::live_lines())
    }
}

#[derive(Clone)]
pub struct Row {
    host: String,
    bar: ProgressBar,
    dashboard: MultiProgress,
}

impl Dashboard {
    /// `width` is that of the longest name.
    pub fn row(&self, host: &str, width: usize) -> Row {
        let bar = self.0.add(ProgressBar::new_spinner().with_prefix(format!("{host:width$}")));
        ProgressStyle::with_template("{spinner} {prefix}  {wide_msg}")
            .into_iter()
            .for_each(|style| bar.set_style(style));
        Row { host: host.into(), bar, dashboard: self.0.clone() }
    }

    /// A line that stays, above the hosts'.
    pub fn note(&self, line: impl std::fmt::Display) {
        self.0.suspend(|| output::note(line));
    }

    /// Clears the hosts' lines while `work` has the terminal.
    pub fn aside<T>(&self, work: impl FnOnce() -> T) -> T {
        self.0.suspend(work)
    }

    pub fn warn(&self, line: impl std::fmt::Display) {
        self.0.suspend(|| output::warn(line));
    }
}

impl Drop for Dashboard {
    fn drop(&mut self) {
        let _ = self.0.clear();
    }
}

impl Row {
    /// A host's words must not steer the operator's terminal.
    pub fn show(&self, line: &str) {
        let line = line.trim_end().replace(char::is_control, " ");
        let must_stay = line.starts_with("warning:") || line.starts_with("  fix:");
        if !line.is_empty() && (must_stay || self.dashboard.is_hidden()) {
            let print = if must_stay { output::alert } else { output::note };
            self.dashboard.suspend(|| print(format!("{}: {line}", self.host)));
        } else if !line.is_empty() {
            self.bar.set_message(line);
        }
    }

    pub fn busy(&self, is_busy: bool) {
        match is_busy && !self.dashboard.is_hidden() {
            true => self.bar.enable_steady_tick(Duration::from_millis(100)),
            false => self.bar.disable_steady_tick(),
        }
    }
}
