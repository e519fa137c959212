//! A node's metrics, in Prometheus' text format.

use std::{collections::BTreeMap, fmt::Write};

use evenkeel_api::{
    addons,
    inspection::Dates,
    status::{Progress, StageState, Status},
};

/// The packets that our nftables counters have counted, by each counter's name.
#[derive(Default)]
pub struct Drops {
    pub network_policy: BTreeMap<String, u64>,
    pub guard: BTreeMap<String, u64>,
}

#[derive(Default)]
struct Page(String);

impl Page {
    /// Each sample is the label's value and the metric's. An empty `label` means that the metric has none.
    fn add(&mut self, name: &str, help: &str, label: &str, samples: impl IntoIterator<Item = (String, i64)>) {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        let _ = writeln!(self.0, "# HELP evenkeel_{name} {help}\n# TYPE evenkeel_{name} {kind}");
        for (label_value, value) in samples {
            let labels = if label.is_empty() { String::new() } else { format!("{{{label}={}}}", quoted(&label_value)) };
            let _ = writeln!(self.0, "evenkeel_{name}{labels} {value}");
        }
    }

    fn single(&mut self, name: &str, help: &str, value: Option<i64>) {
        self.add(name, help, "", value.map(|value| (String::new(), value)));
    }
}

fn quoted(text: &str) -> String {
    format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n"))
}

fn count(number: impl TryInto<i64>) -> i64 {
    number.try_into().unwrap_or(i64::MAX)
}

pub fn page(status: &Status, dates: &Dates, drops: &Drops) -> String {
    let mut page = Page::default();
    page.add("agent_info", "The agent's version.", "version", [(status.agent.version.clone(), 1)]);
    page.single("node_healthy", "Whether the node has converged and is verified.", Some(status.healthy.into()));
    let stages = status.stages.iter().map(|stage| (stage.name.clone(), (stage.state == StageState::Done).into()));
    page.add("stage_done", "Whether the stage has converged.", "stage", stages);
    let failing =
        status.conditions.iter().map(|condition| (condition.name.clone(), condition.state.is_failing().into()));
    page.add("condition_failing", "Whether the condition has failed or is being retried.", "condition", failing);
    page.single("generation", "The number of the config that the node runs.", Some(count(status.generation)));
    let has_rolled_back = Some(status.rejected.is_some().into());
    page.single("generation_rolled_back", "Whether the newest config was rolled back.", has_rolled_back);
    page.single("warnings", "How many warnings the node's status has.", Some(count(status.warnings.len())));

    let repairs = status.agent.repairs.iter().map(|(kind, made)| (kind.clone(), (*made).into()));
    page.add("repairs_total", "How often this agent has repaired drift.", "kind", repairs);

    let packets = |(counter, packets): (&String, &u64)| (counter.clone(), count(*packets));
    let help = "Packets that the rules for NetworkPolicies have dropped.";
    page.add("network_policy_dropped_packets_total", help, "reason", drops.network_policy.iter().map(packets));
    let help = "Packets from outside the cluster that were kept from the tunnel, from pods and Services, or from etcd.";
    page.add("guard_dropped_packets_total", help, "to", drops.guard.iter().map(packets));

    let components = || status.components.iter();
    let health = components().map(|component| (component.name.to_string(), component.healthy.into()));
    page.add("component_healthy", "Whether the component passes its health check.", "component", health);
    let restarts = components().map(|component| (component.name.to_string(), component.restarts.into()));
    page.add("component_restarts_total", "How often this agent has started it again.", "component", restarts);
    let ready = status.addons.iter().map(|(name, addon)| (name.clone(), (addon.state == addons::State::Ready).into()));
    page.add("addon_ready", "Whether the add-on is ready.", "addon", ready);

    let members = || status.etcd.iter();
    let rebuilds = members().map(|member| (member.name.to_string(), count(member.rebuilds.len())));
    page.add("etcd_rebuilds", "How many rebuilds of the member are on record.", "member", rebuilds);
    let latest = members().filter_map(|member| Some((member.name.to_string(), member.rebuilds.last()?.at)));
    page.add("etcd_last_rebuild_timestamp_seconds", "When the member was last rebuilt.", "member", latest);
    let stuck = members().map(|member| (member.name.to_string(), member.advice.is_some().into()));
    page.add("etcd_needs_operator", "Whether the member has a fault that no repair can fix.", "member", stuck);

    let expiries = dates.certificates.iter().map(|certificate| (certificate.name.clone(), certificate.expires_at));
    page.add("certificate_expiry_timestamp_seconds", "When it expires.", "certificate", expiries);
    let renewals =
        dates.certificates.iter().filter_map(|certificate| Some((certificate.name.clone(), certificate.renews_at?)));
    page.add(
        "certificate_renewal_timestamp_seconds",
        "When the certificate is due for renewal.",
        "certificate",
        renewals,
    );
    let warnings = dates
        .certificates
        .iter()
        .filter_map(|certificate| Some((certificate.name.clone(), certificate.warned_of_after?)));
    let help = "When it is time to have the CA certified again.";
    page.add("certificate_warning_timestamp_seconds", help, "certificate", warnings);
    let newest = dates.backups.map(|backups| backups.newest.unwrap_or(backups.since));
    let help = "When the node made its newest backup, or else became a controller.";
    page.single("last_backup_timestamp_seconds", help, newest);
    page.single("backup_interval_seconds", "The time between two backups.", dates.backups.map(|backups| backups.every));
    page.0
}

/// The node works without its metrics, so a port that cannot be opened is only a warning.
pub fn warning(serving: &Progress) -> Option<String> {
    let Progress::Retrying(why) = serving else { return None };
    Some(format!("metrics are not served: {why}; free that port, or change agent.metricsPort"))
}

#[cfg(test)]
mod tests {
    use evenkeel_api::{
        etcd::{Cause, Rebuild},
        inspection::{Backups, CertificateInfo},
        status::{ConditionState, ConditionStatus, MemberStatus, Stage},
    };
    use evenkeel_config::Component;

    use super::*;
    use crate::node::status::tests::healthy;

    #[test]
    fn restarts_repairs_convergence_expiry_and_backups_have_their_samples() {
        let mut status = Status { healthy: false, ..healthy() };
        status.components[1].restarts = 2;
        status.agent.repairs.insert("file".into(), 3);
        status.stages.push(Stage { name: "network".into(), state: StageState::Working, reason: None });
        let state = ConditionState::Retrying;
        status.conditions.push(ConditionStatus {
            name: "leader".into(),
            kind: None,
            stage: None,
            state,
            reason: None,
            hint: None,
        });
        let rebuilds = vec![Rebuild { at: 40, cause: Cause::Damaged, member: String::new() }];
        let name = Component::Etcd;
        let condition = String::new();
        status.etcd.push(MemberStatus { name, condition, advice: None, rebuilds, set_aside: Vec::new() });
        let certificate = |name: &str, renews_at, warned_of_after| CertificateInfo {
            name: name.into(),
            subject: String::new(),
            ca: None,
            expires_at: 90,
            renews_at,
            warned_of_after,
        };
        let certificates = vec![certificate("ca", None, Some(70)), certificate("kubelet", Some(60), None)];
        let backups = Some(Backups { every: 10, newest: Some(50), since: 5 });
        let drops = Drops { network_policy: [("ingress".into(), 7)].into(), guard: [("tunnel".into(), 8)].into() };
        let page = page(&status, &Dates { certificates, backups }, &drops);
        for sample in [
            r#"network_policy_dropped_packets_total{reason="ingress"} 7"#,
            r#"guard_dropped_packets_total{to="tunnel"} 8"#,
            r#"component_restarts_total{component="etcd"} 2"#,
            r#"repairs_total{kind="file"} 3"#,
            r#"etcd_rebuilds{member="etcd"} 1"#,
            r#"etcd_last_rebuild_timestamp_seconds{member="etcd"} 40"#,
            "node_healthy 0",
            r#"condition_failing{condition="leader"} 1"#,
            r#"stage_done{stage="network"} 0"#,
            r#"certificate_expiry_timestamp_seconds{certificate="kubelet"} 90"#,
            r#"certificate_renewal_timestamp_seconds{certificate="kubelet"} 60"#,
            r#"certificate_warning_timestamp_seconds{certificate="ca"} 70"#,
            "last_backup_timestamp_seconds 50",
            "backup_interval_seconds 10",
        ] {
            assert!(page.contains(&format!("\nevenkeel_{sample}\n")), "no {sample} in:\n{page}");
        }
    }

    #[test]
    fn only_a_port_that_cannot_be_opened_is_warned_of() {
        let warned = warning(&Progress::Retrying("cannot listen on 192.0.2.1:9444".into())).unwrap();
        assert!(warned.contains("192.0.2.1:9444") && warned.contains("agent.metricsPort"), "{warned}");
        for serving in [Progress::Pending, Progress::Working("serving metrics".into()), Progress::Done(())] {
            assert_eq!(warning(&serving), None);
        }
    }
}
