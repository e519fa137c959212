//! Join tokens: how they are kept, and what each kind of bad one is told.

use std::collections::BTreeSet;

use evenkeel_api::{
    membership::Role,
    node_api::{TokenInfo, TokenState},
};
use evenkeel_pki::{Token, token_hash};

use crate::{
    caller::token_secret,
    cluster::Cluster,
    footprint::Footprint,
    harness::{Node, await_output, expect},
    wait::{eventually, require},
};

const REASONS: [&str; 6] = ["expired", "used up", "revoked", "cut short", "damaged", "another cluster"];

#[track_caller]
pub fn listed(cluster: &Cluster, token: &str) -> TokenInfo {
    let all: Vec<TokenInfo> = cluster.admin().await_json("evenkeel token list -o json");
    all.into_iter().find(|info| info.id == token_secret(token).id).expect("the token is not listed")
}

/// The cluster's record, its Nodes and etcd's members, once the leader has given up its lease.
#[track_caller]
fn record(cluster: &Cluster) -> String {
    let admin = cluster.admin();
    let etcdctl = admin.etcdctl();
    admin.recovers(&format!(
        "record=$({etcdctl} get --prefix /evenkeel/); [[ $record != */evenkeel/steward/* ]] || exit 1; echo \"$record\"
        {etcdctl} member list; evenkeel kubectl get nodes -o name"
    ))
}

/// What `attempts` does on the outside host changes neither that host nor the cluster.
#[track_caller]
pub fn assert_harmless(cluster: &Cluster, attempts: impl FnOnce(&Node)) {
    let host = cluster.outside();
    let footprint = Footprint::of(host);
    let before = record(cluster);
    attempts(host);
    footprint.await_on(host);
    assert_eq!(record(cluster), before);
}

/// `join` gives this reason, and none of the others.
#[track_caller]
pub fn assert_refused(host: &Node, token: &str, status: i32, reason: &str) {
    let refusal = expect(host.try_join(token), status, &[]);
    let given = BTreeSet::from_iter(REASONS.into_iter().filter(|reason| refusal.stderr.contains(reason)));
    assert_eq!(given, [reason].into(), "{refusal}");
}

pub fn tokens_are_listed_revoked_and_stored_hashed(cluster: &Cluster) {
    let admin = cluster.node(1);
    let tokens = ["", "--role controller", "--role controller --uses 3"].map(|options| cluster.token(options));
    let terms = tokens.each_ref().map(|token| listed(cluster, token)).map(|info| (info.role, info.uses, info.state));
    let valid = |role, uses| (role, uses, TokenState::Valid);
    assert_eq!(terms, [valid(Role::Worker, None), valid(Role::Controller, Some(1)), valid(Role::Controller, Some(3))]);

    let stored = record(cluster);
    let table = admin.sh("evenkeel token list");
    for token_secret in tokens.each_ref().map(|token| token_secret(token)) {
        let secret = token_secret.secret.expose();
        assert!(stored.contains(&token_hash(&token_secret.secret).to_string()), "{stored}");
        assert!(table.contains(&token_secret.id) && !table.contains(secret), "{table}");
        expect(admin.run(&format!("grep -rlF {secret} /var/lib/evenkeel/{{etcd,node}} /var/log/evenkeel")), 1, &[]);
    }

    let [by_id, whole, piped] = &tokens;
    admin.sh(&format!(
        "evenkeel token revoke {}; evenkeel token revoke {whole}; echo {piped} | iconv -t UTF-16 | evenkeel token revoke -",
        token_secret(by_id).id
    ));
    assert_eq!(tokens.each_ref().map(|token| listed(cluster, token).state), [TokenState::Revoked; 3]);
    expect(admin.run("evenkeel token revoke 0123abcd"), 1, &["no token with that ID"]);
}

/// A token that is used up needs a join, and one from another cluster needs that cluster: see `joining` and `reset`.
pub fn each_bad_token_has_its_own_message_and_changes_nothing(cluster: &Cluster) {
    let [brief, revoked, good] = ["--ttl 1s", "", ""].map(|options| cluster.token(options));
    cluster.node(1).sh(&format!("evenkeel token revoke {revoked}"));
    let has_expired = || listed(cluster, &brief).state == TokenState::Expired;
    eventually("the token to expire", || require(has_expired(), "it has not"));
    let mistyped = format!("{}{}", &good[..good.len() - 1], if good.ends_with('a') { 'b' } else { 'a' });
    assert_harmless(cluster, |host| {
        assert_refused(host, &brief, 1, "expired");
        assert_refused(host, &revoked, 1, "revoked");
        assert_refused(host, &good[..good.len() - 5], 2, "cut short");
        assert_refused(host, &good[..good.len() / 2], 2, "cut short");
        assert_refused(host, &mistyped, 2, "damaged");
        // Only a token that was read whole can be known as revoked.
        for padded in ["'  TOKEN '", "'\"TOKEN\"'", "- <<< \"'TOKEN'\"$'\\r\\n'"] {
            assert_refused(host, &padded.replace("TOKEN", &revoked), 1, "revoked");
        }
    });
}

pub fn no_secret_is_sent_to_a_server_that_fails_the_pin(cluster: &Cluster) {
    let impostor = cluster.node(2);
    let mut token = Token::parse(&cluster.token("")).unwrap();
    token.controllers = vec![impostor.node_api()];
    // It prints whatever it is sent, for as long as its input is open.
    let server = impostor.start(
        "new='openssl req -config /dev/null -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256'
        $new -subj /CN=other -addext basicConstraints=critical,CA:true -keyout ca.key -out ca.crt
        $new -subj /CN=evenkeel-controller -addext subjectAltName=DNS:n2 -CA ca.crt -CAkey ca.key \
            -keyout tls.key -out tls.crt
        mkfifo input; exec openssl s_server -accept 6442 -cert tls.crt -key tls.key -cert_chain ca.crt <> input",
    );
    impostor.until("ss -Hltn sport = 6442 | grep .");
    assert_harmless(cluster, |host| assert_refused(host, &token.encode(), 1, "another cluster"));
    let _careless = impostor.start("curl -sS --insecure https://n2:6442/overheard");
    await_output(&server, "/overheard");
    assert!(!server.stdout().contains(token.secret.expose()), "{}", server.stdout());
    drop(server);
    impostor.until("! ss -Hltn sport = 6442 | grep .");
}
