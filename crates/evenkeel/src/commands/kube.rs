//! `evenkeel kubeconfig` and `evenkeel kubectl`.

mod merge;

use std::{
    ffi::OsString,
    net::SocketAddr,
    os::unix::process::CommandExt,
    path::PathBuf,
    process::{Command, ExitCode},
    time::Duration,
};

use evenkeel_agent::node::stored;
use evenkeel_api::{
    assets::Binary,
    layout::{Layout, RUN},
    membership::Role,
    node_state::NodeState,
};
use evenkeel_config::Component;
use evenkeel_pki::{Access, CertificateAuthority};
use evenkeel_plan::{certificates, components::render::credentials::ADMIN};
use serde_json::Value;
use url::Url;

use crate::{
    failure::{Failure, Outcome},
    output, session,
};

#[derive(Default, clap::Args)]
pub struct Kubeconfig {
    /// One context for this URL, such as an outside load balancer's, instead of one for each controller. Its host must
    /// be in the certificate: see api.extraNames
    #[arg(long, value_name = "URL")]
    server: Option<Url>,
    /// Credentials for this user, who may do only what RBAC allows [default: an administrator's]
    #[arg(long, value_name = "NAME")]
    user: Option<String>,
    /// A group of the user's. It can be given twice
    #[arg(long, value_name = "GROUP", requires = "user")]
    group: Vec<String>,
    /// How long the credentials last. They cannot be revoked [default: 1h for a user, else certificates.lifetime]
    #[arg(long, value_name = "TIME", value_parser = lifetime)]
    ttl: Option<Duration>,
    /// Add it to this kubeconfig, as its current context [default: the first of $KUBECONFIG, or ~/.kube/config]
    #[arg(long, value_name = "FILE")]
    merge: Option<Option<PathBuf>>,
}

const USER_LIFETIME: Duration = Duration::from_hours(1);

fn lifetime(text: &str) -> Result<Duration, String> {
    let lifetime = humantime::parse_duration(text).map_err(|error| error.to_string())?;
    let is_sane = (Duration::from_secs(1)..=Duration::from_hours(87_600)).contains(&lifetime);
    if is_sane { Ok(lifetime) } else { Err("choose from 1s to 87600h".into()) }
}

fn not_yet() -> Failure {
    Failure::new("the node has not come that far yet").hint("`evenkeel up` waits until it has")
}

fn this_controller() -> Result<(Layout, NodeState), Failure> {
    let (layout, node) = session::this_node()?;
    if let Some(why) = node.cluster.why_out() {
        return Err(why.into());
    }
    if node.role == Role::Worker {
        return Err(Failure::new("this node is a worker, and holds no administrator's credentials")
            .hint("run the command on a controller"));
    }
    Ok((layout, node))
}

impl Kubeconfig {
    pub fn run(mut self) -> Outcome {
        match self.merge.take() {
            Some(file) => merge::into(&self.issue()?, file)?,
            None => output::data(self.issue()?)?,
        }
        Ok(ExitCode::SUCCESS)
    }

    pub fn issue(self) -> Result<String, Failure> {
        if let Some(url) = self.server.as_ref().filter(|url| url.scheme() != "https") {
            return Err(Failure::bad_input(format!("`{url}` is not an https URL")));
        }
        let person = self.user.as_ref().map(|user| certificates::user_certificate(user, &self.group, USER_LIFETIME));
        let person = person.transpose().map_err(|refusal| Failure::from(refusal).into_bad_input())?;
        let (layout, node) = this_controller()?;
        let (generation, _) = node.generations.runnable().ok_or_else(not_yet)?;
        let rendered = super::config::render_stored(&node, generation)?;
        let api = rendered.address_of(Component::KubeApiserver).ok_or_else(not_yet)?;
        let admin = rendered.certificate_specs.get(ADMIN).ok_or_else(not_yet)?;
        let cluster = &generation.config.cluster.name;
        let mut spec = person.unwrap_or_else(|| admin.clone());
        spec.lifetime = self.ttl.unwrap_or(spec.lifetime);
        let contexts = match self.server {
            Some(url) => vec![(cluster.clone(), url.as_str().trim_end_matches('/').into())],
            None => (api_servers(&node, api.port()).into_iter())
                .map(|(name, address)| (format!("{cluster}-{name}"), format!("https://{address}")))
                .collect(),
        };
        if contexts.is_empty() {
            return Err(not_yet());
        }
        // A new certificate is issued, because the node's own may have only a third of its lifetime left.
        let secrets = stored::secrets(&layout)?.ok_or_else(not_yet)?;
        let issue = || {
            let credential = spec.issue(&secrets.ca(spec.ca)?.active, None, evenkeel_agent::unix_time())?;
            let access =
                Access::Embedded { ca: &secrets.trusted(CertificateAuthority::Kubernetes)?, credential: &credential };
            let document = evenkeel_pki::kubeconfig(cluster, "", self.user.as_deref().unwrap_or(ADMIN), &access);
            anyhow::Ok(serde_saphyr::to_string(&with_contexts(document, &contexts))?)
        };
        Ok(issue()?)
    }
}

/// Each serving controller's, this node's first.
fn api_servers(node: &NodeState, own_port: u16) -> Vec<(&str, SocketAddr)> {
    let mut servers = Vec::new();
    if node.serves() {
        servers.push((node.identity.name.as_str(), (node.identity.address, own_port).into()));
    }
    let others = node.cluster.membership_view.iter().flat_map(|view| &view.controllers);
    let others = others.filter(|other| other.id != node.id && other.phase.serves());
    servers.extend(others.filter_map(|other| Some((other.name.as_str(), other.endpoints.control_plane?.api))));
    servers
}

/// Repeats the document's one context for each name and server. The first becomes the current one.
fn with_contexts(mut document: Value, wanted: &[(String, String)]) -> Value {
    let copies = wanted.iter().map(|(name, server)| {
        let mut cluster = document["clusters"][0].clone();
        let mut context = document["contexts"][0].clone();
        cluster["name"] = name.as_str().into();
        cluster["cluster"]["server"] = server.as_str().into();
        context["name"] = name.as_str().into();
        context["context"]["cluster"] = name.as_str().into();
        (cluster, context)
    });
    let (clusters, contexts): (Vec<_>, Vec<_>) = copies.unzip();
    document["clusters"] = clusters.into();
    document["contexts"] = contexts.into();
    document["current-context"] = document["contexts"][0]["name"].clone();
    document
}

#[derive(clap::Args)]
#[command(disable_help_flag = true)]
pub struct Kubectl {
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    args: Vec<OsString>,
}

impl Kubectl {
    pub fn run(self) -> Outcome {
        let (layout, node) = this_controller()?;
        let kubectl = node
            .generations
            .runnable()
            .and_then(|(_, assets)| assets.binaries.get(&Binary::Kubectl))
            .ok_or_else(not_yet)?;
        let path = layout.asset(kubectl.sha256, Binary::Kubectl.name());
        let mut command = Command::new(&path);
        // Always this node's cluster, whatever the shell points at. `--kubeconfig` still overrules it.
        command
            .args(self.args)
            .env("KUBECONFIG", layout.admin_kubeconfig())
            .env("KUBECACHEDIR", format!("{RUN}/kubectl"));
        let no_proxy =
            ["NO_PROXY", "no_proxy"].into_iter().find_map(|name| std::env::var(name).ok()).unwrap_or_default();
        let error = command.env("NO_PROXY", format!("{no_proxy},{}", node.identity.address)).exec();
        Err(Failure::new(format!("cannot run {}: {error}", path.display()))
            .hint("`evenkeel up` repairs the asset store"))
    }
}
