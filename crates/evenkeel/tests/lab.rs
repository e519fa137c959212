//! The lab itself. These tests need root, and the one that forms a cluster needs the bundle.

#![allow(clippy::unwrap_used, clippy::panic, reason = "helpers of tests")]

use std::{
    fs,
    io::{BufRead, BufReader, Read, Write},
    net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream},
    os::unix::{fs::PermissionsExt, process::CommandExt},
    path::{Path, PathBuf},
    process::{Command, Output, Stdio},
    thread,
    time::{Duration, Instant},
};

use evenkeel_lab::{FOLDER_VARIABLE, Host, Init, Lab, MACHINE, Running, SWITCH, Share, Signal, Spec};
use evenkeel_plan::{
    node_api::NodeInfo,
    roster::{Phase, Role},
};
use rustix::process::{Pid, kill_process, kill_process_group};
use tempfile::TempDir;

const EVENKEEL: &str = env!("CARGO_BIN_EXE_evenkeel");

fn boot(spec: Spec) -> (Lab, Host) {
    let lab = Lab::temporary(EVENKEEL.as_ref(), &spec).unwrap();
    let first = lab.host(1).unwrap();
    (lab, first)
}

#[track_caller]
fn sh(host: &Host, script: &str) -> String {
    host.sh(script).unwrap().success().unwrap().trim().into()
}

#[track_caller]
fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < Duration::from_secs(120), "never happened: {what}");
        thread::sleep(Duration::from_millis(20));
    }
}

fn connects(from: &Host, to: SocketAddr) -> bool {
    from.on_network(|| TcpStream::connect_timeout(&to, Duration::from_secs(3)).is_ok()).unwrap()
}

fn listen(host: &Host, port: u16) -> (TcpListener, SocketAddr) {
    let address = (host.address(), port).into();
    (host.on_network(|| TcpListener::bind(address)).unwrap().unwrap(), address)
}

/// The cgroups of the machine whose names start with this.
fn cgroups_named(prefix: &str) -> Vec<String> {
    let found = Command::new("find").args(["/sys/fs/cgroup", "-type", "d", "-name", &format!("{prefix}*")]).output();
    String::from_utf8(found.unwrap().stdout).unwrap().lines().map(String::from).collect()
}

/// The processes of the machine that have this text in their arguments.
fn processes_with(text: &str) -> Vec<PathBuf> {
    let processes = fs::read_dir("/proc").unwrap().flatten().map(|entry| entry.path());
    let has_it = |process: &PathBuf| fs::read_to_string(process.join("cmdline")).is_ok_and(|args| args.contains(text));
    processes.filter(has_it).collect()
}

/// Runs `evenkeel lab` on a lab of its own, in a folder of its own.
struct Cli {
    folder: TempDir,
    name: String,
}

impl Cli {
    fn new() -> Self {
        Self { folder: TempDir::new_in("/var/tmp").unwrap(), name: format!("test-{:x}", fastrand::u64(..)) }
    }

    fn command(&self, args: &str) -> Command {
        let mut command = Command::new(EVENKEEL);
        command.env(FOLDER_VARIABLE, self.folder.path()).env("EVENKEEL_LAB", &self.name);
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
        self.folder.path().join(format!("{}.evenkeel-lab/{path}", self.name))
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
        let files = fs::read_dir(self.folder.path()).unwrap().map(|entry| entry.unwrap().path());
        let paths = files.chain(processes_with(self.folder.path().to_str().unwrap()));
        paths
            .map(|path| path.display().to_string())
            .chain(cgroups_named(&format!("evenkeel-lab-{}", self.name)))
            .collect()
    }

    #[track_caller]
    fn assert_nothing_is_left(&self) {
        eventually("the lab's processes end", || processes_with(self.folder.path().to_str().unwrap()).is_empty());
        assert_eq!(self.leftovers(), [""; 0]);
    }
}

impl Drop for Cli {
    fn drop(&mut self) {
        self.run("down");
    }
}

#[test]
fn hosts_have_their_own_name_address_processes_and_disk() {
    let (lab, first) = boot(Spec { hosts: 2, ..Spec::default() });
    let second = lab.host(2).unwrap();
    assert_eq!(sh(&second, "uname -n; ip -4 -brief address show eth0 | grep -o '10.*/24'"), "n2\n10.77.0.2/24");
    eventually("process 1 is alone", || sh(&first, "ps -e -o comm=; true") == "sleep\nsh\nps");
    assert!(sh(&first, "evenkeel --version").starts_with("evenkeel "));
    sh(&first, "touch /etc/only-n1 /usr/bin/only-n1");
    for path in ["/etc/only-n1", "/usr/bin/only-n1"] {
        assert!(second.read(path).is_err() && !Path::new(path).exists(), "{path}");
    }
}

#[test]
fn exec_passes_on_input_output_status_and_signals() {
    let (_lab, host) = boot(Spec::default());
    let mut cat = host.command("cat").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    cat.stdin.take().unwrap().write_all(b"\0bytes\xff").unwrap();
    assert_eq!(cat.wait_with_output().unwrap().stdout, b"\0bytes\xff");
    let ended = host.sh("echo out; echo err >&2; exit 7").unwrap();
    assert_eq!((ended.status, ended.stdout.as_str(), ended.stderr.as_str()), (7, "out\n", "err\n"));
    assert_eq!(host.run(["no-such-program"]).unwrap().status, 127);

    let mut waiting = host.spawn(["sh", "-c", "trap 'exit 42' INT; echo ready; sleep 1000 & wait"]).unwrap();
    eventually("the trap is set", || waiting.stdout() == "ready\n");
    waiting.signal(Signal::INT).unwrap();
    assert_eq!(waiting.wait().unwrap().status, 42);
}

#[test]
fn a_killed_or_dropped_command_is_gone_before_the_caller_goes_on() {
    let (_lab, host) = boot(Spec::default());
    let kill = |mut running: Running| {
        running.signal(Signal::KILL).unwrap();
        assert_eq!(running.wait().unwrap().status, 137);
    };
    for end in [kill, drop] {
        let running = host.spawn(["sh", "-c", "echo $$; exec sleep 1000"]).unwrap();
        eventually("the command runs", || running.stdout().ends_with('\n'));
        let process = host.path(format!("/proc/{}", running.stdout().trim()));
        assert!(process.exists());
        end(running);
        assert!(!process.exists());
        end(host.spawn(["sleep", "1000"]).unwrap());
    }
}

#[test]
fn exec_passes_on_the_terminal() {
    let cli = Cli::new();
    cli.ok("up --bare --init plain");
    let exec = format!("'{EVENKEEL}' lab exec n1 -- sh -c 'test -t 0 && test -t 1 && echo typed >/dev/tty'");
    let mut script = Command::new("script");
    script.args(["--quiet", "--return", "--command", &exec, "/dev/null"]);
    let output = script.env(FOLDER_VARIABLE, cli.folder.path()).env("EVENKEEL_LAB", &cli.name).output().unwrap();
    assert!(output.status.success() && String::from_utf8_lossy(&output.stdout).contains("typed"), "{output:?}");
}

#[test]
fn a_power_cut_keeps_the_disk_loses_the_rest_and_tells_no_peer() {
    let (lab, host) = boot(Spec::default());
    let listener = lab.on_switch(|| TcpListener::bind((SWITCH, 9000))).unwrap().unwrap();
    let client = host.spawn(["bash", "-c", &format!("exec 3<>/dev/tcp/{SWITCH}/9000; exec sleep 1000")]).unwrap();
    let (mut connection, _) = listener.accept().unwrap();
    let boot_id = sh(&host, "echo kept >/var/lib/a; touch /run/lost; cat /proc/sys/kernel/random/boot_id");

    host.power_off().unwrap();
    assert_eq!(client.wait().unwrap().status, 137);
    connection.set_nonblocking(true).unwrap();
    assert_eq!(connection.read(&mut [0]).unwrap_err().kind(), std::io::ErrorKind::WouldBlock);
    assert!(host.sh("true").unwrap().stderr.contains("n1 is off"));
    host.write("/var/lib/new/b", "written while off").unwrap();

    host.power_on().unwrap();
    assert_eq!(sh(&host, "test ! -e /run/lost; cat /var/lib/a /var/lib/new/b"), "kept\nwritten while off");
    assert_ne!(sh(&host, "cat /proc/sys/kernel/random/boot_id"), boot_id);
    eventually("the host reaches the switch", || connects(&host, (SWITCH, 9000).into()));
}

#[test]
fn a_frozen_process_does_not_survive_a_power_cut() {
    let (lab, host) = boot(Spec::default());
    let freeze = "setsid sleep 1000 & cd /sys/fs/cgroup
        if test -d freezer; then cd freezer; file=freezer.state value=FROZEN; else file=cgroup.freeze value=1; fi
        mkdir cold; echo $! >cold/cgroup.procs; echo $value >cold/$file";
    sh(&host, freeze);
    let prefix = format!("evenkeel-lab-{}-", lab.name());
    assert!(!cgroups_named(&prefix).is_empty());
    host.power_off().unwrap();
    assert_eq!(cgroups_named(&prefix), [""; 0]);
}

#[test]
fn systemd_starts_enabled_units_after_a_power_cut_and_after_a_reboot() {
    let (_lab, host) = boot(Spec { init: Init::Systemd, ..Spec::default() });
    let unit = "[Service]\nExecStart=/bin/sh -c 'echo boot >>/var/lib/boots'\n[Install]\nWantedBy=multi-user.target\n";
    host.write("/etc/systemd/system/count.service", unit).unwrap();
    assert_eq!(sh(&host, "systemctl enable --quiet count; systemctl is-system-running --wait"), "running");
    let boots = || host.read_to_string("/var/lib/boots").map_or(0, |text| text.lines().count());
    host.power_off().unwrap();
    host.power_on().unwrap();
    eventually("the unit runs", || boots() == 1);
    host.run(["systemctl", "reboot"]).unwrap();
    eventually("the unit runs again", || boots() == 2);
    host.power_on().unwrap();
    host.run(["systemctl", "poweroff"]).unwrap();
    eventually("the host is off", || !host.is_on().unwrap());
}

#[test]
fn a_partition_loses_packets_until_it_is_healed_and_outlasts_a_reboot() {
    let (lab, first) = boot(Spec { hosts: 2, mtu: 1400, ..Spec::default() });
    let second = lab.host(2).unwrap();
    let (_listener, address) = listen(&first, 9000);
    eventually("the hosts reach each other", || connects(&second, address));
    second.partition().unwrap();
    assert!(!connects(&second, address));
    second.power_off().unwrap();
    second.power_on().unwrap();
    assert!(!connects(&second, address));
    assert_eq!(sh(&second, "cat /sys/class/net/eth0/carrier /sys/class/net/eth0/mtu"), "1\n1400");
    second.heal().unwrap();
    eventually("the hosts reach each other", || connects(&second, address));
}

#[test]
fn only_an_uplink_leads_to_the_machine() {
    let server = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let port = server.local_addr().unwrap().port();
    let (sealed, host) = boot(Spec::default());
    assert!(!connects(&host, (MACHINE, port).into()));
    let routes = sealed.on_switch(|| fs::read_to_string("/proc/thread-self/net/route")).unwrap().unwrap();
    assert_eq!(routes.lines().skip(1).map(|route| route.split('\t').next().unwrap()).collect::<Vec<_>>(), ["switch"]);

    let (_lab, host) = boot(Spec { uplink: true, ..Spec::default() });
    let client = host.on_network(|| TcpStream::connect((MACHINE, port))).unwrap().unwrap();
    server.accept().unwrap().0.write_all(b"from the machine").unwrap();
    assert_eq!(std::io::read_to_string(client).unwrap(), "from the machine");
}

#[test]
fn the_loopback_port_leads_to_the_api_server_and_passes_on_a_half_close() {
    let (lab, host) = boot(Spec::default());
    assert!(lab.api_address().ip().is_loopback());
    let (listener, _) = listen(&host, 6443);
    let mut client = TcpStream::connect(lab.api_address()).unwrap();
    client.write_all(b"question").unwrap();
    client.shutdown(std::net::Shutdown::Write).unwrap();
    let (mut served, _) = listener.accept().unwrap();
    assert_eq!(std::io::read_to_string(&served).unwrap(), "question");
    served.write_all(b"answer").unwrap();
    drop(served);
    assert_eq!(std::io::read_to_string(client).unwrap(), "answer");
}

#[test]
fn the_loopback_port_leaves_a_host_that_is_cut_off_for_the_next_api_server() {
    let (lab, first) = boot(Spec { hosts: 3, ..Spec::default() });
    let [(one, _), (three, _)] = [&first, &lab.host(3).unwrap()].map(|host| listen(host, 6443));
    for cut_off in [Host::partition, Host::power_off] {
        first.heal().unwrap();
        let mut old = TcpStream::connect(lab.api_address()).unwrap();
        let _served = one.accept().unwrap();
        cut_off(&first).unwrap();
        old.set_read_timeout(Some(Duration::from_secs(120))).unwrap();
        assert_eq!(old.read(&mut [0]).unwrap(), 0);
        let new = TcpStream::connect(lab.api_address()).unwrap();
        three.accept().unwrap().0.write_all(b"n3").unwrap();
        assert_eq!(std::io::read_to_string(new).unwrap(), "n3");
    }
}

#[test]
fn a_host_has_no_way_to_a_machine_wide_setting_by_the_usual_paths() {
    let (_lab, host) = boot(Spec::default());
    // The kind of file is checked first, so that a broken lab fails this test without changing the machine.
    assert_eq!(sh(&host, "stat --file-system --format=%T /proc/sys/vm/overcommit_memory"), "tmpfs");
    let machine = || fs::read_to_string("/proc/sys/vm/overcommit_memory").unwrap();
    let before = machine();
    let other = if before.trim() == "1" { "0" } else { "1" };
    assert_eq!(sh(&host, &format!("cd /proc/sys/vm; echo {other} >overcommit_memory; cat overcommit_memory")), other);
    assert_eq!(machine(), before);

    let writable = "find /proc/sys/kernel/core_pattern /proc/sys/fs/file-max /proc/sys/vm/swappiness /sys/kernel \
        /proc/sys/net/ipv4/ip_forward -maxdepth 0 -writable";
    assert_eq!(sh(&host, writable), "/proc/sys/net/ipv4/ip_forward");
    let capabilities = u64::from_str_radix(&sh(&host, "sed -n 's/^CapBnd:.//p' /proc/self/status"), 16).unwrap();
    let forbidden = rustix::thread::CapabilitySet::SYS_TIME | rustix::thread::CapabilitySet::SYS_MODULE;
    assert_eq!(capabilities & forbidden.bits(), 0);
}

#[test]
fn a_host_sees_no_secret_disk_or_variable_of_the_machine() {
    let (_lab, host) = boot(Spec::default());
    let exposed = "find /etc -type f ! -perm -o=r; find /root /home -mindepth 1; find /dev -type b";
    assert_eq!(sh(&host, exposed), "");
    let environment = host.command("env").env("A_SECRET", "x").output().unwrap().stdout;
    assert!(String::from_utf8(environment).unwrap().lines().all(|line| !line.starts_with("A_SECRET")));
}

#[test]
fn shares_are_seen_as_asked_and_outlive_the_lab() {
    let folder = TempDir::new().unwrap();
    let file = folder.path().join("file");
    fs::write(&file, "from the machine").unwrap();
    let shares = vec![Share::writable(folder.path(), "/share"), Share::read_only(&file, "/deep/file")];
    let (lab, host) = boot(Spec { shares, ..Spec::default() });
    assert_eq!(sh(&host, "cat /deep/file; echo back >/share/reply"), "from the machine");
    assert!(host.write("/deep/file", "changed").is_err());

    // An absolute link in a host leads to the host's file, and never to the machine's.
    sh(&host, &format!("ln -s {} /root/link", file.display()));
    assert!(host.read("/root/link").is_err());
    drop(lab);
    assert_eq!(fs::read_to_string(file).unwrap(), "from the machine");
    assert_eq!(fs::read_to_string(folder.path().join("reply")).unwrap(), "back\n");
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
    cli.fails("exec n2 true", 1, "start n2");
    cli.fails("exec n3 true", 2, "its hosts are n1 to n2");
    cli.ok("start n2");
    cli.ok("start n2");
    assert_eq!(cli.ok("exec n2 uname -n"), "n2\n");
    assert_eq!(cli.ok("exec n2 printenv PATH").trim(), evenkeel_plan::layout::SYSTEM_PATH);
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
    let (kubeconfig, kubectl) = (files.path().join("kubeconfig"), files.path().join("kubectl"));
    fs::write(&kubeconfig, cli.ok("kubeconfig")).unwrap();
    let stored = cli.ok("exec n1 -- find /var/lib/evenkeel/assets -type f -name kubectl");
    let mut copy = cli.command(&format!("exec n1 -- cat {}", stored.trim()));
    assert!(copy.stdout(fs::File::create(&kubectl).unwrap()).status().unwrap().success());
    drop(copy);
    fs::set_permissions(&kubectl, fs::Permissions::from_mode(0o700)).unwrap();
    let mut get = Command::new(kubectl);
    get.args(["get", "nodes", "-o", "name"]).env_clear().env("KUBECONFIG", kubeconfig).env("HOME", files.path());
    // A child that another test is starting can hold the new program open for a moment.
    eventually("kubectl lists the nodes", || get.output().is_ok_and(|got| got.stdout == b"node/n1\nnode/n2\n"));
}

#[test]
fn bad_input_makes_no_lab() {
    let (cli, other) = (Cli::new(), TempDir::new().unwrap());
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
    let (cli, other) = (Cli::new(), TempDir::new().unwrap());
    fs::create_dir(other.path().join("private")).unwrap();
    fs::write(other.path().join("private/password"), "swordfish").unwrap();
    let config = other.path().join("mine.yaml");
    fs::write(&config, "registries:\n  registry.test: {username: me, passwordFile: private/password}\n").unwrap();
    cli.ok(&format!("up --bare --init plain -c {}", config.display()));
    cli.ok("exec n1 -- evenkeel config validate -c cluster.yaml");
    assert_eq!(cli.ok("exec n1 -- stat --format=%a cluster.yaml private/password"), "600\n600\n");
}

#[test]
fn when_the_labs_own_processes_are_killed_the_hosts_die_and_the_next_up_sweeps_the_rest() {
    let cli = Cli::new();
    for killed in [&["keeper.pid"][..], &["n1/power.pid", "keeper.pid"]] {
        cli.ok("up --bare --init systemd");
        let mark = cli.start_marked_process();
        killed.iter().for_each(|pid_file| cli.kill(pid_file));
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
    owner.args(["--exact", "--nocapture", "a_temporary_lab_goes_with_its_killed_owner"]).process_group(0);
    owner.env(AS_OWNER, "1").env(FOLDER_VARIABLE, cli.folder.path());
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
    let (cli, data) = (Cli::new(), TempDir::new().unwrap());
    fs::write(data.path().join("precious"), "kept").unwrap();
    fs::create_dir(cli.folder.path().join("not-a-lab")).unwrap();
    cli.ok("up --bare --init plain");
    // In a mount namespace of its own, so that no mount can stay on the machine.
    let mut down = Command::new("unshare");
    down.args(["--mount", "sh", "-ec", r#"mount --bind "$1" "$2"; exec "$3" lab down"#, "sh"]);
    down.arg(data.path()).arg(cli.file("n1/disk/mnt")).arg(EVENKEEL);
    let refused = down.env(FOLDER_VARIABLE, cli.folder.path()).env("EVENKEEL_LAB", &cli.name).output().unwrap();
    assert!(String::from_utf8_lossy(&refused.stderr).contains("something is mounted at"), "{refused:?}");
    assert_eq!(refused.status.code(), Some(1));

    cli.ok("down");
    assert_eq!(fs::read_to_string(data.path().join("precious")).unwrap(), "kept");
    fs::remove_dir(cli.folder.path().join("not-a-lab")).unwrap();
    cli.assert_nothing_is_left();
}

#[test]
fn a_link_in_place_of_a_labs_folder_is_not_followed() {
    let (cli, data) = (Cli::new(), TempDir::new().unwrap());
    fs::write(data.path().join("precious"), "kept").unwrap();
    std::os::unix::fs::symlink(data.path(), cli.file("").components().as_path()).unwrap();
    cli.fails("up --bare --init plain", 1, "is a link");
    cli.ok("down");
    assert_eq!(fs::read_to_string(data.path().join("precious")).unwrap(), "kept");
}
