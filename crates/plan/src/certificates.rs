//! The operator's side of certificates: own authorities, the list, the warnings, and credentials for people.

use std::time::Duration;

use evenkeel_pki::{Authority, Credential, Details, Keyring, Leaf, Secrets};
use serde::{Deserialize, Serialize};

use crate::{
    diagnose::Diagnosis,
    node_state::NodeState,
    render::credentials::{ADMIN_GROUP, KUBELET_CLIENT, client_leaf},
};

const DAY: i64 = 24 * 3600;
/// Getting a new certificate from another department can take months.
const WARNED_OF_FOR: i64 = 365 * DAY;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct CertificateInfo {
    /// That of its file, without the ending.
    pub name: String,
    pub subject: String,
    /// The authority that has signed it. Absent for an authority.
    pub authority: Option<Authority>,
    /// Both in Unix seconds. An authority is never renewed.
    pub expires_at: i64,
    pub renews_at: Option<i64>,
    /// Of an authority. It is not sent: all nodes have the same authorities, so each host judges by its own copy.
    #[serde(skip)]
    pub warned_of_after: Option<i64>,
}

impl CertificateInfo {
    pub fn of(name: String, authority: Option<Authority>, details: &Details) -> Self {
        Self {
            name,
            subject: details.subject.clone(),
            authority,
            expires_at: details.not_after,
            renews_at: authority.map(|_| details.renews_at()),
            warned_of_after: authority.is_none().then(|| warned_of_after(details)),
        }
    }
}

pub fn warnings(secrets: &Secrets, now: i64) -> Vec<String> {
    let of =
        |(name, ring): (&Authority, &Keyring<Credential>)| warning(*name, &Details::of(&ring.active.certificate)?, now);
    secrets.authorities.iter().filter_map(of).collect()
}

/// A year before an authority expires, or when the last third of a shorter life begins.
fn warned_of_after(details: &Details) -> i64 {
    details.not_after - WARNED_OF_FOR.min((details.not_after - details.not_before) / 3)
}

fn warning(authority: Authority, details: &Details, now: i64) -> Option<String> {
    let left = details.not_after.saturating_sub(now);
    let when = if left < 0 { "has expired".into() } else { format!("expires in {} days", left / DAY) };
    (now > warned_of_after(details)).then(|| {
        format!(
            "the {authority} authority {when}; have its key certified again under the same subject, \
             and apply that under certificates.authorities"
        )
    })
}

/// A person's credentials. They cannot be taken back, so they must not pass for a component's or escape RBAC.
pub fn user_leaf(user: &str, groups: &[String], lifetime: Duration) -> Result<Leaf, Diagnosis> {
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
    let leaf = client_leaf(Authority::Kubernetes, user, groups.first().map(String::as_str), lifetime);
    Ok(Leaf { node_group: groups.get(1).cloned(), ..leaf })
}

impl NodeState {
    /// What a controller's generations make of its stored secrets: those to store, and those to run with.
    ///
    /// An authority that is on trial is not stored, as the last good generation may name none to put back. A key is,
    /// because a backup must have it.
    pub fn secrets_from(&self, stored: &Secrets, now: i64) -> Result<(Secrets, Secrets), evenkeel_pki::Error> {
        let (mut lasting, running) = (stored.clone(), self.running_generation());
        if self.is_sole_controller() {
            lasting.complete(&self.desired.config.cluster, now)?;
        }
        lasting.at_rest = running.keys.clone().unwrap_or(lasting.at_rest);
        lasting.adopt(&self.last_good.as_ref().unwrap_or(running).config.cluster)?;
        let mut in_use = lasting.clone();
        in_use.adopt(&running.config.cluster)?;
        Ok((lasting, in_use))
    }
}

#[cfg(test)]
mod tests {
    use evenkeel_config::Sha256;

    use super::*;

    #[test]
    fn an_authority_is_warned_of_for_a_year_or_a_third_of_its_life() {
        let warned = |life: i64, age: i64| {
            let (subject, digest, not_after) = (String::new(), Sha256([0; 32]), life * DAY);
            let details = Details {
                issuer: String::new(),
                subject,
                is_self_signed: true,
                not_before: 0,
                not_after,
                digest,
                key: digest,
            };
            let warning = warning(Authority::Etcd, &details, age * DAY);
            let listed = CertificateInfo::of(String::new(), None, &details);
            assert_eq!(listed.warned_of_after.map(|after| age * DAY > after), Some(warning.is_some()));
            warning
        };
        assert_eq!([warned(3650, 3280), warned(90, 59)], [None, None]);
        assert!(warned(3650, 3290).unwrap().contains("etcd authority expires in 360 days"));
        assert!(warned(90, 61).is_some() && warned(90, 91).unwrap().contains("has expired"));
    }

    #[test]
    fn a_person_cannot_pass_for_a_component() {
        let leaf =
            |user, groups: &[&str]| user_leaf(user, &Vec::from_iter(groups.iter().map(|&it| it.into())), Duration::MAX);
        assert!(leaf("ada", &["dev", ADMIN_GROUP]).is_ok());
        for (user, groups) in [
            ("system:node:n1", &[][..]),
            ("ada", &["system:masters"]),
            ("", &[]),
            ("a\n", &[]),
            ("ada", &["a", "b", "c"]),
        ] {
            assert!(leaf(user, groups).is_err(), "{user} {groups:?}");
        }
    }
}
