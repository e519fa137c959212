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

/// The CAs that the node knows, and then its leaves.
pub fn certificates(layout: &Layout, node: &NodeState) -> Result<Vec<CertificateInfo>> {
    let secrets = stored::secrets(layout)?;
    let own = secrets.map(|it| it.cas.into_iter().map(|(name, ring)| (name, ring.active.certificate)));
    let cas = own.map_or(node.trust.clone(), Iterator::collect).into_iter();
    let cas = cas.filter_map(|(name, pem)| Some((name.file_stem(), None, Details::of(&pem)?)));
    let all =
        cas.chain(certificate_specs(layout, node)?.into_iter().map(|(name, by, details)| (name, Some(by), details)));
    Ok(all.map(|(name, by, details)| CertificateInfo::of(name, by, &details)).collect())
}

/// Those that have been issued, by their names.
pub fn certificate_specs(layout: &Layout, node: &NodeState) -> Result<Vec<(String, CertificateAuthority, Details)>> {
    let generation = node.generations.running_generation();
    let rendered = render::preview(&generation.config, generation.document, &node.identity, node.role);
    let rendered =
        rendered.map_err(|_| anyhow!("the stored config cannot be rendered; see `evenkeel config validate`"));
    let mut found = Vec::new();
    for (name, certificate_spec) in rendered?.certificate_specs {
        let details = Details::of(&read_certificate(layout, &name)?.certificate);
        found.extend(details.map(|details| (name, certificate_spec.ca, details)));
    }
    Ok(found)
}

/// A directory that cannot be read holds none that could be used.
fn backups(layout: &Layout, node: &NodeState) -> Option<Backups> {
    let settings = &node.generations.running_generation().config.cluster.etcd.snapshots;
    (settings.enabled && node.role == Role::Controller).then(|| {
        let found = BackupStore::Directory(backups::directory(layout, settings)).names().unwrap_or_default();
        Backups {
            every: settings.every.0.as_secs().try_into().unwrap_or(i64::MAX),
            newest: backups::latest(&found, &Name::by(node, unix_time())).map(|name| name.at),
            since: stored::controller_since(layout),
        }
    })
}
