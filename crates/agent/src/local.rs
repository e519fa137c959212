//! The node's stored state, and the files that follow from it.

use std::{collections::BTreeMap, net::SocketAddr, sync::Arc};

use anyhow::{Context, Result};
use evenkeel_assets::{Store, images::PAUSE};
use evenkeel_config::Component;
use evenkeel_host::facts;
use evenkeel_pki::{Authority, Secrets};
use evenkeel_plan::{
    assets::AssetSet,
    diagnose::Diagnosis,
    layout::Layout,
    node_state::{Generation, NodeState},
    platform::Platform,
    ranges::Ranges,
    render::{self, Door, Inputs, ProcessSpec, Rendered, credentials},
    roster::{Profile, Role},
    standing,
    status::Progress,
};
use tokio::sync::watch;
use tracing::{info, warn};

use crate::{
    clients::{Access, Clients, Controllers, EtcdAccess, Shared, SharedClients, cluster_client},
    disk::{self, Leaves},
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
}

pub struct Applied {
    pub generation: Generation,
    pub assets: AssetSet,
    pub platform: Platform,
    pub ranges: Ranges,
    pub specs: BTreeMap<Component, ProcessSpec>,
    pub profile: Profile,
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

    /// Call only while etcd is not running. The folder is cleared before it is noted as the new seat's, never after.
    pub fn prepare_etcd(&mut self) -> Result<()> {
        disk::prepare_etcd(&self.layout, self.node.etcd_past())?;
        let seat = self.node.seat.as_ref().map(|seat| seat.id.clone());
        self.update(|node| node.seated = seat).map(drop)
    }

    /// The files are those of the desired generation.
    pub fn is_current(&self) -> bool {
        self.applied.as_ref().is_some_and(|applied| applied.generation == self.node.desired)
    }

    /// Checks one program alone, so that a damaged kubectl does not keep etcd from starting.
    pub fn has_program(&self, component: Component) -> bool {
        self.applied.as_ref().is_some_and(|applied| {
            let mut own = AssetSet { cni_plugins: BTreeMap::new(), ..applied.assets.clone() };
            own.programs.retain(|program, _| program.name() == component.name());
            Store::new(self.layout.store()).is_intact(&own)
        })
    }

    fn try_refresh(&mut self) -> Result<(), Fault> {
        disk::ensure_folders(&self.layout)?;
        if self.update(|_| ())? | self.refresh_secrets()? {
            info!("restored a stored file from its other copy");
        }
        if self.contacts.as_ref() != Some(&self.node.contacts()) {
            self.controllers.send_replace(Some(cluster_client(&self.node)?));
            self.contacts = Some(self.node.contacts());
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
        if self.node.is_in_maintenance() && self.is_current() {
            let backends = self.layout.balancer_backends();
            rendered.files.get(&backends).map(|file| disk::write(&backends, &file.content, file.mode)).transpose()?;
        } else {
            disk::apply(&self.layout, &rendered)?;
        }
        let Some(leaves) = disk::leaves(&self.layout, &rendered, inputs.secrets)? else { return Ok(()) };
        self.connect(&inputs, &rendered, &leaves)?;
        let endpoints = rendered.endpoints().context("the node has no endpoints")?;
        let profile = standing::profile(generation, endpoints, &platform.resolvers);
        let specs = render::with_leaves(rendered.processes, &leaves);
        self.applied =
            Some(Applied { generation: generation.clone(), assets: assets.clone(), platform, ranges, specs, profile });
        Ok(())
    }

    /// Says whether it had to write one of their two files.
    fn refresh_secrets(&mut self) -> Result<bool, Fault> {
        if self.node.role == Role::Worker {
            return Ok(false);
        }
        let gone = || format!("{} is gone; restore it from a backup", self.layout.secrets_file().display());
        let found = stored::or_remembered(stored::secrets(&self.layout), self.secrets.clone());
        let secrets = match found.and_then(|found| found.with_context(gone)) {
            Ok(secrets) => self.secrets.insert(secrets),
            // A controller that joined asks the others for them.
            Err(_) if self.node.inherited.is_some() && !self.node.is_alone() => return Ok(false),
            Err(error) => return Err(Fault::Lasting(Diagnosis::new(format!("{error:#}")))),
        };
        Ok(stored::save_secrets(&self.layout, secrets)?)
    }

    fn connect(&self, inputs: &Inputs, rendered: &Rendered, leaves: &Leaves) -> Result<()> {
        let login = |name| leaves.get(name).cloned().context("the agent has no certificate");
        let etcd = |any_voter| {
            let (trust, login) = (inputs.trusted(Authority::Etcd)?, login(credentials::AGENT_ETCD_CLIENT)?);
            anyhow::Ok(EtcdAccess { any_voter, trust, login })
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
