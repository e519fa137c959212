//! Helm's commands, for each major version.

use std::{fmt::Write, time::Duration};

use evenkeel_config::{Registry, Secret, Version};
use evenkeel_plan::addons::helm::{Commands, Remote};
use insta::assert_snapshot;

fn release_commands(helm_version: Version) -> String {
    let commands = Commands {
        helm_version,
        kubeconfig: "/admin.kubeconfig".into(),
        name: "app",
        namespace: "shop",
        timeout: Duration::from_secs(180),
    };
    let all = [
        commands.list_crds(Version::new(1, 36, 0)),
        commands.install(false),
        commands.install(true),
        commands.roll_back(7),
        commands.uninstall(),
    ];
    all.map(|words| format!("helm {}\n", words.join(" "))).concat()
}

#[test]
fn helm_3() {
    assert_snapshot!(release_commands(Version::new(3, 18, 4)));
}

#[test]
fn helm_4() {
    assert_snapshot!(release_commands(Version::new(4, 2, 0)));
}

#[test]
fn pulls_of_either_helm() {
    let private = Registry {
        username: Some("me".into()),
        password: Some(Secret::new("password")),
        ca: Some("CA".into()),
        certificate: Some("CERTIFICATE".into()),
        key: Some(Secret::new("KEY")),
        ..Registry::default()
    };
    let plain = Registry { plain_http: true, ..private.clone() };
    let registries = [("private.test".into(), private), ("plain.test".into(), plain)].into();
    let mut text = String::new();
    for (repository, chart, version) in [
        ("https://public.test", "app", Some("1.0.0")),
        ("https://private.test", "app", Some("1.0.0")),
        ("oci://private.test/charts", "app", Some("1.0.0")),
        ("", "oci://plain.test/charts/app:1.0.0", None),
        ("", "https://public.test/app-1.0.0.tgz", None),
    ] {
        let remote =
            Remote { repository: repository.parse().ok(), chart: chart.into(), version: version.map(Into::into) };
        let pull = remote.pull(&registries);
        writeln!(text, "## {}", format!("{repository} {chart}").trim()).unwrap();
        for (name, content) in pull.files {
            writeln!(text, "{name}: {content}").unwrap();
        }
        for words in pull.commands {
            writeln!(text, "helm {}", words.join(" ")).unwrap();
        }
    }
    assert_snapshot!(text);
}
