//! Whether the error of an install or a rollback is likely to last.

use evenkeel_config::COREDNS;

pub struct AddonError {
    pub reason: String,
    pub is_lasting: bool,
}

impl AddonError {
    /// `code` is the HTTP status, if it is the API server that has refused.
    pub fn of_error(reason: String, code: Option<u16>) -> Self {
        Self { is_lasting: matches!(code, Some(400 | 403 | 422 | 500)) && !is_transient(&reason), reason }
    }

    pub fn of_helm(message: String) -> Self {
        Self { is_lasting: is_hook_failure(&message) || !is_transient(&message), reason: message }
    }

    pub fn of_pull(message: &str) -> Self {
        let reason = format!("cannot pull its chart: {message}");
        // Helm 3 may fall back to plain HTTP by itself, and Helm 4 never does.
        if message.contains("HTTP response to HTTPS client") {
            let fix = "for an `oci://` registry without TLS, set `plainHttp: true` under its host in `registries`";
            return Self { reason: format!("{reason}; {fix}"), is_lasting: true };
        }
        Self { reason, is_lasting: is_refusal(message) }
    }

    /// No node is verified without DNS, so its first install is always retried soon.
    pub fn needs_long_backoff(&self, addon: &str, has_good_release: bool) -> bool {
        self.is_lasting && (addon != COREDNS || has_good_release)
    }
}

/// Whether a server has refused to serve the chart, as opposed to not answering.
fn is_refusal(message: &str) -> bool {
    let message = message.to_lowercase();
    let words = ["not found", "unauthorized", "forbidden", "denied", "credential", "no chart", "x509"];
    // A server may put any text after its status.
    let statuses = [" : 401", " : 403", " : 404"];
    words.iter().chain(&statuses).any(|sign| message.contains(sign))
}

/// Helm 4 says so for a hook that has failed or not ended in time. It adds "deadline exceeded" to the second.
fn is_hook_failure(message: &str) -> bool {
    // The second is the wording of 4.0 and 4.1.0.
    message.contains(" not ready. status: ") || message.contains("resource not ready, name: ")
}

/// Whether an error of Helm or the API server may pass. Another add-on may yet bring a missing kind or namespace.
fn is_transient(message: &str) -> bool {
    const SIGNS: [&str; 21] = [
        "deadline exceeded",
        "did not complete",
        // A rollback that meets an object which the failed upgrade has kept says this once.
        "with the name",
        "cluster unreachable",
        "connection refused",
        "connection reset",
        "connection lost",
        "unexpected eof",
        ": eof",
        "i/o timeout",
        "handshake timeout",
        "etcdserver",
        "failed calling webhook",
        "unable to handle the request",
        "too many requests",
        "being terminated",
        // Helm 4 does not wait for a hook's earlier object to go before it makes the new one.
        "object is being deleted",
        "another operation",
        "has been modified",
        "no matches for kind",
        "namespaces \"",
    ];
    let message = message.to_lowercase();
    SIGNS.iter().any(|sign| message.contains(sign))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_error_lasts_only_if_the_api_server_objects_to_the_request_itself() {
        let lasts = |reason: &str, code| AddonError::of_error(reason.into(), code).is_lasting;
        assert_eq!([400, 403, 422, 500].map(|code| lasts("it is invalid", Some(code))), [true; 4]);
        assert_eq!([None, Some(404), Some(409), Some(503)].map(|code| lasts("it is invalid", code)), [false; 4]);
        assert!(!lasts("failed calling webhook", Some(500)));
    }

    #[test]
    fn an_unknown_message_lasts_unless_it_is_of_a_pull() {
        let messages = ["something odd", "connection refused", "401 Unauthorized"];
        assert_eq!(messages.map(|text| AddonError::of_helm(text.into()).is_lasting), [true, false, true]);
        assert_eq!(messages.map(|text| AddonError::of_pull(text).is_lasting), [false, false, true]);
        assert!(AddonError::of_pull("failed to fetch http://a/index.yaml : 404 Nothing Here").is_lasting);
    }

    #[test]
    fn a_hook_that_takes_too_long_is_a_lasting_error_under_either_helm() {
        let lasts = |cause: &str| AddonError::of_helm(format!("pre-upgrade hooks failed: {cause}")).is_lasting;
        assert!(lasts("1 error occurred: * timed out waiting for the condition"));
        assert!(lasts("resource not ready, name: a, kind: Job, status: InProgress context deadline exceeded"));
        assert!(lasts("resource Job/default/a not ready. status: InProgress, message: b context deadline exceeded"));
        assert!(!lasts("warning: Hook pre-upgrade a.yaml failed: object is being deleted: pods \"a\" already exists"));
    }

    #[test]
    fn a_registry_without_tls_is_reported_at_once_with_the_fix() {
        let error = AddonError::of_pull("Get \"https://a/v2/\": http: server gave HTTP response to HTTPS client");
        assert!(error.is_lasting && error.reason.contains("plainHttp: true"));
    }

    #[test]
    fn the_first_install_of_dns_gets_no_long_backoff() {
        let pauses = |is_lasting| {
            let error = AddonError { reason: String::new(), is_lasting };
            [(COREDNS, false), (COREDNS, true), ("app", false)].map(|(name, good)| error.needs_long_backoff(name, good))
        };
        assert_eq!((pauses(true), pauses(false)), ([false, true, true], [false; 3]));
    }
}
