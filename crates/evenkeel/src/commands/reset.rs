//! `evenkeel reset`: takes the node off this host.

use std::{
    process::ExitCode,
    thread,
    time::{Duration, Instant},
};

use evenkeel_api::{
    membership::{MembershipView, Role},
    node_api::{Code, Heartbeat, Milestone, SYNC},
    node_state::NodeState,
};
use evenkeel_host::{
    reset::{Event, Installation, Keep},
    state,
};
use evenkeel_plan::storage::inventory::LocalVolume;

use crate::{
    cluster::Cluster,
    confirm::Consent,
    failure::{Failure, Outcome},
    output, session,
};

const CLUSTER_ANSWERS_WITHIN: Duration = Duration::from_secs(4);
const JOIN_UNDONE_WITHIN: Duration = Duration::from_secs(15);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    consent: Consent,
    /// Keep the fetched binaries, so that the next `up` or `join` need not fetch them again
    #[arg(long)]
    keep_assets: bool,
    /// Also delete the backups in the state directory. They hold the cluster's keys and data
    #[arg(long)]
    delete_backups: bool,
}

impl Args {
    pub fn run(self) -> Outcome {
        session::require_root()?;
        let keep = Keep { assets: self.keep_assets, backups: !self.delete_backups };
        let installation = Installation::find(keep)?;
        for line in installation.iter().flat_map(|installation| data_at_stake(installation, keep)) {
            output::alert(line);
        }
        let command = if self.delete_backups { "reset --delete-backups" } else { "reset" };
        self.consent.ensure_possible("reset destroys this node's data", command)?;
        let Some(installation) = installation else { return Ok(nothing_to_do()) };
        // A node whose state cannot be read must still be reset.
        let as_member = || {
            let node = session::this_node().ok().map(|(_, node)| node);
            node.filter(|node| !node.cluster.is_alone() && !node.cluster.is_joining() && !node.cluster.is_out())
        };
        let member = as_member();
        if let Some(node) = &member {
            output::warn(membership_warning(node));
        }
        self.consent.ask(&consequences(&installation, member.is_some()))?;

        let _lock = state::lock_commands()?;
        if let Some(cluster) = Cluster::of_this_node().ok().filter(|cluster| cluster.node.cluster.is_joining()) {
            cancel_join(cluster)?;
        } else if member.is_none() && as_member().is_some() {
            return Err(has_just_joined());
        }
        // Another command may have changed the node while we waited.
        let Some(installation) = Installation::find(keep)? else { return Ok(nothing_to_do()) };
        let failures = installation.remove(&mut |event| match event {
            Event::Step(step) => output::note(step),
            Event::Spared(what) => output::note(format_args!("  kept {what}")),
        });
        if !failures.is_empty() {
            return Err(Failure::new("the reset is not complete")
                .details(failures.iter().map(|failure| format!("{failure:#}")))
                .hint("remove the cause and run `evenkeel reset` again; it carries on where it stopped"));
        }
        output::note("This host is no longer a node.");
        Ok(ExitCode::SUCCESS)
    }
}

fn nothing_to_do() -> ExitCode {
    output::note("This host is not a node, so there is nothing to reset.");
    ExitCode::SUCCESS
}

fn membership_warning(node: &NodeState) -> String {
    let name = &node.identity.name;
    let controllers = node.cluster.membership_view.iter().flat_map(|view| &view.controllers);
    let voters = controllers.filter(|controller| controller.phase.serves()).count();
    let advice = match (node.role, voters) {
        (Role::Controller, ..=1) => "it is the only controller, so the cluster ends with it".into(),
        (Role::Controller, 2) => {
            "run `evenkeel leave` first: without this node etcd has no quorum, not even for `evenkeel node remove`"
                .into()
        }
        _ => format!("run `evenkeel leave` first, or `evenkeel node remove {name}` on a controller afterwards"),
    };
    format!("{name} is still a member of a cluster of several nodes; {advice}")
}

/// This is printed with `--yes` too.
fn data_at_stake(installation: &Installation, keep: Keep) -> Vec<String> {
    let mut lines = Vec::new();
    let volumes = installation.volumes();
    if !volumes.is_empty() {
        lines.push("These local volumes stay on this host, where no pod can reach them any more:".into());
        let inventory = Cluster::as_member().ok().and_then(|mut cluster| crate::volumes::inventory(&mut cluster).ok());
        // Without the cluster, nothing says whose they are.
        let known = inventory.unwrap_or_default().volumes;
        for stored in &volumes {
            let volume = known.iter().find(|volume| volume.name == stored.at.name);
            let title = volume.map_or(stored.at.name.clone(), LocalVolume::title);
            lines.push(format!("  {title}: {}", stored.path().display()));
        }
    }
    if volumes.iter().any(|stored| stored.is_image) {
        lines.push("To read an image, run `mount -o loop IMAGE /mnt`, and look in /mnt/data.".into());
    }
    let backups = installation.backups();
    if !backups.is_empty() {
        lines.push(if keep.backups {
            "These backups stay, unless you give --delete-backups. They hold the cluster's keys:".into()
        } else {
            "These backups are deleted:".into()
        });
        lines.extend(backups.iter().map(|backup| format!("  {}", backup.display())));
    }
    lines
}

fn consequences(installation: &Installation, is_member: bool) -> String {
    let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
    let mut text = format!("This stops every pod on {host}, and deletes the cluster's keys and data from:\n");
    text.extend(installation.data_directories().into_iter().map(|directory| format!("  {}\n", directory.display())));
    text += "The data of persistent volumes is kept.";
    if is_member {
        text += " This does not make the node leave its cluster, which will count it as down.";
    }
    text
}

/// Frees the name, the subnet and the token's use now. The cluster would free them only after a timeout.
fn cancel_join(mut cluster: Cluster) -> Result<(), Failure> {
    let began = Instant::now();
    let name = cluster.node.identity.name.clone();
    let gave_up = Heartbeat { reached: Some(Milestone::GaveUp), ..Heartbeat::default() };
    output::note("calling off the join");
    let why = loop {
        match cluster
            .ask_once(CLUSTER_ANSWERS_WITHIN, async |client| client.post::<MembershipView>(SYNC, &gave_up).await)
        {
            Err(error) if matches!(error.code(), Some(Code::Removed | Code::Unknown)) => return Ok(()),
            Err(error) => break error.to_string(),
            Ok(view) if view.me.phase.serves() => return Err(has_just_joined()),
            // Its etcd runs on meanwhile, in case it had a vote already.
            Ok(_) if began.elapsed() < JOIN_UNDONE_WITHIN => thread::sleep(Duration::from_millis(200)),
            Ok(view) if view.me.added_member.is_some() => {
                return Err(Failure::new("the cluster has not taken this node's etcd out yet; nothing was removed")
                    .details(view.me.waiting)
                    .hint("run `evenkeel reset` again in a moment"));
            }
            Ok(_) => break "the cluster is still at it".into(),
        }
    };
    output::warn(format_args!(
        "the join is not undone yet ({why}); if {name} stays in `evenkeel node list`, run `evenkeel node remove {name}`"
    ));
    Ok(())
}

/// Wiping it now could take etcd's quorum with it, and the operator has not been told so.
fn has_just_joined() -> Failure {
    Failure::new("this node is now in a cluster of several nodes; nothing was removed")
        .hint("run `evenkeel leave`, and then `evenkeel reset`")
}
