//! `evenkeel lab chaos`: seeded faults on the lab's cluster.

use std::{process::ExitCode, time::Duration};

use clap::value_parser;
use evenkeel_chaos::{Chaos, Kind, Options, Report};
use evenkeel_lab::Name;

use super::{invocation, open};
use crate::{
    failure::{Failure, Outcome},
    listing::Listing,
    output,
};

#[derive(clap::Args)]
pub struct Args {
    /// The same seed gives the same faults on a cluster of the same shape
    #[arg(long, value_name = "NUMBER", default_value_t = 1)]
    seed: u64,
    /// Begin no round after this long
    #[arg(long, value_name = "TIME", default_value = "10m", value_parser = humantime::parse_duration)]
    duration: Duration,
    /// Begin no round after this many
    #[arg(long, value_name = "COUNT", value_parser = value_parser!(u32).range(1..))]
    rounds: Option<u32>,
    /// Leave out the rounds before this one
    #[arg(long, value_name = "NUMBER", default_value_t = 1, value_parser = value_parser!(u32).range(1..=100_000))]
    from_round: u32,
    /// Only these: kill, freeze, power-cut, partition, one-way, packet-loss, full-disk, corruption, flush-rules,
    /// delete-bridge, membership, rollout
    #[arg(long, value_name = "KIND,...", value_delimiter = ',')]
    kinds: Vec<Kind>,
    /// How long the cluster gets to recover from a round
    #[arg(long = "patience", value_name = "TIME", default_value = "10m", value_parser = humantime::parse_duration)]
    timeout: Duration,
    /// Print the rounds, and inject no fault
    #[arg(long, requires = "rounds", conflicts_with = "output")]
    dry_run: bool,
    #[command(flatten)]
    listing: Listing,
}

impl Args {
    pub fn run(self, name: &Name) -> Outcome {
        let Self { seed, duration, rounds, from_round, timeout, .. } = self;
        let kinds = if self.kinds.is_empty() { Kind::ALL.into() } else { self.kinds };
        let options = Options { seed, duration, rounds, first_round: from_round, kinds, timeout };
        let lab = open(name)?;
        let chaos = Chaos::plan(&lab, options).map_err(|error| {
            Failure::bad_input(format!("the lab {name} cannot take these faults: {error:#}"))
                .hint(format!("`{}` makes one that can", invocation(name, "up --controllers 3 --workers 1 --disk 6")))
        })?;
        if self.dry_run {
            chaos.rounds().try_for_each(|round| output::data(format!("{round}\n")))?;
            return Ok(ExitCode::SUCCESS);
        }
        let report = chaos.run(&|line| output::note(line))?;
        self.listing.print_one(&report, summary)?;
        let Some(failure) = report.failure else { return Ok(ExitCode::SUCCESS) };
        let again = format!("--seed {seed} --from-round {}", report.last_round.max(1));
        Err(Failure::new(format!("round {} of seed {seed} failed", report.last_round))
            .details([failure])
            .hint(format!("the lab is as the round left it; on a new one, `{again}` begins with that round")))
    }
}

fn summary(report: &Report) -> String {
    let kinds: Vec<_> = report.faults.iter().map(|(kind, count)| format!("{} {count}", kind.name())).collect();
    let mut times = report.recovery_seconds.clone();
    times.sort_by(f64::total_cmp);
    let recovery = match (times.get(times.len() / 2), times.last()) {
        (Some(median), Some(worst)) => format!("{} rounds, median {median:.0} s, worst {worst:.0} s", times.len()),
        _ => "no round".into(),
    };
    format!(
        "faults              {} ({}); {} more found nothing to hit\n\
         writes              {} acknowledged\n\
         recovered from      {recovery}\n\
         commands run again  {}\n",
        report.faults.values().sum::<u32>(),
        kinds.join(", "),
        report.missed,
        report.acknowledged_writes,
        report.repeated_commands
    )
}
