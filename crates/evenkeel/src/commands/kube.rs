//! `evenkeel kubeconfig` and `evenkeel kubectl`.

use std::{
    ffi::OsString,
    net::SocketAddr,
    os::unix::process::CommandExt,
    process::{Command, ExitCode},
};

use evenkeel_agent::stored;
use evenkeel_config::Component;
use evenkeel_pki::{Access, Authority};
use evenkeel_plan::{
    assets::Program,
    layout::{Layout, RUN},
    node_state::NodeState,
    render::{self, credentials::ADMIN},
    roster::Role,
    standing,
};
use serde_json::Value;
use url::Url;

use crate::{
    failure::{Failure, Outcome},
    output, session,
};

#[derive(clap::Args)]
pub struct Kubeconfig {
    /// One context for this URL, such as an outside load balancer's, instead of one for each controller. Its host must
    /// be in the certificate: see api.extraNames
    #[arg(long, value_name = "URL")]
    server: Option<Url>,
}

fn not_yet() -> Failure {
    Failure::new("the node has not come that far yet").hint("`evenkeel up` waits until it has")
}

fn this_controller() -> Result<(Layout, NodeState), Failure> {
    match session::this_node()? {
        (_, node) if node.is_out() => Err(standing::removed().into()),
        (_, node) if node.role == Role::Worker => {
            Err(Failure::new("this node is a worker, and holds no administrator's credentials")
                .hint("run the command on a controller"))
        }
        found => Ok(found),
    }
}

impl Kubeconfig {
    pub fn run(self) -> Outcome {
        if let Some(url) = self.server.as_ref().filter(|url| url.scheme() != "https") {
            return Err(Failure::bad_input(format!("`{url}` is not an https URL")));
        }
        let (layout, node) = this_controller()?;
        let (generation, _) = node.runnable().ok_or_else(not_yet)?;
        let rendered = render::preview(&generation.config, generation.document, &node.identity, node.role)
            .map_err(|problems| Failure::bad_config(&problems))?;
        let (api, leaf) =
            rendered.address_of(Component::KubeApiserver).zip(rendered.leaves.get(ADMIN)).ok_or_else(not_yet)?;
        let cluster = &generation.config.cluster.name;
        let contexts = match self.server {
            Some(url) => vec![(cluster.clone(), url.as_str().trim_end_matches('/').into())],
            None => (api_servers(&node, api.port()).into_iter())
                .map(|(name, address)| (format!("{cluster}-{name}"), format!("https://{address}")))
                .collect(),
        };
        // Its own key and a whole lifetime: a copy of the node's would expire as early as a third of that.
        let secrets = stored::secrets(&layout)?.filter(|_| !contexts.is_empty()).ok_or_else(not_yet)?;
        let issue = || {
            let credential =
                leaf.issue(&secrets.authority(leaf.authority)?.active, None, evenkeel_agent::unix_time())?;
            let access = Access::Embedded { ca: &secrets.trusted(Authority::Kubernetes)?, credential: &credential };
            let document = evenkeel_pki::kubeconfig(cluster, "", ADMIN, &access);
            anyhow::Ok(serde_saphyr::to_string(&with_contexts(document, &contexts))?)
        };
        output::data(issue()?)?;
        Ok(ExitCode::SUCCESS)
    }
}

/// Each serving controller's, this node's first.
fn api_servers(node: &NodeState, own_port: u16) -> Vec<(&str, SocketAddr)> {
    let own = node.serves().then_some((node.identity.name.as_str(), (node.identity.address, own_port).into()));
    let others = node.share.iter().flat_map(|share| &share.controllers);
    let others = others.filter(|other| other.id != node.id && other.phase.serves());
    let others = others.filter_map(|other| Some((other.name.as_str(), other.endpoints.control_plane?.api)));
    own.into_iter().chain(others).collect()
}

/// Repeats the document's one context for each name and server. The first becomes the current one.
fn with_contexts(mut document: Value, wanted: &[(String, String)]) -> Value {
    let copies = wanted.iter().map(|(name, server)| {
        let (mut cluster, mut context) = (document["clusters"][0].clone(), document["contexts"][0].clone());
        cluster["name"] = name.as_str().into();
        cluster["cluster"]["server"] = server.as_str().into();
        context["name"] = name.as_str().into();
        context["context"]["cluster"] = name.as_str().into();
        (cluster, context)
    });
    let (clusters, contexts): (Vec<_>, Vec<_>) = copies.unzip();
    (document["clusters"], document["contexts"]) = (clusters.into(), contexts.into());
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
        let kubectl =
            node.runnable().and_then(|(_, assets)| assets.programs.get(&Program::Kubectl)).ok_or_else(not_yet)?;
        let path = layout.asset(kubectl.sha256, Program::Kubectl.name());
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
