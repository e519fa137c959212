//! What a component's answer to a health probe means.

use super::supervise::Health;

/// `errors` are those in the member's status, which hold its cluster's alarms.
pub fn of_etcd(has_leader: bool, errors: &[String]) -> Health {
    if !has_leader {
        return Health::Unhealthy("it has no leader".into());
    }
    // With a full quota it still reads and deletes, so the API server must be able to start on it.
    if errors.iter().all(|error| error.contains("NOSPACE")) {
        Health::Healthy
    } else {
        Health::Unhealthy(errors.join("; "))
    }
}

/// For an HTTP answer that is no success. Kubernetes' components mark each failed check in the body.
pub fn of_failed_check(status: &str, body: &str) -> Health {
    let failed: Vec<_> = body.lines().filter_map(|line| line.strip_prefix("[-]")?.split(' ').next()).collect();
    Health::Unhealthy(match failed[..] {
        [] => format!("its health check says {status}"),
        _ => format!("these checks fail: {}", failed.join(", ")),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_quota_is_the_one_alarm_that_leaves_etcd_healthy() {
        let errors = ["alarm:NOSPACE", "alarm:CORRUPT"].map(String::from);
        assert_eq!([of_etcd(true, &[]), of_etcd(true, &errors[..1])], [Health::Healthy, Health::Healthy]);
        assert_eq!(of_etcd(true, &errors), Health::Unhealthy("alarm:NOSPACE; alarm:CORRUPT".into()));
        assert_eq!(of_etcd(false, &[]), Health::Unhealthy("it has no leader".into()));
    }

    #[test]
    fn the_checks_that_fail_are_named() {
        let body = "[+]ping ok\n[-]etcd failed: reason withheld\n[-]informer-sync failed\nreadyz check failed";
        assert_eq!(of_failed_check("500", body), Health::Unhealthy("these checks fail: etcd, informer-sync".into()));
        assert_eq!(of_failed_check("503", ""), Health::Unhealthy("its health check says 503".into()));
    }
}
