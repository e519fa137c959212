//! A lab host, and the commands that an operator would type on it.

use std::{collections::BTreeMap, env, path::PathBuf, rc::Rc, thread};

use evenkeel_config::Component;
use evenkeel_lab::{Finished, Host, Init, Lab, Running, Share, Spec};
use serde::Deserialize;

pub(crate) use crate::scenario::scenarios;
use crate::{
    lab_slot::LabSlot,
    scenario::Fixture,
    wait::{Timeout, eventually_within, recovers, require},
};

/// Where each host sees `EVENKEEL_TEST_BUNDLE` and `EVENKEEL_TEST_TOOLS`.
pub const BUNDLE: &str = "/lab/assets.bundle";
pub const TOOLS: &str = "/lab/tools";
/// Commands run in /root, so they name this `cluster.yaml`.
pub const CONFIG: &str = "/root/cluster.yaml";
/// A node's state directory, unless its config moves it.
pub const STATE: &str = "/var/lib/evenkeel";

/// The path in an environment variable that `cargo xtask test` sets.
pub fn provided(variable: &str) -> PathBuf {
    env::var_os(variable)
        .unwrap_or_else(|| panic!("{variable} is not set; run `cargo xtask test`, or see `cargo xtask env`"))
        .into()
}

/// A test that begins on an older bundle or on the released evenkeel names the versions that it ends on. So it keeps
/// its usual bundle when `cargo xtask test --upstream` puts another under test.
fn bundle_for(spec: &Spec) -> PathBuf {
    let is_older = |name: &str| name.starts_with("EVENKEEL_TEST_BUNDLE_") || name == "EVENKEEL_TEST_RELEASED";
    let upgrades = env::vars_os().any(|(name, path)| {
        name.to_str().is_some_and(is_older) && spec.shares.iter().any(|share| share.source.as_os_str() == path)
    });
    match env::var_os("EVENKEEL_TEST_UPGRADE_TARGET") {
        Some(target) if upgrades => target.into(),
        _ => provided("EVENKEEL_TEST_BUNDLE"),
    }
}

/// A host of a lab. When a test fails, it prints its status and the ends of its logs.
pub struct Node {
    pub host: Host,
    pub lab: Rc<Lab>,
    _slot: Rc<LabSlot>,
}

#[derive(Debug, Deserialize)]
pub struct Status {
    pub healthy: bool,
    pub agent: AgentStatus,
    pub generation: u64,
    /// Empty until they are built.
    #[serde(deserialize_with = "null_as_empty")]
    pub images: BTreeMap<String, String>,
    pub components: Vec<ComponentStatus>,
}

fn null_as_empty<'de, D: serde::Deserializer<'de>>(input: D) -> Result<BTreeMap<String, String>, D::Error> {
    Option::deserialize(input).map(Option::unwrap_or_default)
}

#[derive(Debug, Deserialize)]
pub struct AgentStatus {
    pub pid: u32,
}

#[derive(Clone, Debug, Deserialize)]
pub struct ComponentStatus {
    pub name: Component,
    pub state: String,
    pub healthy: bool,
    pub pid: Option<u32>,
    pub restarts: u32,
}

impl Node {
    /// A fresh host, with no cluster.
    pub fn boot(init: Init) -> Self {
        Self::boot_with(Spec { init, ..Spec::default() })
    }

    /// The first host of a new lab.
    pub fn boot_with(spec: Spec) -> Self {
        Self::boot_all(spec).remove(0)
    }

    pub fn boot_all(mut spec: Spec) -> Vec<Self> {
        spec.shares.push(Share::read_only(bundle_for(&spec), BUNDLE));
        spec.shares.push(Share::read_only(provided("EVENKEEL_TEST_TOOLS"), TOOLS));
        let slot = LabSlot::take();
        let lab = Rc::new(Lab::temporary(env!("CARGO_BIN_EXE_evenkeel").as_ref(), &spec).unwrap());
        lab.hosts().into_iter().map(|host| Self { host, lab: lab.clone(), _slot: slot.clone() }).collect()
    }

    pub fn name(&self) -> String {
        self.host.name()
    }

    /// A host on which `up` has succeeded.
    #[track_caller]
    pub fn running(init: Init, config: &str) -> Self {
        let node = Self::boot(init);
        node.up(config);
        node
    }

    /// Starts a shell script. A single command takes the shell's place, so that it gets signals itself.
    pub fn start(&self, script: &str) -> Running {
        self.host.spawn(["bash", "-e", "-o", "pipefail", "-c", script]).unwrap()
    }

    /// Runs a shell script, which may fail.
    #[track_caller]
    pub fn run(&self, script: &str) -> Finished {
        finish(self.start(script))
    }

    /// Runs a shell script that must succeed, and returns its trimmed output.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        expect(self.run(script), 0, &[]).stdout.trim().into()
    }

    /// Waits until a shell script succeeds on a healthy cluster, and returns its trimmed output.
    #[track_caller]
    pub fn until(&self, script: &str) -> String {
        self.until_within(Timeout::Short, script)
    }

    /// As [`Node::until`], after a fault, a restart or a reboot.
    #[track_caller]
    pub fn recovers(&self, script: &str) -> String {
        self.until_within(Timeout::Long, script)
    }

    #[track_caller]
    pub fn until_within(&self, timeout: Timeout, script: &str) -> String {
        eventually_within(timeout, script, || self.run(script).success()).trim().into()
    }

    /// The `up` command for this config, which it writes to [`CONFIG`]. An empty one means no file.
    /// It confirms the removal of whatever the config leaves out.
    pub fn up_command(&self, config: &str) -> String {
        if config.is_empty() {
            return format!("evenkeel up --bundle {BUNDLE}");
        }
        self.host.write(CONFIG, config).unwrap();
        format!("evenkeel up --bundle {BUNDLE} -c cluster.yaml --yes")
    }

    #[track_caller]
    pub fn try_up(&self, config: &str) -> Finished {
        self.run(&self.up_command(config))
    }

    #[track_caller]
    pub fn up(&self, config: &str) -> Finished {
        expect(self.try_up(config), 0, &[])
    }

    /// Runs `kubectl`, which must succeed. It is repeated only for two errors that a healthy cluster can give.
    #[track_caller]
    pub fn kubectl(&self, args: &str) -> String {
        let mut may_have_worked = false;
        let finished = eventually_within(Timeout::Long, args, || {
            let mut finished = self.run(&format!("evenkeel kubectl {args}"));
            let says = |words: &str| finished.status != 0 && finished.stderr.contains(words);
            // An overloaded machine causes elections in etcd.
            let met_an_election = says("etcdserver: leader changed") || says("etcdserver: request timed out");
            if met_an_election && self.lab.spec().hosts > 1 {
                may_have_worked = true;
                return Err(finished);
            }
            // A namespace gets its service account a moment after the controller manager has started.
            if says("serviceaccount \"default\" not found") {
                return Err(finished);
            }
            if may_have_worked && (says("already exists") || (args.starts_with("delete") && says("NotFound"))) {
                finished.status = 0;
            }
            Ok(finished)
        });
        expect(finished, 0, &[]).stdout.trim().into()
    }

    /// Kills a process, and waits until all its threads are gone, and with them its locks and sockets.
    #[track_caller]
    pub fn kill(&self, pid: u32) {
        self.sh(&format!("kill -9 {pid}"));
        self.until(&format!("test ! -e /proc/{pid}"));
    }

    /// Applies a manifest, which must succeed as for [`Node::kubectl`].
    #[track_caller]
    pub fn apply(&self, manifest: &str) {
        self.host.write("/root/manifest.yaml", manifest).unwrap();
        self.kubectl("apply -f manifest.yaml");
    }

    /// Applies a manifest once the API has recovered from a fault, a restart or a reboot.
    #[track_caller]
    pub fn apply_after_fault(&self, manifest: &str) {
        self.host.write("/root/manifest.yaml", manifest).unwrap();
        self.recovers("evenkeel kubectl apply -f manifest.yaml");
    }

    /// Runs `evenkeel check`, which must pass at the first try. After a fault, see [`Node::await_recovery`].
    #[track_caller]
    pub fn check(&self) {
        self.sh("evenkeel check");
    }

    /// Fails while no agent answers.
    pub fn try_status(&self) -> Result<Status, String> {
        let finished = self.run("evenkeel status --local -o json");
        serde_json::from_str(&finished.stdout).map_err(|error| format!("{error}: {finished}"))
    }

    #[track_caller]
    pub fn status(&self) -> Status {
        self.try_status().unwrap()
    }

    /// Waits for a status that `wanted` accepts, for as long as a recovery may take.
    #[track_caller]
    pub fn await_status(&self, what: &str, wanted: impl Fn(&Status) -> bool) -> Status {
        recovers(what, || {
            let status = self.try_status()?;
            if wanted(&status) { Ok(status) } else { Err(format!("{status:?}")) }
        })
    }

    /// After a fault, a restart or a reboot, waits until the node is healthy by itself and passes `check`.
    /// That fails for as long as any task is still retrying after the fault.
    #[track_caller]
    pub fn await_recovery(&self) {
        self.await_status("the node to be healthy", |status| status.healthy);
        self.recovers("evenkeel check");
    }

    #[track_caller]
    pub fn pid(&self, component: Component) -> u32 {
        self.status().of(component).pid.unwrap_or_else(|| panic!("{component} is not running"))
    }

    /// The components whose process is not the one in `before`.
    #[track_caller]
    pub fn restarted_since(&self, before: &Status) -> Vec<Component> {
        let now = self.status();
        before.components.iter().filter(|old| now.of(old.name).pid != old.pid).map(|old| old.name).collect()
    }

    /// The value of a flag on the command line of the running component.
    #[track_caller]
    pub fn flag(&self, component: Component, flag: &str) -> Option<String> {
        let line = self.host.read_to_string(format!("/proc/{}/cmdline", self.pid(component))).unwrap();
        line.split('\0').find_map(|word| word.strip_prefix(flag)?.strip_prefix('=')).map(String::from)
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        if thread::panicking() {
            self.print_evidence();
        }
    }
}

impl Status {
    pub fn of(&self, component: Component) -> &ComponentStatus {
        self.components.iter().find(|found| found.name == component).unwrap()
    }
}

/// Asserts a command's exit status, and that it printed each of `words`.
#[track_caller]
pub fn expect(finished: Finished, status: i32, words: &[&str]) -> Finished {
    assert!(finished.status == status, "expected status {status}, but {finished}");
    for word in words {
        assert!(finished.stdout.contains(word) || finished.stderr.contains(word), "expected `{word}`, but {finished}");
    }
    finished
}

/// Waits until a command that is still running has printed `words`.
#[track_caller]
pub fn await_output(running: &Running, words: &str) {
    eventually_within(Timeout::Long, words, || {
        let printed = running.stdout() + &running.stderr();
        require(printed.contains(words), printed)
    });
}

/// Waits until a running `up` or `join` has created this file.
#[track_caller]
pub fn await_file(node: &Node, command: &mut Running, file: &str) {
    eventually_within(Timeout::Long, file, || {
        let ended = command.has_ended().unwrap();
        let reached = node.host.path(file).exists();
        assert!(reached || !ended, "the command ended before {file} appeared: {}", command.stderr());
        require(reached, command.stderr())
    });
}

#[track_caller]
pub fn finish(mut running: Running) -> Finished {
    eventually_within(Timeout::Long, "a command to end", || match running.has_ended().unwrap() {
        true => Ok(()),
        false => Err(format!("{running:?}\n{}{}", running.stdout(), running.stderr())),
    });
    running.wait().unwrap()
}
