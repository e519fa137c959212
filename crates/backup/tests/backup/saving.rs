//! Saving and retention never cost a good backup, or a file of another's.

use std::{fs, io, os::unix::fs::MetadataExt};

use evenkeel_api::layout::Layout;
use evenkeel_backup::{BackupStore, Reserve, save};
use evenkeel_config::{Cluster, Component};
use evenkeel_plan::recovery::backups::Name;

use crate::fixture::{Fixture, with_digest};

#[test]
fn a_backup_is_private_and_leaves_the_shells_environment_out() {
    let mut fixture = Fixture::new();
    fixture.node.fetch_environment.insert("AWS_SECRET_ACCESS_KEY".into(), "s3cret".into());
    let saved = fixture.save("saved", &[]).unwrap();
    fixture.node.fetch_environment.clear();
    let opened = fixture.open(&fs::read(&saved).unwrap(), None).unwrap();
    fixture.assert_is_whole(&opened);
    let paths = [saved, fixture.path("opened")].into_iter().chain(opened.databases.into_values());
    assert_eq!(
        Vec::from_iter(paths.map(|path| fs::metadata(path).unwrap().mode() & 0o777)),
        [0o600, 0o700, 0o600, 0o600]
    );
}

#[test]
fn a_failed_or_damaged_backup_leaves_the_earlier_one_and_nothing_else() {
    let mut fixture = Fixture::new();
    let path = fixture.save("saved", &[]).unwrap();
    let good = fs::read(&path).unwrap();

    let broken_off =
        save(&path, &[], &Reserve::default(), |out| out.write_all(b"half").and(Err(io::Error::other("gone"))));
    assert!(broken_off.unwrap_err().to_string().ends_with(": gone"));
    let all_of_it = Reserve { bytes: u64::MAX, beside: vec![fixture.path("")] };
    assert!(save(&path, &[], &all_of_it, |out| fixture.write(out)).unwrap_err().to_string().contains("too full"));
    for (database, words) in [(vec![1; 4128], "etcd's digest"), (with_digest(vec![0; 4096]), "not a database")] {
        fixture.databases.insert(Component::Etcd, database);
        let error = fixture.save("saved", &[]).unwrap_err().to_string();
        assert!(error.contains("was discarded") && error.contains(words), "{error}");
    }
    assert!(fs::read(&path).unwrap() == good);
    assert_eq!(fixture.sh("ls -A"), "saved");
}

#[test]
fn only_a_backup_is_ever_replaced() {
    let fixture = Fixture::new();
    fixture.sh("echo precious > notes; mkdir folder; touch empty");
    for name in ["notes", "folder", "absent/file", "absent/"] {
        assert!(fixture.save(name, &[]).unwrap_err().is_bad_input(), "{name}");
    }
    assert_eq!(fixture.sh("cat notes"), "precious");
    fixture.save("empty", &[]).unwrap();
    fixture.save("empty", &[]).expect("now it is a backup");

    let to = [fixture.key("key").1.parse().unwrap()];
    for (name, is_replaced) in [("secrets.age", false), ("nightly.backup.age", true)] {
        fixture.save(name, &to).unwrap();
        assert_eq!(fixture.save(name, &to).is_ok(), is_replaced, "{name}");
    }
}

#[test]
fn retention_and_advice_keep_to_their_own_in_a_shared_directory() {
    let fixture = Fixture::new();
    let own = |at| Name::new(at, "n1", "cluster", "node");
    let others = [Name::new(1, "n2", "cluster", "other"), Name::new(9, "n1", "other", "node")];
    let unfinished = |name: &Name| format!(".{name}.Ab12Cd.evenkeel-new");
    let mut staying = vec![format!("{}.keep", own(1)), unfinished(&others[0]), "notes".into()];
    staying.extend(others.iter().chain(&[own(3), own(4)]).map(Name::to_string));
    let going = [own(1).to_string(), own(2).encrypted(true).to_string(), unfinished(&own(2))];
    fixture.sh(&format!("mkdir store node; cd store; touch {} {}", staying.join(" "), going.join(" ")));

    let backup_store = BackupStore::Directory(fixture.path("store"));
    backup_store.sweep(&own(4)).and(backup_store.prune(&own(4), 2)).unwrap();
    staying.sort();
    assert_eq!(fixture.sh("LC_ALL=C ls -A store"), staying.join("\n"));

    let layout = Layout { state: fixture.path(""), etcd: fixture.path("etcd") };
    let mut cluster = Cluster::default();
    cluster.etcd.snapshots.directory = Some(fixture.path("store"));
    let node = evenkeel_api::node_state::NodeState { cluster_id: "cluster".into(), ..fixture.node.clone() };
    fs::write(layout.node_file(), serde_json::to_vec(&node).unwrap()).unwrap();
    assert_eq!(evenkeel_backup::newest(&layout, &cluster), Some(fixture.path("store").join(own(4).to_string())));
}
