//! Whether the agent can be labelled for the host's SELinux policy.

use super::Needs;
use crate::host::{
    checks::Finding,
    facts::Facts,
    selinux::{Policy, Selinux},
};

pub fn check(facts: &Facts, needs: &Needs) -> Vec<Finding> {
    let Some(Selinux { enforcing, policy, missing_binaries }) = &facts.selinux else { return Vec::new() };
    let mode = if *enforcing { "enforcing" } else { "permissive" };
    let finding = if policy.is_none() {
        let domains = Policy::ALL.map(Policy::domain).join(" nor ");
        Finding::failure(
            format!("SELinux is {mode}, and its policy has neither {domains} for the agent to run in"),
            "use the distribution's default policy, and run `semodule --enable unconfined`",
        )
    } else if !missing_binaries.is_empty() {
        let missing = missing_binaries.join(" and ");
        Finding::failure(
            format!("SELinux is {mode}, and the agent cannot be labelled without {missing}"),
            "install policycoreutils",
        )
    } else {
        return Vec::new();
    };
    // A node that is already set up may run under a policy of the operator's own.
    vec![finding.fatal_if(*enforcing && needs.claims.is_none())]
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::node::{claims::Claims, preflight::tests::good_host};

    #[test]
    fn only_a_host_whose_agent_cannot_be_labelled_has_a_finding() {
        let (mut facts, mut needs) = good_host();
        needs.claims = None;
        assert_eq!(check(&facts, &needs), []);
        let usable = Selinux { enforcing: true, policy: Some(Policy::Fedora), missing_binaries: Vec::new() };
        facts.selinux = Some(usable.clone());
        assert_eq!(check(&facts, &needs), []);

        let strict = Selinux { policy: None, ..usable.clone() };
        let minimal = Selinux { missing_binaries: vec!["semodule"], ..usable };
        for (selinux, fix) in [(strict, "--enable unconfined"), (minimal, "policycoreutils")] {
            let mut is_fatal = |enforcing, claims| {
                facts.selinux = Some(Selinux { enforcing, ..selinux.clone() });
                needs.claims = claims;
                let findings = check(&facts, &needs);
                assert!(findings[0].fix.contains(fix), "{findings:?}");
                findings[0].fatal
            };
            assert!(is_fatal(true, None));
            assert!(!is_fatal(false, None));
            assert!(!is_fatal(true, Some(Claims::default())));
        }
    }
}
