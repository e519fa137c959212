//! Explains a component's failure: what happened, what it logged, and which line of the config is to blame.

use std::{path::Path, time::Duration};

use evenkeel_api::{
    diagnosis::Diagnosis,
    status::{CONFIRM_TIMEOUT, Status},
};
use evenkeel_config::{Component, Origins};

use super::{kube_proxy, render::Setting, supervise::Exit};

const LONGEST_LINE: usize = 600;

/// `lifetime` is unknown for a process that was adopted.
pub fn describe_exit(component: Component, exit: Exit, lifetime: Option<Duration>) -> String {
    let when = lifetime.map(|time| format!(" {:.1} s after it started", time.as_secs_f64())).unwrap_or_default();
    match exit {
        Exit::Status(status) => format!("{component} exited{when} (status {status})"),
        Exit::Signal(signal) => format!("{component} was killed{when} (signal {signal})"),
        Exit::Unknown => format!("{component} exited{when}"),
    }
}

pub fn component_failure(
    component: Component,
    message: String,
    log: &str,
    settings: &[Setting],
    origins: &Origins,
) -> Diagnosis {
    let lines = relevant_lines(log);
    let mut details = match &lines[..] {
        [] => vec!["it logged nothing".into()],
        [line] => vec![format!("its log ends: {line}")],
        lines => std::iter::once("its log ends:".into()).chain(lines.iter().map(|line| format!("  {line}"))).collect(),
    };
    let named: Vec<_> = settings.iter().filter(|setting| lines.iter().any(|line| mentions(line, setting))).collect();
    let source = |setting: &Setting| match origins.nearest(&format!("{}.{}", setting.section, setting.key)) {
        Some(origin) => format!("{origin}, {}", setting.section),
        None => setting.section.clone(),
    };
    if named.is_empty() {
        details.extend(settings.iter().map(|setting| format!("it was given {} by {}", setting.key, source(setting))));
    }
    details.extend(named.iter().map(|setting| format!("{} comes from {}", setting.key, source(setting))));
    let file = settings.iter().find_map(|setting| origins.nearest(&setting.section)).map(|origin| &origin.file);
    let hint = match file {
        Some(file) if named.is_empty() => format!(
            "`evenkeel logs {component}` shows more; if one of those settings is the cause, change it and run \
             `evenkeel up -c {file}` again; no reset is needed"
        ),
        Some(file) => format!("correct the file and run `evenkeel up -c {file}` again; no reset is needed"),
        None => {
            format!("`evenkeel logs {component}` shows more; the agent keeps trying, and `evenkeel up` waits for it")
        }
    };
    Diagnosis { message, details, hint: Some(hint) }
}

pub fn lost_etcd_data(directory: &Path) -> Diagnosis {
    Diagnosis::new(format!(
        "etcd's data is gone from {}, and it is not started on an empty directory",
        directory.display()
    ))
    .hint("mount its disk, or run `evenkeel etcd restore FILE` with a backup from `evenkeel etcd snapshot list`")
}

pub fn overdue_change(status: &Status) -> Diagnosis {
    let reasons = status.stages.iter().filter_map(|stage| Some(format!("{}: {}", stage.name, stage.reason.as_ref()?)));
    let message = format!("the change did not work within {} s", CONFIRM_TIMEOUT.as_secs());
    let mut details: Vec<_> = reasons.collect();
    // The stage has this reason only between two probes, and the time mostly runs out during one.
    let lacks_kube_proxy = status.components.iter().all(|component| component.name != Component::KubeProxy);
    let is_probing = status.verifying.is_some();
    if lacks_kube_proxy && is_probing && !details.iter().any(|detail| detail.contains(kube_proxy::CNI_MUST_SERVE)) {
        details.push(kube_proxy::CNI_MUST_SERVE.into());
    }
    Diagnosis { details, ..Diagnosis::new(message).hint("`evenkeel logs COMPONENT` shows more") }
}

/// The last errors and the last lines. A usage text or a stack trace often buries the cause, so both are left out.
fn relevant_lines(log: &str) -> Vec<String> {
    let mut in_trace = false;
    let mut lines = Vec::new();
    for line in log.lines() {
        in_trace |= line.starts_with("goroutine ");
        let is_heading = line.ends_with(':') && !is_error(line);
        if !(in_trace || is_heading || line.is_empty() || line.starts_with(char::is_whitespace)) {
            lines.push(line);
        }
    }
    let last_errors = (0..lines.len()).rev().filter(|index| is_error(lines[*index])).take(3);
    let mut chosen: Vec<_> = last_errors.chain(lines.len().saturating_sub(3)..lines.len()).collect();
    chosen.sort_unstable();
    chosen.dedup();
    let printable = |line: &str| line.chars().filter(|c| !c.is_control()).take(LONGEST_LINE).collect();
    chosen.into_iter().map(|index| printable(lines[index])).collect()
}

fn is_error(line: &str) -> bool {
    let is_klog =
        |levels: &[char]| line.strip_prefix(levels).is_some_and(|rest| rest.starts_with(|c: char| c.is_ascii_digit()));
    let is_routine = is_klog(&['I', 'W'])
        || ["level=info", "level=warn", r#""level":"info""#].iter().any(|level| line.contains(level));
    let lower = line.to_lowercase();
    let marks = ["error", "fatal", "panic", "invalid", "unknown", "not defined", "failed"];
    is_klog(&['E', 'F']) || (!is_routine && marks.iter().any(|mark| lower.contains(mark)))
}

fn mentions(line: &str, setting: &Setting) -> bool {
    let squash = |word: &str| word.replace(['-', '_'], "").to_lowercase();
    let key = squash(&setting.key);
    // A short value such as `true` would be found in any line.
    let has_value = setting.values.iter().any(|value| value.len() > 5 && line.contains(value));
    has_value || line.split(|c: char| !c.is_alphanumeric() && c != '-' && c != '_').any(|word| squash(word) == key)
}

#[cfg(test)]
mod tests {
    use evenkeel_config::Origin;

    use super::*;

    fn explain(log: &str) -> Vec<String> {
        let section = "components.kubelet.args";
        let settings =
            ["--foo", "--max-pods"].map(|key| Setting { section: section.into(), key: key.into(), values: vec![] });
        let origin = |key, line| (format!("{section}.{key}"), Origin { file: "cluster.yaml".into(), line });
        let origins = Origins([origin("--foo", 7), origin("--max-pods", 8)].into());
        component_failure(Component::Kubelet, String::new(), log, &settings, &origins).details
    }

    #[test]
    fn the_flag_that_the_log_names_is_blamed() {
        assert_eq!(
            explain("Error: unknown flag: --foo\n"),
            ["its log ends: Error: unknown flag: --foo", "--foo comes from cluster.yaml:7, components.kubelet.args"]
        );
        assert!(explain("invalid configuration: maxPods must not be negative")[1].starts_with("--max-pods comes from"));
    }

    #[test]
    fn a_usage_text_or_a_trace_does_not_bury_the_cause() {
        let usage = format!(
            "flag provided but not defined: -foo\nUsage:\n\n{}",
            "  --max-pods fails with an error\n".repeat(99)
        );
        assert_eq!(explain(&usage).len(), 2);
        assert_eq!(explain(&usage)[0], "its log ends: flag provided but not defined: -foo");
        let trace =
            format!("panic: bad page\n\ngoroutine 1 [running]:\n{}", "main.run()\n\t/src/main.go:1\n".repeat(99));
        assert_eq!(explain(&trace)[0], "its log ends: panic: bad page");
    }

    #[test]
    fn without_a_clue_every_setting_is_listed_and_none_is_blamed() {
        let details = explain("");
        assert_eq!(
            details[..2],
            ["it logged nothing", "it was given --foo by cluster.yaml:7, components.kubelet.args"]
        );
        assert_eq!(details.len(), 3);
    }
}
