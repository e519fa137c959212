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

fn pages_of_the_manual() -> impl Iterator<Item = PathBuf> {
    fs::read_dir(repository("docs")).unwrap().map(|entry| entry.unwrap().path())
}

fn yaml_blocks(page: &Path) -> Vec<String> {
    let text = fs::read_to_string(page).unwrap();
    text.split("```yaml\n").skip(1).filter_map(|rest| Some(rest.split_once("```")?.0.into())).collect()
}

/// A page without its blocks of code.
fn prose(page: &Path) -> String {
    fs::read_to_string(page).unwrap().split("```").step_by(2).collect()
}

/// The fragments that lead to a page's headings, as GitHub makes them.
fn fragments(page: &Path) -> Vec<String> {
    let fragment = |heading: &str| {
        let kept =
            heading.trim_start_matches('#').trim().replace(|c: char| !c.is_alphanumeric() && !" -_".contains(c), "");
        kept.to_lowercase().replace(' ', "-")
    };
    prose(page).lines().filter(|line| line.starts_with('#')).map(fragment).collect()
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
    let directory = tempfile::tempdir().unwrap();
    let mut count = 0;
    let file = directory.path().join("example.yaml");
    for page in pages_of_the_manual() {
        // A site's documents have their own test, and Kubernetes' objects are no configs.
        let is_config =
            |it: &str| !it.contains("schema:") && !it.starts_with("data:") && !it.starts_with("apiVersion: v1");
        for example in yaml_blocks(&page).iter().filter(|example| is_config(example)) {
            fs::write(&file, example).unwrap();
            let output = evenkeel("config validate -o json -c").arg(&file).output().unwrap();
            let verdict: Value = serde_json::from_slice(&output.stdout).unwrap();
            let mut problems = verdict["problems"].as_array().into_iter().flatten();
            let lacks_only_files =
                problems.all(|problem| problem["message"].as_str().unwrap().contains("No such file"));
            assert!(lacks_only_files, "{}: {example}\n{verdict:#}", page.display());
            count += usize::from(verdict["ok"] == true);
        }
    }
    assert!(count >= 10, "only {count} were valid as they stand");
}

#[test]
fn the_site_documents_in_the_manual_are_valid_and_render_as_it_says() {
    /// What the manual's `substitutions` need around them. They go at its end.
    const SHOP: &str = "\
schema: deckhand/Passphrase/v1
metadata: {schema: metadata/Document/v1, name: database, storagePolicy: cleartext, layeringDefinition: {layer: site}}
data: sesame
---
schema: example/Shop/v1
data: {addons: {shop: {values: {url: 'db://shop:PASSWORD@db'}}}}
metadata:
  schema: metadata/Document/v1
  name: shop
  storagePolicy: cleartext
  layeringDefinition: {layer: site}
";
    let directory = tempfile::tempdir().unwrap();
    let file = directory.path().join("site.yaml");
    let data_of_the_last = |site: &str| {
        fs::write(&file, site).unwrap();
        assert_eq!(json_of(&format!("site validate -o json {}", file.display()), 0), json!({"ok": true}), "{site}");
        let documents = json_of(&format!("site render --show-secrets -o json {}", file.display()), 0);
        documents.as_array().unwrap().last().unwrap()["data"].clone()
    };

    // The third block is a piece of output.
    let [layered, substitutions, _] = yaml_blocks(&repository("docs/site-documents.md")).try_into().unwrap();
    let south = json!({"name": "south", "components": {"kubelet": {"args": {"--max-pods": 200}}}});
    assert_eq!(data_of_the_last(&layered), south);
    let shop = substitutions.lines().fold(SHOP.to_owned(), |site, line| format!("{site}  {line}\n"));
    let values = json!({"password": "sesame", "url": "db://shop:sesame@db"});
    assert_eq!(data_of_the_last(&shop)["addons"]["shop"]["values"], values);

    let [plain, catalogue] = yaml_blocks(&repository("docs/sites.md")).try_into().unwrap();
    assert_eq!(data_of_the_last(&plain)["name"], "work-1");
    assert_eq!(data_of_the_last(&catalogue)["passphrases"], json!(["database"]));
}

#[test]
fn every_relative_link_leads_to_a_file_and_its_heading() {
    let mut broken = Vec::new();
    let mut count = 0;
    for page in pages_of_the_manual().chain(["README.md", "ARCHITECTURE.md"].map(repository)) {
        let text = prose(&page);
        let links = text.split("](").skip(1).filter_map(|rest| Some(rest.split_once(')')?.0));
        for link in links.filter(|link| !link.contains("://")) {
            let (file, fragment) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let arrives = target.exists() && (fragment.is_empty() || fragments(&target).contains(&fragment.into()));
            if !arrives {
                broken.push(format!("{}: {link}", page.display()));
            }
            count += 1;
        }
    }
    assert_eq!(broken, [""; 0]);
    assert!(count >= 100, "only {count} links were found");
}

#[test]
fn verdicts_and_configs_come_as_json() {
    assert_eq!(json_of("site validate examples/three-controllers -o json", 0), json!({"ok": true}));
    let directory = tempfile::tempdir().unwrap();
    let file = directory.path().join("cluster.yaml");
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
    // By its open file, because another user may not reach the binary's directory.
    let binary = File::open(EVENKEEL).unwrap();
    let lines = "up, status, check, join x, leave, reset, logs agent, kubeconfig, kubectl version, token create, \
        node list, etcd members, etcd recover, etcd restore x, etcd snapshot save x, certs list, rollout status, \
        apply -c x, diff -c x, upgrade --kubernetes 1.34.3, secrets rotate-key, doctor, metrics, \
        support-bundle --output x, stop, start, assets fetch, lab list, agent";
    let mut wrong = Vec::new();
    for line in lines.split(", ") {
        let mut command = Command::new(format!("/proc/self/fd/{}", binary.as_raw_fd()));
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
    let directory = tempfile::tempdir().unwrap();
    run(evenkeel("manual man").arg(directory.path().join("man1")), 0);
    let page = fs::read_to_string(directory.path().join("man1/evenkeel-etcd-snapshot-save.1")).unwrap();
    assert!(page.contains("encrypt") && page.contains("cluster.backup"), "{page}");
    assert!(!directory.path().join("man1/evenkeel-helper.1").exists());
}

#[test]
fn zsh_and_fish_complete_a_command() {
    for (shell, offer) in [("zsh", "'support-bundle:"), ("fish", r#"-a "support-bundle""#)] {
        assert!(run(&mut evenkeel(&format!("completions {shell}")), 0)[0].contains(offer), "{shell}");
    }
}

#[test]
fn the_help_of_up_shows_its_examples() {
    let [help, _] = run(&mut evenkeel("up --help"), 0);
    let examples = help.split_once("\nExamples:\n").unwrap_or_default().1;
    assert!(examples.lines().any(|line| line == "  evenkeel up -c cluster.yaml"), "{help}");
}
