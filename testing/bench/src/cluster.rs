//! The commands that make an evenkeel cluster of lab hosts.

use anyhow::{Context, Result};
use evenkeel_lab::{Host, Running};
use evenkeel_testkit::api_writer::ApiWriter;
use serde_json::Value;

use crate::{BUNDLE_IN_HOST, KIT, TIMEOUT};

pub const UP: [&str; 4] = ["evenkeel", "up", "--bundle", BUNDLE_IN_HOST];
pub const FETCH: [&str; 5] = ["evenkeel", "assets", "fetch", "--bundle", BUNDLE_IN_HOST];

pub fn fetch_assets(host: &Host) -> Result<()> {
    host.run(FETCH)?.success().map(drop)
}

pub fn token(controller: &Host, role: &str) -> Result<String> {
    Ok(controller.run(["evenkeel", "token", "create", "--role", role])?.success()?.trim().into())
}

pub fn form(first_controller: &Host, controllers: &[Host], worker: Option<&Host>) -> Result<()> {
    first_controller.run(UP)?.success()?;
    grow(first_controller, controllers, worker)
}

pub fn grow<'a>(
    first_controller: &Host,
    controllers: &'a [Host],
    workers: impl IntoIterator<Item = &'a Host>,
) -> Result<()> {
    let workers = workers.into_iter().map(|host| (host, "worker"));
    let joiners = controllers.iter().map(|host| (host, "controller")).chain(workers);
    finish(joiners.map(|(host, role)| host.spawn(["evenkeel", "join", &token(first_controller, role)?])))
}

/// One for each controller's API server.
pub fn api_writers(controllers: &[Host], worker: &Host) -> Result<Vec<ApiWriter>> {
    ApiWriter::one_for_each(controllers, worker, &format!("{KIT}/bin/kubectl"), TIMEOUT)
}

/// Starts all the commands, and then waits until each has succeeded.
pub fn finish(commands: impl IntoIterator<Item = Result<Running>>) -> Result<()> {
    let running = commands.into_iter().collect::<Result<Vec<_>>>()?;
    running.into_iter().try_for_each(|command| command.wait()?.success().map(drop))
}

/// What a script prints, which must be JSON.
pub fn json(host: &Host, script: &str) -> Result<Value> {
    Ok(serde_json::from_str(&host.sh(script)?.success()?)?)
}

/// A controller whose etcd member leads, or one whose member does not.
pub fn choose(controllers: &[Host], is_leader: bool) -> Result<&Host> {
    let members = json(&controllers[0], "evenkeel etcd members -o json")?;
    let fits = |host: &&Host| {
        let mut members = members.as_array().into_iter().flatten();
        members.any(|member| member["name"] == host.name() && member["leader"] == is_leader)
    };
    controllers.iter().find(fits).with_context(|| format!("no member fits: {members}"))
}
