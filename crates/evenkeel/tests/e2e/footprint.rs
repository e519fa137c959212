//! Everything that a node could leave on its host, for comparing before and after.

use std::collections::BTreeSet;

use crate::{harness::Node, wait::eventually};

/// Left out are the test's own files, and what systemd, `mount` and `iptables` keep for themselves.
const LIST_EVERYTHING: &str = r#"
    tag() { sed "s/^/$1: /"; }
    find / /run /usr/libexec -xdev -regextype posix-extended \
        -regex '/(root|tmp|var/tmp|run/(systemd|log|mount|xtables.lock)|var/(log/journal|lib/systemd))' -prune \
        -o -printf '%p %y\n' | tag file
    find /sys/fs/cgroup /run/systemd/transient -name '*kubepods*' -o -name '*evenkeel*' 2>/dev/null | tag cgroup || true
    cut -d' ' -f5 /proc/self/mountinfo | tag mount
    ip -brief link | cut -d' ' -f1 | cut -d @ -f 1 | tag link
    ip -4 route | tag route
    nft --stateless list ruleset 2>/dev/null | tag rule
    ! grep -qx filter /proc/net/ip_tables_names || iptables-legacy -S | tag legacy
    (cd /proc/sys; grep . net/ipv4/ip_forward vm/overcommit_memory kernel/panic kernel/panic_on_oops) | tag setting
    ps -eo comm= | grep -vxE 'bash|ps|grep|sed' | tag process
    [ ! -d /run/systemd/system ] || systemctl list-units --all --plain --no-legend '*evenkeel*' '*kubepods*' | tag unit
"#;

pub struct Footprint(BTreeSet<String>);

impl Footprint {
    #[track_caller]
    pub fn of(node: &Node) -> Self {
        node.run("[ ! -d /run/systemd/system ] || systemctl is-system-running --wait");
        // `find` fails when a file goes while it looks.
        Self(node.until(LIST_EVERYTHING).lines().map(String::from).collect())
    }

    /// The kinds of thing that the host has gained since.
    #[track_caller]
    pub fn kinds_added_on(&self, node: &Node) -> String {
        let now = Self::of(node).0;
        let kinds: BTreeSet<_> = now.difference(&self.0).filter_map(|line| line.split(':').next()).collect();
        Vec::from_iter(kinds).join(" ")
    }

    /// Waits until the host is like this again. systemd forgets a unit a moment after its last process has ended.
    #[track_caller]
    pub fn await_on(&self, node: &Node) {
        eventually("the host to be as it was", || {
            let now = Self::of(node).0;
            let gone = self.0.difference(&now).map(|line| format!("\n- {line}"));
            let changes: String = gone.chain(now.difference(&self.0).map(|line| format!("\n+ {line}"))).collect();
            if changes.is_empty() { Ok(()) } else { Err(changes) }
        });
    }
}
