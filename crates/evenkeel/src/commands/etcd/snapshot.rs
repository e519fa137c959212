//! `evenkeel etcd snapshot`.

use std::{
    path::Path,
    process::ExitCode,
    thread,
    time::{Duration, Instant},
};

use evenkeel_agent::recovery::backup::Source;
use evenkeel_api::{layout::Layout, membership::Role, node_state::NodeState};
use evenkeel_assets::s3::Bucket;
use evenkeel_backup::{BackupStore, Error, is_s3};
use evenkeel_config::{Recipient, S3Url, SnapshotsInS3};
use evenkeel_plan::recovery::backups;
use indicatif::HumanBytes;
use serde::Serialize;

use crate::{
    failure::{Failure, Outcome},
    listing::{Listing, table},
    output, session,
};

/// Long enough for an election.
const RETRY_FOR: Duration = Duration::from_secs(10);

#[derive(clap::Subcommand)]
pub enum Action {
    /// Write a backup now: every etcd cluster, the cluster's keys and the config
    Save(Save),
    /// List the scheduled backups, the oldest first
    List(List),
}

#[derive(clap::Args)]
pub struct Save {
    /// A path, or s3://BUCKET/KEY
    #[arg(value_name = "FILE")]
    target: String,
    /// Encrypt it to this age public key; can be repeated [default for S3: etcd.snapshots.encryptTo]
    #[arg(long, value_name = "KEY")]
    encrypt_to: Vec<String>,
    /// Let it go to S3 unencrypted
    #[arg(long)]
    allow_unencrypted: bool,
}

#[derive(clap::Args)]
pub struct List {
    /// A directory, or s3://BUCKET/FOLDER; it needs no node [default: where this controller keeps its cluster's]
    #[arg(value_name = "PLACE")]
    place: Option<String>,
    #[command(flatten)]
    listing: Listing,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Listed {
    created_at: String,
    node: String,
    bytes: u64,
    encrypted: bool,
    location: String,
}

impl Action {
    pub fn run(self) -> Outcome {
        match self {
            Self::Save(save) => save.run(),
            Self::List(list) => list.run(),
        }
    }
}

impl Save {
    fn run(self) -> Outcome {
        let recipients = self.encrypt_to.iter().map(|key| key.parse()).collect::<Result<Vec<Recipient>, _>>();
        let mut recipients = recipients.map_err(|why| {
            Failure::bad_input(format!("--encrypt-to: {why}")).hint("`age-keygen -y FILE` prints a key's public half")
        })?;
        let url =
            if is_s3(&self.target) { Some(self.target.parse::<S3Url>().map_err(Failure::bad_input)?) } else { None };
        let (layout, node) = this_controller()?;
        let mut settings = node.generations.desired.config.cluster.etcd.snapshots;
        settings.allow_unencrypted |= self.allow_unencrypted;
        if url.is_some() && recipients.is_empty() {
            recipients = backups::recipients(&settings, true).map_err(|_| {
                Failure::bad_input("a backup holds the cluster's keys, and would go to S3 unencrypted")
                    .hint("give --encrypt-to KEY with a public key from `age-keygen`, or --allow-unencrypted")
            })?;
        }
        let source = await_source()?;
        let reserve = source.reserve();
        let fill = |out: &mut dyn std::io::Write| source.write(out);
        let size = match &url {
            None => evenkeel_backup::save(self.target.as_ref(), &recipients, &reserve, fill)?,
            Some(url) => {
                let bucket = bucket_of(url, settings.s3.as_ref())?;
                evenkeel_backup::upload(
                    &bucket,
                    url,
                    &recipients,
                    evenkeel_backup::spool(&layout.state, &reserve, fill)?,
                )?
            }
        };
        let revisions =
            source.manifest().revisions.iter().map(|(member, revision)| format!("{member} at revision {revision}"));
        let revisions = revisions.collect::<Vec<_>>().join(", ");
        output::note(format_args!("Saved and verified {} ({}): {revisions}.", self.target, HumanBytes(size)));
        if recipients.is_empty() {
            output::note("It holds the cluster's keys unencrypted, so keep it private.");
        }
        Ok(ExitCode::SUCCESS)
    }
}

impl List {
    fn run(self) -> Outcome {
        let (stores, cluster_id) = match &self.place {
            Some(place) => (vec![backup_store_at(place)?], None),
            None => {
                let (layout, node) = this_controller()?;
                let settings = &node.generations.desired.config.cluster.etcd.snapshots;
                let in_s3 = settings.s3.as_ref().map(BackupStore::configured).transpose()?;
                let on_disk = BackupStore::Directory(backups::directory(&layout, settings));
                ([on_disk].into_iter().chain(in_s3).collect(), Some(node.cluster_id))
            }
        };
        let mut found = Vec::new();
        let mut failure = None;
        for backup_store in &stores {
            // What is on the disk is shown even when S3 is out of reach.
            let kept = backup_store.list().unwrap_or_else(|error| {
                failure = Some(error);
                Vec::new()
            });
            let kept = kept.into_iter().filter(|kept| cluster_id.as_ref().is_none_or(|id| kept.name.is_of_cluster(id)));
            found.extend(kept.map(|kept| Listed {
                created_at: backups::timestamp(kept.name.at),
                location: backup_store.location(&kept.name),
                bytes: kept.size,
                encrypted: kept.name.is_encrypted,
                node: kept.name.node,
            }));
        }
        found.sort_by(|one, other| one.created_at.cmp(&other.created_at));
        let row = |one: &Listed| {
            [one.created_at.clone(), one.node.clone(), HumanBytes(one.bytes).to_string(), one.location.clone()]
        };
        let printed =
            self.listing.print(&found, |all| table(["CREATED", "NODE", "SIZE", "LOCATION"], all.iter().map(row)));
        failure.map_or(printed, |error| Err(error.into()))
    }
}

fn this_controller() -> Result<(Layout, NodeState), Failure> {
    let (layout, node) = session::this_node()?;
    if node.role != Role::Controller {
        return Err(Failure::bad_input("a worker has no etcd and keeps no backups").hint("run this on a controller"));
    }
    Ok((layout, node))
}

fn await_source() -> Result<Source, Failure> {
    let began = Instant::now();
    loop {
        let (layout, node) = this_controller()?;
        match Source::as_stored(&layout, node) {
            Ok(source) => return Ok(source),
            Err(_) if began.elapsed() < RETRY_FOR => thread::sleep(Duration::from_millis(250)),
            Err(error) => return Err(Failure::from(error).hint("see `evenkeel status`, or use another controller")),
        }
    }
}

fn backup_store_at(place: &str) -> Result<BackupStore, Failure> {
    if is_s3(place) {
        let url: S3Url = place.parse().map_err(Failure::bad_input)?;
        let config = evenkeel_agent::stored_config().ok().flatten();
        let configured = config.and_then(|config| config.cluster.etcd.snapshots.s3);
        return Ok(BackupStore::S3(bucket_of(&url, configured.as_ref())?.into(), url));
    }
    if Path::new(place).is_dir() {
        Ok(BackupStore::Directory(place.into()))
    } else {
        Err(Failure::bad_input(format!("{place} is not a directory")).hint("name one, or s3://BUCKET/FOLDER"))
    }
}

/// The config's own bucket needs no credentials in the environment.
fn bucket_of(url: &S3Url, configured: Option<&SnapshotsInS3>) -> Result<Bucket, Error> {
    let is_same = |s3: &&SnapshotsInS3| s3.url.parse().is_ok_and(|own: S3Url| own.bucket == url.bucket);
    match configured.filter(is_same) {
        Some(s3) if std::env::var_os("AWS_ACCESS_KEY_ID").is_none() => Ok(Bucket::configured(s3)?),
        _ => Ok(Bucket::from_environment(url)?),
    }
}
