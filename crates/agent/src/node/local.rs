//! The node's stored state, and the files that follow from it.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    net::SocketAddr,
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result};
use evenkeel_api::{
    assets::{AssetSet, Binary},
    diagnosis::Diagnosis,
    etcd::{
        Sockets,
        local_member::{LocalMember, Permission},
    },
    layout::Layout,
    membership::{Profile, Role},
    node_state::{NodeState, generations::Generation},
    status::Progress,
};
use evenkeel_assets::{Store, images::PAUSE};
use evenkeel_config::{Component, Problem};
use evenkeel_host::facts;
use evenkeel_pki::{CertificateAuthority, Secrets};
use evenkeel_plan::{
    certificates::{self, renewal},
    components::render::{self, ClientEndpoint, Inputs, ProcessSpec, Rendered, credentials},
    etcd::{self, data_directory::Preparation, local_members},
    host::{facts::Facts, platform::Platform},
    membership::join_state,
    network::ranges::Ranges,
    node::{
        address_change::{self, Cause},
        repairs::{Placed, Repair},
        secondary_address,
    },
};
use tokio::sync::watch;
use tracing::{info, warn};

use super::{
    address::AddressWatch,
    files::{self, IssuedCertificates},
    repairs, stored,
};
use crate::{
    clients::{Access, Clients, Controllers, EtcdAccess, Shared, SharedClients},
    etcd::data_directory,
    runtime::{
        background::Background,
        reconciler::{Fault, Waker},
    },
    unix_time,
};

/// A background refresh that takes longer makes the node unhealthy.
const DISK_ANSWERS_WITHIN: Duration = Duration::from_secs(30);

pub struct Local {
    pub layout: Layout,
    pub node: NodeState,
    /// What the files were last made to match. It outlasts a failed try, so that a full disk stops no restart.
    pub applied: Option<Applied>,
    /// How the last refresh went.
    pub progress: Progress,
    /// Absent on a worker, and on a controller that has yet to get them.
    pub secrets: Option<Secrets>,
    clients: watch::Sender<Option<Arc<Clients>>>,
    shared_clients: SharedClients,
    controllers: watch::Sender<Option<evenkeel_transport::Client>>,
    /// The addresses that the client for the controllers was made for.
    contacts: Option<Vec<SocketAddr>>,
    /// A controller that has announced a restore or its own new address. The node then talks to that one alone.
    pub announcing_controller: Option<SocketAddr>,
    pub address: AddressWatch,
    /// The data directories of each etcd member that have been set aside, oldest first.
    pub set_aside: BTreeMap<Component, Vec<PathBuf>>,
    /// The retired etcd members whose data has been cleared away since the loop's last own refresh.
    cleared_members: BTreeSet<Component>,
    placed: Placed,
    background_refresh: Option<Background<Box<Self>>>,
}

#[derive(Clone)]
pub struct Applied {
    pub generation: Generation,
    pub assets: AssetSet,
    pub platform: Platform,
    pub ranges: Ranges,
    pub specs: BTreeMap<Component, ProcessSpec>,
    pub profile: Profile,
    pub etcd_members: BTreeMap<Component, Sockets>,
    pub unreserved_memory: Option<u64>,
    /// A certificate that the operator has asked to replace is still in use.
    pub has_certificates_to_renew: bool,
    /// About CAs that expire, and about tools that are not installed.
    pub warnings: Vec<String>,
    local_members: BTreeMap<Component, LocalMember>,
}

impl Local {
    pub fn new(layout: Layout, node: NodeState) -> Self {
        let clients = watch::Sender::new(None);
        let controllers = watch::Sender::new(None);
        Self {
            layout,
            node,
            applied: None,
            progress: Progress::Pending,
            secrets: None,
            shared_clients: SharedClients::new(clients.subscribe()),
            clients,
            controllers,
            contacts: None,
            announcing_controller: None,
            address: AddressWatch::default(),
            set_aside: BTreeMap::new(),
            cleared_members: BTreeSet::new(),
            placed: Placed::default(),
            background_refresh: None,
        }
    }

    pub fn clients(&self) -> SharedClients {
        self.shared_clients.clone()
    }

    pub fn controllers(&self) -> Controllers {
        Shared(self.controllers.subscribe())
    }

    /// Changes the stored state, and returns whether a file was written. If both of its files are lost, it is written
    /// again from memory.
    pub fn update(&mut self, change: impl FnOnce(&mut NodeState)) -> Result<bool> {
        let refreshed_copy = self.background_refresh.as_mut().and_then(|refresh| refresh.wait().as_mut());
        let in_memory = self.node.clone();
        let (node, written) = stored::update_node(&self.layout, |found| {
            let mut node = stored::or_remembered(found, Some(in_memory))?.context("the node has no state")?;
            change(&mut node);
            Ok(node)
        })?;
        // Taking over that refresh's result must not bring the older state back.
        if let Some(copy) = refreshed_copy {
            copy.node = node.clone();
        }
        self.node = node;
        Ok(written)
    }

    /// Fails the condition `files` until the next refresh.
    pub fn note_error(&mut self, error: &anyhow::Error) {
        self.progress = Progress::Retrying(format!("{error:#}"));
    }

    /// Reads the stored state and the host's facts again, renders them, and makes the files match.
    pub fn refresh(&mut self) {
        self.finish_background_refresh();
        self.cleared_members.clear();
        let progress = match self.try_refresh() {
            Ok(()) if self.is_current() => Progress::Done(()),
            Ok(()) => Progress::Pending,
            Err(Fault::Transient(error)) => Progress::Retrying(format!("{error:#}")),
            Err(Fault::Permanent(diagnosis)) => Progress::Failed(diagnosis),
        };
        if progress != self.progress
            && let Some(reason) = progress.reason()
        {
            warn!("{reason}");
        }
        self.progress = progress;
        self.list_set_aside();
    }

    /// Refreshes a copy of this on another thread, unless that is still being done.
    ///
    /// There is one writer at a time: each method that writes to the disk first waits for that thread.
    pub fn refresh_in_background(&mut self, waker: &Waker) {
        if self.background_refresh.is_some() {
            return;
        }
        let mut copy = Box::new(Self {
            shared_clients: self.shared_clients.clone(),
            layout: self.layout.clone(),
            node: self.node.clone(),
            applied: self.applied.clone(),
            progress: self.progress.clone(),
            secrets: self.secrets.clone(),
            clients: self.clients.clone(),
            controllers: self.controllers.clone(),
            contacts: self.contacts.clone(),
            announcing_controller: self.announcing_controller,
            address: self.address.clone(),
            set_aside: BTreeMap::new(),
            cleared_members: BTreeSet::new(),
            // Only a refresh uses it.
            placed: mem::take(&mut self.placed),
            background_refresh: None,
        });
        self.background_refresh = Some(Background::start(waker, move || {
            copy.refresh();
            copy
        }));
    }

    /// Takes over the result of a background refresh, if there is one. Call it only at the start of a pass, so that
    /// all of a pass sees the same files.
    pub fn poll_background_refresh(&mut self) {
        let Some(refresh) = &mut self.background_refresh else { return };
        if refresh.is_finished() {
            self.finish_background_refresh();
        } else if refresh.age() > DISK_ANSWERS_WITHIN {
            let reason = "the check of the node's files does not finish; `dmesg` may show a hung disk";
            self.progress = Progress::Retrying(reason.into());
        }
    }

    fn finish_background_refresh(&mut self) {
        let Some(mut copy) = self.background_refresh.take().and_then(|mut refresh| refresh.wait().take()) else {
            return;
        };
        // The loop may have changed these meanwhile, and a refresh does not.
        copy.announcing_controller = self.announcing_controller;
        copy.address.is_vacant = self.address.is_vacant;
        copy.cleared_members = mem::take(&mut self.cleared_members);
        *self = *copy;
    }

    fn wait_for_background_refresh(&mut self) {
        if let Some(refresh) = &mut self.background_refresh {
            refresh.wait();
        }
    }

    fn list_set_aside(&mut self) {
        let members = self.etcd_directories().into_keys().chain(self.node.etcd.local_members.keys().copied());
        self.set_aside = members.map(|member| (member, data_directory::copies(&self.layout, member))).collect();
    }

    /// Call only while the member is not running. The directory is cleared before it is noted as the new member ID's.
    pub fn prepare_etcd(&mut self, member: Component) -> Result<()> {
        self.wait_for_background_refresh();
        let keep = self.node.generations.desired.config.cluster.etcd.repair.keep_set_aside;
        data_directory::prepare(&self.layout, member, self.node.etcd.local_member(member).past(), keep)?;
        self.list_set_aside();
        self.update(|node| node.etcd.local_members.entry(member).or_default().prepared()).map(drop)
    }

    /// Call only while the member is not running.
    pub fn clear_if_retired(&mut self, member: Component) -> Result<()> {
        let LocalMember { permission: Permission::Retired, member: id, .. } = self.node.etcd.local_member(member)
        else {
            return Ok(());
        };
        // It was retired by a restore and not by its peers, so it may have writes that nobody else has.
        let keeps_data = id.is_none();
        if self.cleared_members.contains(&member) {
            return Ok(());
        }
        self.wait_for_background_refresh();
        if keeps_data {
            data_directory::archive(&self.layout, member, 1)?;
        } else {
            data_directory::remove(&self.layout, member)?;
        }
        self.cleared_members.insert(member);
        Ok(())
    }

    /// What the node runs, unless it is out of its cluster.
    pub fn applied_in_cluster(&self) -> Option<&Applied> {
        if self.node.cluster.is_out() { None } else { self.applied.as_ref() }
    }

    /// The data directory of each etcd member that the node is to run.
    pub fn etcd_directories(&self) -> BTreeMap<Component, PathBuf> {
        let members = self.components().into_iter().filter(|component| component.is_etcd());
        members.map(|member| (member, self.layout.etcd_directory(member))).collect()
    }

    /// Whether the member's flags were rendered for the member ID that it has now.
    pub fn is_rendered_for_its_member_id(&self, member: Component) -> bool {
        let essentials = |local_member: &LocalMember| (local_member.added_member.clone(), local_member.bootstraps());
        let rendered = self.applied.as_ref().and_then(|applied| applied.local_members.get(&member));
        rendered.map(essentials) == self.node.etcd.local_members.get(&member).map(essentials)
    }

    /// A directory that cannot be read is not lost. The start then fails, with the cause.
    pub fn etcd_data_is_lost(&self, member: Component) -> bool {
        let Ok(found) = data_directory::found(&self.layout, member) else { return false };
        etcd::data_directory::prepare(self.node.etcd.local_member(member).past(), found) == Preparation::Refuse
    }

    /// What the node is to run now.
    pub fn components(&self) -> Vec<Component> {
        local_members::components_to_run(
            &self.node,
            self.applied.iter().flat_map(|applied| applied.specs.keys().copied()),
        )
    }

    /// The files are those of the desired generation.
    pub fn is_current(&self) -> bool {
        self.applied.as_ref().is_some_and(|applied| applied.generation == self.node.generations.desired)
    }

    /// Checks one binary alone, so that a damaged kubectl does not keep etcd from starting.
    pub fn has_binary(&self, component: Component) -> bool {
        self.applied.as_ref().is_some_and(|applied| self.has_named(&applied.assets, component.name()))
    }

    pub fn has(&self, binary: Binary) -> bool {
        self.node.generations.runnable().is_some_and(|(_, assets)| self.has_named(assets, binary.name()))
    }

    fn has_named(&self, assets: &AssetSet, name: &str) -> bool {
        let mut own = AssetSet { cni_plugins: BTreeMap::new(), extras: Vec::new(), ..assets.clone() };
        own.binaries.retain(|binary, _| binary.name() == name);
        Store::new(self.layout.store()).is_intact(&own)
    }

    fn try_refresh(&mut self) -> Result<(), Fault> {
        files::ensure_directories(&self.layout)?;
        if self.update(|_| ())? | self.refresh_secrets()? {
            repairs::report(Repair::File, "restored a stored file from its other copy".into());
        }
        let addresses = facts::addresses()?;
        self.follow_address(&addresses)?;
        self.follow_secondary_address(&addresses)?;
        // Once the operator has deleted its data too, the name is free for a new datastore.
        let gone = local_members::dropped_datastores(&self.node)
            .find(|member| data_directory::found(&self.layout, *member).is_ok_and(|found| !found.log));
        if let Some(member) = gone {
            self.update(|node| _ = node.etcd.local_members.remove(&member))?;
        }
        if local_members::lacks_auxiliaries(&self.node) {
            self.update(|node| {
                node.etcd.local_members.extend(Component::AUXILIARIES.map(|member| (member, LocalMember::default())))
            })?;
        }
        let contacts = self.announcing_controller.map_or_else(|| self.node.contacts(), |address| vec![address]);
        if self.contacts.as_ref() != Some(&contacts) {
            let pins = self.node.pins()?;
            self.controllers.send_replace(Some(evenkeel_transport::Client::to_controllers(
                &self.node.key,
                pins,
                contacts.clone(),
            )?));
            self.contacts = Some(contacts);
        }
        let can_render = self.node.cluster.is_admitted() && (self.node.role == Role::Worker || self.secrets.is_some());
        if !can_render {
            return Ok(());
        }
        let Some((generation, assets)) = self.node.generations.runnable() else { return Ok(()) };
        let mut platform =
            facts::platform(&self.layout, self.node.identity.address, &generation.config.cluster.network)?;
        // No file is written in maintenance, so containerd would restart for a drop-in and not get it.
        if let Some(applied) = self.applied.as_ref().filter(|_| self.node.cluster.is_in_maintenance()) {
            platform.containerd = applied.platform.containerd.clone();
        }
        let refuse = |problems: Vec<Problem>| {
            let details =
                problems.into_iter().map(|problem| problem.located(&generation.origins).to_string()).collect();
            Fault::Permanent(Diagnosis { details, ..Diagnosis::new("the stored config cannot be rendered") })
        };
        let ranges = Ranges::of(&generation.config.cluster.network).map_err(|problem| refuse(vec![problem]))?;
        let inputs = Inputs {
            config: &generation.config,
            document: generation.document,
            node_id: &self.node.id,
            identity: &self.node.identity,
            platform: &platform,
            layout: &self.layout,
            assets,
            secrets: self.secrets.as_ref(),
            place: &render::place(&self.node),
            ranges: &ranges,
            pod_subnet: self.node.pod_subnet,
            secondary_pod_subnet: self.node.secondary_pod_subnet,
            pause_image: PAUSE,
        };
        let rendered = render::render(&inputs).map_err(refuse)?;
        // In maintenance the operator may be editing our files. Only the list of controllers must stay true.
        let mut managed_files = Ok(Vec::new());
        if self.node.cluster.is_in_maintenance() && self.is_current() {
            let backends = self.layout.balancer_backends();
            if let Some(file) = rendered.files.get(&backends) {
                files::write(&backends, file, &self.placed)?;
            }
        } else {
            files::apply(&self.layout, &rendered, &self.placed)?;
            managed_files = files::apply_managed_files(&self.layout, &rendered, &self.placed);
            self.placed = Placed::of(&rendered.files);
        }
        let Some(issued) =
            files::ensure_certificates(&self.layout, &rendered, inputs.secrets, &self.node.certificates_to_renew)?
        else {
            return Ok(());
        };
        self.connect(&inputs, &rendered, &issued)?;
        let endpoints = rendered.endpoints().context("the node has no endpoints")?;
        let mut profile = join_state::profile(generation, endpoints, &platform.resolvers);
        profile.labels.extend(rendered.node_labels);
        let specs = renewal::with_certificates(rendered.processes, &issued);
        let expiring = self.secrets.iter().flat_map(|secrets| certificates::warnings(secrets, unix_time()));
        self.applied = Some(Applied {
            generation: generation.clone(),
            assets: assets.clone(),
            platform,
            ranges,
            specs,
            profile,
            etcd_members: rendered.etcd_members,
            unreserved_memory: rendered.unreserved_memory,
            has_certificates_to_renew: issued
                .values()
                .any(|certificate| renewal::is_marked_for_renewal(certificate, &self.node.certificates_to_renew)),
            warnings: expiring
                .chain(managed_files.iter().flatten().cloned())
                .chain(rendered.warnings)
                .chain(secondary_address::warning(&self.node, &addresses))
                .collect(),
            local_members: self.node.etcd.local_members.clone(),
        });
        // Only now, so that a file that cannot be written keeps no component from starting.
        managed_files.map(drop)
    }

    fn follow_address(&mut self, facts: &Facts) -> Result<(), Fault> {
        if let Some(due) = self.address.poll(&self.node, facts) {
            let from = self.node.identity.address;
            // A command may have changed the node meanwhile.
            self.update(|node| {
                if address_change::next_move(node, facts) == Some(due) {
                    due.apply(node);
                }
            })?;
            let message = format!("the node moves from {from} to {}, because {}", due.to, due.cause);
            match due.cause {
                _ if self.node.identity.address != due.to => {}
                Cause::Regained => repairs::report(Repair::Network, message),
                _ => info!("{message}"),
            }
            // So that the address no longer counts as missing.
            self.address.poll(&self.node, facts);
        }
        let noted = |node: &NodeState| address_change::noted(node, facts, unix_time());
        if noted(&self.node) != (self.node.interface.clone(), self.node.addresses.clone()) {
            self.update(|node| (node.interface, node.addresses) = noted(node))?;
        }
        if let Some(Err(problem)) = address_change::configured(&self.node, facts) {
            return Err(self.misfit(problem));
        }
        Ok(())
    }

    fn follow_secondary_address(&mut self, facts: &Facts) -> Result<(), Fault> {
        let due = self.address.poll_secondary(&self.node, facts).map_err(|problem| self.misfit(problem))?;
        let Some(due) = due else { return Ok(()) };
        // A command may have changed the node meanwhile.
        self.update(|node| {
            if secondary_address::next_change(node, facts) == Ok(Some(due)) {
                node.identity.secondary_address = due.to;
            }
        })?;
        info!("the node is now at {}", self.node.identity.addresses_text());
        Ok(())
    }

    fn misfit(&self, problem: Problem) -> Fault {
        let details = vec![problem.located(&self.node.generations.desired.origins).to_string()];
        Fault::Permanent(Diagnosis { details, ..Diagnosis::new("the config does not fit this host") })
    }

    /// Returns whether it had to restore one of the secrets' two files.
    fn refresh_secrets(&mut self) -> Result<bool, Fault> {
        if self.node.role == Role::Worker {
            return Ok(false);
        }
        let gone = || format!("{} is gone; restore it from a backup", self.layout.secrets_file().display());
        let found = stored::or_remembered(stored::secrets(&self.layout), self.secrets.clone());
        let secrets = match found.and_then(|found| found.with_context(gone)) {
            Ok(secrets) => secrets,
            // A controller that joined asks the others for them.
            Err(_) if self.node.cluster.inherited.is_some() && !self.node.cluster.is_alone() => return Ok(false),
            Err(error) => return Err(Fault::Permanent(Diagnosis::new(format!("{error:#}")))),
        };
        let secrets = self.secrets.insert(secrets);
        let restored = stored::save_secrets(&self.layout, secrets)?;
        let (lasting, in_use) = certificates::secrets_from(&self.node, secrets, unix_time())?;
        if lasting != *secrets {
            stored::save_secrets(&self.layout, &lasting)?;
        }
        *secrets = in_use;
        Ok(restored)
    }

    fn connect(&self, inputs: &Inputs, rendered: &Rendered, issued: &IssuedCertificates) -> Result<()> {
        let login = |name: &str| issued.get(name).cloned().context("the agent has no certificate");
        let etcd = |any_voter| {
            let trust = inputs.trusted(CertificateAuthority::Etcd)?;
            let login = login(credentials::AGENT_ETCD_CLIENT)?;
            anyhow::Ok(EtcdAccess { any_voter, trust, login, datastores: EtcdAccess::to_datastores(inputs, issued) })
        };
        let access = Access {
            api: rendered.endpoint(ClientEndpoint::AnyApi).context("the balancer has no address")?,
            api_trust: inputs.trusted(CertificateAuthority::Kubernetes)?,
            api_login: login(credentials::AGENT).or(login(credentials::KUBELET))?,
            node_login: login(credentials::KUBELET)?,
            proxy_login: login(credentials::PROXY)?,
            etcd: rendered.endpoint(ClientEndpoint::AnyEtcd).map(etcd).transpose()?,
        };
        if self.clients.borrow().as_ref().is_none_or(|clients| clients.access != access) {
            self.clients.send_replace(Some(Arc::new(Clients::new(access)?)));
        }
        Ok(())
    }
}
