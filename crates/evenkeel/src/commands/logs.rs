//! `evenkeel logs`.

use std::{process::ExitCode, thread, time::Duration};

use evenkeel_agent::inspection::read_log;
use evenkeel_plan::{
    inspection::{Log, LogOrder, LogPage},
    node_api::LOG,
};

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
}

impl Args {
    pub fn run(self) -> Outcome {
        session::require_root()?;
        let another = match &self.node {
            Some(name) if session::this_node()?.1.identity.name != *name => name,
            _ => return self.print(FOLLOW_EVERY, |order| Ok(read_log(order)?)),
        };
        let fleet = Fleet::of(Cluster::as_member()?);
        let contact = fleet.named(another)?;
        self.print(FOLLOW_ANOTHER_EVERY, |order| {
            let ask = fleet.ask(contact, ANSWERS_WITHIN, async |client| {
                client.taking(LARGE_ANSWER).post::<Option<LogPage>>(LOG, order).await
            });
            match fleet.cluster.runtime.block_on(ask) {
                // Its agent may be restarting.
                Err(error) if error.is_passing() && order.after.is_some() => {
                    output::detail(format_args!("trying again: {error}"));
                    Ok(order.after.map(|end| LogPage { text: String::new(), end }))
                }
                page => Ok(page?.map(LogPage::tamed)),
            }
        })
    }

    fn print(&self, pause: Duration, read: impl Fn(&LogOrder) -> Result<Option<LogPage>, Failure>) -> Outcome {
        let mut order = LogOrder { log: self.log, after: None, last_lines: self.lines };
        loop {
            let Some(LogPage { text, end }) = read(&order)? else {
                session::this_node()?;
                return Err(Failure::new("it has not been started on the node, so it has no log")
                    .hint("`evenkeel status` lists the components, and what each waits for"));
            };
            output::data(text)?;
            if !self.follow || output::reader_has_left() {
                return Ok(ExitCode::SUCCESS);
            }
            (order.after, order.last_lines) = (Some(end), None);
            thread::sleep(pause);
        }
    }
}
