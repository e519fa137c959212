//! `evenkeel status` and `evenkeel check`.

use std::{fmt::Write, process::ExitCode, time::Duration};

use evenkeel_agent::control::{Reply, Request};
use evenkeel_plan::status::Status;

use crate::{
    failure::{Failure, Outcome},
    output, session,
};

#[derive(clap::Args)]
pub struct Args {
    #[arg(short, long, value_name = "FORMAT", default_value = "text")]
    output: Format,
    /// Print it again at each change
    #[arg(short, long)]
    watch: bool,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Format {
    Text,
    Json,
}

impl Args {
    pub fn run(self) -> Outcome {
        let first =
            session::watch().and_then(|mut connection| Ok((session::next_status(&mut connection)?, connection)));
        let (status, mut connection) = first.inspect_err(|failure| {
            if self.output == Format::Json {
                let _ =
                    output::data(format!("{}\n", serde_json::json!({"healthy": false, "error": failure.message()})));
            }
        })?;
        self.print(&status)?;
        while self.watch && !output::reader_has_left() {
            match connection.next(Duration::from_secs(1)) {
                Ok(Some(Reply::Status(status))) => self.print(&status)?,
                Ok(_) => {}
                Err(_) => return Err(Failure::new("the agent has ended").hint("run the command again once it is back")),
            }
        }
        Ok(if status.healthy { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }

    fn print(&self, status: &Status) -> Result<(), Failure> {
        let json = || serde_json::to_value(status).map_err(anyhow::Error::from);
        output::data(match (self.output, self.watch) {
            (Format::Json, true) => format!("{}\n", json()?),
            (Format::Json, false) => format!("{:#}\n", json()?),
            (Format::Text, true) => format!("{}\n", table(status)),
            (Format::Text, false) => table(status),
        })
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
        status.node.name, status.node.address, status.generation
    );
    let mut line = |line: String| _ = writeln!(text, "{}", line.trim_end());
    line(format!("{:25}STATE", "STAGE"));
    for stage in &status.stages {
        line(format!("{:25}{:11}{}", stage.name, stage.state, stage.reason.as_deref().unwrap_or_default()));
    }
    line(format!("\n{:25}{:11}{:9}RESTARTS", "COMPONENT", "STATE", "PID"));
    for component in &status.components {
        let (pid, reason) = (component.pid.map_or("-".into(), |pid| pid.to_string()), component.reason.as_deref());
        line(format!(
            "{:25}{:11}{pid:9}{:<10}{}",
            component.name,
            component.state,
            component.restarts,
            reason.unwrap_or_default()
        ));
    }
    if let Some(rejected) = &status.rejected {
        line(format!("\nGeneration {} was rolled back: {}", rejected.number, rejected.diagnosis.message));
    }
    status.warnings.iter().for_each(|warning| line(format!("\nwarning: {warning}")));
    text
}

#[derive(clap::Args)]
pub struct Check {
    /// How long the proof may take
    #[arg(long, default_value = "2m", value_parser = humantime::parse_duration)]
    timeout: Duration,
}

impl Check {
    pub fn run(self) -> Outcome {
        session::watch()?;
        let status = session::ask(&Request::Check, self.timeout, false)?;
        if status.awaits_cni {
            return Err(Failure::new("every component is healthy, but the node awaits a CNI")
                .hint("install one, or set network.provider to vxlan"));
        }
        output::note(
            "Every component is healthy, the node is Ready, and a pod has resolved a Service through cluster DNS.",
        );
        Ok(ExitCode::SUCCESS)
    }
}
