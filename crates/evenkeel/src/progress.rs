//! Shows the stages on stderr: live lines on a terminal, and plain ones elsewhere.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use console::style;
use evenkeel_api::status::{Stage, StageState, Status};
use evenkeel_config::Component;
use evenkeel_plan::diagnostics::timings::{Milestone, Timeline};
use indicatif::{MultiProgress, ProgressBar, ProgressStyle};

use crate::output;

/// A log gets a changing reason, such as a download's count, no more often than this.
const PLAIN_LINE_EVERY: Duration = Duration::from_secs(2);

/// A finished stage that has a last small thing to do is not shown as working again.
const FLICKER: Duration = Duration::from_secs(2);

pub struct Stages {
    enabled: bool,
    began: Instant,
    terminal: MultiProgress,
    lines: BTreeMap<String, Line>,
    timeline: Timeline,
    /// The last line printed for each component, for `--verbose`.
    components: BTreeMap<Component, String>,
}

struct Line {
    bar: ProgressBar,
    shown: Option<(Stage, Instant)>,
    done_at: Option<Instant>,
}

impl Stages {
    pub fn new(enabled: bool) -> Self {
        Self {
            enabled,
            began: Instant::now(),
            terminal: output::live_lines(),
            lines: BTreeMap::new(),
            timeline: Timeline::default(),
            components: BTreeMap::new(),
        }
    }

    pub fn reach(&mut self, milestone: Milestone) {
        self.timeline.note(milestone, self.began.elapsed());
    }

    /// Ends the display.
    pub fn into_timeline(mut self) -> Timeline {
        std::mem::take(&mut self.timeline)
    }

    fn show_components(&mut self, status: &Status) {
        for component in &status.components {
            let reason = component.reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default();
            let line = format!("  {} is {}{reason}", component.name, component.state);
            if self.components.insert(component.name, line.clone()).as_ref() != Some(&line) {
                output::detail(line);
            }
        }
    }

    pub fn show(&mut self, status: &Status) {
        self.timeline.record_status(status, self.began.elapsed());
        self.show_components(status);
        if !self.enabled {
            return;
        }
        let is_plain = self.terminal.is_hidden();
        for stage in &status.stages {
            let line = self.lines.entry(stage.name.clone()).or_insert_with(|| Line {
                bar: self.terminal.add(ProgressBar::new_spinner()),
                shown: None,
                done_at: None,
            });
            let has_changed = line.shown.as_ref().is_none_or(|(old, at)| {
                old.state != stage.state
                    || (old.reason != stage.reason && (!is_plain || at.elapsed() >= PLAIN_LINE_EVERY))
            });
            if stage.state == StageState::Done {
                line.done_at = Some(Instant::now());
            }
            let is_flicker =
                stage.state == StageState::Working && line.done_at.is_some_and(|at| at.elapsed() < FLICKER);
            if !has_changed || is_flicker {
                continue;
            }
            line.shown = Some((stage.clone(), Instant::now()));
            let text = match stage.state {
                StageState::Done => format!("{:8} done ({:.1} s)", stage.name, self.began.elapsed().as_secs_f64()),
                state => format!("{:8} {}", stage.name, stage.reason.clone().unwrap_or(state.to_string())),
            };
            if !is_plain {
                draw(&line.bar, stage.state, text);
            } else if stage.state != StageState::Pending {
                output::note(text);
            }
        }
    }
}

fn draw(bar: &ProgressBar, state: StageState, text: String) {
    let mark = match state {
        StageState::Pending => " ".into(),
        StageState::Working => "{spinner}".into(),
        StageState::Done => style("✓").for_stderr().green().to_string(),
        StageState::Failed => style("✗").for_stderr().red().to_string(),
    };
    if let Ok(style) = ProgressStyle::with_template(&format!("{mark} {{wide_msg}}")) {
        bar.set_style(style);
    }
    bar.set_message(text);
    bar.enable_steady_tick(Duration::from_millis(100));
}

impl Drop for Stages {
    fn drop(&mut self) {
        for line in self.lines.values() {
            line.bar.abandon();
        }
        if !self.lines.is_empty() && !self.terminal.is_hidden() {
            output::note("");
        }
    }
}
