//! What earlier releases have stored must open whole. Each directory here has one version's samples, and never changes.
//!
//! They are from a lab cluster that no longer exists, so their keys open nothing. `location.json` has a private type,
//! so a unit test of `host` opens it.
#![cfg(test)]

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use evenkeel_agent::node::stored;
use evenkeel_api::{
    assets::{Arch, AssetRequest, Binary},
    layout::Layout,
    membership::{Member, Role},
    record::{
        self, Entries, Entry,
        generations::{self, Head, Spec},
        membership,
    },
};
use evenkeel_assets::{Options, Store, Unobserved, bundle_source, obtain_with};
use evenkeel_config::EtcdCluster;
use evenkeel_host::{claims, managed_files::ManagedFiles};
use evenkeel_pki::{Secrets, Token, token_hash};
use evenkeel_plan::addons::next_step;
use serde::Serialize;
use serde_json::Value;

fn sample(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/formats/1").join(name)
}

fn json(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

fn layout(role: &str) -> Layout {
    Layout { state: sample(role), etcd: PathBuf::new() }
}

fn secrets() -> Secrets {
    stored::secrets(&layout("controller")).unwrap().unwrap()
}

/// What was read would be written with every value that the sample has, and perhaps with more.
#[track_caller]
fn assert_is_whole(read: impl Serialize, mut sample: Value) {
    fn lost(path: &str, sample: &Value, read: &Value) -> Vec<String> {
        match sample {
            Value::Object(map) => {
                map.iter().flat_map(|(key, value)| lost(&format!("{path}.{key}"), value, &read[key])).collect()
            }
            Value::Array(all) => {
                all.iter().enumerate().flat_map(|(index, value)| lost(path, value, &read[index])).collect()
            }
            _ if sample == read => Vec::new(),
            _ => vec![path.into()],
        }
    }
    sample.as_object_mut().unwrap().remove("format");
    assert_eq!(lost("", &sample, &serde_json::to_value(read).unwrap()), [""; 0]);
}

fn record() -> Entries {
    let stored: BTreeMap<String, Value> = serde_json::from_value(json(&sample("record.json"))).unwrap();
    stored.into_iter().map(|(key, value)| (key, Entry { value: value.to_string().into(), revision: 1 })).collect()
}

#[test]
fn the_state_of_a_controller_and_of_a_worker_opens_whole() {
    for (name, role) in [("controller", Role::Controller), ("worker", Role::Worker)] {
        let (layout, node) = (layout(name), stored::node(&layout(name)).unwrap().unwrap());
        assert_eq!(node.role, role);
        assert_is_whole(node, json(&layout.node_file()));
        assert_is_whole(claims::load(&layout).unwrap().unwrap(), json(&layout.claims_file()));
    }
    assert_is_whole(secrets(), json(&layout("controller").secrets_file()));
    assert!(
        ManagedFiles::load(layout("controller").managed_files_file()).unwrap().paths().contains(&"/etc/example".into())
    );
}

/// The released evenkeel refuses a config with a key that it does not know, and reads ours during an upgrade.
#[test]
fn an_ipv4_cluster_stores_and_sends_none_of_the_newer_keys() {
    let node = stored::node(&layout("controller")).unwrap().unwrap();
    let members = membership::read(&record()).unwrap().members;
    let written = serde_json::to_string(&(node, members, evenkeel_config::Node::default())).unwrap();
    for key in ["secondaryAddress", "secondaryPodSubnet", "policy", "allowedSourceRanges"] {
        assert!(!written.contains(&format!("\"{key}\":")), "{key}");
    }
}

#[test]
fn a_second_address_and_subnet_are_stored_beside_the_first() {
    let mut member = membership::read(&record()).unwrap().members.into_values().next().unwrap();
    let before = serde_json::to_value(&member).unwrap();
    member.identity.secondary_address = "2001:db8::1".parse().ok();
    member.secondary_pod_subnet = "fd00:244::/64".parse().ok();
    let written = serde_json::to_value(&member).unwrap();
    assert_eq!([&written["secondaryAddress"], &written["secondaryPodSubnet"]], ["2001:db8::1", "fd00:244::/64"]);
    assert_eq!([&written["address"], &written["podSubnet"]], [&before["address"], &before["podSubnet"]]);
    assert_eq!(serde_json::from_value::<Member>(written).unwrap(), member);
}

#[test]
fn a_handover_opens_whole() {
    let stored = json(&sample("controller/node/handover.json"));
    assert_eq!(stored["format"], 1);
    assert_is_whole(serde_json::from_value::<evenkeel_agent::recovery::Handover>(stored.clone()).unwrap(), stored);
}

#[test]
fn the_cluster_record_and_a_token_open_whole() {
    let found = record();
    let secrets = secrets();
    let stored = json(&sample("record.json"));
    let head = Head::read(&found, &secrets.cluster_id).unwrap();
    let membership = membership::read(&found).unwrap();
    assert_eq!([membership.members.len(), membership.removed.len()], [2, 1]);
    for (id, member) in &membership.members {
        let mut entry = stored[format!("/evenkeel/nodes/{id}")].clone();
        assert_is_whole(membership.marks_of(id), entry.as_object_mut().unwrap().remove("marks").unwrap());
        assert_is_whole(member, entry);
    }
    membership
        .removed
        .iter()
        .for_each(|(id, removed)| assert_is_whole(removed, stored[format!("/evenkeel/removed/{id}")].clone()));
    assert_is_whole(&membership.changes, stored["/evenkeel/rollout"].clone());
    let spec = Spec::read(&found, &generations::key(head.epoch, head.generation), &secrets).unwrap();
    assert_eq!(
        spec.config.cluster,
        stored::node(&layout("controller")).unwrap().unwrap().generations.desired.config.cluster
    );
    let key = record::addons::entry_key("coredns");
    assert!(record::addons::read::<next_step::Entry>(&found, &key, &secrets).unwrap().is_some());

    let token = Token::parse(&fs::read_to_string(sample("token")).unwrap()).unwrap();
    assert_eq!(membership.tokens[&token.id].hash, token_hash(&token.secret));
    assert_eq!(token.controllers, [([10, 77, 0, 1], 6442).into()]);
}

#[test]
fn a_backup_and_a_bundle_open_whole() {
    let directory = tempfile::tempdir().unwrap();
    let opened = evenkeel_backup::open(&sample("cluster.backup"), None, &directory.path().join("backup")).unwrap();
    assert_eq!((opened.secrets, opened.node.identity.name), (secrets(), "n1".into()));
    assert!(opened.databases.contains_key(&EtcdCluster::Main));

    // Its binaries are scripts of one line.
    let request = AssetRequest::new(bundle_source(sample("assets.bundle").to_str().unwrap(), None).unwrap());
    let store = Store::new(directory.path().join("store"));
    let options = Options { arch: Arch::Amd64, ..Options::default() };
    let set = obtain_with(&store, &request, None, &Unobserved, options).unwrap();
    let kubelet = fs::read_to_string(store.path(&set.binaries[&Binary::Kubelet], "kubelet")).unwrap();
    assert!(store.is_intact(&set) && kubelet.contains("kubelet v1.34.10"));
}

#[test]
fn a_newer_format_is_refused_as_such() {
    let directory = tempfile::tempdir().unwrap();
    let newer = Layout { state: directory.path().into(), etcd: PathBuf::new() };
    fs::create_dir(newer.node_directory()).unwrap();
    fs::write(newer.node_file(), r#"{"format": 2}"#).unwrap();
    let mut found = record();
    found.get_mut(generations::CLUSTER).unwrap().value = br#"{"format": 2}"#.into();
    for refusal in [stored::node(&newer).unwrap_err().to_string(), Head::read(&found, "").unwrap_err().to_string()] {
        assert!(refusal.contains("written by a newer evenkeel, in format 2"), "{refusal}");
    }
}
