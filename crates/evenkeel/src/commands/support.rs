//! `evenkeel support-bundle`.

use std::{
    io::{self, Write},
    path::{Component, Path, PathBuf},
    process::ExitCode,
    time::Duration,
};

use anyhow::Context;
use evenkeel_agent::{
    diagnostics::{self, Evidence},
    unix_time,
};
use evenkeel_api::node_api::{EVIDENCE, OVERVIEW, ROLLOUT};
use evenkeel_host::files;
use evenkeel_plan::diagnostics::redaction::Redactor;
use flate2::{Compression, write::GzEncoder};
use serde_json::Value;

use crate::{
    cluster::Cluster,
    failure::{Failure, Outcome},
    fleet::{Fleet, LARGE_ANSWER},
    output, session,
};

const ANSWERS_WITHIN: Duration = Duration::from_secs(60);
const CLUSTER_ANSWERS_WITHIN: Duration = Duration::from_secs(6);
const TOP: &str = "evenkeel-support";

#[derive(clap::Args)]
pub struct Args {
    /// The archive to write, as a .tar.gz. It must not exist yet
    #[arg(long, value_name = "FILE")]
    output: PathBuf,
}

impl Args {
    pub fn run(self) -> Outcome {
        let mut cluster = Cluster::of_this_node()?;
        let path = &self.output;
        let directory = self.output.parent().filter(|directory| *directory != "");
        if path.symlink_metadata().is_ok() || directory.is_some_and(|directory| !directory.is_dir()) {
            return Err(Failure::bad_input(format!("{} exists, or its directory does not", path.display()))
                .hint("name a new file in a directory that exists"));
        }
        let redactor = diagnostics::redactor(&cluster.layout, &cluster.node)?;
        let mut general = Evidence::new();
        for (name, route) in [("overview.json", OVERVIEW), ("rollout.json", ROLLOUT)] {
            let answer = cluster.ask_once(CLUSTER_ANSWERS_WITHIN, async |client| client.get::<Value>(route).await);
            general.insert(name.into(), answer.map_or_else(|error| error.to_string(), |json| format!("{json:#}")));
        }
        let fleet = Fleet::of(cluster);
        general.insert("doctor.txt".into(), super::doctor::of_cluster(&fleet).text());
        let own = diagnostics::evidence(&fleet.cluster.layout, &fleet.cluster.node, session::status_now().as_ref())?;
        let mut count = 1;
        files::replace(path, 0o600, |file| {
            let mut archive = Archive { tar: tar::Builder::new(GzEncoder::new(file, Compression::fast())), redactor };
            archive.add("cluster", general)?;
            archive.add_redacted(&format!("nodes/{}", fleet.cluster.node.identity.name), own)?;
            // One at a time, as all of them might not fit into memory.
            for contact in fleet.others() {
                let ask =
                    fleet.ask(contact, ANSWERS_WITHIN, async |client| client.taking(LARGE_ANSWER).get(EVIDENCE).await);
                let answer = fleet.cluster.runtime.block_on(ask);
                count += usize::from(answer.is_ok());
                let evidence = answer.unwrap_or_else(|error| {
                    output::warn(format_args!("{} is left out: {error}", contact.name));
                    [("unreachable.txt".into(), format!("{error}\n"))].into()
                });
                archive.add(&format!("nodes/{}", contact.name), evidence)?;
            }
            archive.tar.into_inner()?.finish().map(drop)
        })
        .context("cannot make the support bundle")?;
        output::note(format_args!(
            "Wrote {}, with {count} of {} nodes. Secrets are hidden, but names and addresses are not.",
            path.display(),
            fleet.contacts.len().max(1)
        ));
        Ok(ExitCode::SUCCESS)
    }
}

struct Archive<W: Write> {
    tar: tar::Builder<W>,
    /// A controller knows secrets that a worker does not.
    redactor: Redactor,
}

impl<W: Write> Archive<W> {
    fn add(&mut self, directory: &str, mut evidence: Evidence) -> io::Result<()> {
        for text in evidence.values_mut() {
            *text = self.redactor.clean(text);
        }
        self.add_redacted(directory, evidence)
    }

    /// For what this node has redacted already. Another node's names must not lead out of its directory.
    fn add_redacted(&mut self, directory: &str, evidence: Evidence) -> io::Result<()> {
        let is_plain = |name: &str| {
            !name.contains(char::is_control)
                && Path::new(name).components().all(|part| matches!(part, Component::Normal(_)))
        };
        for (name, text) in evidence.iter().filter(|(name, _)| is_plain(name)) {
            let mut header = tar::Header::new_gnu();
            header.set_size(text.len() as u64);
            header.set_mode(0o600);
            header.set_mtime(unix_time().unsigned_abs());
            self.tar.append_data(&mut header, format!("{TOP}/{directory}/{name}"), text.as_bytes())?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_name_leads_out_of_its_nodes_directory() {
        let mut archive = Archive { tar: tar::Builder::new(Vec::new()), redactor: Redactor::knowing(&[]).unwrap() };
        let names = ["../n1/status.json", "/etc/passwd", "a\0b", "logs/agent.log"];
        archive.add("nodes/n2", names.map(|name| (name.into(), String::new())).into()).unwrap();
        let bytes = archive.tar.into_inner().unwrap();
        let mut written = tar::Archive::new(&bytes[..]);
        let paths: Vec<_> =
            written.entries().unwrap().map(|entry| entry.unwrap().path().unwrap().into_owned()).collect();
        assert_eq!(paths, [Path::new("evenkeel-support/nodes/n2/logs/agent.log")]);
    }

    #[test]
    fn what_another_node_sends_loses_the_secrets_that_this_one_knows() {
        let redactor = Redactor::knowing(&["swordfish".into()]).unwrap();
        let mut archive = Archive { tar: tar::Builder::new(Vec::new()), redactor };
        archive.add("nodes/n2", [("logs/agent.log".into(), "a swordfish".into())].into()).unwrap();
        let bytes = archive.tar.into_inner().unwrap();
        let mut written = tar::Archive::new(&bytes[..]);
        let entry = written.entries().unwrap().next().unwrap().unwrap();
        assert_eq!(io::read_to_string(entry).unwrap(), "a (hidden)");
    }
}
