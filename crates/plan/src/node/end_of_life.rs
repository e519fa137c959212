//! When upstream stops fixing a minor version. The dates follow from each project's schedule where it has one, so they
//! also hold for versions that are newer than this evenkeel.

use std::time::UNIX_EPOCH;

use evenkeel_api::assets::{AssetSet, Binary};
use evenkeel_config::{Version, VersionSpec};

/// Counted from January of the year 0.
#[derive(Clone, Copy)]
struct Month(i64);

impl Month {
    const fn new(year: i64, month: i64) -> Self {
        Self(year * 12 + month - 1)
    }

    fn plus(self, months: i64) -> Self {
        Self(self.0 + months)
    }

    fn text(self) -> String {
        format!("{:04}-{:02}", self.0 / 12, self.0 % 12 + 1)
    }

    fn is_over(self, now: i64) -> bool {
        let end = humantime::parse_rfc3339(&format!("{}-01T00:00:00Z", self.plus(1).text()));
        let end = end.ok().and_then(|end| end.duration_since(UNIX_EPOCH).ok());
        end.is_some_and(|end| u64::try_from(now).is_ok_and(|now| now >= end.as_secs()))
    }
}

/// A minor version comes out every 4 months, and is supported for 14.
fn of_kubernetes(version: Version) -> Option<Month> {
    let steps = i64::from(version.minor) - 34;
    (version.major == 1 && version.minor >= 23).then(|| Month::new(2026, 10).plus(4 * steps))
}

/// etcd has no schedule: a minor version ends some time after the second later one has come out.
fn of_etcd(version: Version) -> Option<Month> {
    match (version.major, version.minor) {
        (3, 4) => Some(Month::new(2026, 6)),
        (3, 5) => Some(Month::new(2027, 7)),
        _ => None,
    }
}

fn of_containerd(version: Version) -> Option<Month> {
    match (version.major, version.minor) {
        (1, 6) => Some(Month::new(2025, 8)),
        (1, 7) => Some(Month::new(2026, 9)),
        (2, 0) => Some(Month::new(2027, 3)),
        (2, 1) => Some(Month::new(2026, 7)),
        (2, 2) => Some(Month::new(2026, 11)),
        // Since 2.3 a minor version comes out every 4 months, and is supported for 8. One in each year gets 24.
        (2, minor) => {
            let steps = i64::from(minor) - 3;
            Some(Month::new(2026, 4).plus(4 * steps + if steps % 3 == 0 { 24 } else { 8 }))
        }
        _ => None,
    }
}

/// The warnings that `status` shows of the versions that a node runs.
pub fn warnings(assets: &AssetSet, now: i64) -> Vec<String> {
    let warning = |name: &str, binary: Binary, end_of: fn(Version) -> Option<Month>| {
        let version = assets.version_of(binary)?;
        let month = end_of(version).filter(|month| month.is_over(now))?.text();
        let minor = VersionSpec::minor_of(version);
        Some(format!("{name} {minor} reached its end of life in {month}; see `evenkeel upgrade --help`"))
    };
    let all = [
        warning("Kubernetes", Binary::Kubelet, of_kubernetes),
        warning("etcd", Binary::Etcd, of_etcd),
        warning("containerd", Binary::Containerd, of_containerd),
    ];
    all.into_iter().flatten().collect()
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use evenkeel_api::assets::{Arch, Asset};
    use evenkeel_config::Sha256;

    use super::*;

    /// What is warned of at the start of that day.
    fn ended(day: &str, [kubernetes, etcd, containerd]: [&str; 3]) -> Vec<String> {
        let asset = |version: &str| Asset { sha256: Sha256([0; 32]), size: 1, version: version.parse().unwrap() };
        let assets = AssetSet {
            arch: Arch::HOST,
            kubernetes: kubernetes.parse().unwrap(),
            binaries: [
                (Binary::Kubelet, asset(kubernetes)),
                (Binary::Etcd, asset(etcd)),
                (Binary::Containerd, asset(containerd)),
            ]
            .into(),
            cni_plugins: BTreeMap::new(),
            extras: Vec::new(),
            releases: BTreeMap::new(),
        };
        let now = humantime::parse_rfc3339(&format!("{day}T00:00:00Z")).unwrap().duration_since(UNIX_EPOCH).unwrap();
        let all = warnings(&assets, now.as_secs() as i64);
        all.iter().map(|warning| warning.split(" reached").next().unwrap().into()).collect()
    }

    #[test]
    fn the_schedules_give_the_dates_that_upstream_has_announced() {
        let month =
            |end_of: fn(Version) -> Option<Month>, major, minor| end_of(Version::new(major, minor, 0)).unwrap().text();
        let ends = [26, 35, 36, 37].map(|minor| month(of_kubernetes, 1, minor));
        assert_eq!(ends, ["2024-02", "2027-02", "2027-06", "2027-10"]);
        assert_eq!([3, 4].map(|minor| month(of_containerd, 2, minor)), ["2028-04", "2027-04"]);
    }

    #[test]
    fn a_version_is_warned_of_once_its_last_month_is_over() {
        let versions = ["1.34.3", "3.5.30", "2.1.9"];
        assert_eq!(ended("2026-07-31", versions), [""; 0]);
        assert_eq!(ended("2026-10-31", versions), ["containerd 2.1"]);
        assert_eq!(ended("2026-11-01", versions), ["Kubernetes 1.34", "containerd 2.1"]);
        assert_eq!(ended("2027-08-01", versions), ["Kubernetes 1.34", "etcd 3.5", "containerd 2.1"]);
    }

    #[test]
    fn versions_from_the_future_end_too_where_there_is_a_schedule() {
        let versions = ["1.40.2", "3.8.0", "2.7.1"];
        assert_eq!(ended("2028-04-30", versions), [""; 0]);
        assert_eq!(ended("2028-11-01", versions), ["Kubernetes 1.40", "containerd 2.7"]);
        assert_eq!(ended("2028-11-01", ["1.4294967295.0", "0.0.0", "2.6.0"]), [""; 0]);
    }
}
