//! The site commands that need no host, on the examples.

#![cfg(test)]

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::Command,
};

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::Value;
use tempfile::TempDir;

/// A copy of `examples/`.
struct Examples(TempDir);

impl Examples {
    fn new() -> Self {
        let copy = Self(TempDir::new().unwrap());
        copy.sh(&format!("cp -a '{}/../../examples/.' .", env!("CARGO_MANIFEST_DIR")));
        copy
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// Asserts the status, and gives stdout and stderr.
    #[track_caller]
    fn run(&self, script: &str, status: i32) -> [String; 2] {
        let directory = Path::new(env!("CARGO_BIN_EXE_evenkeel")).with_file_name("");
        let path = format!("{}:{}", directory.display(), std::env::var("PATH").unwrap());
        let ran =
            Command::new("dash").args(["-ec", script]).env("PATH", path).current_dir(self.0.path()).output().unwrap();
        let printed = [ran.stdout, ran.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        assert_eq!(ran.status.code(), Some(status), "{script}: {printed:#?}");
        printed
    }

    #[track_caller]
    fn sh(&self, script: &str) -> String {
        self.run(script, 0)[0].clone()
    }

    #[track_caller]
    fn refuses(&self, script: &str, words: &str) {
        let [out, errors] = self.run(script, 2);
        assert!(out.is_empty() && errors.contains(words), "{script}: {out}{errors}");
    }

    fn mode(&self, name: &str) -> u32 {
        fs::metadata(self.path(name)).unwrap().permissions().mode() & 0o777
    }
}

#[test]
fn the_examples_are_valid_with_no_warning() {
    let examples = Examples::new();
    examples.refuses("evenkeel site validate two-sites/north", "`evenkeel certs generate` makes");
    examples.sh("evenkeel site validate --allow-missing two-sites/north; evenkeel certs generate two-sites/north");
    assert_eq!(
        examples.sh("ls -d */ */*/ | xargs"),
        "one-node/ three-controllers/ two-sites/ two-sites/base/ two-sites/north/ two-sites/south/\n"
    );
    for (site, nodes) in [("one-node", 1), ("three-controllers", 4), ("two-sites/north", 4), ("two-sites/south", 2)] {
        let [_, said] = examples.run(&format!("evenkeel site validate {site}"), 0);
        assert!(said.starts_with("The site is valid") && said.contains(&format!("Nodes: {nodes}.")), "{said}");
    }
}

#[test]
fn render_takes_paths_in_any_order_and_each_file_once() {
    let examples = Examples::new();
    let rendered = examples.sh("evenkeel site render -o json two-sites/south");
    for paths in
        ["two-sites/base two-sites/south", "two-sites/south/*.yaml two-sites/base", "two-sites/south two-sites/south/"]
    {
        assert_eq!(examples.sh(&format!("evenkeel site render -o json {paths}")), rendered);
    }
    let documents: Vec<Value> = serde_json::from_str(&rendered).unwrap();
    assert!(documents.iter().all(|document| document.as_object().unwrap().keys().eq(["data", "metadata", "schema"])));
    let explained = examples.sh("evenkeel site render --explain two-sites/south");
    assert!(explained.contains("--event-ttl: 4h  # two-sites/south/base/cluster.yaml:14\n"), "{explained}");
    examples.refuses("rm -r two-sites/base; evenkeel site render two-sites/south", "cannot read two-sites/south/base");
    examples.refuses("mkdir empty; evenkeel site render empty", "no .yaml");
}

#[test]
fn a_config_can_be_a_site_directory_or_a_file_of_site_documents() {
    let examples = Examples::new();
    examples
        .sh("evenkeel certs generate two-sites/south; evenkeel site render --show-secrets two-sites/south > /dev/null");
    let shown = examples.sh("evenkeel config show -c two-sites/south | tee shown.yaml");
    assert!(
        shown.contains("name: south-2") && shown.contains("hosts: (hidden)") && !shown.contains("PRIVATE"),
        "{shown}"
    );
    examples.sh("for file in two-sites/south/*.yaml two-sites/base/*; do echo ---; cat $file; done > all.yml");
    assert_eq!(examples.sh("evenkeel config show -c all.yml"), shown);
    assert_eq!(examples.sh("evenkeel config show -c - < all.yml"), shown);
    examples.sh("evenkeel config validate -c shown.yaml");
    examples.refuses("evenkeel config show -c two-sites/base", "no Cluster or Node document that is concrete");
}

#[test]
fn secrets_are_private_kept_and_can_be_encrypted() {
    let examples = Examples::new();
    let show = "evenkeel site render --show-secrets one-node";
    examples.sh("umask 0; evenkeel certs generate one-node; cp one-node/secrets.yaml first");
    assert_eq!(examples.mode("one-node/secrets.yaml"), 0o600);
    examples.sh("chmod 644 one-node/secrets.yaml; evenkeel certs generate one-node; cmp first one-node/secrets.yaml");
    assert_eq!(examples.mode("one-node/secrets.yaml"), 0o600);
    examples.refuses("evenkeel certs generate two-sites/south two-sites/base", "--output");
    assert!(examples.run("evenkeel certs generate three-controllers/site.yaml", 0)[1].contains("give it too"));
    let plain = examples.sh(show);
    assert!(plain.contains("PRIVATE KEY") && !examples.sh("evenkeel site render one-node").contains("PRIVATE KEY"));

    examples.refuses("evenkeel certs generate --encrypt one-node", "EVENKEEL_PASSPHRASE");
    examples.sh("echo right > word; EVENKEEL_PASSPHRASE_FILE=word evenkeel certs generate --encrypt one-node");
    assert_eq!(examples.sh("ls one-node; grep -rl PRIVATE one-node || true"), "secrets.yaml.age\nsite.yaml\n");
    assert_eq!(examples.sh(&format!("EVENKEEL_PASSPHRASE=right {show}")), plain);
    examples.sh(r"printf '\377\376r\0i\0g\0h\0t\0\r\0\n\0' > utf-16");
    assert_eq!(examples.sh(&format!("EVENKEEL_PASSPHRASE_FILE=utf-16 {show}")), plain);
    examples.refuses("EVENKEEL_PASSPHRASE=wrong evenkeel config show -c - < one-node/secrets.yaml.age", "is wrong");
    examples.refuses("EVENKEEL_PASSPHRASE=wrong evenkeel certs generate one-node", "the passphrase is wrong");
}

#[test]
fn keys_in_openssls_older_forms_are_compared_with_their_certificates() {
    let examples = Examples::new();
    let pair = |certificate, key| {
        format!(
            r#"one() {{ printf -- '---\nschema: deckhand/%s/v1\ndata: |\n' $1; sed 's/^/  /' $2
            echo 'metadata: {{schema: metadata/Document/v1, name: a, storagePolicy: cleartext, layeringDefinition: {{layer: a}}}}'; }}
            (one Certificate {certificate}.crt; one CertificateKey {key}.key) > pair.yaml; evenkeel site validate pair.yaml"#
        )
    };
    examples.sh("openssl genrsa -traditional -out rsa.key 2048; openssl ecparam -genkey -name prime256v1 -out ec.key
        for kind in rsa ec; do openssl req -config /dev/null -x509 -subj /CN=a -key $kind.key -out $kind.crt; done");
    for (kind, other) in [("rsa", "ec"), ("ec", "rsa")] {
        assert!(!examples.run(&pair(kind, kind), 0)[1].contains("warning"));
        examples.refuses(&pair(kind, other), "does not match its key");
    }
}

#[test]
fn the_same_site_builds_the_same_bytes_and_only_the_first_file_has_its_keys() {
    let examples = Examples::new();
    let build = "evenkeel site build --cloud-init --program program --bundle bundle";
    examples.sh("printf 'a program\\0' > program; printf 'a bundle' > bundle");
    examples.refuses(&format!("{build} three-controllers --output built"), "certs generate");
    examples.sh(&format!(
        "evenkeel certs generate three-controllers; {build} three-controllers --output built
        mkdir moved; (echo '# Moved.'; cat three-controllers/site.yaml) > moved/z.yml; cp three-controllers/secrets.yaml moved
        {build} moved --output again; diff -r built again"
    ));
    assert_eq!(
        ["built", "built/work-1.sh", "built/work-1.user-data"].map(|path| examples.mode(path)),
        [0o700, 0o700, 0o600]
    );
    let built = |name: &str| fs::read_to_string(examples.path(&format!("built/{name}"))).unwrap();
    assert!(
        built("control-1.sh").ends_with("\nEND\na bundlea program\0")
            && built("work-1.sh").ends_with("\nEND\na program\0")
    );
    let secrets = examples.sh("grep -A1 -e 'BEGIN PRIVATE' three-controllers/secrets.yaml | grep -v -e -- | xargs -n1");
    // The start of a key's first line says only what kind it is.
    let held = |name| secrets.lines().filter(|line| built(name).contains(&line[50..])).count();
    assert_eq!(["control-1.sh", "control-2.sh", "work-1.sh"].map(held), [6, 0, 0]);

    let user_data: Value = serde_saphyr::from_str(&built("work-1.user-data")).unwrap();
    let content = BASE64_STANDARD.decode(user_data["write_files"][0]["content"].as_str().unwrap()).unwrap();
    assert!(built("work-1.user-data").starts_with("#cloud-config\n") && content == built("work-1.sh").as_bytes());
}
