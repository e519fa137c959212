//! Removes a node from its host. Every step is idempotent and the claims are removed last, so an interrupted reset can
//! be run again.

mod directories;
mod kept_backups;
mod namespaces;
mod network;
mod processes;

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use evenkeel_api::{
    layout::{self, BRIDGE, CNI_CONFIG, DEFAULT_STATE, KUBELET_ROOT, LOCATION_FILE, LOGS, Layout, RUN, UNIT_FILE},
    volumes::Stored,
};
use evenkeel_config::{Component, Paths};
use evenkeel_plan::{
    host::directories::{ETCD_ENTRIES, SPARE_COPY, is_log, is_state_entry},
    node::{
        claims::{Claims, VERSION},
        reset::{likely_etcd_members, successor},
    },
    recovery::backups,
};

pub(crate) use self::{namespaces::remove_network_namespaces, processes::end_pods};
use crate::{
    claims,
    containerd::socket::Sockets,
    facts::{leads_elsewhere, names_in},
    files, mounts, netlink, service, state, volumes,
};

pub enum Event {
    Step(&'static str),
    /// Something stays, and why.
    Spared(String),
}

/// What the operator has asked the reset to keep.
#[derive(Clone, Copy)]
pub struct Keep {
    pub assets: bool,
    /// Those in the state directory.
    pub backups: bool,
}

/// Everything of a node that is on this host.
pub struct Installation {
    /// The directories that are known to be ours.
    layouts: Vec<Layout>,
    /// Where the commands look for the state.
    located: Layout,
    claims: Option<Claims>,
    claims_damaged: bool,
    /// The state directories in which an earlier reset has left backups.
    with_backups: BTreeSet<PathBuf>,
    keep: Keep,
}

impl Installation {
    /// Absent if nothing of ours is on the host. It changes nothing.
    pub fn find(keep: Keep) -> Result<Option<Self>> {
        let default = Layout::new(&Paths::default());
        // The second copy of the claims also names the directories, so a damaged location file is no obstacle.
        let located = state::locate().unwrap_or_else(|_| default.clone());
        let loaded = claims::load(&located);
        let claims_damaged = loaded.as_ref().is_err_and(|error| error.is::<claims::Damaged>());
        let claims = if claims_damaged { Some(assumed_claims(&located)?) } else { loaded? };
        // Behind a link or a mount, the default directory may be a disk that others use.
        let default_is_ours = !leads_elsewhere(&default.state, &mounts::list()?) || default.node_file().exists();
        let mut layouts = Vec::from_iter(default_is_ours.then_some(default));
        if let Some(claims) = &claims {
            for state in &claims.state_directories {
                layouts.extend(
                    claims.etcd_directories.iter().map(|etcd| Layout { state: state.clone(), etcd: etcd.clone() }),
                );
            }
        } else if located.node_file().exists() {
            layouts.push(located.clone());
        }
        layouts.dedup();
        let found =
            Self { layouts, located, claims, claims_damaged, with_backups: kept_backups::state_directories()?, keep };
        Ok(found.has_traces().then_some(found))
    }

    fn has_traces(&self) -> bool {
        let holds_state = |layout: &Layout| names_in(&layout.state).iter().any(|name| self.should_remove(layout, name));
        self.claims.is_some()
            || (!self.keep.backups && !self.with_backups.is_empty())
            || [RUN, LOCATION_FILE, UNIT_FILE, layout::UNIT_LINK, CNI_CONFIG]
                .iter()
                .any(|path| Path::new(path).symlink_metadata().is_ok())
            || names_in(Path::new(LOGS)).iter().any(|name| is_log(name, &self.etcd_members()))
            || self.layouts.iter().any(holds_state)
            || self.layouts.iter().any(|layout| ETCD_ENTRIES.iter().any(|name| layout.etcd.join(name).exists()))
            || processes::any_running(&self.layouts)
            || crate::firewall::has_our_rules()
    }

    fn etcd_members(&self) -> BTreeSet<Component> {
        let claimed = self.claims.iter().flat_map(|claims| claims.etcd_members.iter().copied());
        claimed.chain([Component::Etcd]).collect()
    }

    /// The data directory of every etcd member.
    fn etcd_directories(&self) -> BTreeSet<PathBuf> {
        let of = |layout: &Layout| {
            Vec::from_iter(self.etcd_members().into_iter().map(|member| layout.etcd_directory(member)))
        };
        self.layouts.iter().flat_map(of).collect()
    }

    fn should_remove(&self, layout: &Layout, name: &str) -> bool {
        let is_kept = (self.keep.assets && layout.state.join(name) == layout.store())
            || (self.keep.backups && name == backups::DEFAULT_DIRECTORY);
        is_state_entry(layout, name) && !is_kept
    }

    /// The files in the state directory's directory of backups.
    pub fn backups(&self) -> BTreeSet<PathBuf> {
        let mut found = BTreeSet::new();
        for directory in self.backup_directories() {
            found.extend(names_in(&directory).iter().map(|name| directory.join(name)));
        }
        found
    }

    fn backup_directories(&self) -> BTreeSet<PathBuf> {
        let states = self.layouts.iter().map(|layout| &layout.state).chain(&self.with_backups);
        states.map(|state| state.join(backups::DEFAULT_DIRECTORY)).collect()
    }

    pub fn volumes(&self) -> Vec<Stored> {
        volumes::list(&self.layouts.iter().chain([&self.located]).flat_map(volumes::directories).collect())
    }

    /// The directories whose content will be lost, for the operator to confirm.
    pub fn data_directories(&self) -> Vec<PathBuf> {
        let mut directories = Vec::new();
        let ours = self.layouts.iter().rev().flat_map(|layout| [layout.state.as_path(), &layout.etcd]);
        for directory in
            ours.chain(self.claims.iter().map(|_| Path::new(KUBELET_ROOT))).filter(|directory| directory.exists())
        {
            if !directories.iter().any(|listed| directory.starts_with(listed)) {
                directories.push(directory.to_owned());
            }
        }
        directories
    }

    /// The moved directories that were in use and now show no sign of it, as when their disk is not mounted.
    fn unreachable_directories(&self) -> BTreeSet<&Path> {
        let claimed = |layout: &&Layout| {
            self.claims
                .as_ref()
                .is_some_and(|claims| !claims.resetting && claims.state_directories.contains(&layout.state))
        };
        let signs = self.layouts.iter().filter(claimed).flat_map(|layout| {
            [(layout.state.as_path(), layout.claims_file()), (layout.etcd.as_path(), layout.etcd.join(ETCD_ENTRIES[0]))]
        });
        let missing = signs.filter(|(directory, sign)| !directory.starts_with(DEFAULT_STATE) && !sign.exists());
        missing.map(|(directory, _)| directory).collect()
    }

    /// Returns what could not be removed. Nothing is deleted while a process of ours may still write.
    pub fn remove(self, report: &mut dyn FnMut(Event)) -> Vec<anyhow::Error> {
        let mut reset = Reset { shared_claims: None, node: &self, report, failures: Vec::new() };
        for directory in self.unreachable_directories() {
            let directory = directory.display();
            reset.report_kept(format!(
                "any keys and data in {directory}, which is gone or not mounted; delete them once it is back"
            ));
        }
        if let Err(error) = reset.stop() {
            return vec![error];
        }
        (reset.report)(Event::Step("unmounting the pods' volumes"));
        reset.attempt(Reset::unmount);
        reset.attempt(|reset| remove_network_namespaces(&reset.node.layouts));
        reset.attempt(|_| Sockets::of_host().remove_if_ours());
        reset.attempt(|_| volumes::release_all());
        let unmounted = reset.failures.is_empty();
        (reset.report)(Event::Step("removing links and rules"));
        reset.attempt(Reset::close_firewall);
        reset.attempt(Reset::remove_rules);
        reset.attempt(Reset::remove_links);
        reset.attempt(Reset::restore_settings);
        (reset.report)(Event::Step("deleting files"));
        reset.attempt(|_| service::remove_unit());
        reset.attempt(|reset| crate::selinux::remove_module(&reset.node.layouts));
        reset.attempt(Reset::remove_pod_cgroups);
        reset.attempt(|_| crate::cgroups::remove_etcd_groups());
        let before = reset.failures.len();
        reset.attempt(Reset::remove_managed_files);
        // The list of managed files is in the state directory, so that must stay until they are gone.
        let managed_files_are_gone = reset.failures.len() == before;
        // The pods' directories and containerd's files are what shows the next reset that the remaining mounts are ours.
        if unmounted && managed_files_are_gone {
            reset.delete_files();
        }
        if self.claims_damaged {
            reset.report_kept(
                "the CNI plugins, pod logs, shared directories and kernel settings: the record of them is damaged"
                    .into(),
            );
        }
        if reset.failures.is_empty() {
            reset.attempt(Reset::remove_claims);
        }
        reset.failures
    }
}

/// The claims that can be inferred when their record is damaged: which directories are in use, and whether the bridge
/// is.
fn assumed_claims(layout: &Layout) -> Result<Claims> {
    let mut claims = Claims { version: VERSION, ..Claims::default() };
    claims.state_directories.insert(layout.state.clone());
    claims.etcd_directories.insert(layout.etcd.clone());
    claims.etcd_members = likely_etcd_members(&names_in(&layout.pki()));
    if Path::new(CNI_CONFIG).exists() {
        claims.links.insert(BRIDGE.into());
        let bridge = netlink::interfaces()?.into_iter().filter(|link| link.name == BRIDGE);
        claims.pod_ranges.extend(bridge.flat_map(|link| link.addresses).map(|own| own.trunc()));
    }
    Ok(claims)
}

struct Reset<'a> {
    node: &'a Installation,
    /// The claims on paths and links that every Kubernetes node uses. `None` if another installation has taken those
    /// over.
    shared_claims: Option<&'a Claims>,
    report: &'a mut dyn FnMut(Event),
    failures: Vec<anyhow::Error>,
}

impl Reset<'_> {
    fn attempt(&mut self, step: impl FnOnce(&mut Self) -> Result<()>) {
        if let Err(error) = step(self) {
            self.failures.push(error);
        }
    }

    fn report_kept(&mut self, what: String) {
        (self.report)(Event::Spared(what));
    }

    fn stop(&mut self) -> Result<()> {
        (self.report)(Event::Step("stopping the agent and the components"));
        let ours_was_running = processes::our_kubelet_runs();
        service::disable_unit()?;
        processes::stop_components(&self.node.layouts, &self.node.etcd_members())?;

        let successor = successor(&processes::tenancy(&self.node.layouts, ours_was_running)?);
        match (&self.node.claims, successor) {
            (Some(_), Some(why)) => {
                self.report_kept(format!("{KUBELET_ROOT}, the pod network and kube-proxy's rules: {why}"))
            }
            (claims, _) => self.shared_claims = claims.as_ref(),
        }
        if let Some(claims) = self.shared_claims.filter(|claims| !claims.resetting) {
            // A full disk is a reason to reset, and must not prevent one.
            let _ = claims::save(&self.node.located, &Claims { resetting: true, ..claims.clone() });
        }

        (self.report)(Event::Step("stopping the pods"));
        processes::stop_pods(&self.node.layouts, self.shared_claims.is_some()).context("nothing was deleted")
    }

    fn keep_or_delete_backups(&self) -> Result<()> {
        if !self.node.keep.backups {
            return kept_backups::delete();
        }
        for Layout { state, .. } in &self.node.layouts {
            let is_found_anyway = state == Path::new(DEFAULT_STATE) && !leads_elsewhere(state, &mounts::list()?);
            if !is_found_anyway && !names_in(&state.join(backups::DEFAULT_DIRECTORY)).is_empty() {
                kept_backups::remember(state)?;
            }
        }
        Ok(())
    }

    /// The last step: after it, nothing says that the host was ever a node.
    fn remove_claims(&mut self) -> Result<()> {
        let node = self.node;
        self.keep_or_delete_backups()?;
        files::remove_file(Path::new(SPARE_COPY))?;
        self.release_kubelet_directory()?;
        self.remove_empty_directories();
        for layout in &node.layouts {
            files::remove_file(&layout.claims_file())?;
        }
        files::remove_file(Path::new(LOCATION_FILE))?;
        self.remove_empty_directories();
        let ours = node.layouts.iter().flat_map(|layout| [layout.state.as_path(), &layout.etcd]);
        let mut left: Vec<_> = ours.chain([DEFAULT_STATE, LOGS].map(Path::new)).collect();
        left.extend(self.shared_claims.map(|_| Path::new(KUBELET_ROOT)));
        left.sort();
        left.dedup();
        for directory in left {
            let mut names = Vec::from_iter(names_in(directory));
            // The command reports the backups separately.
            names.retain(|name| name != "lost+found" && !node.backup_directories().contains(&directory.join(name)));
            if !names.is_empty() {
                self.report_kept(format!("{}, which still holds {}", directory.display(), names.join(", ")));
            }
        }
        Ok(())
    }
}
