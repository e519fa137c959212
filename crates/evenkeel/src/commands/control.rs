//! `evenkeel stop`, `start` and `restart`: the operator overrules the agent.

use std::{collections::BTreeSet, process::ExitCode, time::Duration};

use evenkeel_agent::server::control::Request;
use evenkeel_config::Component;
use evenkeel_plan::components::kube_proxy;

use crate::{
    failure::{Failure, Outcome},
    output, session,
};

#[derive(clap::Args)]
pub struct Args {
    /// [default: every component]
    component: Option<Component>,
    /// How long to wait. The work goes on after it
    #[arg(long, default_value = "5m", value_parser = humantime::parse_duration)]
    timeout: Duration,
}

impl Args {
    pub fn stop(self) -> Outcome {
        self.ask(Request::Stop, "stopped until `evenkeel start` or `evenkeel up`, across reboots too. Pods run on")
    }

    pub fn start(self) -> Outcome {
        self.ask(Request::Start, "running and healthy")
    }

    pub fn restart(self) -> Outcome {
        self.ask(Request::Restart, "restarted and healthy")
    }

    fn ask(self, request: fn(BTreeSet<Component>) -> Request, result: &str) -> Outcome {
        let network = session::this_node()?.1.generations.desired.config.cluster.network;
        if let Some(refusal) = self.component.and_then(|component| kube_proxy::refuse_command(component, &network)) {
            return Err(Failure::from(refusal).into_bad_input());
        }
        session::start_agent()?;
        let components = self.component.map_or(Component::ALL.into(), |component| [component].into());
        session::ask(&request(components), self.timeout, false)?;
        output::note(format_args!(
            "{} is {result}.",
            self.component.map_or("Every component".into(), |component| component.to_string())
        ));
        Ok(ExitCode::SUCCESS)
    }
}
