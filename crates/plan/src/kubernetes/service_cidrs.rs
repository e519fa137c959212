//! The ServiceCIDR objects for the Service ranges that the API server's flag has no room for.

use evenkeel_config::Network;
use ipnet::IpNet;
use serde_json::{Value, json};

use crate::network::ranges::Ranges;

/// Each is named for its range, so the order in the config does not matter.
pub fn wanted(network: &Network) -> Vec<Value> {
    let object = |range: IpNet| {
        let name = format!("evenkeel-{}", range.to_string().replace(['.', ':', '/'], "-"));
        json!({
            "apiVersion": "networking.k8s.io/v1",
            "kind": "ServiceCIDR",
            "metadata": {"name": name, "labels": {"app.kubernetes.io/managed-by": "evenkeel"}},
            "spec": {"cidrs": [range]},
        })
    };
    Ranges::of(network).iter().flat_map(Ranges::further_service_ranges).map(object).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_range_of_each_family_gets_no_object() {
        assert!(wanted(&Network::default()).is_empty());
        let parse = |range: &str| range.parse::<IpNet>().unwrap();
        let network = Network {
            pod_cidrs: ["10.244.0.0/16", "fd00:244::/56"].map(parse).into(),
            service_cidrs: ["10.96.0.0/12", "10.112.0.0/16", "fd00:96::/112", "fd00:97::/112"].map(parse).into(),
            ..Network::default()
        };
        let found =
            wanted(&network).into_iter().map(|object| json!([object["metadata"]["name"], object["spec"]["cidrs"]]));
        let expected = [
            json!(["evenkeel-10-112-0-0-16", ["10.112.0.0/16"]]),
            json!(["evenkeel-fd00-97---112", ["fd00:97::/112"]]),
        ];
        assert_eq!(Vec::from_iter(found), expected);
    }
}
