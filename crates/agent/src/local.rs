//! The node's stored state, and the files that follow from it.

use std::{collections::BTreeMap, sync::Arc};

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
    render::{self, Inputs, ProcessSpec, Rendered, credentials},
    status::Progress,
};
use tokio::sync::watch;
use tracing::{info, warn};

use crate::{
    clients::{Access, Clients, SharedClients},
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
    clients: watch::Sender<Option<Arc<Clients>>>,
}

pub struct Applied {
    pub generation: Generation,
    pub assets: AssetSet,
    pub secrets: Secrets,
    pub platform: Platform,
    pub ranges: Ranges,
    pub specs: BTreeMap<Component, ProcessSpec>,
}

impl Local {
    pub fn new(layout: Layout, node: NodeState) -> Self {
        Self { layout, node, applied: None, progress: Progress::Pending, clients: watch::Sender::new(None) }
    }

    pub fn clients(&self) -> SharedClients {
        SharedClients(self.clients.subscribe())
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
        let in_memory = self.applied.as_ref().map(|applied| applied.secrets.clone());
        let gone = || format!("{} is gone; restore it from a backup", self.layout.secrets_file().display());
        let secrets =
            stored::or_remembered(stored::secrets(&self.layout), in_memory).and_then(|found| found.with_context(gone));
        let secrets = secrets.map_err(|error| Fault::Lasting(Diagnosis::new(format!("{error:#}"))))?;
        if self.update(|_| ())? | stored::save_secrets(&self.layout, &secrets)? {
            info!("restored a stored file from its other copy");
        }
        let Some((generation, assets)) = self.node.runnable() else { return Ok(()) };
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
            secrets: &secrets,
            ranges: &ranges,
            pod_subnet: self.node.pod_subnet,
            pause_image: PAUSE,
        };
        let rendered = render::render(&inputs).map_err(refuse)?;
        let leaves = disk::apply(&self.layout, &rendered, &secrets)?;
        self.connect(&rendered, &leaves, &secrets)?;
        let specs = render::with_leaves(rendered.processes, &leaves);
        self.applied =
            Some(Applied { generation: generation.clone(), assets: assets.clone(), secrets, platform, ranges, specs });
        Ok(())
    }

    fn connect(&self, rendered: &Rendered, leaves: &Leaves, secrets: &Secrets) -> Result<()> {
        let login = |name| leaves.get(name).cloned().context("the agent has no certificate");
        let address = |component| rendered.address_of(component).with_context(|| format!("{component} has no address"));
        let access = Access {
            api: address(Component::KubeApiserver)?,
            api_trust: secrets.trusted(Authority::Kubernetes)?,
            api_login: login(credentials::AGENT)?,
            etcd: address(Component::Etcd)?,
            etcd_trust: secrets.trusted(Authority::Etcd)?,
            etcd_login: login(credentials::AGENT_ETCD_CLIENT)?,
        };
        if self.clients.borrow().as_ref().is_none_or(|clients| clients.access != access) {
            self.clients.send_replace(Some(Arc::new(Clients::new(access)?)));
        }
        Ok(())
    }
}
