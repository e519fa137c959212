//! When the loop runs its next pass, and when it checks the node's files.

use std::time::Duration;

use evenkeel_plan::components::supervise::{ComponentStep, Wait};
use tokio::time::Instant;

/// How soon drift on the disk is found. It is also the longest pause between two passes.
pub const CHECK_FILES_EVERY: Duration = Duration::from_secs(5);
/// How often timeouts are looked at while something is wrong.
const WHILE_UNHEALTHY: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refresh {
    /// The pass cannot go on before the files follow the stored state.
    Now,
    /// Nothing is known to have changed, so the pass need not wait for the result.
    InBackground,
    NotDue,
}

#[derive(Default)]
pub struct Schedule {
    /// When the last refresh was due. Absent while the files may be behind the stored state.
    refreshed_at: Option<Instant>,
}

impl Schedule {
    /// Has the next pass follow at once, and begin with a refresh.
    pub fn request_refresh(&mut self) {
        self.refreshed_at = None;
    }

    /// While this holds, the loop neither starts nor stops a component, and confirms nothing to a command.
    pub fn awaits_refresh(&self) -> bool {
        self.refreshed_at.is_none()
    }

    /// A refresh is also what notices that the host has got an address again.
    pub fn take_refresh(&mut self, lacks_address: bool) -> Refresh {
        let interval = if lacks_address { WHILE_UNHEALTHY } else { CHECK_FILES_EVERY };
        let refresh = match self.refreshed_at {
            None => Refresh::Now,
            Some(at) if at.elapsed() >= interval => Refresh::InBackground,
            Some(_) => return Refresh::NotDue,
        };
        self.refreshed_at = Some(Instant::now());
        refresh
    }

    /// The longest that the loop may wait for an event.
    pub fn pause<'a>(&self, is_healthy: bool, steps: impl IntoIterator<Item = &'a ComponentStep>) -> Duration {
        let Some(refreshed_at) = self.refreshed_at else { return Duration::ZERO };
        let mut pause = CHECK_FILES_EVERY.saturating_sub(refreshed_at.elapsed());
        if !is_healthy {
            pause = pause.min(WHILE_UNHEALTHY);
        }
        for step in steps {
            if let ComponentStep::Wait(Wait::Backoff(left)) = step {
                pause = pause.min(*left);
            }
        }
        pause
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::advance;

    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    fn refreshed() -> Schedule {
        let mut schedule = Schedule::default();
        assert_eq!(schedule.take_refresh(false), Refresh::Now);
        schedule
    }

    #[tokio::test(start_paused = true)]
    async fn a_healthy_node_wakes_only_to_check_its_files_and_does_not_wait_for_that() {
        let mut schedule = refreshed();
        advance(2 * SECOND).await;
        assert_eq!(schedule.take_refresh(false), Refresh::NotDue);
        assert_eq!(schedule.pause(true, []), 3 * SECOND, "an event in between does not put the check off");
        advance(3 * SECOND).await;
        assert_eq!(schedule.take_refresh(false), Refresh::InBackground);
        assert!(!schedule.awaits_refresh());
        assert_eq!(schedule.pause(true, []), 5 * SECOND);
    }

    #[tokio::test(start_paused = true)]
    async fn a_stored_change_is_followed_at_once() {
        let mut schedule = refreshed();
        schedule.request_refresh();
        assert!(schedule.awaits_refresh());
        assert_eq!(schedule.pause(true, []), Duration::ZERO);
        assert_eq!(schedule.take_refresh(false), Refresh::Now);
    }

    #[tokio::test(start_paused = true)]
    async fn a_node_in_trouble_wakes_sooner() {
        let mut schedule = refreshed();
        assert_eq!(schedule.pause(false, []), SECOND);
        assert_eq!(schedule.pause(false, &[ComponentStep::Wait(Wait::Backoff(SECOND / 4))]), SECOND / 4);
        advance(SECOND).await;
        assert_eq!(schedule.take_refresh(true), Refresh::InBackground);
    }
}
