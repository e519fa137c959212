//! A load on an API server, from `h2load` on the controller itself.

use anyhow::{Context, Result, ensure};
use evenkeel_lab::Host;

use crate::{report::percentile, side::Side};

pub const API_PORT: u16 = 6443;
pub const BALANCER_PORT: u16 = 6444;
/// Each has one request under way at any time.
const CONNECTIONS: u32 = 8;
const LOG: &str = "/run/h2load.log";

#[derive(Clone, Copy)]
pub enum Requests {
    /// Of one ConfigMap, from etcd.
    Reads,
    /// Each makes a ConfigMap.
    Writes,
}

pub struct Served {
    pub median_ms: f64,
    pub p99_ms: f64,
    pub per_second: f64,
}

/// A client with the rights of an ordinary workload, so that it is authorized and audited like one.
pub struct Load<'a> {
    host: &'a Host,
    token: String,
}

impl<'a> Load<'a> {
    pub fn prepare(side: Side, host: &'a Host) -> Result<Self> {
        let data = "x".repeat(1024);
        host.write("/root/body", format!(r#"{{"metadata": {{"generateName": "load-"}}, "data": {{"x": "{data}"}}}}"#))?;
        let script = format!(
            "kubectl create rolebinding load --clusterrole=edit --serviceaccount=default:default >&2
             kubectl create configmap load --from-literal=x={data} >&2
             kubectl create token default"
        );
        Ok(Self { host, token: side.sh(host, &script)?.trim().into() })
    }

    pub fn send(&self, requests: Requests, port: u16) -> Result<Served> {
        let all = format!("https://127.0.0.1:{port}/api/v1/namespaces/default/configmaps");
        let (count, target) = match requests {
            Requests::Reads => (2000, format!("{all}/load")),
            Requests::Writes => (1500, format!("--data=body --header='content-type: application/json' {all}")),
        };
        let script = format!(
            "rm -f {LOG}
             timeout 60 h2load --clients={CONNECTIONS} --requests={count} --log-file={LOG} \
               --header='authorization: Bearer {}' {target}",
            self.token
        );
        self.host.sh(&script)?.success()?;
        served(&self.host.read_to_string(LOG)?, count)
    }
}

/// Each line of the log has a request's start, its status and its duration, with times in microseconds.
fn served(log: &str, count: usize) -> Result<Served> {
    let parse = |line: &str| {
        let fields: Result<Vec<f64>, _> = line.split('\t').map(str::parse).collect();
        match fields.as_deref() {
            Ok(&[start, 200.0..300.0, took]) => Some((start, took)),
            _ => None,
        }
    };
    let requests = log.lines().map(|line| parse(line).with_context(|| format!("a request failed: {line}")));
    let requests = requests.collect::<Result<Vec<_>>>()?;
    ensure!(requests.len() == count, "{} of {count} requests were answered", requests.len());
    let first = requests.iter().map(|(start, _)| *start).fold(f64::NAN, f64::min);
    let last = requests.iter().map(|(start, took)| start + took).fold(f64::NAN, f64::max);
    let milliseconds: Vec<_> = requests.iter().map(|(_, took)| took / 1e3).collect();
    Ok(Served {
        median_ms: percentile(&milliseconds, 50),
        p99_ms: percentile(&milliseconds, 99),
        per_second: count as f64 * 1e6 / (last - first),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_load_that_was_served_in_full_counts() {
        let log = "1000000\t200\t2000\n1000000\t201\t4000\n1400000\t200\t100000\n";
        let Served { median_ms, p99_ms, per_second } = served(log, 3).unwrap();
        assert_eq!([median_ms, p99_ms, per_second], [4.0, 100.0, 6.0]);
        assert!(served(log, 4).is_err());
        assert!(served(&log.replace("201", "429"), 3).is_err());
    }
}
