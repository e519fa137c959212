//! When the leader election Lease of a dead controller manager or scheduler may be released.
//!
//! A new process cannot tell its dead predecessor from a live leader, and would wait 15 s for the Lease to expire.

use std::time::SystemTime;

use evenkeel_config::Component;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::kubernetes::{json_view::read, views::Metadata};

/// Each names its lease after itself.
pub const ELECTED: [Component; 2] = [Component::KubeControllerManager, Component::KubeScheduler];

#[derive(Default, Deserialize)]
struct Lease {
    metadata: Metadata,
    spec: LeaseSpec,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct LeaseSpec {
    /// `HOST_UUID`.
    holder_identity: String,
    renew_time: String,
}

/// The patch that frees the lease, if an earlier process of this host holds it. `started` is when the present one was
/// started. Only for a cluster's sole controller: hosts can share a name, and their clocks differ.
pub fn release(lease: &Value, host_name: &str, started: SystemTime) -> Option<Value> {
    let Lease { metadata, spec } = read(lease);
    let (holders_host, _) = spec.holder_identity.rsplit_once('_')?;
    let renewed = humantime::parse_rfc3339(&spec.renew_time).ok()?;
    if holders_host != host_name || renewed >= started {
        return None;
    }
    Some(json!({"metadata": {"resourceVersion": metadata.resource_version}, "spec": {"holderIdentity": ""}}))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_lease_that_this_host_last_renewed_before_the_start_is_freed_and_only_as_it_was_read() {
        let started = humantime::parse_rfc3339("2026-01-01T00:00:10Z").unwrap();
        let patch = |holder: &str, seconds: &str| {
            let spec = json!({"holderIdentity": holder, "renewTime": format!("2026-01-01T00:00:{seconds}Z")});
            release(&json!({"metadata": {"resourceVersion": "7"}, "spec": spec}), "My_host", started)
        };
        let freed = json!({"metadata": {"resourceVersion": "7"}, "spec": {"holderIdentity": ""}});
        assert_eq!(patch("My_host_1f-2e", "09.999999"), Some(freed));
        assert_eq!(patch("My_host_1f-2e", "10.000001"), None);
        assert_eq!(patch("My_host_2_1f-2e", "01.000000"), None);
        assert_eq!([patch("", "01.000000"), patch("My_host_1f-2e", "soon")], [None, None]);
    }
}
