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
        Self { is_lasting: !is_transient(&message), reason: message }
    }

    pub fn of_pull(message: &str) -> Self {
        Self { reason: format!("cannot pull its chart: {message}"), is_lasting: is_refusal(message) }
    }

    /// No node is verified without DNS, so its first install is always retried soon.
    pub fn needs_long_backoff(&self, addon: &str, has_good_release: bool) -> bool {
        self.is_lasting && (addon != COREDNS || has_good_release)
    }
}

/// Whether a server has refused to serve the chart, as opposed to not answering.
fn is_refusal(message: &str) -> bool {
    let message = message.to_lowercase();
    ["not found", "unauthorized", "forbidden", "denied", "credential", "no chart", "x509"]
        .iter()
        .any(|sign| message.contains(sign))
}

/// Whether an error of Helm or the API server may pass. Another add-on may yet bring a missing kind or namespace.
fn is_transient(message: &str) -> bool {
    const SIGNS: [&str; 20] = [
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
