//! The SELinux policy module that lets systemd start the agent in an unconfined domain.
//!
//! Only the agent's binary needs a label. The components and the pods inherit its domain, and an unconfined domain may
//! run a file of any type.

use std::{fmt::Write, path::Path};

/// Not `evenkeel`, which is what an operator would call a module of their own.
pub const MODULE: &str = "evenkeel-node";
/// Both come with policycoreutils. Unlike `semanage`, they need no Python, so minimal hosts have them.
pub const BINARIES: [&str; 2] = ["semodule", "restorecon"];

/// SELinux on a host that has loaded a policy.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Selinux {
    pub enforcing: bool,
    /// Absent if the policy has no unconfined domain for the agent.
    pub policy: Option<Policy>,
    /// Which of [`BINARIES`] are not installed.
    pub missing_binaries: Vec<&'static str>,
}

impl Selinux {
    /// The policy, if the agent can be labelled for it.
    pub fn usable_policy(&self) -> Option<Policy> {
        self.policy.filter(|_| self.missing_binaries.is_empty())
    }
}

/// The two families of policies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Policy {
    /// Fedora's, which RHEL and its rebuilds use too.
    Fedora,
    /// The Reference Policy, which Debian uses.
    Reference,
}

impl Policy {
    /// In the order in which to look for their domains: Fedora's may keep the other's names as aliases.
    pub const ALL: [Self; 2] = [Self::Fedora, Self::Reference];

    /// The domain in which the agent runs.
    pub fn domain(self) -> &'static str {
        match self {
            Self::Fedora => "unconfined_service_t",
            Self::Reference => "unconfined_execmem_t",
        }
    }

    /// The type of a binary that systemd starts in that domain.
    ///
    /// Under the Reference Policy `bin_t` leads to `initrc_t`. That confines `nft`, `mount` and `mkfs` when the kubelet
    /// or the agent runs them, and lets no pod compile code at run time, as Java and Node.js do.
    pub fn file_type(self) -> &'static str {
        match self {
            Self::Fedora => "bin_t",
            Self::Reference => "unconfined_execmem_exec_t",
        }
    }

    /// The module's source in CIL. `pattern` comes from [`pattern`].
    pub fn module(self, pattern: &str) -> String {
        let file_type = self.file_type();
        let mut source = format!("(filecon \"{pattern}\" any (system_u object_r {file_type} ((s0) (s0))))\n");
        if self == Self::Reference {
            source.push_str(REFERENCE_RULES);
        }
        source
    }
}

/// What Fedora's unconfined domains have, and this one lacks. runc and the kubelet ask systemd for cgroups, and
/// any service that the node or a pod calls over D-Bus must be able to answer.
const REFERENCE_RULES: &str = "\
(allow unconfined_execmem_t init_t (system (reload start status stop)))
(allow unconfined_execmem_t init_t (service (reload start status stop)))
(allow unconfined_execmem_t file_type (service (reload start status stop)))
(allow domain unconfined_execmem_t (dbus (send_msg)))
";

/// The regular expression for a directory and all in it. The directory has the label too, so that a new binary in it
/// is born with it, whichever version of evenkeel writes it.
///
/// `substitutions` are the contents of `file_contexts.subs` and `file_contexts.subs_dist`, in that order. SELinux
/// rewrites a path by them before it looks for a rule: on Fedora, `/var/mnt/a` is looked up as `/mnt/a`.
pub fn pattern(directory: &Path, substitutions: &[String]) -> String {
    let mut path = directory.to_owned();
    for file in substitutions {
        // Of the lines that match, the last one counts.
        let substituted = file.lines().rev().find_map(|line| {
            let mut words = line.split_whitespace();
            let rest = path.strip_prefix(words.next()?).ok()?;
            Some(Path::new(words.next()?).join(rest))
        });
        path = substituted.unwrap_or(path);
    }
    let mut pattern = String::new();
    for byte in path.as_os_str().as_encoded_bytes() {
        match byte {
            b'a'..=b'z' | b'0'..=b'9' | b'/' | b'-' | b'_' => pattern.push(char::from(*byte)),
            b'.' => pattern.push_str("\\."),
            // A rule holds no space, no quote and only ASCII, and `USER` or `ROLE` would make it a template. Without
            // the brackets, libselinux compares the first directory's name as it is written.
            _ => _ = write!(pattern, "[\\x{byte:02x}]"),
        }
    }
    pattern + "(/.*)?"
}

/// Whether `file_contexts` has a rule for the pattern.
pub fn has_rule(file_contexts: &str, pattern: &str) -> bool {
    file_contexts.lines().any(|line| line.split_whitespace().next() == Some(pattern))
}

/// The type in a context such as `system_u:object_r:bin_t:s0`.
pub fn type_of(context: &str) -> Option<&str> {
    context.trim_end_matches('\0').split(':').nth(2)
}

/// Whether a binary of this type has a domain to run in. It need not be ours: an operator's own rule may give another.
pub fn is_executable(file_type: &str) -> bool {
    file_type == "bin_t" || file_type.ends_with("_exec_t")
}

/// The type that a relabel would give, from the output of `restorecon -n -v`. Absent if it would change nothing.
pub fn type_after_relabel(dry_run: &str) -> Option<&str> {
    type_of(dry_run.trim_end().strip_prefix("Would relabel ")?.rsplit(' ').next()?)
}

/// The name of the policy in `/etc/selinux/config`, which is also that of its directory.
pub fn policy_name(config: &str) -> &str {
    let named = config.lines().rev().find_map(|line| line.trim().strip_prefix("SELINUXTYPE="));
    named.map_or("targeted", str::trim)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fedora_needs_only_the_label_and_debian_some_rules_too() {
        let pattern = pattern("/var/lib/evenkeel/agent".as_ref(), &[]);
        assert_eq!(
            Policy::Fedora.module(&pattern),
            "(filecon \"/var/lib/evenkeel/agent(/.*)?\" any (system_u object_r bin_t ((s0) (s0))))\n"
        );
        let debian = Policy::Reference.module(&pattern);
        assert!(debian.contains("object_r unconfined_execmem_exec_t ") && debian.ends_with(REFERENCE_RULES));
    }

    #[test]
    fn a_moved_directory_cannot_break_out_of_its_rule() {
        assert_eq!(
            pattern("/my disk/k8s.d/Ü\")\n/agent".as_ref(), &[]),
            r"/my[\x20]disk/k8s\.d/[\xc3][\x9c][\x22][\x29][\x0a]/agent(/.*)?"
        );
    }

    #[test]
    fn the_rule_names_the_path_that_is_looked_up() {
        let files = ["/data /var/mnt/data\n".into(), "# /var /usr\n\n/var/mnt  /mnt\n/lone\n".into()];
        let of = |directory: &str| pattern(directory.as_ref(), &files);
        assert_eq!(of("/var/mnt/disk/agent"), "/mnt/disk/agent(/.*)?");
        assert_eq!(of("/data/agent"), "/mnt/data/agent(/.*)?");
        assert_eq!(of("/database/agent"), "/database/agent(/.*)?");
        assert_eq!(of("/lone/agent"), "/lone/agent(/.*)?");
    }

    #[test]
    fn the_hosts_files_are_understood() {
        let file_contexts = "/srv/old/agent(/.*)?\tsystem_u:object_r:bin_t:s0\n";
        assert!(has_rule(file_contexts, "/srv/old/agent(/.*)?"));
        assert!(!has_rule(file_contexts, "/old/agent(/.*)?"));
        assert_eq!(type_of("system_u:object_r:bin_t:s0-s0:c0.c1023\0"), Some("bin_t"));
        assert_eq!(type_of("kernel\0"), None);
        assert_eq!(policy_name("# SELINUXTYPE= can be\nSELINUX=enforcing\nSELINUXTYPE=default \n"), "default");
        assert_eq!(policy_name(""), "targeted");
    }

    #[test]
    fn a_relabel_that_would_take_a_working_label_away_is_foreseen() {
        let dry_run =
            "Would relabel /home/a b/agent from system_u:object_r:bin_t:s0 to user_u:object_r:user_home_t:s0\n";
        assert_eq!(type_after_relabel(dry_run), Some("user_home_t"));
        assert_eq!(["", "Warning no default label for /mnt/a:b:c\n"].map(type_after_relabel), [None; 2]);
        let types = ["bin_t", "container_runtime_exec_t", "user_home_t", "var_lib_t"];
        assert_eq!(types.map(is_executable), [true, true, false, false]);
    }
}
