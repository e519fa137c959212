//! The host's end of `site deploy`.

use std::{
    io::{self, BufRead},
    process::{self, ExitCode},
    thread,
    time::{Duration, Instant},
};

use anyhow::Context;
use evenkeel_agent::{node::stored, server::control, unix_time};
use evenkeel_api::{
    assets::Source,
    membership::Role,
    node_api::{self, Change, Overview, TokenRequest},
};
use evenkeel_config::Loaded;
use evenkeel_host::state;
use evenkeel_pki::Token;
use evenkeel_plan::{
    rollout::proposal::ProposedGeneration,
    site::deploy::{self, Comparison, FoundNode, Survey},
};
use rustix::event::{PollFd, PollFlags, poll};
use serde::Serialize;
use serde_json::Value;

use super::{
    on_host::{self, Entry, Scratch},
    protocol::{GREETING, Order, Request},
};
use crate::{
    cluster::Cluster,
    commands::{
        change::{ChangePlanner, RolloutFlags},
        join,
        kube::Kubeconfig,
        rollout, setup,
    },
    failure::{Failure, Outcome},
    output, session,
};

/// A join token's lifetime. Hosts join a few at a time, so the last may use it much later. Only `site deploy` sees it.
const TOKEN_SECONDS: u64 = 6 * 3600;
const POLL_EVERY: Duration = Duration::from_millis(300);

pub fn run(scratch: &Scratch) -> Outcome {
    scratch.discard();
    session::require_root()?;
    output::tag_warnings();
    thread::spawn(end_with_the_caller);
    output::data(format!("\n{GREETING}\n"))?;
    let mut input = io::stdin().lock();
    let mut line = String::new();
    while input.read_line(&mut line).context("cannot read the request")? > 0 {
        // The parser's message is left out, because it can quote a secret.
        let request = serde_json::from_str(&std::mem::take(&mut line)).ok().context("cannot understand the request")?;
        output::data(serde_json::to_string(&answer(request, &mut input)).context("cannot write the answer")? + "\n")?;
    }
    Ok(ExitCode::SUCCESS)
}

/// Exits when the connection ends. Being killed is safe at any point, and living on could disturb the next run.
fn end_with_the_caller() {
    let stdin = io::stdin();
    while poll(&mut [PollFd::new(&stdin, PollFlags::RDHUP)], None) == Err(rustix::io::Errno::INTR) {}
    process::exit(0);
}

fn answer(request: Request, input: impl BufRead) -> Result<Value, Failure> {
    fn json(answer: impl Serialize) -> Result<Value, Failure> {
        Ok(serde_json::to_value(answer).context("cannot write the answer")?)
    }
    match request {
        Request::Survey { site, role, bootstraps, binaries } => {
            let entry = if bootstraps { Entry::Bootstrap(binaries.as_ref()) } else { Entry::Join };
            json(survey(site, role, entry)?)
        }
        Request::Wake => json(session::start_agent()?),
        Request::Compare { order, members } => json(compare(&order, &members)?),
        Request::LacksBundle { bundle, own } => {
            json(!on_host::bundle_path(&bundle, &on_host::layout_for(&own)?).exists())
        }
        Request::TakeBundle { bundle, own } => json(on_host::keep_bundle(input, &bundle, &on_host::layout_for(&own)?)?),
        Request::Bootstrap { order, own } => {
            let layout = on_host::layout_for(&own)?;
            let source = order.binaries.map(|binaries| on_host::source_of(&binaries, &layout));
            on_host::bootstrap(order.site, source, order.timeout).map(|_| Value::Null)
        }
        Request::Apply { order, confirmed } => json(apply(&order, confirmed)?),
        Request::Token { role, uses } => {
            let order = TokenRequest { role, ttl_seconds: TOKEN_SECONDS, uses: Some(uses) };
            Cluster::as_controller()?.ask(async |client| client.post(node_api::TOKENS, &order).await)
        }
        Request::Join { token, own, timeout } => {
            on_host::install_command();
            let token = Token::parse(token.expose()).context("cannot read the token")?;
            join::join(&token, Some(&own), timeout, None).map(|_| Value::Null)
        }
        Request::Remove { name, drain, timeout } => {
            json(Cluster::as_controller()?.node_request(&name, Change::Leave { drain }, timeout, |_| ())?)
        }
        Request::Verify { timeout } => {
            session::start_agent()?;
            let (_, node) = session::this_node()?;
            session::ask(&control::Request::Up(node.generations.desired.serial), timeout, true)?;
            Ok(Value::Null)
        }
        Request::VerifyCluster { names, timeout } => json(verify_cluster(&names, timeout)?),
        Request::Kubeconfig => json(Kubeconfig::default().issue()?),
    }
}

fn survey(site: Loaded, role: Role, entry: Entry) -> Result<Survey, Failure> {
    if let Some(node) = stored::node(&state::locate()?)? {
        let status = session::status_now();
        return Ok(Survey { node: FoundNode::of(&node, status.as_ref()), identity: node.identity, clock: unix_time() });
    }
    let prepared = on_host::inspect(site, role, entry)?;
    setup::pass_preflight(&prepared, Vec::new())?;
    Ok(Survey { identity: prepared.needs.identity, node: None, clock: unix_time() })
}

/// The site laid over the cluster's config, and the source of its binaries.
fn propose(planner: &mut ChangePlanner, order: &Order) -> Result<(ProposedGeneration, Option<Source>), Failure> {
    let mut site = planner.take_content(&order.site)?;
    if order.prunes {
        site.config.nodes.extend(deploy::leftovers(&order.site.config, &planner.basis));
    }
    let proposed = planner.propose(&site);
    let source = order.binaries.as_ref().map(|binaries| on_host::source_of(binaries, &planner.cluster.layout));
    let source = deploy::source_to_name(source, &proposed.config, &planner.basis);
    Ok((proposed, source))
}

fn compare(order: &Order, members: &[String]) -> Result<Comparison, Failure> {
    let mut planner = ChangePlanner::open()?;
    let overview: Overview = planner.cluster.ask(async |client| client.get(node_api::OVERVIEW).await)?;
    for gone in overview.nodes.iter().filter(|node| deploy::goes_first(node, members, &order.site.config, order.prunes))
    {
        planner.basis.nodes.retain(|node| node.identity.name != gone.identity.name);
    }
    let (proposed, source) = propose(&mut planner, order)?;
    planner.check(&proposed)?;
    // Other binaries would have to be fetched to be compared, and nothing may change yet.
    let (_, same_binaries) = planner.basis.request(&proposed.config, source.clone());
    let (changes, summary) = if same_binaries.is_some() {
        let preview = planner.change_to(proposed, source)?.preview;
        let changes = if preview.phases.is_empty() { None } else { Some(preview.details()) };
        (changes, preview.summary)
    } else {
        let mut summary = planner.basis.summary(&proposed, planner.settled_config.as_ref());
        summary.removed.extend(planner.content_removals(&proposed.config.cluster));
        summary.changed.push("the binaries; each component whose binary differs restarts".into());
        (Some("The binaries differ, and are compared once they are fetched.\n".into()), summary)
    };
    Ok(Comparison {
        is_healthy: overview.healthy,
        nodes: overview.nodes,
        is_rolling: planner.basis.rolling.is_some(),
        changes,
        summary,
        fetches: same_binaries.is_none(),
        has_leftovers: !deploy::leftovers(&order.site.config, &planner.basis).is_empty(),
    })
}

fn apply(order: &Order, confirmed: Option<Vec<String>>) -> Result<(), Failure> {
    let mut planner = ChangePlanner::open()?;
    if planner.basis.rolling.is_some() && planner.basis.halted.is_none() {
        output::note("waiting for the rollout that is under way");
        let view = planner.cluster.ask(async |client| client.get(node_api::ROLLOUT).await)?;
        // The site may be what repairs it.
        if let Err(failure) = rollout::await_end(&mut planner.cluster, view, order.timeout) {
            output::warn(format_args!("the earlier rollout has not succeeded: {}", failure.message()));
        }
        planner = ChangePlanner::open()?;
    }
    let (proposed, source) = propose(&mut planner, order)?;
    let change = planner.change_to(proposed, source)?;
    // The cluster may have changed since the plan was made, and the new binaries were not known then.
    if let Some(confirmed) = confirmed {
        let mut unconfirmed = change.preview.summary.removed.clone();
        unconfirmed.retain(|setting| !confirmed.contains(setting));
        if !unconfirmed.is_empty() {
            return Err(Failure::new("the site would remove more than the plan has said")
                .details(unconfirmed)
                .hint("if that is meant, run the command again with --yes"));
        }
    }
    // The operator has seen all else in the plan.
    if !change.preview.binaries.is_empty() {
        output::note(change.preview.details());
    }
    planner
        .roll_out(
            change,
            "site deploy",
            &RolloutFlags { skips_addons: true, ..RolloutFlags::with_timeout(order.timeout) },
        )
        .map(drop)
}

fn verify_cluster(names: &[String], timeout: Duration) -> Result<(), Failure> {
    let began = Instant::now();
    let mut cluster = Cluster::as_controller()?;
    // This node learns of a rollout's end a moment later, and only then installs the new add-ons.
    while session::this_node()?.1.cluster.is_rolling() && began.elapsed() < timeout {
        thread::sleep(POLL_EVERY);
    }
    let status = session::bring_up(session::this_node()?.1.generations.desired.serial, timeout, false, true)?;
    loop {
        let overview: Overview = cluster.ask(async |client| client.get(node_api::OVERVIEW).await)?;
        let listed = overview.nodes.into_iter().filter(|node| names.contains(&node.identity.name));
        let unhealthy = listed.filter(|node| deploy::is_unhealthy(node, status.awaits_cni));
        let unhealthy: Vec<_> =
            unhealthy.map(|node| format!("{}: {}", node.identity.name, node.reason.unwrap_or_default())).collect();
        if unhealthy.is_empty() {
            status.warnings.iter().chain(&overview.warnings).for_each(output::warn);
            if status.awaits_cni {
                output::warn("the nodes await a CNI, and are Ready once you install one");
            }
            return Ok(());
        } else if began.elapsed() >= timeout {
            return Err(Failure::new("not every node is healthy")
                .details(unhealthy)
                .hint("`evenkeel status` on it says more"));
        }
        thread::sleep(POLL_EVERY);
    }
}
