//! Keeps the operator's files and volumes apart from the paths that a node uses itself.

use std::path::{Component, Path, PathBuf};

use evenkeel_api::layout::{CNI_BIN, CNI_CONFIG, DEFAULT_STATE, KUBELET_ROOT, LOGS, Layout, RUN, UNIT_FILE, UNIT_LINK};
use evenkeel_config::{Config, LOCAL_STORAGE, Paths, Problem};

use crate::{
    host::directories::{CNI_RESULTS, POD_LOGS, SHIM_SOCKETS, SPARE_COPY, state_entries},
    network::overlay::SUBNET_ENV,
    storage::node::DEFAULT_DIRECTORY,
};

/// These belong to the kernel, or are emptied by a reboot or by the system's cleanup.
const VOLATILE: [&str; 6] = ["/dev", "/proc", "/run", "/sys", "/tmp", "/var/tmp"];
/// The kubelet also reads files of the operator's from its directory, such as `config.json` and `seccomp/`.
const KUBELETS_OWN: [&str; 6] = ["device-plugins", "pki", "plugins", "plugins_registry", "pod-resources", "pods"];

pub fn problems(config: &Config) -> Vec<Problem> {
    let mut layouts = vec![Layout::new(&Paths::default())];
    layouts.extend(config.nodes.iter().map(|node| Layout::new(&node.paths)));
    let mut own: Vec<_> = layouts.iter().flat_map(own_paths).collect();
    own.sort();
    own.dedup();

    let mut problems = Vec::new();
    let volumes = volumes_directory(config);
    if let Some(directory) = &volumes {
        problems.extend(volumes_problem(directory, &own));
    }
    own.extend(volumes);
    let tools = &config.cluster.tools;
    let mut files: Vec<_> =
        tools.install.keys().map(|name| ("tools.folder".into(), tools.directory.join(name))).collect();
    files.extend(config.cluster.host.files.keys().map(|path| (format!("host.files.{}", path.display()), path.clone())));
    for (index, node) in config.nodes.iter().enumerate() {
        let at = |path: &PathBuf| format!("nodes.{index}.host.files.{}", path.display());
        files.extend(node.host.files.keys().map(|path| (at(path), path.clone())));
    }
    for (at, path) in files {
        let path = without_usual_links(&path);
        // A file may be among the CNI plugins, but cannot take their directory's place.
        let above_plugins = Path::new(CNI_BIN).starts_with(&path).then_some(Path::new(CNI_BIN));
        if let Some(other) = overlapping(&path, &own).or(above_plugins) {
            let hint = if other == UNIT_FILE {
                format!("put changes to the unit in a drop-in, such as {UNIT_FILE}.d/local.conf")
            } else {
                "choose another path".into()
            };
            problems.push(Problem::new(at, format!("the node uses {} itself", other.display())).hint(hint));
        }
    }
    problems
}

fn own_paths(layout: &Layout) -> Vec<PathBuf> {
    let fixed =
        [DEFAULT_STATE, RUN, LOGS, UNIT_FILE, UNIT_LINK, CNI_CONFIG, CNI_RESULTS, SHIM_SOCKETS, SPARE_COPY, SUBNET_ENV];
    let mut paths: Vec<_> = fixed.into_iter().chain(POD_LOGS).map(PathBuf::from).collect();
    paths.extend(KUBELETS_OWN.map(|name| Path::new(KUBELET_ROOT).join(name)));
    // A moved state directory can be a whole disk, which has room for other names.
    paths.extend(state_entries(layout).into_iter().map(|name| layout.state.join(name)));
    paths.push(layout.etcd.clone());
    paths
}

/// `None` if the add-on is disabled.
fn volumes_directory(config: &Config) -> Option<PathBuf> {
    if !config.cluster.has_addon(LOCAL_STORAGE) {
        return None;
    }
    let given = config.cluster.addons.get(LOCAL_STORAGE).and_then(|addon| addon.values.get("folder"));
    Some(match given.filter(|directory| !directory.is_null()) {
        Some(directory) => without_usual_links(Path::new(directory.as_str().unwrap_or_default())),
        None => DEFAULT_DIRECTORY.into(),
    })
}

fn volumes_problem(directory: &Path, own: &[PathBuf]) -> Option<Problem> {
    let kubelet_root = directory.starts_with(KUBELET_ROOT).then_some(Path::new(KUBELET_ROOT));
    let message = if !directory.is_absolute() || directory.components().any(|part| part == Component::ParentDir) {
        "this is no absolute path".into()
    } else if let Some(volatile) = VOLATILE.iter().find(|volatile| directory.starts_with(volatile)) {
        format!("data in {volatile} does not last, so the volumes would be lost")
    } else {
        let other = overlapping(directory, own).or(kubelet_root)?;
        format!("the volumes in {} would overlap {}, which the node uses itself", directory.display(), other.display())
    };
    let problem = Problem::new(format!("addons.{LOCAL_STORAGE}.values.folder"), message);
    Some(problem.hint("give the volumes a lasting directory of their own, such as /srv/volumes"))
}

fn overlapping<'a>(path: &Path, others: &'a [PathBuf]) -> Option<&'a Path> {
    others.iter().map(PathBuf::as_path).find(|other| path.starts_with(other) || other.starts_with(path))
}

/// Every distribution links these two into `/run`.
fn without_usual_links(path: &Path) -> PathBuf {
    for (link, target) in [("/var/run", "/run"), ("/var/lock", "/run/lock")] {
        if let Ok(rest) = path.strip_prefix(link) {
            return Path::new(target).join(rest);
        }
    }
    path.into()
}

#[cfg(test)]
mod tests {
    use crate::components::render;

    const MOVED: &str = "\n---\nkind: Node\npaths: {state: /data, etcd: /fast/etcd}";

    /// As `config validate` finds them.
    fn mistakes(text: &str) -> String {
        let text = format!("{text}{MOVED}");
        let loaded = evenkeel_config::load("c.yaml", text.as_bytes(), &|_| Err(std::io::ErrorKind::NotFound.into()));
        let problems = loaded.map_or_else(|problems| problems, |loaded| render::try_render(&loaded.config));
        problems.iter().map(ToString::to_string).collect()
    }

    #[test]
    fn volumes_need_a_lasting_directory_of_their_own() {
        let with =
            |directory: &str| mistakes(&format!("addons: {{local-storage: {{values: {{folder: {directory}}}}}}}"));
        for (directory, words) in [
            ("/run/volumes", "data in /run does not last"),
            ("/var/run/volumes", "data in /run does not last"),
            ("/dev/shm/volumes", "data in /dev does not last"),
            ("/tmp/volumes", "data in /tmp does not last"),
            ("/var/lib/evenkeel/etcd/volumes", "overlap /var/lib/evenkeel"),
            ("/fast//etcd/./volumes", "overlap /fast/etcd"),
            ("/fast", "overlap /fast/etcd"),
            ("/data/containerd", "overlap /data/containerd"),
            ("/var/lib/kubelet/volumes", "overlap /var/lib/kubelet"),
            ("/srv/../run", "no absolute path"),
            ("volumes", "no absolute path"),
            ("7", "no absolute path"),
        ] {
            assert!(with(directory).contains(words), "{directory}: {}", with(directory));
        }
        for directory in ["/srv/volumes", "/data/volumes", "/fast/volumes", "/running", "null"] {
            assert_eq!(with(directory), "");
        }
    }

    #[test]
    fn a_host_file_or_a_tool_takes_no_path_of_the_node() {
        let with = |path: &str| mistakes(&format!("host: {{files: {{{path}: {{content: a}}}}}}"));
        assert!(with("/etc/systemd/system/evenkeel.service").contains("in a drop-in"));
        for path in [
            "/etc/systemd/system/multi-user.target.wants/evenkeel.service",
            "/etc/cni/net.d/10-evenkeel.conflist",
            "/etc/cni",
            "/opt/cni",
            "/var/run/evenkeel/overlay.json",
            "/run/flannel/subnet.env",
            "/var/log/evenkeel/etcd.log",
            "/var/lib/kubelet/pods/a",
            "/var/lib/evenkeel-volumes/a",
        ] {
            assert!(with(path).contains("the node uses"), "{path}: {}", with(path));
        }
        assert!(mistakes("tools: {folder: /var/log/evenkeel, install: {helm: {}}}").contains("the node uses"));
        for path in [
            "/etc/systemd/system/evenkeel.service.d/local.conf",
            "/etc/cni/net.d/05-own.conflist",
            "/opt/cni/bin/own",
            "/var/lib/kubelet/config.json",
            "/var/lib/kubelet/seccomp/audit.json",
        ] {
            assert_eq!(with(path), "");
        }
    }
}
