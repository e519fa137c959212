//! The operator's side of certificates: own CAs, the list, the warnings, and credentials for people.

pub mod kubeconfig;
pub mod needs;
pub mod renewal;

use std::time::Duration;

use evenkeel_api::{
    diagnosis::Diagnosis,
    inspection::{DAY, warned_of_after},
    node_state::NodeState,
};
use evenkeel_pki::{CertificateAuthority, CertificateSpec, Credential, Details, Keyring, Secrets};

use crate::kubernetes::identities::{ADMIN_GROUP, KUBELET_CLIENT, client_certificate};

pub fn warnings(secrets: &Secrets, now: i64) -> Vec<String> {
    let of = |(name, ring): (&CertificateAuthority, &Keyring<Credential>)| {
        warning(*name, &Details::of(&ring.active.certificate)?, now)
    };
    secrets.cas.iter().filter_map(of).collect()
}

fn warning(ca: CertificateAuthority, details: &Details, now: i64) -> Option<String> {
    let left = details.not_after.saturating_sub(now);
    let when = if left < 0 { "has expired".into() } else { format!("expires in {} days", left / DAY) };
    if now <= warned_of_after(details) {
        return None;
    }
    Some(format!(
        "the {ca} CA {when}; have its key certified again under the same subject, \
             and apply that under certificates.authorities"
    ))
}

/// A person's credentials. They cannot be revoked, so they must not pass for a component's or escape RBAC.
pub fn user_certificate(user: &str, groups: &[String], lifetime: Duration) -> Result<CertificateSpec, Diagnosis> {
    let groups_but_ours = groups.iter().map(String::as_str).filter(|group| *group != ADMIN_GROUP);
    for name in [user].into_iter().chain(groups_but_ours) {
        let shown = name.escape_debug();
        if name.trim() != name || !(1..=64).contains(&name.chars().count()) || name.chars().any(char::is_control) {
            let hint = "use 1 to 64 characters, with no space at either end";
            return Err(Diagnosis::new(format!("`{shown}` cannot be a name in a certificate")).hint(hint));
        }
        if name.starts_with("system:") || name.starts_with("evenkeel:") || name == KUBELET_CLIENT {
            let hint = format!("choose another name; the group {ADMIN_GROUP} makes an administrator");
            return Err(Diagnosis::new(format!("`{shown}` is reserved")).hint(hint));
        }
    }
    if groups.len() > 2 {
        return Err(Diagnosis::new("a certificate can have two groups at most").hint("bind the roles to one group"));
    }
    let spec = client_certificate(CertificateAuthority::Kubernetes, user, groups.first().map(String::as_str), lifetime);
    Ok(CertificateSpec { node_group: groups.get(1).cloned(), ..spec })
}

/// What a controller's generations make of its stored secrets: those to store, and those to run with.
///
/// The CA of an unconfirmed generation is not stored, as the last good one may name none to restore. A key is
/// stored, because a backup must have it.
pub fn secrets_from(node: &NodeState, stored: &Secrets, now: i64) -> Result<(Secrets, Secrets), evenkeel_pki::Error> {
    let mut to_store = stored.clone();
    let running = node.generations.running_generation();
    if node.is_sole_controller() {
        to_store.complete(&node.generations.desired.config.cluster, now)?;
    }
    if let Some(keys) = &running.keys {
        to_store.at_rest = keys.clone();
    }
    to_store.adopt(&node.generations.last_good.as_ref().unwrap_or(running).config.cluster)?;
    let mut in_use = to_store.clone();
    in_use.adopt(&running.config.cluster)?;
    Ok((to_store, in_use))
}

#[cfg(test)]
mod tests {
    use evenkeel_api::inspection::CertificateInfo;
    use evenkeel_config::Sha256;

    use super::*;

    #[test]
    fn a_ca_is_warned_of_for_a_year_or_a_third_of_its_life() {
        let warned = |life: i64, age: i64| {
            let subject = String::new();
            let digest = Sha256([0; 32]);
            let not_after = life * DAY;
            let details = Details {
                issuer: String::new(),
                subject,
                is_self_signed: true,
                not_before: 0,
                not_after,
                digest,
                key: digest,
            };
            let warning = warning(CertificateAuthority::Etcd, &details, age * DAY);
            let listed = CertificateInfo::of(String::new(), None, &details);
            assert_eq!(listed.warned_of_after.map(|after| age * DAY > after), Some(warning.is_some()));
            warning
        };
        assert_eq!([warned(3650, 3280), warned(90, 59)], [None, None]);
        assert!(warned(3650, 3290).unwrap().contains("etcd CA expires in 360 days"));
        assert!(warned(90, 61).is_some() && warned(90, 91).unwrap().contains("has expired"));
    }

    #[test]
    fn a_person_cannot_pass_for_a_component() {
        let spec = |user, groups: &[&str]| {
            user_certificate(user, &Vec::from_iter(groups.iter().map(|&group| group.into())), Duration::MAX)
        };
        assert!(spec("ada", &["dev", ADMIN_GROUP]).is_ok());
        for (user, groups) in [
            ("system:node:n1", &[][..]),
            ("ada", &["system:masters"]),
            ("", &[]),
            ("a\n", &[]),
            ("ada", &["a", "b", "c"]),
        ] {
            assert!(spec(user, groups).is_err(), "{user} {groups:?}");
        }
    }
}
