//! Auxiliary members and datastores.

use evenkeel_api::etcd::local_member::Permission;
use evenkeel_pki::CertificateAuthority;

use super::*;

const CONFIG: &str = "etcd:
  auxiliariesUntil: 3
  datastores:
    calico: {clientPort: 6666, peerPort: 6667, service: {address: 10.96.0.11}, args: {--quota-backend-bytes: 7}}
    events: {clientPort: 2479, peerPort: 2480, kubernetesEvents: true}";

fn member(name: &str) -> Component {
    name.parse().unwrap()
}

/// A node as it is at first, and once the change is made.
fn moved(role: Role, change: impl FnOnce(&mut ClusterContext)) -> (Rendered, Rendered) {
    placed_under(&config(CONFIG), role, change)
}

fn servers(out: &Rendered, pool: &str) -> Value {
    serde_json::from_str::<Value>(file(out, "balancer.json")).unwrap()[pool]["servers"].take()
}

fn restarted(before: &Rendered, after: &Rendered) -> Vec<Component> {
    let differs = |name: &Component| after.processes[name].fingerprint != before.processes[name].fingerprint;
    after.processes.keys().copied().filter(differs).collect()
}

#[test]
fn an_auxiliary_takes_the_main_members_overrides_but_for_addresses_and_a_datastore_takes_none() {
    let out = rendered(&format!(
        "{CONFIG}\ncomponents: {{etcd: {{config: {{heartbeat-interval: 200}}, env: {{ETCD_LISTEN_METRICS_URLS: x}}, \
         args: {{--listen-peer-urls: 'https://198.51.100.1:2390'}}}}}}"
    ));
    let second = Component::Auxiliary(2);
    let calico = member("etcd-calico");
    for (member, flag, expected) in [
        (second, "--heartbeat-interval", "200"),
        (second, "--name", "n1-auxiliary-2"),
        (second, "--data-dir", "/var/lib/evenkeel/etcd-auxiliary-2"),
        (second, "--listen-peer-urls", "https://198.51.100.1:22380"),
        (second, "--advertise-client-urls", "https://192.0.2.10:22379"),
        (second, "--initial-cluster-state", "existing"),
        (calico, "--heartbeat-interval", ""),
        (calico, "--quota-backend-bytes", "7"),
        (calico, "--listen-peer-urls", "https://192.0.2.10:6667"),
        (calico, "--initial-cluster-state", "existing"),
        (calico, "--trusted-ca-file", "/var/lib/evenkeel/pki/datastore-calico-ca.crt"),
    ] {
        assert_eq!(args(&out, member, flag).concat(), expected, "{member} {flag}");
    }
    assert!(!out.processes[&second].env.contains_key("ETCD_LISTEN_METRICS_URLS"));
    assert!(out.certificate_specs["etcd-peer"].names.contains("198.51.100.1"));
    assert!(out.certificate_specs["datastore-calico-server"].names.contains("10.96.0.11"));
}

#[test]
fn members_come_and_go_with_no_restart_and_only_voters_get_requests() {
    let (before, after) = moved(Role::Controller, |place| {
        let local_member = |permission| LocalMember { permission, ..LocalMember::default() };
        place.local_members.extend([
            (Component::Etcd, LocalMember::restored("a".into())),
            (Component::Auxiliary(1), local_member(Permission::Voting)),
            (Component::Auxiliary(2), local_member(Permission::Retiring)),
            (member("etcd-events"), local_member(Permission::Learning)),
        ]);
        let at = |port| SocketAddr::from(([192, 0, 2, 11], port));
        place.voters =
            vec![(Component::Etcd, at(2379)), (member("etcd-calico"), at(6666)), (member("etcd-events"), at(2479))];
    });
    assert_eq!(restarted(&before, &after), []);
    assert_eq!(servers(&after, "etcd"), json!(["192.0.2.10:2379", "192.0.2.10:12379", "192.0.2.11:2379"]));
    assert_eq!(servers(&after, "events"), json!(["192.0.2.11:2479"]));

    let (before, after) = moved(Role::Controller, |place| {
        place.local_members.remove(&Component::Auxiliary(1));
        place
            .local_members
            .insert(Component::Auxiliary(2), LocalMember { permission: Permission::Retired, ..LocalMember::default() });
    });
    assert_eq!(restarted(&before, &after), []);
    assert!(after.etcd_members.keys().copied().eq(["etcd", "etcd-calico", "etcd-events"].map(member)));
}

#[test]
fn a_new_epoch_restarts_kubernetes_alone() {
    use Component::*;
    let (before, after) = moved(Role::Controller, |place| place.epoch += 1);
    assert_eq!(restarted(&before, &after), [KubeApiserver, KubeControllerManager, KubeScheduler, Kubelet, KubeProxy]);
}

#[test]
fn only_the_api_server_and_the_events_datastore_trust_two_cas() {
    let out = rendered(CONFIG);
    let trusted = |member, flag| out.files[Path::new(&args(&out, member, flag)[0])].content.matches("BEGIN").count();
    let events = member("etcd-events");
    assert_eq!([trusted(Component::KubeApiserver, "--etcd-cafile"), trusted(events, "--trusted-ca-file")], [2, 2]);
    assert_eq!([trusted(Component::Etcd, "--trusted-ca-file"), trusted(events, "--peer-trusted-ca-file")], [1, 1]);
    assert_eq!(args(&out, Component::KubeApiserver, "--etcd-servers-overrides"), ["/events#https://127.0.0.1:6447"]);
}

#[test]
fn the_events_datastore_restarts_for_a_new_certificate_of_the_main_ca() {
    let renewed = |inputs: &Inputs| {
        let mut secrets = inputs.secrets.unwrap().clone();
        let other = Secrets::generate(0).unwrap().ca(CertificateAuthority::Etcd).unwrap().clone();
        secrets.cas.insert(CertificateAuthority::Etcd, other);
        restarted(&render(inputs).unwrap(), &render(&Inputs { secrets: Some(&secrets), ..*inputs }).unwrap())
    };
    let all = with_placeholders(&config(CONFIG), Role::Controller, renewed).unwrap();
    assert_eq!(["etcd", "etcd-events", "etcd-calico"].map(|name| all.contains(&member(name))), [true, true, false]);
}

#[test]
fn a_worker_gets_nothing_of_a_datastore() {
    let (_, out) = moved(Role::Worker, |_| ());
    assert!(out.etcd_members.is_empty() && out.certificate_specs.keys().all(|name| name.starts_with("kube")));
    assert!(out.files.iter().all(|(path, file)| !format!("{path:?}{}", file.content).contains("datastore")));
}

#[test]
fn each_mistake_is_reported_once_and_where_it_was_made() {
    let config = config(
        "components: {etcd: {args: {--name: x}}}
etcd: {auxiliariesUntil: 3, datastores: {a: {clientPort: 12379, peerPort: 1, args: {--listen-peer-urls: x}}}}",
    );
    let paths = Vec::from_iter(try_render(&config).into_iter().map(|problem| problem.path));
    assert_eq!(
        paths,
        ["components.etcd.args.--name", "etcd.datastores.a.args.--listen-peer-urls", "etcd.datastores.a.clientPort"]
    );
}

#[test]
fn etcd_3_6_never_gets_both_names_of_a_flag() {
    let config = config("components: {etcd: {args: {--experimental-watch-progress-notify-interval: 2s}}}");
    let on_3_6 = |inputs: &Inputs| {
        let mut assets = inputs.assets.clone();
        assets.binaries.get_mut(&Binary::Etcd).unwrap().version = Version::new(3, 6, 14);
        render(&Inputs { assets: &assets, ..*inputs }).unwrap()
    };
    let out = with_placeholders(&config, Role::Controller, on_3_6).unwrap();
    let flags = out.processes[&Component::Etcd].args.iter().filter(|arg| arg.contains("watch-progress"));
    assert_eq!(Vec::from_iter(flags), ["--experimental-watch-progress-notify-interval=2s"]);
}
