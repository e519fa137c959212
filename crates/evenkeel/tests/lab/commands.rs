//! `evenkeel lab`, and what is left when it is killed.

use std::{
    fs,
    io::{BufRead, BufReader},
    os::unix::{fs::PermissionsExt, process::CommandExt},
    path::PathBuf,
    process::{Command, Output, Stdio},
    thread,
    time::Duration,
};

use evenkeel_api::{
    membership::{Phase, Role},
    node_api::NodeInfo,
};
use evenkeel_lab::{DIRECTORY_VARIABLE, Init, Signal, Spec};
use rustix::process::{Pid, kill_process, kill_process_group};
use tempfile::TempDir;

use crate::{EVENKEEL, boot, cgroups_named, eventually, processes_with};

/// Runs `evenkeel lab` on a lab of its own, in a directory of its own.
struct Cli {
    directory: TempDir,
    name: String,
}

impl Cli {
    fn new() -> Self {
        Self { directory: TempDir::new_in("/var/tmp").unwrap(), name: format!("test-{:x}", fastrand::u64(..)) }
    }

    /// A command whose environment names this lab.
    fn program(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.env(DIRECTORY_VARIABLE, self.directory.path()).env("EVENKEEL_LAB", &self.name);
        command
    }

    fn command(&self, args: &str) -> Command {
        let mut command = self.program(EVENKEEL);
        command.arg("lab").args(args.split(' '));
        command
    }

    fn run(&self, args: &str) -> Output {
        self.command(args).output().unwrap()
    }

    #[track_caller]
    fn ok(&self, args: &str) -> String {
        let output = self.run(args);
        assert!(output.status.success(), "lab {args}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    #[track_caller]
    fn fails(&self, args: &str, status: i32, message: &str) {
        let output = self.run(args);
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(status) && stderr.contains(message), "lab {args}: {output:?}");
    }

    fn file(&self, path: &str) -> PathBuf {
        self.directory.path().join(format!("{}.evenkeel-lab/{path}", self.name))
    }

    fn kill(&self, pid_file: &str) {
        let claim = fs::File::open(self.file(pid_file)).unwrap();
        let pid = std::io::read_to_string(&claim).unwrap().parse().unwrap();
        kill_process(Pid::from_raw(pid).unwrap(), Signal::KILL).unwrap();
        // Its claim counts until it is gone.
        claim.lock_shared().unwrap();
    }

    /// Leaves a process running in n1, and returns what to find it by.
    fn start_marked_process(&self) -> String {
        let mark = format!("1000.{}", fastrand::u64(..));
        let mut exec = self.command("exec n1 -- setsid -f sleep");
        assert!(exec.arg(&mark).stdout(Stdio::null()).stderr(Stdio::null()).status().unwrap().success());
        eventually("the process runs", || !processes_with(&mark).is_empty());
        mark
    }

    fn leftovers(&self) -> Vec<String> {
        let files = fs::read_dir(self.directory.path()).unwrap().map(|entry| entry.unwrap().path());
        let paths = files.chain(processes_with(self.directory.path().to_str().unwrap()));
        paths
            .map(|path| path.display().to_string())
            .chain(cgroups_named(&format!("evenkeel-lab-{}", self.name)))
            .collect()
    }

    #[track_caller]
    fn assert_nothing_is_left(&self) {
        eventually("the lab's processes end", || processes_with(self.directory.path().to_str().unwrap()).is_empty());
        assert_eq!(self.leftovers(), [""; 0]);
    }
}

impl Drop for Cli {
    fn drop(&mut self) {
        self.run("down");
    }
}

#[test]
fn exec_passes_on_the_terminal() {
    let cli = Cli::new();
    cli.ok("up --bare --init plain");
    let exec = format!("'{EVENKEEL}' lab exec n1 -- sh -c 'test -t 0 && test -t 1 && echo typed >/dev/tty'");
    let output = cli.program("script").args(["--quiet", "--return", "--command", &exec, "/dev/null"]).output().unwrap();
    assert!(output.status.success() && String::from_utf8_lossy(&output.stdout).contains("typed"), "{output:?}");
}

#[test]
fn the_commands_drive_a_lab_and_down_leaves_nothing() {
    let cli = Cli::new();
    cli.ok("up --bare --hosts 2 --init systemd --uplink");
    cli.fails("up --bare", 2, "is up already");
    let mark = cli.start_marked_process();
    cli.ok("stop n2");
    cli.ok("stop n2");
    cli.ok("partition n1");
    let listed = cli.ok("list");
    let rows: Vec<_> = listed.lines().map(|row| row.split_whitespace().skip(1).collect::<Vec<_>>().join(" ")).collect();
    assert_eq!(rows[1..], ["n1 10.77.0.1 systemd on, partitioned", "n2 10.77.0.2 systemd off"]);
    let hosts: Vec<serde_json::Value> = serde_json::from_str(&cli.ok("list -o json")).unwrap();
    assert!(hosts.iter().any(|host| host["host"] == "n1" && host["partitioned"] == true), "{hosts:?}");
    cli.fails("exec n2 true", 1, "start n2");
    cli.fails("exec n3 true", 2, "its hosts are n1 to n2");
    cli.ok("start n2");
    cli.ok("start n2");
    assert_eq!(cli.ok("exec n2 uname -n"), "n2\n");
    assert_eq!(cli.ok("exec n2 printenv PATH").trim(), evenkeel_api::layout::SYSTEM_PATH);
    cli.fails("kubeconfig", 1, "no controller that is on and connected");
    cli.ok("heal n1");
    assert!(!cli.ok("list").contains("partitioned"));
    assert!(!fs::read_to_string("/proc/self/mountinfo").unwrap().contains(&cli.name));

    cli.ok("down");
    cli.assert_nothing_is_left();
    assert!(processes_with(&mark).is_empty());
    cli.ok("down");
    cli.fails("exec n1 true", 2, "is not up");
}

#[test]
fn up_forms_a_cluster_that_this_machine_can_use() {
    let cli = Cli::new();
    let bundle = std::env::var("EVENKEEL_TEST_BUNDLE").expect("`cargo xtask env` prints EVENKEEL_TEST_BUNDLE");
    let up = cli.command("up --controllers 1 --workers 1 --hosts 3 --bundle").arg(bundle).output().unwrap();
    assert!(up.status.success(), "{}", String::from_utf8_lossy(&up.stderr));
    let nodes: Vec<NodeInfo> = serde_json::from_str(&cli.ok("exec n1 -- evenkeel node list -o json")).unwrap();
    let mut nodes: Vec<_> = nodes.iter().map(|node| (node.identity.name.as_str(), node.role, node.phase)).collect();
    nodes.sort_by_key(|(name, ..)| *name);
    assert_eq!(nodes, [("n1", Role::Controller, Phase::Member), ("n2", Role::Worker, Phase::Member)]);

    let files = TempDir::new_in("/var/tmp").unwrap();
    let kubeconfig = files.path().join("kubeconfig");
    let kubectl = files.path().join("kubectl");
    fs::write(&kubeconfig, cli.ok("kubeconfig")).unwrap();
    let stored = cli.ok("exec n1 -- find /var/lib/evenkeel/assets -type f -name kubectl");
    let mut copy = cli.command(&format!("exec n1 -- cat {}", stored.trim()));
    assert!(copy.stdout(fs::File::create(&kubectl).unwrap()).status().unwrap().success());
    drop(copy);
    fs::set_permissions(&kubectl, fs::Permissions::from_mode(0o700)).unwrap();
    let mut get = Command::new(kubectl);
    get.args(["get", "nodes", "-o", "name"]).env_clear().env("KUBECONFIG", kubeconfig).env("HOME", files.path());
    // A child that another test is starting can hold the new binary open for a moment.
    eventually("kubectl lists the nodes", || get.output().is_ok_and(|got| got.stdout == b"node/n1\nnode/n2\n"));
}

#[test]
fn bad_input_makes_no_lab() {
    let cli = Cli::new();
    let other = TempDir::new().unwrap();
    let config = other.path().join("cluster.yaml");
    fs::write(&config, "netwrk: {}\n").unwrap();
    cli.fails("up --bare --hosts 0", 2, "1 to 250 hosts");
    cli.fails("up --controllers 0", 2, "--controllers");
    cli.fails("up --controllers 200 --workers 200", 2, "1 to 250 hosts");
    cli.fails("up --controllers 3 --workers 1 --hosts 3", 2, "--hosts 3 is too few for 4 nodes");
    cli.fails("up --bare --workers 1", 2, "cannot be used with");
    cli.fails("up --bare --mtu 100", 2, "576 to 9000");
    cli.fails("up --bare --name ../up", 2, "lower-case letters");
    cli.fails("up --bare --share /no/such/folder", 2, "cannot share /no/such/folder");
    cli.fails("up --bundle /no/such/file", 2, "/no/such/file is not a file");
    cli.fails(&format!("up --bare -c {}", config.display()), 2, "cluster.yaml:1");
    cli.assert_nothing_is_left();
}

#[test]
fn a_config_arrives_with_the_files_that_it_names() {
    let cli = Cli::new();
    let other = TempDir::new().unwrap();
    fs::create_dir(other.path().join("private")).unwrap();
    fs::write(other.path().join("private/password"), "swordfish").unwrap();
    let config = other.path().join("mine.yaml");
    fs::write(&config, "registries:\n  registry.test: {username: me, passwordFile: private/password}\n").unwrap();
    cli.ok(&format!("up --bare --init plain -c {}", config.display()));
    cli.ok("exec n1 -- evenkeel config validate -c cluster.yaml");
    assert_eq!(cli.ok("exec n1 -- stat --format=%a cluster.yaml"), "600\n");
    cli.ok("exec n1 -- grep -q swordfish cluster.yaml");
}

#[test]
fn when_the_labs_own_processes_are_killed_the_hosts_die_and_the_next_up_sweeps_the_rest() {
    let cli = Cli::new();
    for killed in [&["keeper.pid"][..], &["n1/power.pid", "keeper.pid"]] {
        cli.ok("up --bare --init systemd");
        let mark = cli.start_marked_process();
        for pid_file in killed.iter() {
            cli.kill(pid_file);
        }
        eventually("the host dies", || processes_with(&mark).is_empty());
        cli.ok("up --bare --init plain --name other");
        let swept = !cli.file("").exists();
        cli.ok("down --name other");
        assert!(swept);
        cli.assert_nothing_is_left();
    }
}

#[test]
fn a_host_whose_power_supply_was_killed_starts_again() {
    let cli = Cli::new();
    cli.ok("up --bare --init plain");
    let mark = cli.start_marked_process();
    cli.kill("n1/power.pid");
    eventually("the host dies", || processes_with(&mark).is_empty());
    cli.ok("start n1");
    assert_eq!(cli.ok("exec n1 uname -n"), "n1\n");
}

#[test]
fn up_killed_at_any_moment_can_be_taken_down() {
    let cli = Cli::new();
    for milliseconds in (0..400).step_by(25) {
        let mut up = cli.command("up --bare --hosts 2 --init plain").stderr(Stdio::null()).spawn().unwrap();
        thread::sleep(Duration::from_millis(milliseconds));
        up.kill().unwrap();
        up.wait().unwrap();
        cli.ok("down");
        cli.assert_nothing_is_left();
    }
}

#[test]
fn a_temporary_lab_goes_with_its_killed_owner() {
    const AS_OWNER: &str = "EVENKEEL_TEST_AS_OWNER";
    if std::env::var_os(AS_OWNER).is_some() {
        let _lab = boot(Spec { init: Init::Systemd, ..Spec::default() });
        eprintln!("booted");
        std::io::stdin().read_line(&mut String::new()).unwrap();
        return;
    }
    let mut cli = Cli::new();
    let mut owner = Command::new(std::env::current_exe().unwrap());
    owner.args(["--exact", "--nocapture", "commands::a_temporary_lab_goes_with_its_killed_owner"]).process_group(0);
    owner.env(AS_OWNER, "1").env(DIRECTORY_VARIABLE, cli.directory.path());
    let mut owner = owner.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    assert_eq!(BufReader::new(owner.stderr.take().unwrap()).lines().next().unwrap().unwrap(), "booted");
    cli.name = format!("temporary-{}-1", owner.id());
    let mark = cli.start_marked_process();

    kill_process_group(Pid::from_child(&owner), Signal::KILL).unwrap();
    owner.wait().unwrap();
    eventually("the lab is gone", || cli.leftovers().is_empty() && processes_with(&mark).is_empty());
}

#[test]
fn down_deletes_nothing_across_a_mount_and_nothing_that_is_not_a_lab() {
    let cli = Cli::new();
    let data = TempDir::new().unwrap();
    fs::write(data.path().join("precious"), "kept").unwrap();
    fs::create_dir(cli.directory.path().join("not-a-lab")).unwrap();
    cli.ok("up --bare --init plain");
    // In a mount namespace of its own, so that no mount can stay on the machine.
    let mut down = cli.program("unshare");
    down.args(["--mount", "sh", "-ec", r#"mount --bind "$1" "$2"; exec "$3" lab down"#, "sh"]);
    down.arg(data.path()).arg(cli.file("n1/disk/mnt")).arg(EVENKEEL);
    let refused = down.output().unwrap();
    assert!(String::from_utf8_lossy(&refused.stderr).contains("something is mounted at"), "{refused:?}");
    assert_eq!(refused.status.code(), Some(1));

    cli.ok("down");
    assert_eq!(fs::read_to_string(data.path().join("precious")).unwrap(), "kept");
    fs::remove_dir(cli.directory.path().join("not-a-lab")).unwrap();
    cli.assert_nothing_is_left();
}

#[test]
fn a_link_in_place_of_a_labs_directory_is_not_followed() {
    let cli = Cli::new();
    let data = TempDir::new().unwrap();
    fs::write(data.path().join("precious"), "kept").unwrap();
    std::os::unix::fs::symlink(data.path(), cli.file("").components().as_path()).unwrap();
    cli.fails("up --bare --init plain", 1, "is a link");
    cli.ok("down");
    assert_eq!(fs::read_to_string(data.path().join("precious")).unwrap(), "kept");
}
