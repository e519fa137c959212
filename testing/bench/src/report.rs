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
    value: f64,
    unit: String,
    remarks: Vec<String>,
    /// True also for a row that has no goal.
    pub is_met: bool,
}

impl Row {
    fn new(name: &str, value: f64, unit: &str) -> Self {
        Self { name: name.into(), value, unit: unit.into(), remarks: Vec::new(), is_met: true }
    }

    pub fn ratio(name: &str, value: f64) -> Self {
        Self::new(name, value, "")
    }

    pub fn median(name: &str, values: &[f64], unit: &str) -> Self {
        Self::new(name, median(values), unit).with_spread("median", values)
    }

    pub fn worst(name: &str, values: &[f64], unit: &str) -> Self {
        Self::new(name, highest(values), unit).with_spread("worst", values)
    }

    pub fn goal(name: &str, value: f64, unit: &str, limit: Limit) -> Self {
        Self::new(name, value, unit).held_to(limit)
    }

    fn with_spread(mut self, kind: &str, values: &[f64]) -> Self {
        let count = values.len();
        let lowest = percentile(values, 0);
        let highest = highest(values);
        self.remarks.push(format!("{kind} of {count}, from {lowest:.2} to {highest:.2}"));
        self
    }

    pub fn held_to(mut self, limit: Limit) -> Self {
        let (words, bound, is_met) = match limit {
            Limit::AtMost(bound) => ("at most", bound, self.value <= bound),
            Limit::AtLeast(bound) => ("at least", bound, self.value >= bound),
            Limit::Under(bound) => ("under", bound, self.value < bound),
        };
        self.remarks.push(format!("goal: {words} {bound}{}, {}", self.unit, if is_met { "met" } else { "MISSED" }));
        Self { is_met, ..self }
    }
}

impl fmt::Display for Row {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let measured = format!("{:.2}{}", self.value, self.unit);
        write!(formatter, "{:56}{measured:>12}", self.name)?;
        self.remarks.iter().try_for_each(|remark| write!(formatter, "   {remark}"))
    }
}

/// The least of the values that at least `percent` of them do not exceed.
pub fn percentile(values: &[f64], percent: usize) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted.get((sorted.len() * percent).div_ceil(100).saturating_sub(1)).copied().unwrap_or(f64::NAN)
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
    fn a_median_is_shown_with_its_spread() {
        assert!(
            Row::median("", &[9.0, 1.0, 2.0], " s").to_string().ends_with("2.00 s   median of 3, from 1.00 to 9.00")
        );
    }

    #[test]
    fn a_goal_is_judged_before_rounding_and_is_missed_without_a_measurement() {
        let verdicts =
            |value| [AtMost(1.0), AtLeast(1.0), Under(1.0)].map(|limit| Row::goal("", value, "", limit).is_met);
        assert_eq!(verdicts(0.999), [true, false, true]);
        assert_eq!(verdicts(1.0), [true, true, false]);
        assert_eq!(verdicts(1.001), [false, true, false]);
        assert_eq!([verdicts(median(&[])), verdicts(highest(&[]))], [[false; 3]; 2]);
        assert!(
            Row::goal("outage", 3.5, " s", AtMost(3.0)).to_string().ends_with("3.50 s   goal: at most 3 s, MISSED")
        );
    }
}
