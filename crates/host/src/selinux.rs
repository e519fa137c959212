//! Labels the agent for SELinux, with a policy module so that a relabel keeps the label.

use std::{
    fs::{self, File},
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::Command,
    sync::LazyLock,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use evenkeel_api::layout::{Layout, RUN};
use evenkeel_plan::host::selinux::{self, BINARIES, MODULE, Policy, Selinux};
use rustix::fs::{Mode, OFlags};

use crate::{binaries, files, mounts, procfs};

const CONFIG: &str = "/etc/selinux/config";
const ENFORCE: &str = "/sys/fs/selinux/enforce";
/// That of modules that come with software.
const PRIORITY: &str = "200";
/// `semodule` compiles the host's whole policy, so it needs longer than other programs.
const TIMEOUT: Duration = Duration::from_mins(20);

/// This process's context, if SELinux is on. It takes a reboot to turn SELinux on or off, so this is read once.
static OWN_CONTEXT: LazyLock<Option<String>> = LazyLock::new(|| {
    // A container can see the kernel's side of SELinux, but has no config.
    if !Path::new(ENFORCE).exists() || !Path::new(CONFIG).exists() {
        return None;
    }
    // Until a policy is loaded, it is the one word `kernel`.
    Some(procfs::text("/proc/self/attr/current")).filter(|context| selinux::type_of(context).is_some())
});

pub fn is_enabled() -> bool {
    OWN_CONTEXT.is_some()
}

/// Absent if SELinux is off.
pub fn survey() -> Option<Selinux> {
    if !is_enabled() {
        return None;
    }
    // The kernel refuses a context that its policy does not know. The write changes nothing.
    let has_domain = |policy: &Policy| {
        fs::write("/sys/fs/selinux/context", format!("system_u:system_r:{}:s0", policy.domain())).is_ok()
    };
    Some(Selinux {
        enforcing: procfs::text(ENFORCE) == "1",
        policy: Policy::ALL.into_iter().find(has_domain),
        missing_binaries: BINARIES.into_iter().filter(|name| binaries::find(name).is_none()).collect(),
    })
}

/// Keeps the command's process in the caller's domain. From cloud-init's, Debian's policy would move `nft` to a
/// confined one, which may not write to the files that take its output: it would succeed, and print nothing.
#[allow(unsafe_code)]
pub fn keep_domain(command: &mut Command) -> &mut Command {
    let Some(context) = OWN_CONTEXT.as_deref() else { return command };
    // SAFETY: the closure makes only raw system calls, and neither allocates nor locks.
    unsafe {
        command.pre_exec(move || {
            let next = rustix::fs::open(c"/proc/self/attr/exec", OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty());
            // A caller that may not choose gets the policy's choice.
            let _ = next.and_then(|next| rustix::io::write(next, context.as_bytes()));
            Ok(())
        })
    }
}

/// The label that the agent's directory and binary should have, and the module that says so.
pub struct AgentLabel {
    policy: Policy,
    binary: PathBuf,
    directory: PathBuf,
    file_contexts: PathBuf,
    pattern: String,
}

impl AgentLabel {
    pub fn new(layout: &Layout, policy: Policy) -> Self {
        let binary = layout.agent_binary();
        // A relabel follows no link.
        let directory = mounts::resolve(binary.parent().unwrap_or(&binary));
        let config = procfs::text(CONFIG);
        let file_contexts =
            Path::new("/etc/selinux").join(selinux::policy_name(&config)).join("contexts/files/file_contexts");
        let substitutions = ["subs", "subs_dist"].map(|kind| procfs::text(file_contexts.with_extension(kind)));
        let pattern = selinux::pattern(&directory, &substitutions);
        Self { policy, binary, directory, file_contexts, pattern }
    }

    /// It starts no process.
    pub fn is_in_place(&self) -> bool {
        let is_executable = |path| file_type(path).is_some_and(|found| selinux::is_executable(&found));
        self.is_source_current() && self.has_rule() && self.paths().all(is_executable)
    }

    pub fn apply(&self) -> Result<()> {
        // `up` and the agent may both get here.
        let lock = File::open(&self.directory).and_then(|directory| directory.lock().map(|()| directory));
        let lock = lock.with_context(|| format!("cannot lock {}", self.directory.display()))?;
        if !self.is_source_current() || !is_module_listed()? {
            self.install_module(lock.try_clone()?).context("cannot install the SELinux policy module")?;
        }
        ensure!(
            self.has_rule(),
            "the SELinux policy module {MODULE} is disabled or overridden; see `semodule --list-modules=full`"
        );
        // A label that was set by hand may work, and must not be replaced with one that does not.
        for path in self.paths() {
            let dry_run = binaries::run("restorecon", &["-n", "-v", "-F", &path.to_string_lossy()])?;
            let next = selinux::type_after_relabel(&dry_run).map(String::from).or_else(|| file_type(path));
            ensure!(
                next.as_deref().is_some_and(selinux::is_executable),
                "a relabel leaves {} as {}, and then systemd cannot start the agent; if a local rule or that of a \
                 home directory covers it, run `semanage fcontext --add --type {} '{}'`, and if its file system is \
                 mounted with `context=`, choose another `paths.state`",
                path.display(),
                next.as_deref().unwrap_or("unlabeled_t"),
                self.policy.file_type(),
                self.pattern
            );
        }
        binaries::run("restorecon", &["-R", "-F", &self.directory.to_string_lossy()]).map(drop)
    }

    /// A binary that is not there yet will inherit the directory's label.
    fn paths(&self) -> impl Iterator<Item = &Path> {
        [self.directory.as_path(), self.binary.as_path()].into_iter().filter(|path| path.exists())
    }

    /// A copy of the source of the module that was last installed.
    fn installed_source(&self) -> PathBuf {
        self.directory.join(source_name())
    }

    fn is_source_current(&self) -> bool {
        fs::read_to_string(self.installed_source()).is_ok_and(|source| source == self.policy.module(&self.pattern))
    }

    fn has_rule(&self) -> bool {
        selinux::has_rule(&procfs::text(&self.file_contexts), &self.pattern)
    }

    /// `semodule` inherits the lock, because it outlives an agent that is killed.
    fn install_module(&self, lock: File) -> Result<()> {
        let source = self.policy.module(&self.pattern);
        // A module gets its name from its file.
        let file = Path::new(RUN).join(source_name());
        files::ensure_file(&file, source.as_bytes(), 0o600)?;
        let args = ["--priority", PRIORITY, "--install", &file.to_string_lossy()];
        binaries::attempt_with("semodule", &args, lock, TIMEOUT)?.success().context("`semodule` failed")?;
        files::remove_file(&file)?;
        files::ensure_file(&self.installed_source(), source.as_bytes(), 0o600).map(drop)
    }
}

fn source_name() -> String {
    format!("{MODULE}.cil")
}

fn file_type(path: &Path) -> Option<String> {
    let mut context = [0; 1024];
    let length = rustix::fs::getxattr(path, "security.selinux", &mut context[..]).ok()?;
    selinux::type_of(&String::from_utf8_lossy(context.get(..length)?)).map(String::from)
}

fn is_module_listed() -> Result<bool> {
    let listed = binaries::run("semodule", &["--list-modules=full"])?;
    Ok(listed.lines().any(|line| line.split_whitespace().take(2).eq([PRIORITY, MODULE])))
}

/// Also where SELinux has been turned off since the module was installed.
pub fn remove_module(layouts: &[Layout]) -> Result<()> {
    if !Path::new(CONFIG).exists() {
        return Ok(());
    }
    let was_installed = layouts.iter().any(|layout| layout.agent_binary().with_file_name(source_name()).exists());
    // A `semodule` that is missing or broken must not hold up the reset of a node that never had the module.
    if is_module_listed().or_else(|error| if was_installed { Err(error) } else { Ok(false) })? {
        let removal = binaries::attempt("semodule", &["--priority", PRIORITY, "--remove", MODULE], "", TIMEOUT);
        removal?.success().with_context(|| format!("cannot remove the SELinux policy module {MODULE}"))?;
    }
    Ok(())
}
