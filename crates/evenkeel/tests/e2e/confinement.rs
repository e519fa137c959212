//! What a worker, or whoever holds its disk or its token, cannot get.

use std::collections::{BTreeMap, BTreeSet};

use evenkeel_api::{
    membership::{Identity, MembershipView, Role},
    node_api::{
        self, Application, CERTIFICATES, Change, Code, Heartbeat, JOIN, NODE_REQUEST, NodeRequest, SECRETS, SYNC,
        TOKENS, TokenRequest,
    },
};

use crate::{
    availability::{OUTSIDE_ADDRESS, OUTSIDE_NAME},
    caller::{Caller, token_secret},
    cluster::Cluster,
    harness::{Node, STATE, expect},
};

/// How any private key begins in Base64, as in a kubeconfig.
const EMBEDDED_KEY: &str = "LS0tLS1CRUdJTiBQUklWQVRF";
pub const PLAIN_SYNC: Heartbeat = Heartbeat {
    epoch: None,
    profile: None,
    reached: None,
    etcd_members: None,
    address: None,
    secondary_address: None,
    refused_address: None,
    rollout_progress: None,
    version: None,
    newer_than: None,
    receipt: None,
};

/// A line of each private key that the node has, and the keys that encrypt Secrets.
fn secrets_of(node: &Node) -> BTreeSet<String> {
    let text = node.until(&format!("find {STATE}/{{node,pki,config}} -type f -exec cat {{}} +")).replace("\\n", "\n");
    let keys = text.lines().zip(text.lines().skip(1)).filter(|(line, _)| line.contains("BEGIN PRIVATE KEY"));
    let sealing = text.split("\"secret\":").skip(1).filter_map(|rest| rest.split('"').nth(1));
    keys.map(|(_, first)| first).chain(sealing).map(String::from).collect()
}

pub fn a_worker_holds_no_secret_but_its_own(cluster: &Cluster) {
    let controller = cluster.node(1);
    let worker = cluster.node(4);
    let others: Vec<_> = [1, 2, 3, 5].into_iter().flat_map(|number| secrets_of(cluster.node(number))).collect();
    let search = |node: &Node| {
        node.host.write("/root/secrets", others.join("\n")).unwrap();
        let places = format!("{STATE} /var/lib/kubelet /var/log /run/evenkeel /etc/cni /etc/systemd/system /tmp");
        node.run(&format!("grep -rlsF -D skip -f secrets -e {EMBEDDED_KEY} {places}; rm secrets")).stdout
    };
    let found = search(controller);
    for file in ["pki/ca.key", "pki/admin.key", "node/secrets.json", "node/node.json", "config/encryption"] {
        assert!(found.contains(file), "the search misses a controller's {file}: {found}");
    }
    assert_eq!(search(worker), "");
    let keys = worker.sh(&format!("cd {STATE}/pki; echo *.key"));
    assert_eq!(keys, "kube-proxy.key kubelet-server.key kubelet.key");
    for command in ["kubeconfig", "kubectl get secrets -A", "token create", "token list", "etcd members"] {
        assert_eq!(expect(worker.run(&format!("evenkeel {command}")), 1, &["controller"]).stdout, "");
    }
}

pub fn a_worker_is_refused_what_is_for_controllers(cluster: &Cluster) {
    let server = cluster.node(2);
    let caller = Caller::member(cluster.node(4));
    let token = cluster.token("");
    assert_eq!(caller.post(server, SYNC, &PLAIN_SYNC).parsed::<MembershipView>().me.identity.name, "n4");

    let controller = Caller::member(cluster.node(1));
    for path in [SECRETS, TOKENS, node_api::ETCD_MEMBERS, node_api::STATUS] {
        assert_eq!(controller.ask("GET", server, path).status, 200, "{path}");
        assert_eq!(caller.ask("GET", server, path).refusal(), Code::Forbidden, "{path}");
    }
    caller.ask("GET", cluster.node(5), node_api::STATUS).refusal();
    assert_eq!(
        caller.ask("DELETE", server, &format!("{TOKENS}/{}", token_secret(&token).id)).refusal(),
        Code::Forbidden
    );
    let order = TokenRequest { role: Role::Controller, ttl_seconds: 60, uses: None };
    assert_eq!(caller.post(server, TOKENS, &order).refusal(), Code::Forbidden);
    for change in [Change::Leave { drain: false }, Change::Maintenance(true), Change::Stay] {
        assert_eq!(
            caller.post(server, NODE_REQUEST, &NodeRequest { node: "n5".into(), id: None, change }).refusal(),
            Code::Forbidden
        );
    }
    assert_eq!(Caller::stranger(cluster.outside()).ask("GET", server, SECRETS).refusal(), Code::Unknown);

    for certificate in ["kubelet", "kube-proxy", "kubelet-server"] {
        let curl =
            format!("curl -sS --insecure --cert {STATE}/pki/{certificate}.crt --key {STATE}/pki/{certificate}.key");
        // From a controller, because a worker's packets do not get to etcd.
        for kind in ["crt", "key"] {
            let file = cluster.node(4).host.read(format!("{STATE}/pki/{certificate}.{kind}")).unwrap();
            cluster.node(1).host.write(format!("/root/worker.{kind}"), file).unwrap();
        }
        let etcd = "curl -sS --insecure --cert worker.crt --key worker.key https://10.77.0.2:2379/version";
        expect(cluster.node(1).run(&format!("{etcd} 2>&1 || exit 1")), 1, &[]);
        expect(cluster.node(4).run(&format!("{curl} --fail https://n2:6443/api/v1/secrets")), 22, &[]);
    }
}

pub fn a_worker_cannot_pass_for_the_api_server_or_another_node(cluster: &Cluster) {
    let server = cluster.node(1);
    let worker = cluster.node(4);
    let caller = Caller::member(worker);
    let public_key = worker.sh("openssl pkey -pubout -in member.key");
    let request = |certificate: &str| caller.post(server, CERTIFICATES, &BTreeMap::from([(certificate, &public_key)]));
    for certificate in ["kube-apiserver", "admin", "etcd-server", "ca"] {
        request(certificate).refusal();
    }

    // All that a node says of itself is its profile, and a certificate's names do not come from there.
    let profile = caller.post(server, SYNC, &PLAIN_SYNC).parsed::<MembershipView>().me.profile;
    let mut forged = profile.clone();
    forged.endpoints.kubelet.set_ip(server.host.address());
    caller.post(server, SYNC, &Heartbeat { profile: Some(forged), ..PLAIN_SYNC }).refusal();
    let issued: BTreeMap<String, String> = request("kubelet-server").parsed();
    worker.host.write("/root/issued.crt", &issued["kubelet-server"]).unwrap();
    let names = worker.sh("openssl x509 -noout -ext subjectAltName -in issued.crt | tail -n 1");
    assert_eq!(names, "IP Address:10.77.0.4, IP Address:FD00:77:0:0:0:0:0:4, DNS:n4");
    expect(worker.run(&format!("openssl verify -CAfile {STATE}/pki/ca.crt issued.crt")), 2, &[]);

    // Nor does its token admit a new node under such a name or address.
    let stranger = Caller::stranger(cluster.outside());
    let token = cluster.token("--role worker");
    let names = ["kubernetes", "kubernetes.default.svc", "localhost", OUTSIDE_NAME, "n1", "n5"];
    let addresses = ["10.96.0.1", "127.0.0.1", OUTSIDE_ADDRESS, "10.77.0.1", "10.77.0.5"];
    let secondary_addresses = ["::1", "fd00:77::1", "fd00:77::5"];
    let own = || Identity { secondary_address: "fd00:77::6".parse().ok(), ..Identity::new("n6", [10, 77, 0, 6]) };
    let mut claims = Vec::from(names.map(|name| (name, Identity { name: name.into(), ..own() })));
    claims.extend(addresses.map(|ip| (ip, Identity { address: ip.parse().unwrap(), ..own() })));
    claims.extend(secondary_addresses.map(|ip| (ip, Identity { secondary_address: ip.parse().ok(), ..own() })));
    for (claimed, identity) in claims {
        let mut profile = profile.clone();
        profile.endpoints.kubelet.set_ip(identity.address);
        profile.endpoints.node_api.set_ip(identity.address);
        let id = evenkeel_pki::random_id().unwrap();
        let answer = stranger.post(
            server,
            JOIN,
            &Application { token_secret: token_secret(&token), id, identity, profile, generation: None },
        );
        answer.refusal();
        assert!(answer.body.contains(claimed), "{answer:?}");
    }
    assert_eq!(server.node_list().len(), 5);
}
