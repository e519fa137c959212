//! When this node's certificates expire, and when it last made a backup.

use anyhow::{Result, anyhow};
use evenkeel_api::{
    inspection::{Backups, CertificateInfo, Dates},
    layout::Layout,
    membership::Role,
    node_state::NodeState,
};
use evenkeel_backup::BackupStore;
use evenkeel_pki::{CertificateAuthority, Details};
use evenkeel_plan::{
    components::render,
    recovery::backups::{self, Name},
};

use crate::{node::stored, read_certificate, unix_time};

pub fn dates(layout: &Layout, node: &NodeState) -> Result<Dates> {
    Ok(Dates { certificates: certificates(layout, node)?, backups: backups(layout, node) })
}

/// The CAs that the node knows, and then its own certificates.
pub fn certificates(layout: &Layout, node: &NodeState) -> Result<Vec<CertificateInfo>> {
    let cas = match stored::secrets(layout)? {
        Some(secrets) => secrets.cas.into_iter().map(|(ca, ring)| (ca, ring.active.certificate)).collect(),
        None => node.trust.clone(),
    };
    let mut all = Vec::new();
    for (ca, pem) in cas {
        all.extend(Details::of(&pem).map(|details| CertificateInfo::of(ca.file_stem(), None, &details)));
    }
    for (name, issuer, details) in certificate_specs(layout, node)? {
        all.push(CertificateInfo::of(name, Some(issuer), &details));
    }
    Ok(all)
}

/// The certificates that have been issued, each with its name and its CA.
pub fn certificate_specs(layout: &Layout, node: &NodeState) -> Result<Vec<(String, CertificateAuthority, Details)>> {
    let generation = node.generations.running_generation();
    let rendered = render::preview(&generation.config, generation.document, &node.identity, node.role);
    let rendered =
        rendered.map_err(|_| anyhow!("the stored config cannot be rendered; see `evenkeel config validate`"));
    let mut found = Vec::new();
    for (name, spec) in rendered?.certificate_specs {
        let details = Details::of(&read_certificate(layout, &name)?.certificate);
        found.extend(details.map(|details| (name, spec.ca, details)));
    }
    Ok(found)
}

/// A directory that cannot be read counts as empty.
fn backups(layout: &Layout, node: &NodeState) -> Option<Backups> {
    let settings = &node.generations.running_generation().config.cluster.etcd.snapshots;
    if !settings.enabled || node.role != Role::Controller {
        return None;
    }
    let found = BackupStore::Directory(backups::directory(layout, settings)).names().unwrap_or_default();
    Some(Backups {
        every: settings.every.0.as_secs().try_into().unwrap_or(i64::MAX),
        newest: backups::latest(&found, &Name::by(node, unix_time())).map(|name| name.at),
        since: stored::controller_since(layout),
    })
}
