//! Whether what has kept an add-on from being installed or put back is likely to last.

use evenkeel_config::COREDNS;

use super::helm::{is_refusal, may_pass};

pub struct AddonError {
    pub reason: String,
    pub is_lasting: bool,
}

impl AddonError {
    /// `code` is the HTTP status, if it is the API server that has refused.
    pub fn of_error(reason: String, code: Option<u16>) -> Self {
        Self { is_lasting: matches!(code, Some(400 | 403 | 422 | 500)) && !may_pass(&reason), reason }
    }

    pub fn of_helm(complaint: String) -> Self {
        Self { is_lasting: !may_pass(&complaint), reason: complaint }
    }

    pub fn of_pull(complaint: &str) -> Self {
        Self { reason: format!("cannot pull its chart: {complaint}"), is_lasting: is_refusal(complaint) }
    }

    /// No node is verified without DNS, so its first install is never given a long pause.
    pub fn earns_long_pause(&self, addon: &str, has_good_release: bool) -> bool {
        self.is_lasting && (addon != COREDNS || has_good_release)
    }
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
    fn an_unknown_complaint_lasts_unless_it_is_of_a_pull() {
        let complaints = ["something odd", "connection refused", "401 Unauthorized"];
        assert_eq!(complaints.map(|it| AddonError::of_helm(it.into()).is_lasting), [true, false, true]);
        assert_eq!(complaints.map(|it| AddonError::of_pull(it).is_lasting), [false, false, true]);
    }

    #[test]
    fn the_first_install_of_dns_gets_no_long_pause() {
        let pauses = |is_lasting| {
            let setback = AddonError { reason: String::new(), is_lasting };
            [(COREDNS, false), (COREDNS, true), ("app", false)].map(|(name, good)| setback.earns_long_pause(name, good))
        };
        assert_eq!((pauses(true), pauses(false)), ([false, true, true], [false; 3]));
    }
}
