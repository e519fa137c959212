//! Host files, static pods, tools and the recycler's templates.

use std::path::{Component, Path};

use super::{names, sources};
use crate::{BUILT_IN_TOOLS, Config, Host, Recycler, Tools, hidden::PLACEHOLDER, manifest, report::Report};

const NOT_FOR_FILES: [&str; 5] = ["/dev", "/proc", "/sys", "/run/evenkeel", "/var/lib/evenkeel"];
const ONE_POD: &str = "write one Pod, as for `kubectl apply`";

pub fn check(config: &Config, report: &mut Report) {
    host(&config.cluster.host, "host", config, report);
    for (index, node) in config.nodes.iter().enumerate() {
        host(&node.host, &format!("nodes.{index}.host"), config, report);
    }
    tools(&config.cluster.tools, config, report);
    recycler(&config.cluster.recycler, report);
}

fn path(path: &Path, at: &str, config: &Config, report: &mut Report) {
    let moved = config.nodes.iter().flat_map(|node| node.paths.state.iter().chain(&node.paths.etcd));
    let mut reserved = NOT_FOR_FILES.iter().map(Path::new).chain(moved.map(AsRef::as_ref));
    if !path.is_absolute() || path.file_name().is_none() || path.components().any(|part| part == Component::ParentDir) {
        report.refuse(at, "this is no absolute path", "start it with /, and leave `..` out");
    } else if let Some(directory) = reserved.find(|directory| path.starts_with(directory)) {
        report.refuse(at, format!("{} is not for files of yours", directory.display()), "choose another directory");
    }
}

fn host(host: &Host, at: &str, config: &Config, report: &mut Report) {
    for (name, file) in &host.files {
        let at = format!("{at}.files.{}", name.display());
        path(name, &at, config, report);
        if file.content.is_none() && !report.has_refused(&at) {
            report.refuse(&at, "it has no content", "give `content` or `contentFile`");
        }
        if file.permissions().is_none() {
            report.refuse(&format!("{at}.mode"), "this is no mode", "write it in octal, from 0000 to 0777");
        }
    }
    for (name, pod) in &host.static_pods {
        let at = format!("{at}.staticPods.{name}");
        if !names::is_dns_name(name) {
            report.refuse(&at, names::is_not(name, "a static pod's name"), names::DNS_RULE);
        }
        match pod.manifest.as_deref() {
            None if !report.has_refused(&at) => {
                report.refuse(&at, "it has no Pod", "give `manifest` or `manifestFile`")
            }
            None | Some(PLACEHOLDER) => {}
            Some(text) => {
                if let Err(why) = manifest::pod(text) {
                    report.refuse(&format!("{at}.manifest"), why, ONE_POD);
                }
            }
        }
    }
}

fn tools(tools: &Tools, config: &Config, report: &mut Report) {
    if !tools.install.is_empty() {
        path(&tools.directory, "tools.folder", config, report);
    }
    for (name, tool) in &tools.install {
        let at = format!("tools.install.{name}");
        if !names::is_label_value(name) || name.is_empty() || name.contains('.') {
            report.refuse(&at, names::is_not(name, "a tool's name"), "use letters, digits, `-` and `_`");
        } else if BUILT_IN_TOOLS.contains(&name.as_str()) && !(name == "crictl" && tool.sha256.is_some()) {
            if tool.url.is_some() || tool.sha256.is_some() {
                report.refuse(&at, "it is among the cluster's binaries", "choose another build under assets.programs");
            }
        } else if tool.sha256.is_none() && !report.has_refused(&at) {
            report.refuse(
                &at,
                "it needs `url` and `sha256`",
                "only kubectl, helm, etcdctl, ctr and crictl come with the cluster",
            );
        }
        if let Some(url) = &tool.url {
            sources::download_url(url, &at, report);
        }
        for variable in tool.env.keys().filter(|variable| !names::is_variable_name(variable)) {
            let message = names::is_not(variable, "a variable's name");
            report.refuse(&format!("{at}.env.{variable}"), message, names::VARIABLE_RULE);
        }
    }
}

/// kube-controller-manager reads a template only when it wins its leader election, and then exits if it is invalid.
fn recycler(recycler: &Recycler, report: &mut Report) {
    for (at, template) in [("recycler.hostPath", &recycler.host_path), ("recycler.nfs", &recycler.nfs)] {
        let Some(text) = template.as_deref().filter(|text| *text != PLACEHOLDER) else { continue };
        let pod = match manifest::pod(text) {
            Ok(pod) => pod,
            Err(why) => {
                report.refuse(at, why, ONE_POD);
                continue;
            }
        };
        let spec = &pod["spec"];
        let volume = &spec["volumes"][0]["name"];
        let containers = ["containers", "initContainers"].into_iter().filter_map(|key| spec[key].as_array()).flatten();
        let mut mounts = containers.filter_map(|container| container["volumeMounts"].as_array()).flatten();
        if !pod["metadata"]["namespace"].is_string() {
            report.refuse(at, "the Pod has no namespace", "set metadata.namespace");
        } else if !volume.is_string() || !mounts.any(|mount| mount["name"] == *volume) {
            report.refuse(
                at,
                "the Pod mounts no first volume",
                "that one becomes the volume to empty; add and mount it",
            );
        } else if !spec["nodeName"].is_null() {
            report.refuse(at, "the Pod names a node", "remove spec.nodeName; it is placed where the volume is");
        } else if spec["restartPolicy"] != "Never" && spec["restartPolicy"] != "OnFailure" {
            report.refuse(at, "the Pod would never end", "set spec.restartPolicy to Never");
        }
    }
    if recycler.image.as_ref().is_some_and(|image| image.is_empty() || image.contains(char::is_whitespace)) {
        report.refuse("recycler.image", "this is no image's name", "write it as in registry.example.com/helper:1");
    }
}
