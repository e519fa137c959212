//! Checks for what another installation has left, which we must neither use nor remove.

use std::path::Path;

use evenkeel_api::{
    assets::STORE_MARKER,
    layout::{BRIDGE, BUNDLES, CNI_BIN, CNI_CONFIG, CNI_CONFIG_DIR, DEFAULT_STATE, KUBELET_ROOT, Layout, RECOVERY},
};

use super::{Needs, list};
use crate::{
    host::{
        checks::Finding,
        directories::{ETCD_ENTRIES, state_entries},
        facts::Facts,
    },
    network::cni_config,
    node::{
        claims::{KUBEADM_ENTRIES, is_kubelets_entry},
        reset::{Running, role},
    },
    recovery::backups,
};

const UNINSTALL: &str = "remove that installation with its own tool, such as `kubeadm reset`";

/// Whether a process can be another installation's. The layouts' links must be resolved.
pub fn is_foreign(process: &Running, layouts: &[Layout]) -> bool {
    // evenkeel runs each fetched or bundled binary with `--version`, wherever it is.
    let prints_its_version = process.args.get(1..).is_some_and(|args| args == ["--version"]);
    let is_evenkeel = layouts.iter().any(|layout| process.binary == layout.agent_binary());
    !prints_its_version && !is_evenkeel && role(process, layouts).is_none()
}

pub fn kubelet(facts: &Facts, needs: &Needs) -> Vec<Finding> {
    let mut findings = Vec::new();
    if let Some(kubelet) = facts.kubelets.iter().find(|kubelet| !kubelet.is_among(&needs.own_pids)) {
        findings.push(Finding::failure(
            format!("another installation's {kubelet} is running"),
            format!("{UNINSTALL}, and run `systemctl disable --now kubelet`"),
        ));
    }
    match &needs.claims {
        Some(claims) if claims.resetting => {
            findings.push(Finding::failure("a reset of this node did not finish", "run `evenkeel reset` again"));
        }
        Some(_) => {}
        None => {
            let files = facts.kubelet_files.iter().map(String::as_str);
            let theirs: Vec<_> =
                files.filter(|name| is_kubelets_entry(name) || KUBEADM_ENTRIES.contains(name)).collect();
            if !theirs.is_empty() {
                findings.push(Finding::failure(
                    format!("{KUBELET_ROOT} holds another installation's state: {}", list(theirs)),
                    format!("{UNINSTALL}, or move the directory away; `evenkeel reset` will not touch it"),
                ));
            }
            if facts.cgroups.has_pods {
                findings.push(Finding::failure(
                    "another installation's pods are running, and a new kubelet would kill them",
                    format!("{UNINSTALL}, or reboot"),
                ));
            }
        }
    }
    findings
}

pub fn cni(facts: &Facts, needs: &Needs) -> Vec<Finding> {
    if !needs.runs_pod_network() {
        return Vec::new();
    }
    let claims = needs.claims.as_ref();
    let established = claims.is_some_and(|claims| claims.links.contains(BRIDGE));
    let or_keep = "or set network.provider to none to keep that pod network";
    let mut findings = Vec::new();

    // containerd uses the first file by name. Podman and nerdctl choose theirs by network, so they can share.
    let in_the_way = |name: &&str| {
        let path = Path::new(CNI_CONFIG_DIR).join(name);
        let shares = established || name.contains("podman") || name.contains("nerdctl");
        cni_config::is_config(&path)
            && path != Path::new(CNI_CONFIG)
            && (path.as_path() < Path::new(CNI_CONFIG) || !shares)
    };
    let configs: Vec<_> = facts.names_in(CNI_CONFIG_DIR).filter(in_the_way).collect();
    if !configs.is_empty() {
        let message = format!("{CNI_CONFIG_DIR} holds another pod network's config: {}", list(configs));
        // On a running node it is likely a meta-plugin such as Multus, which calls ours.
        findings.push(Finding::failure(message, format!("move it away, {or_keep}")).fatal_if(!established));
    }
    if !established && facts.interface(BRIDGE).is_some() {
        findings.push(Finding::failure(
            format!("the link {BRIDGE} belongs to another pod network"),
            format!("if nothing uses it, run `ip link delete {BRIDGE}`; {or_keep}"),
        ));
    }
    let used = |name: &&str| ["bridge", "host-local", "loopback", "portmap"].contains(name);
    let plugins: Vec<_> = facts.names_in(CNI_BIN).filter(used).collect();
    if claims.is_none() && !plugins.is_empty() {
        findings.push(Finding::warning(
            format!("{CNI_BIN} already has {}, which will be used in place of ours", list(plugins)),
            "if they are older than version 1.0, remove them",
        ));
    }
    findings
}

/// A moved directory may be shared with others, as long as none of our names is taken in it.
pub fn directories(facts: &Facts, needs: &Needs) -> Vec<Finding> {
    let layout = &needs.layout;
    let claims = needs.claims.as_ref();
    let mut findings = Vec::new();
    let default_is_ours = !facts.default_state_is_elsewhere
        || facts.names_in(DEFAULT_STATE).any(|name| layout.claims_file().ends_with(name));
    let mut check = |directory: &Path, taken: Vec<&str>, key: &str| {
        let ours_by_name = default_is_ours && directory.starts_with(DEFAULT_STATE);
        if !taken.is_empty() && !ours_by_name {
            findings.push(Finding::failure(
                format!("{} already holds {}, which evenkeel did not put there", directory.display(), list(taken)),
                format!("set paths.{key} to a directory of its own, or move that away"),
            ));
        }
    };
    if !claims.is_some_and(|claims| claims.state_directories.contains(&layout.state)) {
        // `assets fetch` may have filled the store already.
        let store = layout.store();
        let store_is_ours =
            facts.names_in(&store).next().is_none() || facts.names_in(&store).any(|n| n == STORE_MARKER);
        let mut ours = state_entries(layout);
        // A restore has unpacked its backup by now.
        ours.remove(RECOVERY);
        ours.remove(BUNDLES);
        // A reset leaves backups behind.
        let mut in_backups = facts.names_in(layout.state.join(backups::DEFAULT_DIRECTORY)).peekable();
        if in_backups.peek().is_some() && in_backups.all(|name| backups::Name::parse(name).is_some()) {
            ours.remove(backups::DEFAULT_DIRECTORY);
        }
        let taken = facts.names_in(&layout.state).filter(|name| {
            let path = layout.state.join(name);
            ours.contains(*name) && path != layout.etcd && !(path == store && store_is_ours)
        });
        check(&layout.state, taken.collect(), "state");
    }
    let is_new = |member: &&_| !claims.is_some_and(|claims| claims.etcd_members.contains(*member));
    let new = Vec::from_iter(needs.etcd_members.iter().filter(is_new).map(|member| layout.etcd_directory(*member)));
    let is_wanted =
        |name: &&str| new.iter().any(|directory| *directory != layout.etcd && *directory == layout.state.join(name));
    check(&layout.state, facts.names_in(&layout.state).filter(is_wanted).collect(), "state");
    if !claims.is_some_and(|claims| claims.etcd_directories.contains(&layout.etcd)) {
        check(
            &layout.etcd,
            facts.names_in(&layout.etcd).filter(|name| ETCD_ENTRIES.contains(name) && *name != RECOVERY).collect(),
            "etcd",
        );
    }
    findings
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::node::{
        claims::record,
        preflight::tests::{good_host, names},
    };

    #[test]
    fn a_new_datastore_takes_no_directory_that_is_anothers() {
        let (mut facts, mut needs) = good_host();
        needs.layout = Layout { state: "/data".into(), etcd: "/data/etcd".into() };
        needs.claims = Some(record(&facts, &needs));
        facts.entries.insert("/data".into(), names(&["etcd", "etcd-old", "etcd-calico"]));
        needs.etcd_members.push("etcd-calico".parse().unwrap());
        let messages = Vec::from_iter(directories(&facts, &needs).into_iter().map(|finding| finding.message));
        assert_eq!(messages, ["/data already holds etcd-calico, which evenkeel did not put there"]);
        needs.claims = Some(record(&facts, &needs));
        assert!(directories(&facts, &needs).is_empty());
    }

    #[test]
    fn our_own_binaries_and_a_version_check_are_no_other_installation() {
        let foreign = |binary: &str, arg: &str| {
            let process = Running { binary: binary.into(), args: vec![binary.into(), arg.into()] };
            is_foreign(&process, &[Layout { state: "/data".into(), etcd: "/data/etcd".into() }])
        };
        assert!(foreign("/usr/bin/kubelet", "--config=/var/lib/kubelet/config.yaml"));
        assert!(foreign("/data/assets/sha256/0/kubectl", "port-forward"));
        assert!(!foreign("/usr/bin/kubelet", "--version"));
        assert!(!foreign("/data/assets/sha256/0/kubelet", "--config=/data/config/kubelet.yaml"));
        assert!(!foreign("/data/agent/evenkeel", "balancer"));
    }
}
