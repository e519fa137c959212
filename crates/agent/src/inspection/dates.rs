//! When this node's certificates expire, and when it last made a backup.

use anyhow::{Result, anyhow};
use evenkeel_backup::Shelf;
use evenkeel_pki::{Authority, Details};
use evenkeel_plan::{
    certificates::CertificateInfo,
    inspection::{Backups, Dates},
    layout::Layout,
    node_state::NodeState,
    render,
    roster::Role,
    snapshots::{self, Name},
};

use crate::{read_leaf, stored, unix_time};

pub fn dates(layout: &Layout, node: &NodeState) -> Result<Dates> {
    Ok(Dates { certificates: certificates(layout, node)?, backups: backups(layout, node) })
}

/// The authorities that the node knows, and then its leaves.
pub fn certificates(layout: &Layout, node: &NodeState) -> Result<Vec<CertificateInfo>> {
    let secrets = stored::secrets(layout)?;
    let own = secrets.map(|it| it.authorities.into_iter().map(|(name, ring)| (name, ring.active.certificate)));
    let authorities = own.map_or(node.trust.clone(), Iterator::collect).into_iter();
    let authorities = authorities.filter_map(|(name, pem)| Some((name.file_stem(), None, Details::of(&pem)?)));
    let all = authorities.chain(leaves(layout, node)?.into_iter().map(|(name, by, details)| (name, Some(by), details)));
    Ok(all.map(|(name, by, details)| CertificateInfo::of(name, by, &details)).collect())
}

/// Those that have been issued, by their names.
pub fn leaves(layout: &Layout, node: &NodeState) -> Result<Vec<(String, Authority, Details)>> {
    let generation = node.running_generation();
    let rendered = render::preview(&generation.config, generation.document, &node.identity, node.role);
    let rendered =
        rendered.map_err(|_| anyhow!("the stored config cannot be rendered; see `evenkeel config validate`"));
    let mut found = Vec::new();
    for (name, leaf) in rendered?.leaves {
        let details = Details::of(&read_leaf(layout, &name)?.certificate);
        found.extend(details.map(|details| (name, leaf.authority, details)));
    }
    Ok(found)
}

/// A folder that cannot be read holds none that could be used.
fn backups(layout: &Layout, node: &NodeState) -> Option<Backups> {
    let settings = &node.running_generation().config.cluster.etcd.snapshots;
    (settings.enabled && node.role == Role::Controller).then(|| {
        let found = Shelf::Folder(snapshots::folder(layout, settings)).names().unwrap_or_default();
        Backups {
            every: settings.every.0.as_secs().try_into().unwrap_or(i64::MAX),
            newest: snapshots::latest(&found, &Name::by(node, unix_time())).map(|name| name.at),
            since: stored::controller_since(layout),
        }
    })
}
