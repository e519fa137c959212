//! Lab hosts, through the library.

use std::{
    fs,
    io::{Read, Write},
    net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream},
    path::Path,
    process::Stdio,
    time::Duration,
};

use evenkeel_lab::{Families, Host, Init, Loss, MACHINE, Running, SWITCH, Share, Signal, Spec};
use tempfile::TempDir;

use crate::{boot, cgroups_named, eventually, sh};

fn connects(from: &Host, to: SocketAddr) -> bool {
    from.on_network(|| TcpStream::connect_timeout(&to, Duration::from_secs(3)).is_ok()).unwrap()
}

fn listen(host: &Host, port: u16) -> (TcpListener, SocketAddr) {
    let address = (host.address(), port).into();
    (host.on_network(|| TcpListener::bind(address)).unwrap().unwrap(), address)
}

#[test]
fn hosts_get_their_families_and_faults_hit_ipv6_too() {
    let addresses = "ip -brief address show eth0 scope global | xargs -n 1 | grep /";
    let (_lab, only) = boot(Spec { families: Families::Ipv6, ..Spec::default() });
    assert_eq!(
        sh(&only, &format!("{addresses}; ip -4 route; cat /etc/resolv.conf")),
        "fd00:77::1/64\nnameserver fd00:77::fe"
    );

    let (lab, first) = boot(Spec { hosts: 2, families: Families::Dual, ..Spec::default() });
    let second = lab.host(2).unwrap();
    assert_eq!(sh(&second, addresses), "10.77.0.2/24\nfd00:77::2/64");
    let address = SocketAddr::from((second.ipv6_address(), 9000));
    let _listener = second.on_network(|| TcpListener::bind(address)).unwrap().unwrap();
    eventually("the hosts reach each other", || connects(&first, address));
    second.partition().unwrap();
    assert!(!connects(&first, address));
    second.heal().unwrap();
    eventually("the partition has healed", || connects(&first, address));
    lab.lose_packets(&[Loss { from: Some(1), to: None, percent: 100 }]).unwrap();
    assert!(!connects(&first, address));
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
    // Local volumes need the loop devices.
    let exposed = "find /etc -type f ! -perm -o=r; find /root /home -mindepth 1; find /dev -type b ! -name 'loop*'";
    assert_eq!(sh(&host, exposed), "");
    let environment = host.command("env").env("A_SECRET", "x").output().unwrap().stdout;
    assert!(String::from_utf8(environment).unwrap().lines().all(|line| !line.starts_with("A_SECRET")));
}

#[test]
fn shares_are_seen_as_asked_and_outlive_the_lab() {
    let directory = TempDir::new().unwrap();
    let file = directory.path().join("file");
    fs::write(&file, "from the machine").unwrap();
    let shares = vec![Share::writable(directory.path(), "/share"), Share::read_only(&file, "/deep/file")];
    let (lab, host) = boot(Spec { shares, ..Spec::default() });
    assert_eq!(sh(&host, "cat /deep/file; echo back >/share/reply"), "from the machine");
    assert!(host.write("/deep/file", "changed").is_err());

    // An absolute link in a host leads to the host's file, and never to the machine's.
    sh(&host, &format!("ln -s {} /root/link", file.display()));
    assert!(host.read("/root/link").is_err());
    drop(lab);
    assert_eq!(fs::read_to_string(file).unwrap(), "from the machine");
    assert_eq!(fs::read_to_string(directory.path().join("reply")).unwrap(), "back\n");
}
