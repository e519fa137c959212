//! The node's stored state, and the files that follow from it.

use std::{collections::BTreeMap, net::SocketAddr, sync::Arc};

use anyhow::{Context, Result};
use evenkeel_assets::{Store, images::PAUSE};
use evenkeel_config::Component;
use evenkeel_host::facts;
use evenkeel_pki::{Authority, Secrets};
use evenkeel_plan::{
    assets::{AssetSet, Program},
    certificates,
    diagnose::Diagnosis,
    etcd_data::{self, Preparation},
    holding::{Holding, Right},
    layout::Layout,
    node_state::{Generation, NodeState},
    platform::Platform,
    post::Sockets,
    ranges::Ranges,
    render::{self, Door, Inputs, ProcessSpec, Rendered, credentials},
    renewal,
    repairs::Placed,
    roster::{Profile, Role},
    standing,
    status::Progress,
};
use tokio::sync::watch;
use tracing::{info, warn};

use crate::{
    address::AddressWatch,
    clients::{Access, Clients, Controllers, EtcdAccess, Shared, SharedClients},
    disk::{self, Leaves},
    etcd_folder,
    repairs::{self, Repair},
    stored,
    worker::Fault,
};

pub struct Local {
    pub layout: Layout,
    pub node: NodeState,
    /// What the files were last made to match. It outlasts a failed try, so that a full disk stops no restart.
    pub applied: Option<Applied>,
    pub progress: Progress,
    /// Absent on a worker, and on a controller that has yet to get them.
    pub secrets: Option<Secrets>,
    clients: watch::Sender<Option<Arc<Clients>>>,
    controllers: watch::Sender<Option<evenkeel_wire::Client>>,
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
    pub posts: BTreeMap<Component, Sockets>,
    pub unreserved_memory: Option<u64>,
    /// A leaf that the operator has asked to replace is still in use.
    pub has_worn_leaves: bool,
    /// Of authorities that expire, and of tools that are not installed.
    pub warnings: Vec<String>,
    holdings: BTreeMap<Component, Holding>,
}

impl Local {
    pub fn new(layout: Layout, node: NodeState) -> Self {
        let (clients, controllers) = (watch::Sender::new(None), watch::Sender::new(None));
        Self {
            layout,
            node,
            applied: None,
            progress: Progress::Pending,
            secrets: None,
            clients,
            controllers,
            contacts: None,
            herald: None,
            address: AddressWatch::default(),
            placed: Placed::default(),
        }
    }

    pub fn clients(&self) -> SharedClients {
        Shared(self.clients.subscribe())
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

    /// Call only while the member is not running. The folder is cleared before it is noted as the new seat's.
    pub fn prepare_etcd(&mut self, member: Component) -> Result<()> {
        let keep = self.node.desired.config.cluster.etcd.repair.keep_set_aside;
        etcd_folder::prepare(&self.layout, member, self.node.holding(member).past(), keep)?;
        self.update(|node| node.holdings.entry(member).or_default().prepared()).map(drop)
    }

    /// Call only while the member is not running.
    pub fn clear_if_retired(&self, member: Component) -> Result<()> {
        match self.node.holding(member) {
            // It was retired by a restore and not by its peers, so it may have writes that nobody else has.
            Holding { right: Right::Retired, member: None, .. } => {
                etcd_folder::shelve(&self.layout, member, 1).map(drop)
            }
            Holding { right: Right::Retired, .. } => etcd_folder::remove(&self.layout, member),
            _ => Ok(()),
        }
    }

    /// Whether the member's flags were rendered for the seat that it has now.
    pub fn is_rendered_for_its_seat(&self, member: Component) -> bool {
        let essentials = |holding: &Holding| (holding.seat.clone(), holding.founds());
        let rendered = self.applied.as_ref().and_then(|applied| applied.holdings.get(&member));
        rendered.map(essentials) == self.node.holdings.get(&member).map(essentials)
    }

    /// A folder that cannot be read is not lost. The start then fails, with the cause.
    pub fn etcd_data_is_lost(&self, member: Component) -> bool {
        let Ok(found) = etcd_folder::found(&self.layout, member) else { return false };
        etcd_data::prepare(self.node.holding(member).past(), found) == Preparation::Refuse
    }

    /// What the node is to run now.
    pub fn components(&self) -> Vec<Component> {
        self.node.components(self.applied.iter().flat_map(|applied| applied.specs.keys().copied()))
    }

    /// The files are those of the desired generation.
    pub fn is_current(&self) -> bool {
        self.applied.as_ref().is_some_and(|applied| applied.generation == self.node.desired)
    }

    /// Checks one program alone, so that a damaged kubectl does not keep etcd from starting.
    pub fn has_program(&self, component: Component) -> bool {
        self.applied.as_ref().is_some_and(|applied| self.has_named(&applied.assets, component.name()))
    }

    pub fn has(&self, program: Program) -> bool {
        self.node.runnable().is_some_and(|(_, assets)| self.has_named(assets, program.name()))
    }

    fn has_named(&self, assets: &AssetSet, name: &str) -> bool {
        let mut own = AssetSet { cni_plugins: BTreeMap::new(), extras: Vec::new(), ..assets.clone() };
        own.programs.retain(|program, _| program.name() == name);
        Store::new(self.layout.store()).is_intact(&own)
    }

    fn try_refresh(&mut self) -> Result<(), Fault> {
        disk::ensure_folders(&self.layout)?;
        if self.update(|_| ())? | self.refresh_secrets()? {
            info!("restored a stored file from its other copy");
            repairs::count(Repair::File);
        }
        self.follow_address()?;
        // Once the operator has deleted its data too, the name is free for a new datastore.
        let gone = self
            .node
            .dropped_datastores()
            .find(|member| etcd_folder::found(&self.layout, *member).is_ok_and(|found| !found.log));
        if let Some(member) = gone {
            self.update(|node| _ = node.holdings.remove(&member))?;
        }
        if self.node.lacks_auxiliaries() {
            self.update(|node| {
                node.holdings.extend(Component::AUXILIARIES.map(|member| (member, Holding::default())))
            })?;
        }
        let contacts = self.herald.map_or_else(|| self.node.contacts(), |herald| vec![herald]);
        if self.contacts.as_ref() != Some(&contacts) {
            let pins = self.node.pins()?;
            self.controllers.send_replace(Some(evenkeel_wire::Client::to_controllers(
                &self.node.key,
                pins,
                contacts.clone(),
            )?));
            self.contacts = Some(contacts);
        }
        let has_its_part = self.node.is_admitted() && (self.node.role == Role::Worker || self.secrets.is_some());
        let Some((generation, assets)) = self.node.runnable().filter(|_| has_its_part) else { return Ok(()) };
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
            place: &self.node.place(),
            ranges: &ranges,
            pod_subnet: self.node.pod_subnet,
            pause_image: PAUSE,
        };
        let rendered = render::render(&inputs).map_err(refuse)?;
        // In maintenance the operator may be editing our files. Only the list of controllers must stay true.
        let mut guests = Ok(Vec::new());
        if self.node.is_in_maintenance() && self.is_current() {
            let backends = self.layout.balancer_backends();
            rendered.files.get(&backends).map(|file| disk::write(&backends, file, &self.placed)).transpose()?;
        } else {
            disk::apply(&self.layout, &rendered, &self.placed)?;
            guests = disk::apply_guests(&self.layout, &rendered, &self.placed);
            self.placed = Placed::of(&rendered.files);
        }
        let Some(leaves) = disk::leaves(&self.layout, &rendered, inputs.secrets, &self.node.worn_leaves)? else {
            return Ok(());
        };
        self.connect(&inputs, &rendered, &leaves)?;
        let endpoints = rendered.endpoints().context("the node has no endpoints")?;
        let profile = standing::profile(generation, endpoints, &platform.resolvers);
        let specs = renewal::with_leaves(rendered.processes, &leaves);
        let expiring = self.secrets.iter().flat_map(|it| certificates::warnings(it, crate::unix_time()));
        self.applied = Some(Applied {
            generation: generation.clone(),
            assets: assets.clone(),
            platform,
            ranges,
            specs,
            profile,
            posts: rendered.posts,
            unreserved_memory: rendered.unreserved_memory,
            has_worn_leaves: leaves.values().any(|leaf| renewal::is_worn(leaf, &self.node.worn_leaves)),
            warnings: expiring.chain(guests.iter().flatten().cloned()).collect(),
            holdings: self.node.holdings.clone(),
        });
        // Only now, so that a file that cannot be written keeps no component from starting.
        Ok(guests.map(drop)?)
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
            Err(_) if self.node.inherited.is_some() && !self.node.is_alone() => return Ok(false),
            Err(error) => return Err(Fault::Lasting(Diagnosis::new(format!("{error:#}")))),
        };
        let secrets = self.secrets.insert(secrets);
        let restored = stored::save_secrets(&self.layout, secrets)?;
        let (lasting, in_use) = self.node.secrets_from(secrets, crate::unix_time())?;
        if lasting != *secrets {
            stored::save_secrets(&self.layout, &lasting)?;
        }
        *secrets = in_use;
        Ok(restored)
    }

    fn connect(&self, inputs: &Inputs, rendered: &Rendered, leaves: &Leaves) -> Result<()> {
        let login = |name: &str| leaves.get(name).cloned().context("the agent has no certificate");
        let etcd = |any_voter| {
            let (trust, login) = (inputs.trusted(Authority::Etcd)?, login(credentials::AGENT_ETCD_CLIENT)?);
            anyhow::Ok(EtcdAccess { any_voter, trust, login, datastores: EtcdAccess::to_datastores(inputs, leaves) })
        };
        let access = Access {
            api: rendered.door(Door::AnyApi).context("the balancer has no address")?,
            api_trust: inputs.trusted(Authority::Kubernetes)?,
            api_login: login(credentials::AGENT).or(login(credentials::KUBELET))?,
            node_login: login(credentials::KUBELET)?,
            proxy_login: login(credentials::PROXY)?,
            etcd: rendered.door(Door::AnyEtcd).map(etcd).transpose()?,
        };
        if self.clients.borrow().as_ref().is_none_or(|clients| clients.access != access) {
            self.clients.send_replace(Some(Arc::new(Clients::new(access)?)));
        }
        Ok(())
    }
}
