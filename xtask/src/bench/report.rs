//! The benchmark's figures, against their goals.

use std::time::Duration;

const RATIO_GOAL: f64 = 0.6;
const BAD_FLAG_GOAL: Duration = Duration::from_secs(2);
const PSS_GOAL_KIB: u64 = 25 * 1024;

#[derive(Default)]
pub struct Figures {
    pub evenkeel: Vec<Duration>,
    pub kubeadm: Vec<Duration>,
    pub bad_flags: Vec<(&'static str, Duration)>,
    pub idle_pss_kib: u64,
}

struct Goal {
    name: String,
    measured: String,
    limit: String,
    is_met: bool,
}

impl Figures {
    pub fn meet_all_goals(&self) -> bool {
        self.goals().iter().all(|goal| goal.is_met)
    }

    pub fn table(&self) -> String {
        let times = |name: &str, times: &[Duration]| {
            let all: Vec<_> = times.iter().map(|time| format!("{:.1}", time.as_secs_f64())).collect();
            format!("{name:52}{:>10}   median of {}\n", format!("{:.1} s", median(times)), all.join(", "))
        };
        let goal = |Goal { name, measured, limit, is_met }: &Goal| {
            format!("{name:52}{measured:>10}   goal: {limit}, {}\n", if *is_met { "met" } else { "MISSED" })
        };
        times("evenkeel up", &self.evenkeel)
            + &times("kubeadm init, until cluster DNS answers", &self.kubeadm)
            + &self.goals().iter().map(goal).collect::<String>()
    }

    fn goals(&self) -> [Goal; 3] {
        let ratio = median(&self.evenkeel) / median(&self.kubeadm);
        let (component, delay) = self.bad_flags.iter().copied().max_by_key(|(_, delay)| *delay).unwrap_or_default();
        [
            Goal {
                name: "ratio of the medians".into(),
                measured: format!("{ratio:.2}"),
                limit: format!("at most {RATIO_GOAL}"),
                is_met: ratio <= RATIO_GOAL,
            },
            Goal {
                name: format!("slowest report of a bad flag ({component})"),
                measured: format!("{:.2} s", delay.as_secs_f64()),
                limit: format!("at most {} s", BAD_FLAG_GOAL.as_secs()),
                is_met: delay <= BAD_FLAG_GOAL,
            },
            Goal {
                name: "idle agent's PSS".into(),
                measured: format!("{:.1} MiB", self.idle_pss_kib as f64 / 1024.0),
                limit: format!("under {} MiB", PSS_GOAL_KIB / 1024),
                is_met: self.idle_pss_kib < PSS_GOAL_KIB,
            },
        ]
    }
}

fn median(times: &[Duration]) -> f64 {
    let mut sorted = times.to_vec();
    sorted.sort();
    let at = |index: usize| sorted.get(index).map_or(f64::NAN, Duration::as_secs_f64);
    at(sorted.len().saturating_sub(1) / 2).midpoint(at(sorted.len() / 2))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn seconds(all: &[u64]) -> Vec<Duration> {
        all.iter().copied().map(Duration::from_secs).collect()
    }

    #[test]
    fn the_median_of_an_even_count_lies_between_the_middle_two() {
        assert_eq!(median(&seconds(&[9, 1, 2])), 2.0);
        assert_eq!(median(&seconds(&[9, 1, 2, 3])), 2.5);
    }

    #[test]
    fn each_goal_can_be_missed_alone() {
        let figures = |up, delay, idle_pss_kib| Figures {
            evenkeel: seconds(&[up]),
            kubeadm: seconds(&[20]),
            bad_flags: vec![("etcd", Duration::ZERO), ("kubelet", Duration::from_secs(delay))],
            idle_pss_kib,
        };
        assert!(figures(12, 2, 25_599).meet_all_goals());
        for missed in [figures(13, 2, 25_599), figures(12, 3, 25_599), figures(12, 2, 25_600)] {
            assert!(!missed.meet_all_goals());
            assert_eq!(missed.table().matches("MISSED").count(), 1);
        }
    }
}
