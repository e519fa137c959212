//! The node's stored state, and the files that follow from it.

use std::{collections::BTreeMap, net::SocketAddr, sync::Arc};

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
use evenkeel_config::Component;
use evenkeel_host::facts;
use evenkeel_pki::{CertificateAuthority, Secrets};
use evenkeel_plan::{
    certificates::{self, renewal},
    components::render::{self, ClientEndpoint, Inputs, ProcessSpec, Rendered, credentials},
    etcd::{self, data_directory::Preparation},
    host::platform::Platform,
    membership::join_state,
    network::ranges::Ranges,
    node::repairs::{Placed, Repair},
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
    runtime::reconciler::Fault,
};
use evenkeel_plan::etcd::local_members;

pub struct Local {
    pub layout: Layout,
    pub node: NodeState,
    /// What the files were last made to match. It outlasts a failed try, so that a full disk stops no restart.
    pub applied: Option<Applied>,
    pub progress: Progress,
    /// Absent on a worker, and on a controller that has yet to get them.
    pub secrets: Option<Secrets>,
    clients: watch::Sender<Option<Arc<Clients>>>,
    shared_clients: SharedClients,
    controllers: watch::Sender<Option<evenkeel_transport::Client>>,
    /// What the client for the controllers was made for.
    contacts: Option<Vec<SocketAddr>>,
    /// A controller that the node is to turn to before all others, because it has news.
    pub herald: Option<SocketAddr>,
    pub address: AddressWatch,
    placed: Placed,
}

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
    /// Of CAs that expire, and of tools that are not installed.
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
            herald: None,
            address: AddressWatch::default(),
            placed: Placed::default(),
        }
    }

    pub fn clients(&self) -> SharedClients {
        self.shared_clients.clone()
    }

    pub fn controllers(&self) -> Controllers {
        Shared(self.controllers.subscribe())
    }

    /// Changes the stored state. If both of its files are lost, it is written again from memory.
    pub fn update(&mut self, change: impl FnOnce(&mut NodeState)) -> Result<bool> {
        let in_memory = self.node.clone();
        let written;
        (self.node, written) = stored::update_node(&self.layout, |found| {
            let mut node = stored::or_remembered(found, Some(in_memory))?.context("the node has no state")?;
            change(&mut node);
            Ok(node)
        })?;
        Ok(written)
    }

    /// Reads everything again and puts the files right.
    pub fn refresh(&mut self) {
        let progress = match self.try_refresh() {
            Ok(()) if self.is_current() => Progress::Done(()),
            Ok(()) => Progress::Pending,
            Err(Fault::Passing(error)) => Progress::Retrying(format!("{error:#}")),
            Err(Fault::Lasting(diagnosis)) => Progress::Failed(diagnosis),
        };
        match &progress {
            _ if progress == self.progress => {}
            Progress::Retrying(message) | Progress::Failed(Diagnosis { message, .. }) => warn!("{message}"),
            _ => {}
        }
        self.progress = progress;
    }

    /// Call only while the member is not running. The directory is cleared before it is noted as the new seat's.
    pub fn prepare_etcd(&mut self, member: Component) -> Result<()> {
        let keep = self.node.generations.desired.config.cluster.etcd.repair.keep_set_aside;
        data_directory::prepare(&self.layout, member, self.node.etcd.local_member(member).past(), keep)?;
        self.update(|node| node.etcd.local_members.entry(member).or_default().prepared()).map(drop)
    }

    /// Call only while the member is not running.
    pub fn clear_if_retired(&self, member: Component) -> Result<()> {
        match self.node.etcd.local_member(member) {
            // It was retired by a restore and not by its peers, so it may have writes that nobody else has.
            LocalMember { permission: Permission::Retired, member: None, .. } => {
                data_directory::shelve(&self.layout, member, 1).map(drop)
            }
            LocalMember { permission: Permission::Retired, .. } => data_directory::remove(&self.layout, member),
            _ => Ok(()),
        }
    }

    /// Whether the member's flags were rendered for the seat that it has now.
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
            info!("restored a stored file from its other copy");
            repairs::count(Repair::File);
        }
        self.follow_address()?;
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
        let contacts = self.herald.map_or_else(|| self.node.contacts(), |herald| vec![herald]);
        if self.contacts.as_ref() != Some(&contacts) {
            let pins = self.node.pins()?;
            self.controllers.send_replace(Some(evenkeel_transport::Client::to_controllers(
                &self.node.key,
                pins,
                contacts.clone(),
            )?));
            self.contacts = Some(contacts);
        }
        let has_its_part =
            self.node.cluster.is_admitted() && (self.node.role == Role::Worker || self.secrets.is_some());
        let Some((generation, assets)) = self.node.generations.runnable().filter(|_| has_its_part) else {
            return Ok(());
        };
        let platform = facts::platform(&self.layout, self.node.identity.address)?;
        let refuse = |problems: Vec<evenkeel_config::Problem>| {
            let details =
                problems.into_iter().map(|problem| problem.located(&generation.origins).to_string()).collect();
            Fault::Lasting(Diagnosis { details, ..Diagnosis::new("the stored config cannot be rendered") })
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
            pause_image: PAUSE,
        };
        let rendered = render::render(&inputs).map_err(refuse)?;
        // In maintenance the operator may be editing our files. Only the list of controllers must stay true.
        let mut managed_files = Ok(Vec::new());
        if self.node.cluster.is_in_maintenance() && self.is_current() {
            let backends = self.layout.balancer_backends();
            rendered.files.get(&backends).map(|file| files::write(&backends, file, &self.placed)).transpose()?;
        } else {
            files::apply(&self.layout, &rendered, &self.placed)?;
            managed_files = files::apply_managed_files(&self.layout, &rendered, &self.placed);
            self.placed = Placed::of(&rendered.files);
        }
        let Some(certificate_specs) =
            files::certificate_specs(&self.layout, &rendered, inputs.secrets, &self.node.certificates_to_renew)?
        else {
            return Ok(());
        };
        self.connect(&inputs, &rendered, &certificate_specs)?;
        let endpoints = rendered.endpoints().context("the node has no endpoints")?;
        let profile = join_state::profile(generation, endpoints, &platform.resolvers);
        let specs = renewal::with_certificates(rendered.processes, &certificate_specs);
        let expiring = self.secrets.iter().flat_map(|it| certificates::warnings(it, crate::unix_time()));
        self.applied = Some(Applied {
            generation: generation.clone(),
            assets: assets.clone(),
            platform,
            ranges,
            specs,
            profile,
            etcd_members: rendered.etcd_members,
            unreserved_memory: rendered.unreserved_memory,
            has_certificates_to_renew: certificate_specs.values().any(|certificate_spec| {
                renewal::is_marked_for_renewal(certificate_spec, &self.node.certificates_to_renew)
            }),
            warnings: expiring.chain(managed_files.iter().flatten().cloned()).collect(),
            local_members: self.node.etcd.local_members.clone(),
        });
        // Only now, so that a file that cannot be written keeps no component from starting.
        Ok(managed_files.map(drop)?)
    }

    fn follow_address(&mut self) -> Result<()> {
        let Some((address, interface)) = self.address.news(&self.node)? else { return Ok(()) };
        if address != self.node.identity.address {
            info!("the host has lost the address {}, and the node moves to {address}", self.node.identity.address);
        }
        self.update(|node| (node.identity.address, node.interface) = (address, interface))?;
        // The host has the address that the node has now.
        self.address.news(&self.node).map(drop)
    }

    /// Says whether it had to write one of their two files.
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
            Err(error) => return Err(Fault::Lasting(Diagnosis::new(format!("{error:#}")))),
        };
        let secrets = self.secrets.insert(secrets);
        let restored = stored::save_secrets(&self.layout, secrets)?;
        let (lasting, in_use) = certificates::secrets_from(&self.node, secrets, crate::unix_time())?;
        if lasting != *secrets {
            stored::save_secrets(&self.layout, &lasting)?;
        }
        *secrets = in_use;
        Ok(restored)
    }

    fn connect(&self, inputs: &Inputs, rendered: &Rendered, certificate_specs: &IssuedCertificates) -> Result<()> {
        let login = |name: &str| certificate_specs.get(name).cloned().context("the agent has no certificate");
        let etcd = |any_voter| {
            let trust = inputs.trusted(CertificateAuthority::Etcd)?;
            let login = login(credentials::AGENT_ETCD_CLIENT)?;
            anyhow::Ok(EtcdAccess {
                any_voter,
                trust,
                login,
                datastores: EtcdAccess::to_datastores(inputs, certificate_specs),
            })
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
