//! `evenkeel doctor`.

use std::{path::PathBuf, process::ExitCode, thread, time::Duration};

use evenkeel_agent::{
    diagnostics::{clock_ms, examine, name_owners},
    node::stored,
};
use evenkeel_api::{
    inspection::Examination, membership::Role, node_api::EXAMINATION, node_state::generations::Proposal,
};
use evenkeel_config::Loaded;
use evenkeel_host::state;
use evenkeel_plan::{
    diagnostics::doctor::{self, DoctorInput, ExaminedNode, Severity, Symptom},
    host::checks::Finding,
};
use futures::future::{join, join_all};
use serde::Serialize;

use super::setup;
use crate::{
    cluster::{Cluster, new_runtime},
    failure::{Failure, Outcome},
    fleet::Fleet,
    listing::Listing,
    output, session,
};

const ANSWERS_WITHIN: Duration = Duration::from_secs(45);

#[derive(clap::Args)]
pub struct Args {
    /// On a host that is no node yet, the config that `up` is to get
    #[arg(short, long, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    listing: Listing,
}

#[derive(Serialize)]
pub struct Report {
    /// There are warnings at most.
    ok: bool,
    examined: Vec<String>,
    findings: Vec<Symptom>,
}

impl Args {
    pub fn run(self) -> Outcome {
        session::require_root()?;
        let report = match (stored::node(&state::locate()?)?, self.config.as_deref()) {
            (None, file) => of_blank_host(file.map(super::config::load_file).transpose()?.unwrap_or_default())?,
            (Some(_), None) => of_cluster(&Fleet::of(Cluster::as_member()?)),
            (Some(_), Some(_)) => {
                return Err(Failure::bad_input("this host is a node, and is examined with its stored config")
                    .hint("leave out -c; `evenkeel diff -c FILE` checks another config"));
            }
        };
        self.listing.print_one(&report, Report::text)?;
        Ok(if report.ok { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }
}

fn of_blank_host(Loaded { config, origins, .. }: Loaded) -> Result<Report, Failure> {
    let prepared = setup::prepare(Proposal { config, origins, source: None, document: None }, None, Role::Controller)?;
    let examination = new_runtime()?.block_on(examine(prepared.needs.layout.clone(), None, Vec::new(), None));
    let nodes = &[examined_node(&prepared.needs.identity.name, Ok(examination))];
    Ok(Report::of(&DoctorInput { nodes, preflight: &prepared.preflight()?, is_node: false, etcd: &[] }))
}

pub fn of_cluster(fleet: &Fleet) -> Report {
    let Cluster { layout, node, runtime, .. } = &fleet.cluster;
    let etcd = thread::spawn(|| Cluster::as_member().map(|mut cluster| cluster.etcd_members()).unwrap_or_default());
    fleet.gap.iter().for_each(output::warn);
    let peers = |name: &str| doctor::peers_of(name, &fleet.contacts, fleet.cluster.is_this_node(name));
    let own = async {
        let name = &node.identity.name;
        let status = session::status_now();
        examined_node(name, Ok(examine(layout.clone(), Some(node.clone()), peers(name), status).await))
    };
    let others = fleet.ask_others(ANSWERS_WITHIN, async |contact, client| {
        Ok(examined_node(&contact.name, Ok(client.post(EXAMINATION, &peers(&contact.name)).await?)))
    });
    let (own, others) = runtime.block_on(join(own, others));
    let others = others
        .into_iter()
        .map(|(contact, answer)| answer.unwrap_or_else(|error| examined_node(&contact.name, Err(error.to_string()))));
    let mut nodes = Vec::from_iter([own].into_iter().chain(others));
    let examined = nodes.iter_mut().filter_map(|node| Some((&node.name, node.examination.as_mut().ok()?)));
    runtime.block_on(join_all(examined.map(|(name, found)| name_owners(layout, node.role, name, &mut found.disks))));
    let nodes = &nodes;
    let preflight = setup::prepare_as_stored(node).and_then(|prepared| Ok(prepared.preflight()?));
    let preflight = &preflight.unwrap_or_else(|failure| {
        vec![Finding { fatal: true, message: failure.message().into(), fix: "`evenkeel up` says more".into() }]
    });
    Report::of(&DoctorInput { nodes, preflight, is_node: true, etcd: &etcd.join().unwrap_or_default() })
}

fn examined_node(name: &str, examination: Result<Examination, String>) -> ExaminedNode {
    ExaminedNode { name: name.into(), answered_ms: clock_ms(), examination }
}

impl Report {
    fn of(input: &DoctorInput) -> Self {
        let findings = doctor::judge(input);
        let examined =
            input.nodes.iter().filter(|node| node.examination.is_ok()).map(|node| node.name.clone()).collect();
        Self { ok: findings.iter().all(|finding| finding.severity == Severity::Warning), examined, findings }
    }

    pub fn text(&self) -> String {
        let describe = |Symptom { severity, node, cause, fix, .. }: &Symptom| {
            format!("{severity} on {node}: {cause}\n  fix: {fix}\n")
        };
        let failures = self.findings.iter().filter(|finding| finding.severity == Severity::Failure).count();
        format!(
            "{}Hosts examined: {}. Failures: {failures}. Warnings: {}.\n",
            String::from_iter(self.findings.iter().map(describe)),
            self.examined.len(),
            self.findings.len() - failures
        )
    }
}
