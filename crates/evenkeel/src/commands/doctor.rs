//! `evenkeel doctor`.

use std::{path::PathBuf, process::ExitCode, thread, time::Duration};

use evenkeel_agent::{
    diagnostics::{clock_ms, cluster_objects, examine, name_owners},
    node::stored,
};
use evenkeel_api::{
    diagnosis::Diagnosis, inspection::Examination, membership::Role, node_api::EXAMINATION,
    node_state::generations::Proposal,
};
use evenkeel_config::Loaded;
use evenkeel_host::state;
use evenkeel_plan::{
    diagnostics::doctor::{self, DoctorInput, ExaminedNode, Severity, Symptom, Topic},
    host::checks::Finding,
    kubernetes::objects,
    storage::HELPER_IMAGE,
};
use futures::future::{join_all, join3};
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
const EFFECTS_SHOWN: usize = 5;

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
            (Some(node), None) => match node.cluster.why_out() {
                Some(why) => Report::of_former_node(node.identity.name, why),
                None => of_cluster(&Fleet::of(Cluster::as_member()?)),
            },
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
    Ok(Report::of(&DoctorInput { nodes, preflight: &prepared.preflight()?, ..DoctorInput::default() }))
}

pub fn of_cluster(fleet: &Fleet) -> Report {
    let Cluster { layout, node, runtime, .. } = &fleet.cluster;
    let etcd = thread::spawn(|| Cluster::as_member().map(|mut cluster| cluster.etcd_members()).unwrap_or_default());
    fleet.gap.iter().for_each(output::warn);
    let peers = |name: &str| doctor::peers_of(name, &fleet.contacts, fleet.cluster.is_this_node(name));
    let name = &node.identity.name;
    let status = session::status_now();
    let image = status.as_ref().and_then(|status| status.images.as_ref()).map_or(HELPER_IMAGE, |images| &images.helper);
    let probe = objects::probe(name, image, "kubernetes", status.as_ref().is_some_and(|status| status.awaits_cni));
    let objects = async {
        if node.role == Role::Worker {
            output::note(
                "A worker examines only itself. On a controller, `doctor` examines the cluster's objects too.",
            );
            return None;
        }
        let cluster = &node.generations.running_generation().config.cluster;
        Some(cluster_objects::read(layout, cluster, probe).await.map_err(|error| format!("{error:#}")))
    };
    let own = async { examined_node(name, Ok(examine(layout.clone(), Some(node.clone()), peers(name), status).await)) };
    let others = fleet.ask_others(ANSWERS_WITHIN, async |contact, client| {
        Ok(examined_node(&contact.name, Ok(client.post(EXAMINATION, &peers(&contact.name)).await?)))
    });
    let (own, others, objects) = runtime.block_on(join3(own, others, objects));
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
    let etcd = &etcd.join().unwrap_or_default();
    Report::of(&DoctorInput { nodes, preflight, is_node: true, etcd, objects: objects.as_ref() })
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

    /// Nothing runs on a node that is out of its cluster, and that is no further fault.
    fn of_former_node(node: String, Diagnosis { message, hint, .. }: Diagnosis) -> Self {
        let examined = vec![node.clone()];
        let fix = hint.unwrap_or_default();
        let finding = Symptom {
            severity: Severity::Failure,
            topic: Topic::Agent,
            node,
            cause: message,
            fix,
            effects: Vec::new(),
        };
        Self { ok: false, examined, findings: vec![finding] }
    }

    pub fn text(&self) -> String {
        let describe = |Symptom { severity, node, cause, fix, effects, .. }: &Symptom| {
            let mut text = format!("{severity} on {node}: {cause}\n  fix: {fix}\n");
            text.extend(effects.iter().take(EFFECTS_SHOWN).map(|effect| format!("  also on {effect}\n")));
            if effects.len() > EFFECTS_SHOWN {
                text += &format!("  and {} more, which `-o json` lists\n", effects.len() - EFFECTS_SHOWN);
            }
            text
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
