//! `evenkeel logs`.

use std::{process::ExitCode, thread, time::Duration};

use anyhow::Context;
use evenkeel_agent::diagnostics::ContentSecrets;
use evenkeel_agent::{diagnostics::read_log, node::stored, server::control::LogLevel};
use evenkeel_api::{
    inspection::{Log, LogPage, LogRequest},
    node_api::{DOCUMENT, LOG},
};
use evenkeel_config::{Config, Node};
use evenkeel_host::state;
use evenkeel_plan::diagnostics::redaction::Redactor;

use super::node::node_name;
use crate::{
    cluster::Cluster,
    failure::{Failure, Outcome},
    fleet::{Fleet, LARGE_ANSWER},
    output, session,
};

const FOLLOW_EVERY: Duration = Duration::from_millis(100);
const FOLLOW_ANOTHER_EVERY: Duration = Duration::from_millis(500);
const ANSWERS_WITHIN: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
pub struct Args {
    /// A component such as `kubelet` or a datastore's `etcd-NAME`, or `agent`
    #[arg(value_name = "COMPONENT")]
    log: Log,
    /// Keep printing lines as they come
    #[arg(short, long)]
    follow: bool,
    /// Begin with only the last N lines
    #[arg(short = 'n', long, value_name = "N")]
    lines: Option<usize>,
    /// Read it on that node. Only a controller can [default: this node]
    #[arg(long, value_name = "NAME", value_parser = node_name)]
    node: Option<String>,
    /// Print the log as it is, with any value of a chart or of `env` in it
    #[arg(long)]
    show_secrets: bool,
    /// Set the level of the running agent's log, until it restarts, and print no log. Only for `agent`
    #[arg(long, conflicts_with_all = ["follow", "lines", "node", "show_secrets"])]
    level: Option<LevelFlag>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum LevelFlag {
    Info,
    Debug,
}

impl Args {
    pub fn run(self) -> Outcome {
        if let Some(level) = self.level {
            return self.set_level(level);
        }
        session::require_root()?;
        let another = match &self.node {
            Some(name) if session::this_node()?.1.identity.name != *name => name,
            _ => return self.print(FOLLOW_EVERY, Vec::new(), |order| Ok(read_log(order)?)),
        };
        let fleet = Fleet::of(Cluster::as_member()?);
        let contact = fleet.named(another)?;
        // `up` on that node may have given it variables that no other node knows.
        let ask = fleet.ask(contact, ANSWERS_WITHIN, async |client| client.get::<Node>(DOCUMENT).await);
        let document = Config { nodes: vec![fleet.cluster.runtime.block_on(ask)?], ..Config::default() };
        self.print(FOLLOW_ANOTHER_EVERY, document.secrets(), |order| {
            let ask = fleet.ask(contact, ANSWERS_WITHIN, async |client| {
                client.taking(LARGE_ANSWER).post::<Option<LogPage>>(LOG, order).await
            });
            match fleet.cluster.runtime.block_on(ask) {
                // Its agent may be restarting.
                Err(error) if error.is_transient() && order.after.is_some() => {
                    output::detail(format_args!("trying again: {error}"));
                    Ok(order.after.map(|end| LogPage { text: String::new(), end }))
                }
                page => Ok(page?.map(LogPage::without_control_characters)),
            }
        })
    }

    fn set_level(&self, flag: LevelFlag) -> Outcome {
        if !matches!(self.log, Log::Agent) {
            return Err(Failure::bad_input("only the agent's log level can be set")
                .hint("for a component, set its own flag under `components` in the config, such as --v for kubelet"));
        }
        let level = match flag {
            LevelFlag::Info => LogLevel::Info,
            LevelFlag::Debug => LogLevel::Debug,
        };
        session::set_log_level(level)?;
        output::note(format_args!("The agent logs at the level {level} until it restarts."));
        Ok(ExitCode::SUCCESS)
    }

    fn print(
        &self,
        pause: Duration,
        secrets: Vec<String>,
        read: impl Fn(&LogRequest) -> Result<Option<LogPage>, Failure>,
    ) -> Outcome {
        let mut order = LogRequest { log: self.log, after: None, last_lines: self.lines };
        let mut of_content = ContentSecrets::default();
        loop {
            let Some(LogPage { text, end }) = read(&order)? else {
                session::this_node()?;
                return Err(Failure::new("it has not been started on the node, so it has no log")
                    .hint("`evenkeel status` lists the components, and what each waits for"));
            };
            if self.show_secrets || text.is_empty() {
                output::data(text)?;
            } else {
                let unknown = |error| Failure::from(error).hint("--show-secrets prints the log as it is");
                output::data(redactor(&secrets, &mut of_content).map_err(unknown)?.clean(&text))?;
            }
            if !self.follow || output::stdout_is_closed() {
                return Ok(ExitCode::SUCCESS);
            }
            order.after = Some(end);
            order.last_lines = None;
            thread::sleep(pause);
        }
    }
}

/// It is made for each page, because the config can change while a log is followed.
fn redactor(more_secrets: &[String], of_content: &mut ContentSecrets) -> anyhow::Result<Redactor> {
    let layout = state::locate()?;
    let mut known = more_secrets.to_vec();
    if let Some(node) = stored::node(&layout)? {
        known.extend(Redactor::known_to(&node, stored::secrets(&layout)?.as_ref()));
        known.extend(of_content.of(&layout, &node));
    }
    Redactor::knowing(&known).context("cannot hide the secrets")
}
