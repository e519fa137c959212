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
        if let Ok(style) = ProgressStyle::with_template("{spinner} {prefix}  {wide_msg}") {
            bar.set_style(style);
        }
        Row { host: host.into(), bar, dashboard: self.0.clone() }
    }

    /// Prints a permanent line above the hosts' rows.
    pub fn note(&self, line: impl std::fmt::Display) {
        self.0.suspend(|| output::note(line));
    }

    /// Clears the hosts' lines while `work` has the terminal.
    pub fn suspend<T>(&self, work: impl FnOnce() -> T) -> T {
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
    /// Progress replaces the row's text, and a warning stays on the screen. Control characters are removed, so that a
    /// host cannot control the operator's terminal.
    pub fn show(&self, line: &str) {
        let warning = line.strip_prefix(output::WARNING_TAG);
        let text = warning.unwrap_or(line).trim_end().replace(char::is_control, " ");
        if text.is_empty() {
            return;
        }
        if warning.is_some() {
            self.dashboard.suspend(|| output::alert(format_args!("{}: {text}", self.host)));
        } else if self.dashboard.is_hidden() {
            self.dashboard.suspend(|| output::note(format_args!("{}: {text}", self.host)));
        } else {
            self.bar.set_message(text);
        }
    }

    pub fn set_busy(&self, is_busy: bool) {
        if is_busy && !self.dashboard.is_hidden() {
            self.bar.enable_steady_tick(Duration::from_millis(100));
        } else {
            self.bar.disable_steady_tick();
        }
    }
}
