//! What holds for every command, as far as it needs no node.

#![cfg(test)]

use std::{
    fs::{self, File},
    io,
    os::{fd::AsRawFd, unix::process::CommandExt},
    path::{Path, PathBuf},
    process::{Command, Output, Stdio},
};

use serde_json::{Value, json};

const EVENKEEL: &str = env!("CARGO_BIN_EXE_evenkeel");
const NOBODY: u32 = 65534;

fn repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(path)
}

fn evenkeel(line: &str) -> Command {
    let mut command = Command::new(EVENKEEL);
    command.args(line.split(' ')).current_dir(repository(""));
    command
}

/// Asserts the status, and gives stdout and stderr.
#[track_caller]
fn run(command: &mut Command, status: i32) -> [String; 2] {
    let Output { status: ended, stdout, stderr } = command.output().unwrap();
    let printed = [stdout, stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert_eq!(ended.code(), Some(status), "{command:?}: {printed:#?}");
    printed
}

fn json_of(line: &str, status: i32) -> Value {
    serde_json::from_str(&run(&mut evenkeel(line), status)[0]).unwrap()
}

#[test]
fn the_references_are_those_of_the_code() {
    for page in ["commands", "fields"] {
        let [generated, _] = run(&mut evenkeel(&format!("manual {page}")), 0);
        let kept = fs::read_to_string(repository(&format!("docs/{page}.md"))).unwrap();
        assert!(generated == kept, "run `cargo run -p evenkeel -- manual {page} >docs/{page}.md`");
    }
}

#[test]
fn every_config_in_the_manual_is_valid() {
    let (folder, mut count) = (tempfile::tempdir().unwrap(), 0);
    let file = folder.path().join("example.yaml");
    for page in fs::read_dir(repository("docs")).unwrap().map(|entry| entry.unwrap().path()) {
        let text = fs::read_to_string(&page).unwrap();
        let blocks = text.split("```yaml\n").skip(1).filter_map(|rest| rest.split_once("```"));
        // A site's documents make sense only together, as in `examples/`, and Kubernetes' objects are no configs.
        let is_config =
            |it: &str| !it.contains("schema:") && !it.starts_with("data:") && !it.starts_with("apiVersion: v1");
        for (example, _) in blocks.filter(|(example, _)| is_config(example)) {
            fs::write(&file, example).unwrap();
            let output = evenkeel("config validate -o json -c").arg(&file).output().unwrap();
            let verdict: Value = serde_json::from_slice(&output.stdout).unwrap();
            let mut problems = verdict["problems"].as_array().into_iter().flatten();
            let lacks_only_files = problems.all(|it| it["message"].as_str().unwrap().contains("No such file"));
            assert!(lacks_only_files, "{}: {example}\n{verdict:#}", page.display());
            count += usize::from(verdict["ok"] == true);
        }
    }
    assert!(count >= 10, "only {count} were valid as they stand");
}

#[test]
fn verdicts_and_configs_come_as_json() {
    assert_eq!(json_of("site validate examples/three-controllers -o json", 0), json!({"ok": true}));
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("cluster.yaml");
    fs::write(&file, "name: east\nnetwrk: {}\n").unwrap();
    let refusal = json_of(&format!("config validate -o json -c {}", file.display()), 2);
    assert_eq!([&refusal["ok"], &refusal["problems"][0]["origin"]["line"]], [&json!(false), &json!(2)]);
    fs::write(&file, "name: east\n").unwrap();
    let shown = json_of(&format!("config show -o json -c {}", file.display()), 0);
    assert_eq!([&shown[0]["kind"], &shown[0]["name"]], ["Cluster", "east"]);
}

#[test]
fn quiet_keeps_errors_and_no_color_wins_on_a_terminal() {
    assert!(!run(&mut evenkeel("site validate examples/three-controllers"), 0)[1].is_empty());
    assert_eq!(run(&mut evenkeel("site validate -q examples/three-controllers"), 0), ["", ""]);
    assert!(run(&mut evenkeel("-q config validate -c absent"), 2)[1].starts_with("error: cannot read absent"));
    let has_colour = |words: &str, no_color: Option<&str>| {
        let mut script = Command::new("script");
        script.args(["-qec", &format!("'{EVENKEEL}' {words}"), "/dev/null"]).stdin(Stdio::null());
        script.env_clear().env("TERM", "xterm").envs(no_color.map(|value| ("NO_COLOR", value)));
        run(&mut script, 2)[0].contains('\u{1b}')
    };
    for words in ["config validate -c absent", "no-such-command"] {
        assert_eq!([has_colour(words, None), has_colour(words, Some("1"))], [true, false], "{words}");
    }
}

#[test]
fn a_closed_pipe_is_no_failure() {
    for line in
        ["--help", "config schema", "completions zsh", "manual commands", "site validate examples/three-controllers"]
    {
        let (reader, writer) = io::pipe().unwrap();
        drop(reader);
        let status = evenkeel(line).stderr(writer.try_clone().unwrap()).stdout(writer).status().unwrap();
        assert!(status.success(), "{line}: {status}");
    }
}

#[test]
fn without_root_a_command_says_so_in_one_line() {
    // By its open file, because another user may not reach the program's folder.
    let program = File::open(EVENKEEL).unwrap();
    let lines = "up, status, check, join x, leave, reset, logs agent, kubeconfig, kubectl version, token create, node list, \
        etcd members, etcd recover, etcd restore x, etcd snapshot save x, certs list, rollout status, apply -c x, \
        diff -c x, upgrade --kubernetes 1.34.3, secrets rotate-key, doctor, metrics, support-bundle --output x, stop, start, assets fetch, lab list, agent";
    let mut wrong = Vec::new();
    for line in lines.split(", ") {
        let mut command = Command::new(format!("/proc/self/fd/{}", program.as_raw_fd()));
        if rustix::process::geteuid().is_root() {
            command.uid(NOBODY).gid(NOBODY);
        }
        let output = command.args(line.split(' ')).current_dir("/").output().unwrap();
        let said = String::from_utf8(output.stderr).unwrap();
        if (output.status.code(), &*said) != (Some(2), "error: this command needs root; run it with sudo\n") {
            wrong.push((line, said));
        }
    }
    assert_eq!(wrong, []);
}

#[test]
fn bash_completes_a_command_and_each_has_a_man_page() {
    let complete = format!(
        "source <('{EVENKEEL}' completions bash)
        COMP_WORDS=(evenkeel etcd rest) COMP_CWORD=2; _evenkeel evenkeel rest etcd; echo \"${{COMPREPLY[@]}}\""
    );
    assert_eq!(run(Command::new("bash").args(["-c", &complete]), 0)[0], "restore\n");
    let folder = tempfile::tempdir().unwrap();
    run(evenkeel("manual man").arg(folder.path().join("man1")), 0);
    let page = fs::read_to_string(folder.path().join("man1/evenkeel-etcd-snapshot-save.1")).unwrap();
    assert!(page.contains("encrypt") && page.contains("cluster.backup"), "{page}");
    assert!(!folder.path().join("man1/evenkeel-helper.1").exists());
}
