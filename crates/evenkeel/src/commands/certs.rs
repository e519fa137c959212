//! `evenkeel certs`: this node's certificates, and a site's.

use std::{process::ExitCode, time::Duration};

use anyhow::Context;
use evenkeel_agent::{diagnostics, node::stored, server::control::Request};
use evenkeel_api::{inspection::CertificateInfo, node_state::NodeState};
use evenkeel_plan::{certificates, recovery::backups::timestamp};

use crate::{
    failure::{Failure, Outcome},
    listing::{Listing, table},
    output, session,
};

#[derive(clap::Subcommand)]
pub enum Action {
    /// List this node's certificates and the CAs that it knows
    List(Listing),
    /// Issue all of this node's certificates again now, and wait until it works with them
    Renew {
        /// How long to wait. The work goes on after it
        #[arg(long, default_value = "5m", value_parser = humantime::parse_duration)]
        timeout: Duration,
    },
    /// Make the secrets that a site lacks, as documents in a file of their own
    Generate(super::site::Generate),
}

impl Action {
    pub fn run(self) -> Outcome {
        match self {
            Self::List(listing) => list(&listing),
            Self::Renew { timeout } => renew(timeout),
            Self::Generate(args) => args.run(),
        }
    }
}

fn list(listing: &Listing) -> Outcome {
    let (layout, node) = session::this_node()?;
    let warnings =
        stored::secrets(&layout)?.map(|secrets| certificates::warnings(&secrets, evenkeel_agent::unix_time()));
    warnings.into_iter().flatten().for_each(output::warn);
    let found = diagnostics::certificates(&layout, &node).map_err(|error| with_config_cause(&node, error))?;
    listing.print(&found, as_table)
}

fn renew(timeout: Duration) -> Outcome {
    let (layout, node) = session::this_node()?;
    let certificate_specs =
        diagnostics::certificate_specs(&layout, &node).map_err(|error| with_config_cause(&node, error))?;
    if let Some(why) = node.cluster.why_out() {
        return Err(why.into());
    }
    session::start_agent()?;
    let certificates_to_renew = certificate_specs.iter().map(|(.., details)| details.digest).collect();
    let (node, _) = stored::update_node(&layout, |found| {
        Ok(NodeState { certificates_to_renew, ..found?.context("the node's state has gone")? })
    })?;
    session::ask(&Request::Up(node.generations.desired.serial), timeout, false)?;
    output::note(format_args!("{} works with {} new certificates.", node.identity.name, certificate_specs.len()));
    Ok(ExitCode::SUCCESS)
}

/// The list of certificates comes from the rendered config, so a mistake in the config is the cause if there is one.
fn with_config_cause(node: &NodeState, error: anyhow::Error) -> Failure {
    super::config::render_stored(node, node.generations.running_generation()).err().unwrap_or_else(|| error.into())
}

fn as_table(certificates: &[CertificateInfo]) -> String {
    let row = |certificate: &CertificateInfo| {
        let ca = certificate.ca.map_or("-".into(), String::from);
        let renews = certificate.renews_at.map_or("-".into(), timestamp);
        [certificate.name.clone(), ca, timestamp(certificate.expires_at), renews]
    };
    table(["CERTIFICATE", "AUTHORITY", "EXPIRES", "RENEWS"], certificates.iter().map(row))
}
