//! `evenkeel status` and `evenkeel check`.

mod live;

use std::{fmt::Write, process::ExitCode, sync::mpsc, thread, time::Duration};

use evenkeel_agent::server::control::{Connection, Reply, Request};
use evenkeel_api::{
    diagnosis::Diagnosis,
    etcd::Rebuild,
    node_api::{Code, OVERVIEW, Overview},
    status::{MemberStatus, Status},
};
use evenkeel_plan::recovery::backups::timestamp;
use serde_json::{Value, json};

use super::node::node_table;
use crate::{
    cluster::Cluster,
    failure::{Failure, Outcome},
    listing::{Format, Listing},
    output, session, volumes,
};

/// With the cluster down, this node's own status is what the operator needs, and soon.
const CLUSTER_ANSWERS_WITHIN: Duration = Duration::from_secs(6);
const ASK_CLUSTER_EVERY: Duration = Duration::from_secs(2);
const REFRESH_EVERY: Duration = Duration::from_millis(250);

#[derive(clap::Args)]
pub struct Args {
    /// For people, or for programs
    #[arg(short, long, value_name = "FORMAT", default_value = "text")]
    output: Format,
    /// Keep a live view on the screen. As JSON, print a line at each change
    #[arg(short, long)]
    watch: bool,
    /// Report on this node alone, and ask no other
    #[arg(long)]
    local: bool,
}

#[derive(Clone, PartialEq)]
enum ClusterStatus {
    NotAsked,
    Overview(Overview),
    Unknown(String),
}

#[derive(Clone, PartialEq)]
struct Report {
    node: Status,
    cluster: ClusterStatus,
}

impl Args {
    pub fn run(self) -> Outcome {
        if self.watch && self.output == Format::Text {
            return live::run(self.local);
        }
        let (mut report, connection) = self.first_report().inspect_err(|failure| {
            if self.output == Format::Json {
                let report =
                    json!({"healthy": false, "nodeHealthy": false, "cluster": null, "error": failure.message()});
                let _ = output::data(format!("{report}\n"));
            }
        })?;
        self.print(&report)?;
        if self.watch {
            report = self.print_changes(report, connection)?;
        }
        Ok(if report.is_healthy() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }

    /// Prints until stdout is closed. Returns the last report.
    fn print_changes(&self, mut report: Report, mut connection: Connection) -> Result<Report, Failure> {
        let overviews = if self.local { None } else { Some(keep_asking(ask_cluster)) };
        while !output::stdout_is_closed() {
            let node = match connection.next(REFRESH_EVERY) {
                Ok(Some(Reply::Status(status))) => *status,
                Ok(_) => report.node.clone(),
                Err(_) => return Err(Failure::new("the agent has ended").hint("run the command again once it is back")),
            };
            let newest = overviews.as_ref().and_then(|overviews| overviews.try_iter().last());
            let next = Report { node, cluster: newest.unwrap_or_else(|| report.cluster.clone()) };
            if next != report {
                self.print(&next)?;
                report = next;
            }
        }
        Ok(report)
    }

    fn first_report(&self) -> Result<(Report, Connection), Failure> {
        let mut connection = session::watch()?;
        let node = session::next_status(&mut connection)?;
        Ok((Report { node, cluster: if self.local { ClusterStatus::NotAsked } else { ask_cluster() } }, connection))
    }

    fn print(&self, report: &Report) -> Result<(), Failure> {
        output::data(match (self.output, self.watch) {
            (Format::Json, true) => format!("{}\n", report.json()?),
            (Format::Json, false) => format!("{:#}\n", report.json()?),
            (Format::Text, _) => report.text(),
        })
    }
}

/// On a thread of its own, so that a silent cluster does not hold up this node's status.
fn keep_asking<T: Send + 'static>(ask: impl Fn() -> T + Send + 'static) -> mpsc::Receiver<T> {
    let (sender, answers) = mpsc::channel();
    thread::spawn(move || {
        while sender.send(ask()).is_ok() {
            thread::sleep(ASK_CLUSTER_EVERY);
        }
    });
    answers
}

fn ask_cluster() -> ClusterStatus {
    // In parallel, because a node that is down makes each of them wait.
    let of_volumes = thread::spawn(volume_warnings);
    let overview: Result<Overview, Failure> = Cluster::as_member().and_then(|mut cluster| {
        Ok(cluster.ask_once(CLUSTER_ANSWERS_WITHIN, async |client| client.get(OVERVIEW).await)?)
    });
    match overview {
        Ok(mut overview) => {
            overview.warnings.extend(of_volumes.join().unwrap_or_default());
            ClusterStatus::Overview(overview)
        }
        Err(why) => ClusterStatus::Unknown(format!("the cluster's state is unknown: {}", why.message())),
    }
}

fn volume_warnings() -> Vec<String> {
    let Ok(mut cluster) = Cluster::as_member() else { return Vec::new() };
    match volumes::inventory(&mut cluster) {
        Ok(inventory) => inventory.mismatches.into_iter().map(|mismatch| mismatch.warning).collect(),
        // That controller is still to be upgraded.
        Err(error) if error.code() == Some(Code::NotFound) => Vec::new(),
        Err(error) => vec![format!("the local volumes cannot be checked: {error}")],
    }
}

impl Report {
    fn is_healthy(&self) -> bool {
        self.node.healthy
            && (self.cluster == ClusterStatus::NotAsked || self.overview().is_some_and(|cluster| cluster.healthy))
    }

    fn overview(&self) -> Option<&Overview> {
        if let ClusterStatus::Overview(overview) = &self.cluster { Some(overview) } else { None }
    }

    /// The node's and the cluster's.
    fn warnings(&self) -> Vec<&String> {
        let of_cluster = match &self.cluster {
            ClusterStatus::NotAsked => &[],
            ClusterStatus::Overview(overview) => &overview.warnings[..],
            ClusterStatus::Unknown(why) => std::slice::from_ref(why),
        };
        let own = &self.node.warnings;
        own.iter().chain(of_cluster.iter().filter(|warning| !own.contains(warning))).collect()
    }

    fn json(&self) -> anyhow::Result<Value> {
        let mut json = serde_json::to_value(&self.node)?;
        json["healthy"] = self.is_healthy().into();
        json["nodeHealthy"] = self.node.healthy.into();
        json["cluster"] = serde_json::to_value(self.overview())?;
        json["warnings"] = json!(self.warnings());
        Ok(json)
    }

    fn text(&self) -> String {
        let mut text = table(&self.node);
        if let Some(Overview { healthy, nodes, .. }) = self.overview() {
            let verdict = if *healthy { "healthy" } else { "not healthy" };
            let _ = write!(text, "\nThe cluster is {verdict}.\n\n{}", node_table(nodes));
        }
        let addons = self.overview().map_or(&self.node.addons, |overview| &overview.addons);
        if !addons.is_empty() {
            let _ = writeln!(text, "\n{:25}STATE", "ADD-ON");
        }
        for (name, addon) in addons {
            let line = format!("{name:24} {:11}{}", addon.state, addon.reason.as_deref().unwrap_or_default());
            let _ = writeln!(text, "{}", line.trim_end());
        }
        for warning in self.warnings() {
            let _ = writeln!(text, "\nwarning: {warning}");
        }
        text
    }
}

fn table(status: &Status) -> String {
    let verdict = match status {
        Status { healthy: true, .. } => "is healthy",
        Status { awaits_cni: true, .. } => "awaits a CNI",
        _ => "is not healthy",
    };
    let version = status.kubernetes.as_ref().map(|version| format!("Kubernetes {version}, ")).unwrap_or_default();
    let mut text = format!(
        "{} ({}) {verdict}: {version}generation {}\n\n",
        status.node.name,
        status.node.addresses_text(),
        status.generation
    );
    let mut line = |line: String| _ = writeln!(text, "{}", line.trim_end());
    line(format!("{:25}STATE", "STAGE"));
    for stage in &status.stages {
        line(format!("{:25}{:11}{}", stage.name, stage.state, stage.reason.as_deref().unwrap_or_default()));
    }
    line(format!("\n{:25}{:11}{:9}RESTARTS", "COMPONENT", "STATE", "PID"));
    for component in &status.components {
        let pid = component.pid.map_or("-".into(), |pid| pid.to_string());
        let reason = component.reason.as_deref();
        line(format!(
            "{:25}{:11}{pid:9}{:<10}{}",
            component.name,
            component.state,
            component.restarts,
            reason.unwrap_or_default()
        ));
    }
    if !status.etcd.is_empty() {
        line(format!("\n{:25}CONDITION", "ETCD MEMBER"));
    }
    status.etcd.iter().flat_map(member_lines).for_each(&mut line);
    if let Some(rejected) = &status.rejected {
        line(format!("\nGeneration {} was rolled back: {}", rejected.number, rejected.diagnosis.message));
    }
    text
}

fn member_lines(member: &MemberStatus) -> Vec<String> {
    let mut notes = Vec::new();
    for Rebuild { at, cause, .. } in &member.rebuilds {
        notes.push(format!("rebuilt at {}: {cause}", timestamp(*at)));
    }
    notes.extend(member.set_aside.iter().map(|copy| format!("earlier data is in {}", copy.display())));
    if let Some(Diagnosis { message, details, hint }) = &member.advice {
        notes.extend(
            [message].into_iter().chain(details).cloned().chain(hint.iter().map(|hint| format!("fix: {hint}"))),
        );
    }
    let notes = notes.into_iter().map(|note| format!("  {note}"));
    [format!("{:25}{}", member.name, member.condition)].into_iter().chain(notes).collect()
}

#[derive(clap::Args)]
pub struct Check {
    /// How long the check may take
    #[arg(long, default_value = "2m", value_parser = humantime::parse_duration)]
    timeout: Duration,
    #[command(flatten)]
    listing: Listing,
}

impl Check {
    pub fn run(self) -> Outcome {
        self.listing.judge(self.prove())
    }

    fn prove(&self) -> Result<String, Failure> {
        session::watch()?;
        let status = session::ask(&Request::Check, self.timeout, false)?;
        if status.awaits_cni {
            return Err(Failure::new("every component is healthy, but the node awaits a CNI")
                .hint("install one, or set network.provider to vxlan"));
        }
        Ok("Every component is healthy, the node is Ready, and a pod has resolved a Service through cluster DNS."
            .into())
    }
}
