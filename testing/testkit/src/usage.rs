//! The CPU and memory that a host's processes use, read from its `/proc`.

use std::{collections::BTreeMap, fs, iter::Sum, time::Duration};

use anyhow::Result;
use evenkeel_lab::Host;

/// Of the kernel's USER_HZ, which is the same wherever Kubernetes runs.
const TICK: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Usage {
    /// Since its start, with that of the children that have ended, such as the agent's `nft`.
    pub cpu: Duration,
    pub pss_mib: f64,
}

#[derive(Debug, PartialEq)]
pub struct Process {
    pub name: String,
    pub usage: Usage,
}

impl Sum for Usage {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self::default(), |sum, part| Self { cpu: sum.cpu + part.cpu, pss_mib: sum.pss_mib + part.pss_mib })
    }
}

pub fn by_name(processes: impl IntoIterator<Item = Process>) -> BTreeMap<String, Usage> {
    let mut sums = BTreeMap::<_, Usage>::new();
    for Process { name, usage } in processes {
        let sum = sums.entry(name).or_default();
        *sum = [*sum, usage].into_iter().sum();
    }
    sums
}

/// By their IDs in the host. One that ends meanwhile is left out.
pub fn processes(host: &Host) -> Result<BTreeMap<u32, Process>> {
    let read = |entry: fs::DirEntry| {
        let pid = entry.file_name().to_str()?.parse().ok()?;
        let file = |name| fs::read_to_string(entry.path().join(name)).ok();
        Some((pid, parse(&file("stat")?, &file("smaps_rollup")?)?))
    };
    Ok(fs::read_dir(host.path("/proc"))?.flatten().filter_map(read).collect())
}

fn parse(stat: &str, rollup: &str) -> Option<Process> {
    let (name, fields) = stat.split_once('(')?.1.rsplit_once(')')?;
    let ticks = fields.split_whitespace().skip(11).take(4).map(|field| field.parse::<u32>().ok());
    let pss = rollup.lines().find_map(|line| line.strip_prefix("Pss:")?.trim().strip_suffix(" kB"))?;
    let usage = Usage { cpu: TICK * ticks.sum::<Option<u32>>()?, pss_mib: pss.parse::<f64>().ok()? / 1024.0 };
    Some(Process { name: name.into(), usage })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_process_is_charged_for_its_children_whatever_its_name() {
        let stat = "7 (a) (b) S 1 7 7 0 -1 4194560 900 800 70 60 1 20 300 4000 20 0 3 0 5555";
        let usage = Usage { cpu: Duration::from_millis(43_210), pss_mib: 0.5 };
        let parsed = parse(stat, "Rss: 9 kB\nPss_Anon: 1 kB\nPss:    512 kB\n");
        assert_eq!(parsed, Some(Process { name: "a) (b".into(), usage }));
    }
}
