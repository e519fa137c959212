//! The manual's guides, typed as they are written, on hosts that have only the packages.

use std::{fs, path::Path};

use evenkeel_config::Component;
use evenkeel_lab::{Share, Spec};

use crate::{
    cluster::Cluster,
    harness::{BUNDLE, Node, expect, provided},
    wait::{Timeout, eventually_within},
};

const PACKAGES: &str = "/lab/packages";

#[test]
fn getting_started_works_as_it_is_written() {
    let shares = vec![Share::read_only(provided("EVENKEEL_TEST_PACKAGES"), PACKAGES)];
    let cluster = Cluster::boot(Spec { hosts: 2, shares, ..Spec::default() });
    let by_deb = cluster.node(1);
    let by_tarball = cluster.node(2);
    for node in [by_deb, by_tarball] {
        node.sh(&format!("rm /usr/local/bin/evenkeel; ln -s {PACKAGES}/* ."));
    }

    let printed = follow("getting-started.md", &cluster);
    let output_of = |start: &str| &printed.iter().rfind(|(command, _)| command.starts_with(start)).unwrap().1;
    assert!(output_of("evenkeel kubectl get --raw").starts_with("hello-"));
    assert!(output_of("evenkeel diff").contains("restart kube-scheduler"));
    assert!(output_of("evenkeel status").contains("kube-proxy"));
    assert!(output_of("evenkeel doctor").contains("evenkeel start"), "{}", output_of("evenkeel doctor"));

    for (node, prefix) in [(by_deb, "/usr"), (by_tarball, "/usr/local")] {
        assert_eq!(node.sh("stat -c '%n %a %U' $(command -v evenkeel)"), format!("{prefix}/bin/evenkeel 755 root"));
        node.sh(&format!(
            "cd {prefix}/share
            zcat man/man1/evenkeel-up.1.gz | grep -F '\\-\\-bundle'
            test -s bash-completion/completions/evenkeel -a -s evenkeel/config.schema.json
            grep -c ^tokio- doc/evenkeel/copyright"
        ));
    }
    by_deb.sh("dpkg --purge evenkeel; test ! -e /usr/bin/evenkeel");
}

#[test]
fn the_rpm_installs_what_the_deb_holds_and_is_erased_whole() {
    let shares = vec![Share::read_only(provided("EVENKEEL_TEST_PACKAGES"), PACKAGES)];
    let node = Node::boot_with(Spec { shares, ..Spec::default() });
    node.sh(&format!("rm /usr/local/bin/evenkeel; ln -s {PACKAGES}/* .; grep -F .rpm SHA256SUMS | sha256sum --check"));
    let query = |what: &str| node.sh(&format!("rpm --query {what} --package evenkeel-*.rpm"));
    assert_eq!(
        query("--queryformat '%{NAME} %{VERSION} %{ARCH} %{LICENSE}'"),
        format!("evenkeel {} {} Apache-2.0", env!("CARGO_PKG_VERSION"), std::env::consts::ARCH)
    );
    assert_eq!(query("--scripts"), "");
    let recommended = node.sh("dpkg-deb --field evenkeel_*.deb Recommends | tr -d ' ' | tr , '\\n' | sort");
    assert_eq!(node.sh("rpm --query --recommends --package evenkeel-*.rpm | sort"), recommended);
    assert!(query("--licensefiles").contains("/usr/share/doc/evenkeel/copyright"));

    // The database is empty, so this also shows that the package requires no other.
    node.sh("rpm --checksig evenkeel-*.rpm; rpm --install evenkeel-*.rpm; rpm --verify evenkeel");
    assert!(node.sh("evenkeel --version").contains(env!("CARGO_PKG_VERSION")));
    node.sh(r"dpkg-deb --extract evenkeel_*.deb deb; mv deb/usr/share/zsh/{vendor-completions,site-functions}
        find deb -type f -printf '/%P %m %u:%g\n' | sort >of-deb
        find $(rpm --query --list evenkeel) -maxdepth 0 -type f -printf '%p %m %u:%g\n' | sort >of-rpm
        diff of-deb of-rpm
        while read -r file rest; do cmp deb$file $file; done <of-deb");

    node.sh("echo changed >>/usr/share/evenkeel/config.schema.json");
    let verified = node.run("rpm --verify evenkeel");
    assert!(verified.status != 0 && verified.stdout.contains("config.schema.json"), "{verified}");
    node.sh("rpm --erase evenkeel");
    let left = "ls -d $(cut -d ' ' -f 1 of-rpm) /usr/share/evenkeel /usr/share/doc/evenkeel 2>/dev/null || true";
    assert_eq!(node.sh(left), "");
}

#[test]
#[ignore = "a long variation: the joins and removals of `several_nodes` again, in the manual's words"]
fn high_availability_works_as_it_is_written() {
    let cluster = Cluster::boot(Spec { hosts: 3, ..Spec::default() });
    follow("high-availability.md", &cluster);
    assert_eq!(cluster.voters().len(), 3);
}

pub fn the_oidc_example_is_taken_by_the_api_server(node: &Node) {
    let text = read("security.md");
    let example = text.split("```yaml\n").find(|block| block.contains("jwt:")).unwrap().split_once("```").unwrap().0;
    // No provider runs, and the real name is not to be looked up.
    node.up(&example.replace("login.example.com", "127.0.0.1:1"));
    let file = node.flag(Component::KubeApiserver, "--authentication-config").unwrap();
    node.sh(&format!("grep -F oidc: {file}"));
    node.up("kind: Cluster");
}

fn read(page: &str) -> String {
    fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join("../../docs").join(page)).unwrap()
}

/// Runs each line of each shell block on the host that the block names, and returns the lines with what they printed.
fn follow(page: &str, cluster: &Cluster) -> Vec<(String, String)> {
    let text = read(page);
    let mut printed = Vec::new();
    let mut token = String::new();
    for block in text.split("```sh\n").skip(1) {
        let mut lines = block.split_once("```").unwrap().0.lines();
        let host = lines.next().unwrap().strip_prefix("# on ").expect("each block begins with its host");
        for line in lines {
            // A lab reaches no download.
            let command = if line == "evenkeel up" { format!("{line} --bundle {BUNDLE}") } else { line.into() };
            let output = type_in(cluster.named(host), &command.replace("TOKEN", &token));
            if line.starts_with("evenkeel token create") {
                token = output.trim().into();
            }
            printed.push((line.into(), output));
        }
    }
    printed
}

/// A command that only reads is repeated, as a person would. Any other has one try.
fn type_in(node: &Node, command: &str) -> String {
    let status = i32::from(command.ends_with("# exits 1"));
    let only_reads = ["evenkeel status", "evenkeel kubectl get"].iter().any(|start| command.starts_with(start));
    let finished = eventually_within(Timeout::Long, command, || match node.run(command) {
        finished if only_reads && finished.status != status => Err(finished),
        finished => Ok(finished),
    });
    expect(finished, status, &[]).stdout
}
