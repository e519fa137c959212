//! The CA certificates that CoreDNS trusts: those of the host that it runs on.
//!
//! One Deployment serves all nodes, and each distribution keeps them elsewhere, so its chart mounts a path of ours.

/// A link to the host's bundle, so that a new pod always gets what the host trusts now.
pub const LINK: &str = "/run/evenkeel/ca-certificates.crt";

/// In the order in which Go programs look for them.
pub const HOST_BUNDLES: [&str; 6] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/pki/tls/cacert.pem",
    "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",
    "/etc/ssl/cert.pem",
];

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_chart_mounts_the_link() {
        let chart = include_str!("../../charts/coredns/templates/objects.yaml");
        assert!(LINK.starts_with(evenkeel_api::layout::RUN) && chart.contains(&format!("path: {LINK},")));
    }
}
