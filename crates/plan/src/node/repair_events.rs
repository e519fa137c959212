//! Which Events the node's repairs become. As with Kubernetes' own recorder, a repair that repeats raises the count of
//! one Event, and a flood of different ones is combined.

use super::repairs::Repair;
use crate::etcd::health::RepairEvent;

/// Of one kind. Any further ones share an Event.
const DIFFERENT_EVENTS: usize = 25;
/// In seconds. The API server forgets an Event after an hour.
const REMEMBERED_FOR: i64 = 3600;
/// In seconds, between two updates of an Event's count.
const UPDATE_INTERVAL: u64 = 10;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Series {
    pub event: RepairEvent,
    pub count: i32,
    pub last_at: i64,
    repair: Repair,
    is_combined: bool,
    sent_count: i32,
    sent_at: Option<i64>,
}

/// The repairs of the last hour, and all that the API server has yet to hear of.
#[derive(Debug, Default)]
pub struct RecentRepairs {
    series: Vec<Series>,
    begun: u64,
}

impl RecentRepairs {
    pub fn add(&mut self, repair: Repair, mut message: String, now: i64) {
        self.series.retain(|series| series.is_unsent() || now.saturating_sub(series.last_at) < REMEMBERED_FOR);
        let separate = || self.series.iter().filter(|series| series.repair == repair && !series.is_combined);
        let is_combined =
            separate().count() >= DIFFERENT_EVENTS && separate().all(|series| series.event.message != message);
        if is_combined {
            message = format!("(combined from similar events): {message}");
        }
        let is_same = |series: &&mut Series| {
            series.repair == repair && if is_combined { series.is_combined } else { series.event.message == message }
        };
        if let Some(series) = self.series.iter_mut().find(is_same) {
            series.count = series.count.saturating_add(1);
            series.last_at = now;
            series.event.message = message;
            return;
        }
        self.begun += 1;
        let key = format!("{repair}.{now}.{}", self.begun);
        let event = RepairEvent { key, at: now, reason: repair.reason(), is_warning: true, message };
        self.series.push(Series { event, count: 1, last_at: now, repair, is_combined, sent_count: 0, sent_at: None });
    }

    pub fn has_unsent(&self) -> bool {
        self.series.iter().any(Series::is_unsent)
    }

    /// What to send now.
    pub fn due(&self, now: i64) -> Vec<Series> {
        let has_waited = |series: &Series| series.sent_at.is_none_or(|at| now.abs_diff(at) >= UPDATE_INTERVAL);
        self.series.iter().filter(|series| series.is_unsent() && has_waited(series)).cloned().collect()
    }

    pub fn mark_sent(&mut self, sent: &Series, now: i64) {
        if let Some(series) = self.series.iter_mut().find(|series| series.event.key == sent.event.key) {
            series.sent_count = sent.count;
            series.sent_at = Some(now);
        }
    }
}

impl Series {
    fn is_unsent(&self) -> bool {
        self.sent_count < self.count
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn send(recent: &mut RecentRepairs, now: i64) -> Vec<(String, i32)> {
        let mut sent = Vec::new();
        for series in recent.due(now) {
            recent.mark_sent(&series, now);
            sent.push((series.event.key, series.count));
        }
        sent
    }

    #[test]
    fn a_repair_that_repeats_raises_one_events_count_at_intervals() {
        let mut recent = RecentRepairs::default();
        recent.add(Repair::Rules, "same".into(), 100);
        assert_eq!(send(&mut recent, 100), [("rules.100.1".into(), 1)]);
        for now in 101..105 {
            recent.add(Repair::Rules, "same".into(), now);
            assert_eq!(send(&mut recent, now), []);
        }
        assert_eq!(send(&mut recent, 110), [("rules.100.1".into(), 5)]);
        assert!(!recent.has_unsent());
        recent.add(Repair::Rules, "same".into(), 9000);
        assert_eq!(send(&mut recent, 9000), [("rules.9000.2".into(), 1)]);
    }

    #[test]
    fn a_long_outage_loses_no_repair_and_a_flood_hides_no_other_kind() {
        let mut recent = RecentRepairs::default();
        for number in 0..1000 {
            recent.add(Repair::File, format!("file {number}"), number * 60);
        }
        recent.add(Repair::Network, "bridge".into(), 60_000);
        let due = recent.due(60_000);
        assert_eq!(due.len(), DIFFERENT_EVENTS + 2);
        assert_eq!(due.iter().map(|series| series.count).sum::<i32>(), 1001);
        assert_eq!(due[DIFFERENT_EVENTS].event.message, "(combined from similar events): file 999");
        assert_eq!(due[DIFFERENT_EVENTS + 1].event.message, "bridge");
    }
}
