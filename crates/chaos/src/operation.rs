//! The operator's commands, which run while the faults do.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use evenkeel_config::Component;
use evenkeel_lab::{Host, Running};
use serde_json::{Value, json};

use crate::{fault::Operation, timeout::Deadline};

const TOKEN: &str = "/root/chaos.token";
const CONFIG: &str = "/root/chaos.yaml";

pub struct RunningOperation {
    host: Host,
    operation: Operation,
    script: String,
    running: Running,
}

impl RunningOperation {
    /// The cluster is healthy at this moment. `controller` is one of its controllers.
    pub fn begin(operation: Operation, host: &Host, controller: &Host, limit: Duration) -> Result<Self> {
        let command = match operation {
            Operation::Join(role) => {
                let role = role.to_string();
                let create = ["evenkeel", "token", "create", "--role", role.as_str()];
                keep(host, TOKEN, &controller.run(create)?.success()?)?;
                format!("join - <{TOKEN}")
            }
            Operation::Leave => "leave --yes".into(),
            Operation::Rollout { component, is_bad } => {
                let shown = host.run(["evenkeel", "config", "show"])?.success()?;
                keep(host, CONFIG, &with_a_new_flag(&shown, component, is_bad)?)?;
                format!("apply -c {CONFIG} --yes")
            }
        };
        let script = format!("exec evenkeel {command} --timeout {}s", limit.as_secs());
        Ok(Self { host: host.clone(), operation, running: host.spawn(["sh", "-c", &script])?, script })
    }

    /// Waits for the command once the faults are over. Returns how often it had to be run again.
    pub fn finish(self, deadline: &Deadline) -> Result<u32> {
        let Self { host, operation, script, running } = self;
        let mut finished = running.wait()?;
        if let Operation::Rollout { is_bad, .. } = operation {
            // A fault while a good flag is unconfirmed rightly rolls it back too.
            ensure!(!is_bad || finished.status != 0, "a bad flag was reported as rolled out: {finished}");
            ensure!(finished.status != 2, "the config was refused: {finished}");
            return Ok(0);
        }
        let mut repeats = 0;
        deadline.until(|| {
            if finished.status != 0 {
                repeats += 1;
                finished = host.sh(&script)?;
            }
            finished.clone().success()
        })?;
        if operation == Operation::Leave {
            host.run(["evenkeel", "reset", "--yes"])?.success()?;
        }
        Ok(repeats)
    }
}

/// Writes a private file that outlasts a power cut.
fn keep(host: &Host, path: &str, content: &str) -> Result<()> {
    host.write(path, "")?;
    host.set_mode(path, 0o600)?;
    host.write(path, content)?;
    host.run(["sync", path, "/root"])?.success().map(drop)
}

/// The `Cluster` document of what `config show` printed, with one flag that differs.
fn with_a_new_flag(shown: &str, component: Component, is_bad: bool) -> Result<String> {
    let documents: Vec<Value> = serde_saphyr::from_multiple(shown).map_err(|error| anyhow!("{error}"))?;
    let mut cluster = documents.into_iter().next().context("the config has no document")?;
    let (flag, [one, other]) = match component {
        _ if is_bad => ("--no-such-flag", ["1", "2"]),
        Component::Etcd => ("--max-snapshots", ["6", "7"]),
        _ => ("--log-flush-frequency", ["6s", "7s"]),
    };
    let value = &mut cluster["components"][component.name()]["args"][flag];
    *value = json!(if *value == one { other } else { one });
    Ok(serde_saphyr::to_string(&cluster)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_rollout_changes_something_and_gives_a_valid_config() {
        let shown = |text: &str| {
            let loaded = evenkeel_config::load("", text.as_bytes(), &|_| unreachable!()).unwrap();
            loaded.config.show().unwrap()
        };
        let defaults = evenkeel_config::Config::default().show().unwrap();
        for component in [Component::Etcd, Component::Kubelet] {
            let first = shown(&with_a_new_flag(&defaults, component, false).unwrap());
            let second = shown(&with_a_new_flag(&first, component, false).unwrap());
            assert!(defaults != first && first != second, "{second}");
        }
    }
}
