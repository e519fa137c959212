//! `evenkeel kubeconfig` and `evenkeel kubectl`.

use std::{
    ffi::OsString,
    os::unix::process::CommandExt,
    process::{Command, ExitCode},
};

use evenkeel_agent::stored;
use evenkeel_config::Component;
use evenkeel_pki::{Access, Authority};
use evenkeel_plan::{
    assets::Program,
    layout::RUN,
    render::{self, credentials::ADMIN},
};
use url::Url;

use crate::{
    failure::{Failure, Outcome},
    output, session,
};

#[derive(clap::Args)]
pub struct Kubeconfig {
    /// The API server's URL as the client reaches it. Its host must be in the certificate: see api.extraNames
    #[arg(long, value_name = "URL")]
    server: Option<Url>,
}

fn not_yet() -> Failure {
    Failure::new("the node has not come that far yet").hint("`evenkeel up` waits until it has")
}

impl Kubeconfig {
    pub fn run(self) -> Outcome {
        let (layout, node) = session::this_node()?;
        let (generation, _) = node.runnable().ok_or_else(not_yet)?;
        let rendered = render::preview(&generation.config, generation.document, &node.identity, node.role)
            .map_err(|problems| Failure::bad_config(&problems))?;
        let (api, leaf) =
            rendered.address_of(Component::KubeApiserver).zip(rendered.leaves.get(ADMIN)).ok_or_else(not_yet)?;
        let server = match self.server {
            Some(url) if url.scheme() != "https" => {
                return Err(Failure::bad_input(format!("`{url}` is not an https URL")));
            }
            Some(url) => url.as_str().trim_end_matches('/').into(),
            None => format!("https://{}:{}", node.identity.address, api.port()),
        };
        // Its own key and a whole lifetime: a copy of the node's would expire as early as a third of that.
        let secrets = stored::secrets(&layout)?.ok_or_else(not_yet)?;
        let issue = || {
            let credential =
                leaf.issue(&secrets.authority(leaf.authority)?.active, None, evenkeel_agent::unix_time())?;
            let access = Access::Embedded { ca: &secrets.trusted(Authority::Kubernetes)?, credential: &credential };
            anyhow::Ok(serde_saphyr::to_string(&evenkeel_pki::kubeconfig(
                &generation.config.cluster.name,
                &server,
                ADMIN,
                &access,
            ))?)
        };
        output::data(issue()?)?;
        Ok(ExitCode::SUCCESS)
    }
}

#[derive(clap::Args)]
#[command(disable_help_flag = true)]
pub struct Kubectl {
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    args: Vec<OsString>,
}

impl Kubectl {
    pub fn run(self) -> Outcome {
        let (layout, node) = session::this_node()?;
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
