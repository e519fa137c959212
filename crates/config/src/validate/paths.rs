//! The directories that the config can move. `reset` empties them, so each must be evenkeel's alone.

use std::path::{Component, Path};

use crate::{Paths, report::Report};

const DEFAULT_STATE: &str = "/var/lib/evenkeel";

/// Nothing of ours can be in or above these.
const SYSTEM_DIRECTORIES: &str = "/bin /boot /dev /etc /lib /lib32 /lib64 /proc /run /sbin /sys /usr/bin /usr/include /usr/lib \
    /usr/lib64 /usr/libexec /usr/local/bin /usr/local/lib /usr/local/sbin /usr/sbin /usr/share /opt/cni /var/lock \
    /var/run /var/lib/kubelet /var/lib/containerd /var/lib/docker /var/lib/dpkg /var/lib/rpm /var/lib/systemd \
    /var/log/containers /var/log/evenkeel /var/log/pods";

/// A directory of ours can be in these, but cannot be one of them.
const SHARED: &str = "/home /media /mnt /root /srv /tmp /var/cache /var/local /var/mail /var/opt /var/spool /var/tmp";

pub fn check(paths: &Paths, at: &str, report: &mut Report) {
    let state_at = format!("{at}.state");
    let etcd_at = format!("{at}.etcd");
    let state = paths.state.as_deref().filter(|path| is_valid(path, &state_at, report));
    let etcd = paths.etcd.as_deref().filter(|path| is_valid(path, &etcd_at, report));
    if state.is_some_and(|state| state.starts_with(DEFAULT_STATE) && state != DEFAULT_STATE) {
        let message = format!("the state directory cannot be inside {DEFAULT_STATE}, which stays in use");
        report.refuse(&state_at, message, "choose a directory outside it");
    }
    let Some(etcd) = etcd else { return };
    let clashes =
        |state: &&Path| state.starts_with(etcd) || (etcd.starts_with(state) && !etcd.starts_with(state.join("etcd")));
    if let Some(state) = state.into_iter().chain([Path::new(DEFAULT_STATE)]).find(clashes) {
        let message = format!("{} and the state directory {} are nested", etcd.display(), state.display());
        report.refuse(&etcd_at, message, format!("use {}, or a directory apart from it", state.join("etcd").display()));
    }
}

fn is_valid(path: &Path, at: &str, report: &mut Report) -> bool {
    let text = path.to_string_lossy();
    let shown = text.escape_debug();
    let system = SYSTEM_DIRECTORIES
        .split_whitespace()
        .any(|other| path.starts_with(other) || Path::new(other).starts_with(path))
        || SHARED.split_whitespace().any(|shared| path == shared)
        || path.parent().is_some_and(|parent| parent == "/home");
    if !path.is_absolute() || path.components().any(|part| part == Component::ParentDir) {
        report.refuse(at, format!("`{shown}` is not an absolute path"), "start it with `/`, and use no `..`");
    } else if let Some(c) = text.chars().find(|c| !c.is_alphanumeric() && !"/._-+@".contains(*c)) {
        // The path ends up in a systemd unit and in overlay mount options, which give these a meaning.
        report.refuse(at, format!("the path holds {c:?}"), "use letters, digits and / . _ - + @");
    } else if system {
        let hint = "`reset` empties this directory, so give evenkeel one of its own, such as /srv/evenkeel";
        report.refuse(at, format!("{shown} is a system directory, or inside one"), hint);
    } else {
        if path.starts_with("/tmp") || path.starts_with("/var/tmp") {
            report.warn(
                at,
                format!("the system may clean {shown} out"),
                "choose a lasting directory for a lasting cluster",
            );
        }
        return true;
    }
    false
}
