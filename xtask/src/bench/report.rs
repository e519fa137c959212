//! The benchmark's figures, against their goals.

use std::fmt;

#[derive(Clone, Copy)]
pub enum Limit {
    AtMost(f64),
    AtLeast(f64),
    Under(f64),
}

pub struct Row {
    name: String,
    measured: String,
    remark: String,
    /// True also for a row that has no goal.
    pub is_met: bool,
}

impl Row {
    pub fn median(name: &str, values: &[f64], unit: &str) -> Self {
        Self::summary(name, median(values), "median", values, unit)
    }

    pub fn worst(name: &str, values: &[f64], unit: &str) -> Self {
        Self::summary(name, highest(values), "worst", values, unit)
    }

    fn summary(name: &str, value: f64, kind: &str, values: &[f64], unit: &str) -> Self {
        let all: Vec<_> = values.iter().map(|value| format!("{value:.1}")).collect();
        let remark = format!("{kind} of {}", all.join(", "));
        Self { name: name.into(), measured: format!("{value:.1}{unit}"), remark, is_met: true }
    }

    pub fn goal(name: &str, value: f64, unit: &str, limit: Limit) -> Self {
        let (words, bound, is_met) = match limit {
            Limit::AtMost(bound) => ("at most", bound, value <= bound),
            Limit::AtLeast(bound) => ("at least", bound, value >= bound),
            Limit::Under(bound) => ("under", bound, value < bound),
        };
        let remark = format!("goal: {words} {bound}{unit}, {}", if is_met { "met" } else { "MISSED" });
        Self { name: name.into(), measured: format!("{value:.2}{unit}"), remark, is_met }
    }
}

impl fmt::Display for Row {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{:56}{:>12}   {}", self.name, self.measured, self.remark)
    }
}

pub fn median(values: &[f64]) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    let at = |index: usize| sorted.get(index).copied().unwrap_or(f64::NAN);
    at(sorted.len().saturating_sub(1) / 2).midpoint(at(sorted.len() / 2))
}

pub fn highest(values: &[f64]) -> f64 {
    values.iter().copied().fold(f64::NAN, f64::max)
}

#[cfg(test)]
mod tests {
    use super::{Limit::*, *};

    #[test]
    fn the_median_of_an_even_count_lies_between_the_middle_two() {
        assert_eq!(median(&[9.0, 1.0, 2.0]), 2.0);
        assert_eq!(median(&[9.0, 1.0, 2.0, 3.0]), 2.5);
    }

    #[test]
    fn a_goal_is_judged_before_rounding_and_is_missed_without_a_measurement() {
        let verdicts = |value| [AtMost(1.0), AtLeast(1.0), Under(1.0)].map(|it| Row::goal("", value, "", it).is_met);
        assert_eq!(verdicts(0.999), [true, false, true]);
        assert_eq!(verdicts(1.0), [true, true, false]);
        assert_eq!(verdicts(1.001), [false, true, false]);
        assert_eq!([verdicts(median(&[])), verdicts(highest(&[]))], [[false; 3]; 2]);
        assert!(
            Row::goal("outage", 3.5, " s", AtMost(3.0)).to_string().ends_with("3.50 s   goal: at most 3 s, MISSED")
        );
    }
}
