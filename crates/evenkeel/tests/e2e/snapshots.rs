//! Backups on a schedule and by hand, on disk and in a real S3 server. Each scenario takes a node that is alone, and
//! leaves its config as it was.

use evenkeel_lab::{Init, Running};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    harness::{BUNDLE, Node, TOOLS, expect, scenarios},
    wait::recovers,
};

const ENDPOINT: &str = "https://127.0.0.1:8333";
/// A command that lost the endpoint would turn to Amazon's. With this it gets no further than the host's loopback.
const NO_WAY_OUT: &str = "HTTPS_PROXY=http://127.0.0.1:9";
const KEY_ID: &str = "lab-key-id";
const SECRET: &str = "lab-s3cret";
const ROLE: &str = "arn:aws:iam::role/backups";
const DIRECTORY: &str = "/var/lib/evenkeel/snapshots";
const AGENT_LOG: &str = "/var/log/evenkeel/agent.log";

#[test]
#[ignore = "the recovery test runs the first three on its own cluster"]
fn backups_on_a_cluster_of_their_own() {
    let datastore = "etcd: {datastores: {extra: {clientPort: 2479, peerPort: 2480}}}";
    let node = Node::running(Init::Plain, datastore);
    scenarios!(
        node,
        backups_are_made_on_a_schedule_and_kept_in_s3_encrypted,
        a_backup_that_fails_displaces_none,
        a_bundle_comes_from_s3,
        no_backup_is_made_while_a_datastore_is_down,
    );
}

/// The bucket has Object Lock, and the key is a temporary one.
pub fn backups_are_made_on_a_schedule_and_kept_in_s3_encrypted(node: &Node) {
    let s3 = S3::start_locked(node, "scheduled");
    let Session { key_id, secret, token } = &s3.session();
    let config = Reconfigured::new(node);
    let public = node.sh("rm -f age.key; age-keygen -o age.key; age-keygen -y age.key");
    let anothers = "evenkeel-20200101T000000Z-n9-aaaaaaaa-bbbbbbbb.backup";
    node.sh(&format!(
        "evenkeel kubectl create configmap backed-up --from-literal=word=unmistakable
        mkdir -p {DIRECTORY}; echo theirs > {DIRECTORY}/{anothers}; echo {secret} > s3-secret
        echo {token} > s3-token
        {} -T {DIRECTORY}/{anothers} {ENDPOINT}/scheduled/kept/",
        s3.curl()
    ));
    let settings = |every: &str| {
        let s3 = json!({
            "url": "s3://scheduled/kept", "endpoint": ENDPOINT, "caFile": "s3/ca.crt", "keep": 3,
            "accessKeyID": key_id, "secretAccessKeyFile": "s3-secret", "sessionTokenFile": "s3-token",
        });
        json!({"every": every, "keep": 2, "encryptTo": [public], "s3": s3})
    };
    config.set(settings("2s"));
    node.recovers(&format!("test $(grep -c 'sent the backup to s3://scheduled' {AGENT_LOG}) -ge 4"));
    recovers("two plain backups on disk and three encrypted ones in S3", || {
        let listed = list(node, "");
        let count = |place, encrypted| {
            listed.iter().filter(|one| one.location.starts_with(place) && one.encrypted == encrypted).count()
        };
        let counts = [count(DIRECTORY, false), count("s3://scheduled/kept/", true), listed.len()];
        if counts == [2, 3, 5] { Ok(()) } else { Err(format!("{listed:#?}")) }
    });
    assert_eq!(node.sh(&format!("cat {DIRECTORY}/{anothers}; stat -c %a {DIRECTORY}")), "theirs\n700");
    // What has been pruned is hidden, and the lock keeps it.
    expect(node.run(&format!("{} '{ENDPOINT}/scheduled?versions='", s3.curl())), 0, &["<DeleteMarker><Key>kept/"]);
    let in_bucket = list(node, "s3://scheduled/kept");
    assert!(in_bucket[0].location.ends_with(anothers), "{in_bucket:#?}");

    // A new agent finds the schedule where the old one left it.
    config.set(settings("1h"));
    let slowed = node.sh("date -u +%FT%TZ");
    let agent = node.status().agent.pid;
    node.kill(agent);
    node.sh("evenkeel up");
    let newest = recovers("the newest backup to be in both places", || match &list(node, "")[..] {
        [.., on_disk, in_s3] if on_disk.created_at == in_s3.created_at => Ok(in_s3.clone()),
        listed => Err(format!("{listed:#?}")),
    });
    assert!(newest.created_at <= slowed, "{newest:?} is later than {slowed}");
    s3.unpack(&newest.location);
    node.sh("grep -q unmistakable unpacked/etcd.db; grep -q 'PRIVATE KEY' unpacked/secrets.json");
    for datastore in config.cluster["etcd"]["datastores"].as_object().unwrap().keys() {
        node.sh(&format!("test -s unpacked/etcd-{datastore}.db"));
    }

    // By hand, and large enough to go in parts.
    let etcdctl = node.etcdctl();
    node.sh(&format!(
        "for key in $(seq 9); do head -c 1M /dev/urandom | {etcdctl} put /ballast/$key; done
        {NO_WAY_OUT} evenkeel etcd snapshot save s3://scheduled/by-hand; {etcdctl} del --prefix /ballast/"
    ));
    s3.unpack("s3://scheduled/by-hand");
    node.sh("grep -q /ballast/9 unpacked/etcd.db; rm -r unpacked");
    expect(node.run(&format!("{} '{ENDPOINT}/scheduled/by-hand?retention='", s3.curl())), 0, &["COMPLIANCE"]);
    expect(node.run(&format!("{NO_WAY_OUT} evenkeel etcd snapshot save s3://scheduled/by-hand")), 2, &["exists"]);

    let seen = node.sh(&format!("cat {AGENT_LOG}; evenkeel config show; evenkeel status -o json || true; ps -eo args"));
    assert!([key_id, secret, token].iter().all(|hidden| !seen.contains(*hidden)), "{seen}");
    config.restore();
    expect(
        node.run(&format!("{NO_WAY_OUT} evenkeel etcd snapshot save s3://scheduled/plain")),
        2,
        &["unencrypted", "--encrypt-to"],
    );
}

pub fn a_backup_that_fails_displaces_none(node: &Node) {
    let config = Reconfigured::new(node);
    node.sh("mkdir -p /mnt/small; mount -t tmpfs -o size=128m tmpfs /mnt/small");
    config.set(json!({"every": "2s", "keep": 1, "folder": "/mnt/small"}));
    node.recovers("ls /mnt/small/*.backup");
    // Retention can free room after the first filling.
    node.recovers(
        "cat /dev/zero >> /mnt/small/filler || true
        evenkeel status --local -o json | grep 'backup failed.*No space left'",
    );
    let kept = node.sh("cat /dev/zero >> /mnt/small/filler || true; ls /mnt/small/*.backup");
    node.recovers("for file in /mnt/small/*.backup; do zstd --test $file; done");
    node.await_status("the node to be healthy all the same", |status| status.healthy);

    node.sh("rm /mnt/small/filler");
    node.recovers(&format!("test ! -e {}", kept.lines().next().unwrap()));
    node.recovers("evenkeel status --local -o json > status.json; ! grep 'backup failed' status.json");
    config.restore();
    node.recovers("umount /mnt/small");
}

pub fn a_bundle_comes_from_s3(node: &Node) {
    let s3 = S3::start(node, "bundles");
    let digest =
        node.sh(&format!("{} -T {BUNDLE} {ENDPOINT}/bundles/k8s; sha256sum < {BUNDLE} | cut -c -64", s3.curl()));
    let url = format!("s3://bundles/k8s#sha256={digest}");
    let variables = s3.variables();
    let refused = node.run(&format!("{variables} AWS_SECRET_ACCESS_KEY=wrong evenkeel assets fetch --bundle '{url}'"));
    assert!(!expect(refused, 1, &["SignatureDoesNotMatch", "credentials"]).stderr.contains(KEY_ID));
    node.sh(&format!("{variables} evenkeel up --bundle '{url}'"));
    node.sh("grep -q s3://bundles/k8s /var/lib/evenkeel/node/node.json");
    node.sh(&format!("{variables} evenkeel up --bundle {BUNDLE}"));
    expect(node.run(&format!("grep -r {SECRET} /var/lib/evenkeel/node/node.json {AGENT_LOG}")), 1, &[]);
}

/// Saves an encrypted backup to S3 with a temporary key. Returns the server, and the command that restores the backup
/// while that runs.
pub fn save_to_s3(node: &Node) -> (S3<'_>, String) {
    let (s3, url) = (S3::start(node, "kept"), "s3://kept/cluster.backup.age");
    let Session { key_id, secret, token } = s3.session();
    let login = format!("AWS_ACCESS_KEY_ID={key_id} AWS_SECRET_ACCESS_KEY={secret} AWS_SESSION_TOKEN={token}");
    let variables = format!("{} {login}", s3.variables());
    node.sh(&format!(
        "age-keygen -o restore.key
        {variables} evenkeel etcd snapshot save {url} --encrypt-to $(age-keygen -y restore.key)"
    ));
    (s3, format!("{variables} evenkeel etcd restore {url} --identity restore.key"))
}

fn no_backup_is_made_while_a_datastore_is_down(node: &Node) {
    let saved = "evenkeel etcd snapshot save by-hand.backup";
    expect(node.run(saved), 0, &["etcd at revision", "etcd-extra at revision", "unencrypted"]);
    node.sh("sha256sum by-hand.backup > sums; evenkeel stop etcd-extra");
    expect(node.run(saved), 1, &["etcd-extra is no healthy voter"]);
    node.sh("sha256sum --check sums; evenkeel up");
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Listed {
    created_at: String,
    encrypted: bool,
    location: String,
}

fn list(node: &Node, place: &str) -> Vec<Listed> {
    node.await_json(&format!("{NO_WAY_OUT} evenkeel etcd snapshot list {place} -o json"))
}

/// The node's config with another `etcd.snapshots`.
struct Reconfigured<'a> {
    node: &'a Node,
    cluster: Value,
    /// The documents that follow the cluster's.
    rest: String,
}

impl<'a> Reconfigured<'a> {
    fn new(node: &'a Node) -> Self {
        let shown = node.sh("evenkeel config show");
        let (cluster, rest) = shown.split_at(shown.find("\n---\n").unwrap_or(shown.len()));
        Self { node, cluster: serde_saphyr::from_str(cluster).unwrap(), rest: rest.into() }
    }

    fn set(&self, snapshots: Value) {
        let mut cluster = self.cluster.clone();
        cluster["etcd"]["snapshots"] = snapshots;
        self.node.host.write("/root/snapshots.yaml", format!("{cluster}{}\n", self.rest)).unwrap();
        self.node.sh("evenkeel up -c snapshots.yaml --yes");
    }

    fn restore(self) {
        self.set(self.cluster["etcd"]["snapshots"].clone());
    }
}

/// SeaweedFS on the node's loopback, with a private CA and one empty bucket.
pub struct S3<'a> {
    node: &'a Node,
    _server: Running,
}

/// A temporary access key.
struct Session {
    key_id: String,
    secret: String,
    token: String,
}

/// Lets the server's token service hand out keys that may do anything in S3.
fn token_service() -> Value {
    let allow = |statement: Value| json!({"Version": "2012-10-17", "Statement": [statement]});
    let rights = allow(json!({"Effect": "Allow", "Action": ["s3:*"], "Resource": ["*"]}));
    let trust = allow(json!({"Effect": "Allow", "Action": ["sts:AssumeRole"], "Principal": "*"}));
    json!({
        "sts": {"tokenDuration": "1h", "maxSessionLength": "12h", "issuer": "lab", "signingKey": "labs".repeat(12)},
        "policy": {"defaultEffect": "Deny", "storeType": "memory"},
        "policies": [{"name": "all", "document": rights}],
        "roles": [{"roleName": "backups", "roleArn": ROLE, "attachedPolicies": ["all"], "trustPolicy": trust}],
    })
}

impl<'a> S3<'a> {
    fn start(node: &'a Node, bucket: &str) -> Self {
        Self::start_with(node, bucket, "")
    }

    /// Nobody can delete what is put in this bucket for a day.
    fn start_locked(node: &'a Node, bucket: &str) -> Self {
        let s3 = Self::start_with(node, bucket, "-H x-amz-bucket-object-lock-enabled:true");
        let lock = "<ObjectLockConfiguration><ObjectLockEnabled>Enabled</ObjectLockEnabled><Rule><DefaultRetention>\
            <Mode>COMPLIANCE</Mode><Days>1</Days></DefaultRetention></Rule></ObjectLockConfiguration>";
        let curl = s3.curl();
        node.sh(&format!(
            "{curl} -X PUT -H content-type:application/xml -d '{lock}' '{ENDPOINT}/{bucket}?object-lock='"
        ));
        s3
    }

    /// `options` are for the `curl` that makes the bucket.
    fn start_with(node: &'a Node, bucket: &str, options: &str) -> Self {
        let user =
            json!({"name": "lab", "actions": ["Admin"], "credentials": [{"accessKey": KEY_ID, "secretKey": SECRET}]});
        node.sh(&format!(
            "mkdir -p s3/data; cd s3; echo '{}' > users.json; echo '{}' > tokens.json
            new='openssl req -config /dev/null -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256'
            $new -subj /CN=private -addext basicConstraints=critical,CA:true -keyout ca.key -out ca.crt
            $new -subj /CN=s3 -addext subjectAltName=IP:127.0.0.1 -CA ca.crt -CAkey ca.key -keyout s3.key -out s3.crt",
            json!({"identities": [user]}),
            token_service()
        ));
        let server = node.start(&format!(
            "cd s3; echo $$ > pid
            exec {TOOLS}/weed server -dir=data -ip=127.0.0.1 -master.peers=none -master.telemetry=false \
                -volume.port=8380 -volume.max=100 -volume.minFreeSpace=0 \
                -s3 -s3.config=users.json -s3.iam.config=tokens.json \
                -s3.cert.file=s3.crt -s3.key.file=s3.key -s3.port.iceberg=0"
        ));
        let s3 = Self { node, _server: server };
        let curl = s3.curl();
        // An upload would make a missing bucket by itself, without the options.
        node.until(&format!("{curl} -X PUT {options} {ENDPOINT}/{bucket} || {curl} {ENDPOINT}/{bucket}"));
        node.until(&format!("{curl} -T s3/pid {ENDPOINT}/{bucket}/first-write"));
        s3
    }

    fn curl(&self) -> String {
        format!(
            "curl -sS --fail-with-body --cacert s3/ca.crt --aws-sigv4 aws:amz:us-east-1:s3 --user {KEY_ID}:{SECRET} \
            -H x-amz-content-sha256:UNSIGNED-PAYLOAD"
        )
    }

    fn session(&self) -> Session {
        let answer = self.node.sh(&format!(
            "curl -sS --fail-with-body --cacert s3/ca.crt --aws-sigv4 aws:amz:us-east-1:sts --user {KEY_ID}:{SECRET} \
            -d 'Action=AssumeRole&Version=2011-06-15&RoleSessionName=lab&RoleArn={ROLE}' {ENDPOINT}/"
        ));
        let field = |name: &str| {
            let found = answer.split_once(&format!("<{name}>")).and_then(|(_, rest)| rest.split_once('<'));
            found.unwrap_or_else(|| panic!("{answer}")).0.to_owned()
        };
        Session { key_id: field("AccessKeyId"), secret: field("SecretAccessKey"), token: field("SessionToken") }
    }

    fn variables(&self) -> String {
        let login = format!("AWS_ACCESS_KEY_ID={KEY_ID} AWS_SECRET_ACCESS_KEY={SECRET}");
        format!("{NO_WAY_OUT} {login} AWS_ENDPOINT_URL={ENDPOINT} AWS_CA_BUNDLE=/root/s3/ca.crt")
    }

    /// Takes a backup apart into `unpacked`, with no help from evenkeel.
    fn unpack(&self, location: &str) {
        self.node.sh(&format!(
            "rm -rf unpacked; mkdir unpacked
            {} {} | age --decrypt -i age.key | zstd -d | tar -xC unpacked
            cd unpacked; sha256sum --check SHA256SUMS",
            self.curl(),
            location.replace("s3:/", ENDPOINT)
        ));
    }
}

impl Drop for S3<'_> {
    fn drop(&mut self) {
        // The next one needs its ports, and this may be a test that is failing already.
        let script = "pid=$(cat s3/pid); kill -9 $pid; timeout 60 tail --pid=$pid -s 0.1 -f /dev/null; rm -rf s3";
        let _ = self.node.host.sh(script);
    }
}
