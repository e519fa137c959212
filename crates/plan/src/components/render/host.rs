//! The operator's host files, static pods and tools. They live among files that are not ours.

use std::path::{Path, PathBuf};

use evenkeel_api::{
    assets::{Binary, ExtraKind},
    layout::CONTAINERD_SOCKET,
};
use evenkeel_config::{Component, Host, Problem, Tool, manifest};
use evenkeel_pki::CertificateAuthority;
use k8s_openapi::api::core::v1::Pod;

use super::{File, Inputs, ManagedFile, Rendered, credentials};

/// The first lines of each tool's script, which distinguish it from someone else's file of that name.
pub const TOOL_HEAD: &str = "#!/bin/sh\n# Written by evenkeel, which removes it again. See `tools` in its config.\n";

/// The cluster's, and then the node's own.
fn layers<'a>(inputs: &'a Inputs) -> impl Iterator<Item = &'a Host> {
    [&inputs.config.cluster.host].into_iter().chain(inputs.node().map(|node| &node.host))
}

fn add(out: &mut Rendered, path: PathBuf, file: File, managed_file: ManagedFile) {
    out.managed_files.insert(path.clone(), managed_file);
    out.files.insert(path, file);
}

pub(super) fn files(inputs: &Inputs, out: &mut Rendered) {
    for (path, file) in layers(inputs).flat_map(|host| &host.files).filter(|(_, file)| inputs.place.role.is(file.role))
    {
        let content = file.content.clone().unwrap_or_default();
        let mode = file.permissions().unwrap_or(0o600);
        add(out, path.clone(), File { content, mode }, ManagedFile::Replaces);
    }
}

/// The kubelet would skip a Pod with a value of the wrong type, and only log that.
pub(super) fn static_pods(inputs: &Inputs, directory: &Path, out: &mut Rendered) -> Vec<Problem> {
    let mut problems = Vec::new();
    for (name, pod) in
        layers(inputs).flat_map(|host| &host.static_pods).filter(|(_, pod)| inputs.place.role.is(pod.role))
    {
        // As JSON, so that another comment or layout is no change.
        let Some(Ok(pod)) = pod.manifest.as_deref().map(manifest::pod) else { continue };
        if let Err(why) = serde_json::from_value::<Pod>(pod.clone()) {
            let is_own = inputs.node().is_some_and(|node| node.host.static_pods.contains_key(name));
            let document = match inputs.document {
                Some(index) if is_own => format!("nodes.{index}."),
                _ => String::new(),
            };
            problems.push(Problem::new(format!("{document}host.staticPods.{name}.manifest"), why.to_string()));
        }
        let file = File { content: format!("{pod:#}\n"), mode: 0o600 };
        add(out, directory.join(format!("{name}.json")), file, ManagedFile::Replaces);
    }
    problems
}

pub(super) fn tools(inputs: &Inputs, out: &mut Rendered) {
    let tools = &inputs.config.cluster.tools;
    // Not every cluster has it among its binaries.
    let crictl = Binary::Crictl.name();
    if let Ok(binary) = inputs.binary(Binary::Crictl) {
        out.links.insert(inputs.layout.links().join(crictl), binary);
    }
    for (name, tool) in tools.install.iter().filter(|(_, tool)| inputs.place.role.is(tool.role)) {
        if let Some(content) = script(name, tool, inputs, out) {
            // Only root can read the credentials that it names, and `env` may hold more.
            add(out, tools.directory.join(name), File { content, mode: 0o700 }, ManagedFile::Yields);
        } else if name == crictl {
            let fix = "`assets: {programs: {crictl: {}}}` fetches it";
            out.warnings.push(format!("the cluster's binaries have no crictl, so that tool is not installed; {fix}"));
        }
    }
}

/// `None` if this node does not have the binary.
fn script(name: &str, tool: &Tool, inputs: &Inputs, out: &Rendered) -> Option<String> {
    let layout = inputs.layout;
    let is_controller = inputs.secrets.is_some();
    let text = |path: PathBuf| path.display().to_string();
    let binaries = inputs.assets.binaries.keys().copied();
    let mut available = binaries.filter(|binary| is_controller || !binary.is_for_controllers_only());
    let built_in = if tool.sha256.is_none() { available.find(|binary| binary.name() == name) } else { None };
    let binary = match built_in {
        Some(binary) => layout.links().join(binary.name()),
        None => layout.asset(inputs.assets.extra(ExtraKind::Tool, name, tool.sha256?)?.asset.sha256, name),
    };
    let mut env = match built_in {
        Some(Binary::Ctr) => {
            vec![("CONTAINERD_ADDRESS", CONTAINERD_SOCKET.into()), ("CONTAINERD_NAMESPACE", "k8s.io".into())]
        }
        Some(Binary::Etcdctl) => vec![
            ("ETCDCTL_ENDPOINTS", format!("https://{}", out.etcd_members.get(&Component::Etcd)?.client)),
            ("ETCDCTL_CACERT", text(credentials::certificate(layout, CertificateAuthority::Etcd.file_stem()))),
            ("ETCDCTL_CERT", text(credentials::certificate(layout, credentials::AGENT_ETCD_CLIENT))),
            ("ETCDCTL_KEY", text(credentials::key(layout, credentials::AGENT_ETCD_CLIENT))),
        ],
        // These win over /etc/crictl.yaml, which may be meant for another runtime.
        _ if name == Binary::Crictl.name() => {
            let endpoint = format!("unix://{CONTAINERD_SOCKET}");
            vec![("CONTAINER_RUNTIME_ENDPOINT", endpoint.clone()), ("IMAGE_SERVICE_ENDPOINT", endpoint)]
        }
        _ if is_controller => vec![("KUBECONFIG", text(layout.admin_kubeconfig()))],
        _ => Vec::new(),
    };
    env.retain(|(name, _)| !tool.env.contains_key(*name));
    env.extend(tool.env.iter().map(|(name, value)| (name.as_str(), value.clone())));
    let quoted = |text: &str| format!("'{}'", text.replace('\'', r"'\''"));
    let line = |(name, value): &(&str, String)| format!("[ -n \"${{{name}-}}\" ] || export {name}={}\n", quoted(value));
    Some(format!("{TOOL_HEAD}{}exec {} \"$@\"\n", env.iter().map(line).collect::<String>(), quoted(&text(binary))))
}
