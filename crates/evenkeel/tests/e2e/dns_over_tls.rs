//! CoreDNS forwards to `tls://` upstreams. The bundle's own CoreDNS is their server.

use evenkeel_plan::addons::ca_certificates::HOST_BUNDLES;
use serde_json::json;

use crate::{
    addons::config,
    harness::{Node, STATE},
};

const COREFILE: &str = "tls://.:8853 {
    tls by-name.crt by-name.key
    hosts /dev/null {
        192.0.2.44 upstream.tls.test
    }
}
tls://.:8854 {
    tls by-address.crt by-address.key
    hosts /dev/null {
        192.0.2.45 a.stub.test
    }
}
";

/// For the node of the add-on tests. The host comes to trust the CA only while the cluster runs.
pub fn dns_forwards_over_tls_with_a_ca_that_the_host_trusts(node: &Node) {
    let address = node.host.address();
    node.host.write("/root/dot/Corefile", COREFILE).unwrap();
    node.sh(&format!(
        "cd dot; new='openssl req -config /dev/null -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256'
        $new -subj /CN=private -addext basicConstraints=critical,CA:true -keyout ca.key -out ca.crt
        issue() {{ $new -subj /CN=$1 -addext subjectAltName=$2 -CA ca.crt -CAkey ca.key -keyout $1.key -out $1.crt; }}
        issue by-name DNS:resolver.test
        issue by-address IP:{address}
        for bundle in {}; do if test -s $bundle; then break; fi; done
        cat ca.crt >> $bundle",
        HOST_BUNDLES.join(" ")
    ));
    let _server = node.start(&format!("cd dot; exec {STATE}/assets/sha256/*/coredns -conf Corefile"));
    let values = json!({
        "upstreams": [format!("tls://{address}:8853")],
        "tlsServerName": "resolver.test",
        "stubZones": {"stub.test": [format!("tls://{address}:8854")]},
    });
    node.roll_out(&config(|config| config["addons"]["coredns"] = json!({"values": values})));
    for (name, answer) in [("upstream.tls.test", "192.0.2.44"), ("a.stub.test", "192.0.2.45")] {
        node.until(&format!(
            "evenkeel kubectl exec deploy/web -- busybox nslookup -type=a {name}. | tee /dev/stderr | grep -F {answer}"
        ));
    }
    node.roll_out(&config(|_| ()));
}
