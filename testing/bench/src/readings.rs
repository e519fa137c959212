//! Every run's value of every figure. A file can keep them, so that a long benchmark is taken in several parts.

use std::{collections::BTreeMap, fs, io::ErrorKind, path::PathBuf};

use anyhow::{Context, Result};

use crate::{
    report::{Limit, Row, median},
    side::Side,
};

#[derive(Clone, Copy)]
pub struct Figure {
    pub name: &'static str,
    pub unit: &'static str,
}

#[derive(Default)]
pub struct Readings {
    series: BTreeMap<String, Vec<f64>>,
    file: Option<PathBuf>,
}

impl Readings {
    pub fn open(file: Option<PathBuf>) -> Result<Self> {
        let Some(path) = &file else { return Ok(Self::default()) };
        let series = match fs::read(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(BTreeMap::new()),
            read => read.map_err(anyhow::Error::from).and_then(|bytes| Ok(serde_json::from_slice(&bytes)?)),
        };
        Ok(Self { series: series.with_context(|| format!("cannot use the readings in {}", path.display()))?, file })
    }

    pub fn add(&mut self, side: Side, figure: Figure, value: f64) -> Result<()> {
        let label = label(side, figure);
        eprintln!("  {label}: {value:.2}{}", figure.unit);
        self.series.entry(label).or_default().push(value);
        let Some(path) = &self.file else { return Ok(()) };
        fs::write(path, serde_json::to_vec(&self.series)?).with_context(|| format!("cannot write {}", path.display()))
    }

    pub fn median(&self, side: Side, figure: Figure) -> f64 {
        median(self.values(side, figure))
    }

    pub fn row(&self, side: Side, figure: Figure) -> Row {
        Row::median(&label(side, figure), self.values(side, figure), figure.unit)
    }

    /// The medians of evenkeel and of kubeadm, and their ratio.
    pub fn against_kubeadm(&self, figure: Figure, limit: Option<Limit>) -> [Row; 3] {
        let ratio = self.median(Side::Evenkeel, figure) / self.median(Side::Kubeadm, figure);
        let name = "  against kubeadm";
        let verdict = limit.map_or_else(|| Row::ratio(name, ratio), |limit| Row::goal(name, ratio, "", limit));
        [self.row(Side::Evenkeel, figure), self.row(Side::Kubeadm, figure), verdict]
    }

    fn values(&self, side: Side, figure: Figure) -> &[f64] {
        self.series.get(&label(side, figure)).map_or(&[], Vec::as_slice)
    }
}

fn label(side: Side, figure: Figure) -> String {
    format!("{}, {}", figure.name, side.name())
}

#[cfg(test)]
mod tests {
    use super::*;

    const TIME: Figure = Figure { name: "time", unit: " s" };

    #[test]
    fn a_later_run_is_judged_together_with_the_earlier_one() {
        let file = std::env::temp_dir().join(format!("evenkeel-readings-{}", std::process::id()));
        let mut first = Readings::open(Some(file.clone())).unwrap();
        first.add(Side::Evenkeel, TIME, 2.0).unwrap();
        first.add(Side::Kubeadm, TIME, 10.0).unwrap();
        let mut second = Readings::open(Some(file.clone())).unwrap();
        second.add(Side::Evenkeel, TIME, 8.0).unwrap();
        fs::write(&file, "{").unwrap();
        assert!(Readings::open(Some(file.clone())).is_err());
        fs::remove_file(file).unwrap();

        let is_met = |bound| second.against_kubeadm(TIME, Some(Limit::AtMost(bound)))[2].is_met;
        assert_eq!([is_met(0.5), is_met(0.49)], [true, false]);
    }
}
