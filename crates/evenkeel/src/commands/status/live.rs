//! `evenkeel status --watch`, as text: gathers the dashboard's data, and keeps it on the screen.

use std::{
    process::ExitCode,
    thread,
    time::{Duration, Instant},
};

use console::Term;
use evenkeel_agent::{diagnostics, server::control::Reply, unix_time};
use evenkeel_api::{
    membership::Role,
    node_api::{OVERVIEW, Overview, ROLLOUT, STATUS},
    rollout::view::View,
    status::Status,
};
use evenkeel_plan::diagnostics::{
    dashboard::{self, DashboardData, Row},
    overview,
    planned_restarts::{RecentNodes, SETTLES_WITHIN},
};

use super::{CLUSTER_ANSWERS_WITHIN, REFRESH_EVERY, keep_asking};
use crate::{
    cluster::Cluster,
    failure::{Failure, Outcome},
    fleet::Fleet,
    output, session,
};

const NODE_ANSWERS_WITHIN: Duration = Duration::from_secs(3);
const PLAIN_WIDTH: usize = 80;
/// To the top left, and then clear. What was on the screen before stays in the terminal's history.
const NEW_PAGE: &str = "\x1b[H\x1b[J";
const STILL_ASKING: &str = "Still asking the cluster.\n";

pub fn run(is_local: bool) -> Outcome {
    session::this_node()?;
    let blank =
        |failure: Failure| DashboardData { trouble: Some(failure.message().into()), ..DashboardData::default() };
    let updates = keep_asking(move || gather(is_local).unwrap_or_else(blank));
    let terminal = Term::stdout();
    let mut data = if is_local { Some(DashboardData::default()) } else { None };
    let mut shown = String::new();
    let mut connection = None;
    let mut status = None;
    let began = Instant::now();
    let mut answered_at = began;
    let mut changes = RecentNodes::default();
    let mut healthy = RecentNodes::default();
    while !output::stdout_is_closed() {
        connection = connection.or_else(|| session::watch().ok());
        match connection.as_mut().map(|connection| connection.next(REFRESH_EVERY)) {
            Some(Ok(Some(Reply::Status(new)))) => status = Some(*new),
            Some(Ok(_)) => {}
            None | Some(Err(_)) => {
                connection = None;
                status = None;
                thread::sleep(REFRESH_EVERY);
            }
        }
        data = updates.try_iter().last().or(data);
        if status.is_some() {
            answered_at = Instant::now();
        }
        if let Some(data) = &mut data {
            let may_hand_over = status.is_none() && answered_at.elapsed() < SETTLES_WITHIN;
            mark_planned_restarts(data, status.as_ref(), may_hand_over, &mut changes, began.elapsed());
            mark_lately_healthy(data, status.as_ref(), &mut healthy, began.elapsed());
        }
        let size = terminal.size_checked().map(|(rows, columns)| (usize::from(rows), usize::from(columns)));
        let (rows, columns) = size.unwrap_or((usize::MAX, PLAIN_WIDTH));
        let page = draw(status.as_ref(), data.as_ref(), unix_time(), columns, rows.saturating_sub(1));
        if page != shown {
            output::data(if size.is_some() { format!("{NEW_PAGE}{page}") } else { format!("{page}\n") })?;
            shown = page;
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// `may_hand_over`: this node's agent has only just stopped answering.
fn mark_planned_restarts(
    data: &mut DashboardData,
    status: Option<&Status>,
    may_hand_over: bool,
    changes: &mut RecentNodes,
    now: Duration,
) {
    for row in data.nodes.iter().filter(|row| row.changing) {
        changes.note(&row.name, now);
    }
    if let Some(status) = status.filter(|status| status.changing) {
        changes.note(&status.node.name, now);
    }
    data.agent_restarts = false;
    // An agent hands over to a new evenkeel in the very pass that stores the change, so no status has announced it.
    if may_hand_over && let Ok((_, node)) = session::this_node() {
        if node.generations.is_unconfirmed() {
            changes.note(&node.identity.name, now);
        }
        data.agent_restarts = changes.nodes(now).contains(&node.identity.name);
    }
    data.changing = changes.nodes(now);
}

fn mark_lately_healthy(data: &mut DashboardData, status: Option<&Status>, healthy: &mut RecentNodes, now: Duration) {
    // This node's own status is newer than its row.
    let others = data.nodes.iter().filter(|row| status.is_none_or(|status| status.node.name != row.name));
    for row in others.filter(|row| row.fault.is_none()) {
        healthy.note(&row.name, now);
    }
    if let Some(status) = status.filter(|status| status.healthy) {
        healthy.note(&status.node.name, now);
    }
    data.lately_healthy = healthy.nodes(now);
}

/// Until the cluster has answered, only a fault of this node is worth showing: "nothing is wrong" would be a guess.
fn draw(status: Option<&Status>, data: Option<&DashboardData>, now: i64, columns: usize, rows: usize) -> String {
    match data {
        Some(data) => dashboard::draw(status, data, now, columns, rows),
        None if status.is_some_and(|status| status.changing || overview::fault(status).is_none()) => {
            STILL_ASKING.into()
        }
        None => {
            let own = dashboard::draw(status, &DashboardData::default(), now, columns, rows.saturating_sub(1));
            format!("{STILL_ASKING}{own}")
        }
    }
}

fn gather(is_local: bool) -> Result<DashboardData, Failure> {
    let mut cluster = Cluster::of_this_node()?;
    let mut data =
        DashboardData { dates: diagnostics::dates(&cluster.layout, &cluster.node).ok(), ..DashboardData::default() };
    if is_local {
        return Ok(data);
    }
    let etcd = thread::spawn(|| Cluster::of_this_node().map(|mut cluster| cluster.etcd_members()).unwrap_or_default());
    let of_volumes = thread::spawn(super::volume_warnings);
    match cluster.ask_once(CLUSTER_ANSWERS_WITHIN, async |client| client.get::<Overview>(OVERVIEW).await) {
        Ok(overview) => {
            data.nodes = overview.nodes.iter().map(Row::from).collect();
            data.addons = overview.addons;
            data.warnings = overview.warnings;
            data.warnings.extend(of_volumes.join().unwrap_or_default());
            if cluster.node.role == Role::Controller {
                let view = cluster.ask_once(CLUSTER_ANSWERS_WITHIN, async |client| client.get::<View>(ROLLOUT).await);
                data.rollout = view.ok();
            }
        }
        Err(why) => {
            data.nodes = ask_each_node(&Fleet::of(cluster));
            data.trouble = Some(why.to_string());
        }
    }
    Ok(DashboardData { etcd: etcd.join().unwrap_or_default(), ..data })
}

fn ask_each_node(fleet: &Fleet) -> Vec<Row> {
    let ask = fleet.ask_others(NODE_ANSWERS_WITHIN, async |_, client| client.get::<Status>(STATUS).await);
    let answers = fleet.cluster.runtime.block_on(ask).into_iter();
    let rows = answers
        .map(|(contact, answer)| Row::of(&contact.name, contact.role, answer.as_ref().map_err(ToString::to_string)));
    let node = &fleet.cluster.node;
    let status = session::status_now();
    let own = Row::of(&node.identity.name, node.role, status.as_ref().ok_or("its agent does not answer".into()));
    [own].into_iter().chain(rows).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn all_is_well_only_once_the_cluster_has_answered() {
        let page = |healthy: bool, data: Option<&DashboardData>| {
            let status = json!({
                "healthy": healthy, "awaitsCni": false, "role": "worker", "generation": 1,
                "node": {"name": "n1", "address": "192.0.2.1"}, "agent": {"pid": 1, "version": "", "nodeApi": 2, "repairs": {}},
                "stages": [], "components": [], "etcd": [], "warnings": [], "addons": {}, "serial": 1, "renewing": false,
            });
            let status: Status = serde_json::from_value(status).unwrap();
            draw(Some(&status), data, 0, 80, 24)
        };
        assert_eq!(page(true, None), STILL_ASKING);
        assert!(page(false, None).starts_with(&format!("{STILL_ASKING}WRONG")));
        assert!(page(true, Some(&DashboardData::default())).starts_with("OK"));
    }
}
