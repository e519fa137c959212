//! Checks each etcd member of this node, and has `plan::etcd::health` judge it.

pub mod probes;
mod watched;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use evenkeel_api::layout::{self, Layout};
use evenkeel_config::Component;
use evenkeel_host::{process, sockets};
use evenkeel_plan::etcd::health::{self, Check, ExitCause, Finding, Hashes, HealthHistory, Other, Process, Settings};
use futures::future::join_all;
use tokio::{
    sync::watch,
    task::JoinHandle,
    time::{Instant, sleep_until, timeout},
};
use tracing::{info, warn};

use self::probes::Reply;
pub use self::watched::{WatchedMember, WatchedMembers};
use crate::{
    clients::{Clients, SharedClients, etcd::api::AlarmType},
    runtime::reconciler::{Fault, Reconciler, Report},
};

/// A round of hashes that takes longer goes on beside the checks.
const WAITS_FOR_HASHES: Duration = Duration::from_millis(500);

pub struct HealthCheck {
    clients: SharedClients,
    layout: Layout,
    watched: watch::Receiver<Option<WatchedMembers>>,
    began: Instant,
    next_check: Option<Instant>,
    etcd_members: BTreeMap<Component, MemberCheck>,
}

/// What is kept of one etcd member from check to check.
#[derive(Default)]
struct MemberCheck {
    history: HealthHistory,
    finding: Finding,
    /// The process that has been seen to own the client port.
    listener: Option<u32>,
    /// The log of the last exit, and the cause that it shows.
    exit_cause: Option<(Arc<str>, ExitCause)>,
    hashing: Option<JoinHandle<Hashes>>,
}

/// What the checks of all etcd members have in common.
struct Round<'a> {
    at: Duration,
    clients: &'a Arc<Clients>,
    layout: &'a Layout,
    watched: &'a WatchedMembers,
}

impl HealthCheck {
    pub fn new(clients: SharedClients, layout: Layout, watched: watch::Receiver<Option<WatchedMembers>>) -> Self {
        Self { clients, layout, watched, began: Instant::now(), next_check: None, etcd_members: BTreeMap::new() }
    }
}

impl Reconciler for HealthCheck {
    type Input = ();
    type Output = BTreeMap<Component, Finding>;
    const DOING: &'static str = "checking etcd";
    /// It sets its own pace, which the config gives.
    const EVERY: Duration = Duration::from_secs(3600);

    async fn run(&mut self, (): &(), _: &Report<'_, Self::Output>) -> Result<Self::Output, Fault> {
        let watched = self.watched.borrow_and_update().clone();
        let now = Instant::now();
        let (Some(watched), Ok(clients)) = (watched, self.clients.get()) else {
            self.next_check = None;
            return Ok(BTreeMap::new());
        };
        let next = now + watched.config.etcd.repair.check_every.0.min(Self::EVERY);
        self.next_check = self.next_check.filter(|at| (now..next).contains(at)).or(Some(next));
        self.etcd_members.retain(|member, _| watched.etcd_members.contains_key(member));
        for member in watched.etcd_members.keys() {
            self.etcd_members.entry(*member).or_default();
        }
        let round = Round { at: now - self.began, clients: &clients, layout: &self.layout, watched: &watched };
        let etcd_members = self.etcd_members.values_mut().zip(&watched.etcd_members);
        join_all(
            etcd_members
                .map(|(member_check, (member, watched_member))| member_check.run(*member, watched_member, &round)),
        )
        .await;
        Ok(self.etcd_members.iter().map(|(member, member_check)| (*member, member_check.finding.clone())).collect())
    }

    async fn nudged(&mut self) {
        let next_check = self.next_check.unwrap_or_else(|| Instant::now() + Self::EVERY);
        tokio::select! {
            () = sleep_until(next_check) => {}
            Ok(()) = self.watched.changed() => {}
        }
    }
}

impl MemberCheck {
    async fn run(&mut self, member: Component, watched_member: &WatchedMember, round: &Round<'_>) {
        let own = self.probe_own(watched_member, round.clients).await;
        let config = &round.watched.config;
        let etcd = own.as_ref().map(|own| own.etcd.clone());
        let mut check = self.check(member, watched_member, own.as_ref(), round).await;
        if self.hashing.is_none()
            && self.history.wants_hashes(&check, &config.etcd.repair)
            && let Some(own) = own
        {
            let clients = round.clients.clone();
            let watched_member = watched_member.clone();
            self.hashing = Some(tokio::spawn(async move { probes::hashes(&clients, &watched_member, own).await }));
        }
        if let Some(hashing) = &mut self.hashing
            && let Ok(hashes) = timeout(WAITS_FOR_HASHES, hashing).await
        {
            check.hashes = hashes.ok();
            self.hashing = None;
        }

        let may_need_advice = !check.serves() || self.finding.condition.is_faulty();
        let backup =
            if may_need_advice { probes::newest_backup(round.layout.clone(), config.clone()).await } else { None };
        let settings = Settings { repair: &config.etcd.repair, node: &round.watched.node, backup: backup.as_deref() };
        let finding = health::judge(&check, &mut self.history, &settings);
        if finding.condition != self.finding.condition && finding.condition.is_faulty() {
            warn!("{member} is {}", finding.condition);
        }
        self.finding = finding;

        if health::may_lift_alarm(&check)
            && let Some(etcd) = etcd
            && probes::in_time(etcd.lift_alarms(AlarmType::Corrupt)).await == Some(true)
        {
            info!(
                "lifted the CORRUPT alarm of {}, as all of its running voters have the same data",
                watched_member.cluster
            );
        }
    }

    async fn probe_own(&mut self, watched_member: &WatchedMember, clients: &Clients) -> Option<Reply> {
        let pid = watched_member.lived.pid?;
        let reply = probes::probe_at(clients, watched_member, watched_member.client).await?;
        if self.listener != Some(pid) && sockets::is_listener(pid, watched_member.client).unwrap_or(false) {
            self.listener = Some(pid);
        }
        if self.listener == Some(pid) { Some(reply) } else { None }
    }

    async fn check(
        &mut self,
        member: Component,
        watched_member: &WatchedMember,
        own: Option<&Reply>,
        round: &Round<'_>,
    ) -> Check {
        let mut check = Check {
            at: round.at,
            local_member: watched_member.local_member.clone(),
            paused: watched_member.paused,
            process: Process {
                pid: watched_member.lived.pid,
                cpu_ticks: if own.is_some() { 0 } else { cpu_ticks(member).unwrap_or(0) },
                exits: watched_member.lived.exits,
                exit_cause: watched_member.lived.last_exit.as_ref().map(|(_, log)| self.exit_cause_in(log)),
            },
            disk: probes::disk(round.layout.etcd_directory(member)).await,
            answer: own.map(Reply::answer),
            others: watched_member.others.iter().map(|(_, other)| other.clone()).collect(),
            ..Check::default()
        };
        if !check.serves() && !watched_member.paused {
            let replies = probes::probe_others(round.clients, watched_member).await;
            if let Some(voter) = replies.iter().flatten().find(|reply| reply.serves) {
                check.listed = probes::list(&voter.etcd).await;
            }
            let answered =
                |(other, reply): (Other, &Option<Reply>)| Other { answer: reply.as_ref().map(Reply::answer), ..other };
            check.others = check.others.into_iter().zip(&replies).map(answered).collect();
        }
        check
    }

    /// A log's tail is large, and stays the same for many checks.
    fn exit_cause_in(&mut self, log: &Arc<str>) -> ExitCause {
        self.exit_cause.take_if(|(read, _)| !Arc::ptr_eq(read, log));
        self.exit_cause.get_or_insert_with(|| (log.clone(), ExitCause::of(log))).1
    }
}

fn cpu_ticks(member: Component) -> Option<u64> {
    Some(process::recorded(&layout::process_record(member)).ok()??.activity()?.cpu_ticks)
}
