//! `evenkeel site deploy`: inspects every host, plans, and then takes the steps.

use std::{
    num::NonZeroUsize,
    path::PathBuf,
    process::ExitCode,
    sync::{Mutex, PoisonError},
    thread,
    time::Duration,
};

use evenkeel_agent::unix_time;
use evenkeel_api::membership::Role;
use evenkeel_config::{Problem, Secret};
use evenkeel_host::files;
use evenkeel_plan::site::{
    Host,
    deploy::{self, Comparison, DeployStep, Lead, Obstacles, Survey},
    kubeconfig,
};
use serde::de::DeserializeOwned;

use super::{
    Paths, Upload,
    dashboard::Dashboard,
    protocol::{Order, Request},
    remote::{Remote, Ssh},
};
use crate::{
    commands::{change::removals, config::refusal, fetch::SourceFlags},
    confirm::Consent,
    failure::{Failure, Outcome},
    output,
};

const UNFIT: &str = "the site cannot be deployed; nothing was changed";

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    site: Paths,
    /// Check the hosts and show the plan, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Remove the nodes that the site does not list
    #[arg(long)]
    prune: bool,
    /// Where the administrator's kubeconfig goes [default: NAME.kubeconfig, by the cluster's name]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    #[command(flatten)]
    source: SourceFlags,
    #[command(flatten)]
    ssh: Ssh,
    /// How many hosts are worked on at once
    #[arg(long, value_name = "COUNT", default_value = "8")]
    parallel: NonZeroUsize,
    /// The evenkeel for the hosts, of this same version [default: this one]
    #[arg(long = "program", value_name = "FILE")]
    binary: Option<PathBuf>,
    /// How long to wait for each step. The hosts carry on after it
    #[arg(long, default_value = "30m", value_parser = humantime::parse_duration)]
    timeout: Duration,
    #[command(flatten)]
    consent: Consent,
}

/// The hosts, once each has been reached and has passed its checks.
struct Deployment<'a> {
    hosts: &'a [Host],
    remotes: Vec<Remote>,
    surveys: Vec<Survey>,
    clock_offsets: Vec<i64>,
    order: Order,
    bundle: Option<Upload>,
    at_once: usize,
}

impl Args {
    pub fn run(self) -> Outcome {
        let (site, hosts) = self.site.load()?;
        if let Some(host) = hosts.iter().find(|host| host.destination.is_none()) {
            let problem = Problem::new(format!("nodes.{}", host.document), "nothing says where this host is");
            return Err(refusal(vec![problem.hint("give it an `address`, a `name` or `ssh`")], &site.origins));
        }
        let name = site.config.cluster.name.clone();
        let (path, old_kubeconfig) = self.kubeconfig(&name)?;
        let (binaries, bundle) = super::binaries(&self.source)?;
        let dashboard = Dashboard::default();
        let mut deployment = self.connect(
            &hosts,
            Order { site, binaries, prunes: self.prune, timeout: self.timeout },
            bundle,
            &dashboard,
        )?;

        let lead = deploy::lead(&hosts, &deployment.surveys, &deployment.clock_offsets)
            .map_err(|obstacles| unfit(&hosts, obstacles))?;
        let (lead, steps, cluster) = match lead {
            Lead::FirstController(lead) => {
                // A first controller needs more than a joiner: a source of binaries, and ports for auxiliary members.
                let site = hosts[lead].view_of(&deployment.order.site);
                let binaries = deployment.order.binaries.clone();
                deployment.check::<Survey>(
                    lead,
                    &Request::Survey { site, role: Role::Controller, bootstraps: true, binaries },
                )?;
                (lead, deploy::to_bootstrap(&deployment.surveys, lead), None)
            }
            Lead::Controller(lead) => {
                let cluster = deployment.compare(lead, self.dry_run)?;
                let steps = deploy::to_change(&deployment.surveys, &cluster, self.prune)
                    .map_err(|obstacles| unfit(&hosts, obstacles))?;
                (lead, steps, Some(cluster))
            }
        };
        if let Some(cluster) = &cluster
            && !self.prune
        {
            for node in deploy::unlisted(&deployment.surveys, cluster) {
                let name = &node.identity.name;
                dashboard.warn(format_args!("the node {name} is not in the site, and stays; --prune removes it"));
            }
        }
        let lines: String =
            steps.iter().zip(1..).map(|(step, at)| format!("{at}. {}\n", step.describe(&hosts, lead))).collect();
        let changes = cluster.as_ref().and_then(|cluster| cluster.changes.as_deref()).unwrap_or_default();
        let summary = deploy::summary(&steps, &hosts, lead, cluster.as_ref());
        let plan = if steps.is_empty() { String::new() } else { format!("{lines}\n{changes}{summary}\n") };
        if self.dry_run {
            drop((deployment, dashboard));
            output::data(plan)?;
            output::note(if steps.is_empty() { "Nothing differs." } else { "Nothing was changed." });
            return Ok(ExitCode::SUCCESS);
        }
        if !steps.is_empty() {
            dashboard.note(plan);
        }
        dashboard.suspend(|| removals::confirm(&summary.removed, &self.consent))?;
        for (step, line) in steps.iter().zip(lines.lines()) {
            dashboard.note(line);
            let failed = format!("cannot {}", step.describe(&hosts, lead));
            let hint = "remove the cause and run the command again; it carries on from here";
            let fetches = cluster.as_ref().is_none_or(|cluster| cluster.fetches);
            let confirmed = if self.consent.is_given() { None } else { Some(&summary.removed[..]) };
            deployment
                .run_step(step, lead, fetches, confirmed)
                .map_err(|each| Failure::of_hosts(failed, each).after_changes().hint(hint))?;
        }

        let fresh: Secret = deployment.remotes[lead].ask(&Request::Kubeconfig)?;
        drop((deployment, dashboard));
        if !kubeconfig::is_current(&old_kubeconfig, fresh.expose(), unix_time()) {
            crate::private_file::write(&path, fresh.expose().as_bytes())?;
        }
        let verdict =
            if steps.is_empty() { "Nothing differs, and every node is healthy" } else { "Every node is verified" };
        output::note(format_args!("{verdict}. To use the cluster {name}:\n  export KUBECONFIG={}", path.display()));
        Ok(ExitCode::SUCCESS)
    }

    /// The file, and what it holds now.
    fn kubeconfig(&self, cluster: &str) -> Result<(PathBuf, String), Failure> {
        let path = self.kubeconfig.clone().unwrap_or_else(|| format!("{cluster}.kubeconfig").into());
        let refuse = |why| {
            Failure::bad_input(format!("{} {why}; nothing was changed", path.display()))
                .hint("name another file with --kubeconfig")
        };
        if !std::path::absolute(&path).is_ok_and(|path| path.parent().is_some_and(|directory| directory.is_dir())) {
            return Err(refuse("is in no directory"));
        }
        let found =
            files::read_if_present(&path).map_err(|error| Failure::from(error).into_bad_input())?.unwrap_or_default();
        let found = String::from_utf8_lossy(&found).into_owned();
        if kubeconfig::may_replace(&found, cluster) {
            Ok((path, found))
        } else {
            Err(refuse("holds more than this cluster's kubeconfig"))
        }
    }

    /// Connects to every host, and checks it.
    fn connect<'a>(
        &self,
        hosts: &'a [Host],
        order: Order,
        bundle: Option<Upload>,
        dashboard: &Dashboard,
    ) -> Result<Deployment<'a>, Failure> {
        let binary = Upload::binary(self.binary.as_deref())?;
        let width = hosts.iter().map(|host| host.label().len()).max().unwrap_or(0);
        let rows = hosts.iter().map(|host| (host, dashboard.row(host.label(), width)));
        let found = in_parallel(rows.collect(), self.parallel.get(), |host, row| {
            let mut remote = self.ssh.connect(host.destination.as_deref().unwrap_or_default(), &binary, row)?;
            let site = host.view_of(&order.site);
            let role = host.role;
            let survey: Survey = remote.ask(&Request::Survey { site, role, bootstraps: false, binaries: None })?;
            remote.row.show(if survey.node.is_some() { "it is a node" } else { "it has passed preflight" });
            let clock_offset = survey.clock.saturating_sub(unix_time());
            Ok((remote, survey, clock_offset))
        });
        let found = found.map_err(|each| Failure::of_hosts(UNFIT.into(), each))?;
        let (remotes, surveys, clock_offsets) = found.into_iter().collect();
        Ok(Deployment { hosts, remotes, surveys, clock_offsets, order, bundle, at_once: self.parallel.get() })
    }
}

/// Each with its host's name.
type Failures = Vec<(String, Failure)>;

fn unfit(hosts: &[Host], obstacles: Obstacles) -> Failure {
    Failure::of_hosts(
        UNFIT.into(),
        obstacles.into_iter().map(|(at, why)| (hosts[at].label().into(), why.into())).collect(),
    )
}

/// Runs every job, even if some fail.
fn in_parallel<J: Send, T: Send>(
    jobs: Vec<(&Host, J)>,
    at_once: usize,
    work: impl Fn(&Host, J) -> Result<T, Failure> + Sync,
) -> Result<Vec<T>, Failures> {
    let workers = at_once.min(jobs.len());
    let queue = Mutex::new(jobs.into_iter().enumerate());
    let done = Mutex::new(Vec::new());
    let next = || queue.lock().unwrap_or_else(PoisonError::into_inner).next();
    thread::scope(|scope| {
        for _ in 0..workers {
            scope.spawn(|| {
                while let Some((index, (host, job))) = next() {
                    let outcome = work(host, job).map_err(|failure| (host.label().to_owned(), failure));
                    done.lock().unwrap_or_else(PoisonError::into_inner).push((index, outcome));
                }
            });
        }
    });
    let mut done = done.into_inner().unwrap_or_else(PoisonError::into_inner);
    let mut failures = Vec::new();
    done.sort_by_key(|(index, _)| *index);
    let mut results = Vec::new();
    for (_, outcome) in done {
        match outcome {
            Ok(result) => results.push(result),
            Err(failure) => failures.push(failure),
        }
    }
    if failures.is_empty() { Ok(results) } else { Err(failures) }
}

impl Deployment<'_> {
    fn compare(&mut self, lead: usize, is_dry_run: bool) -> Result<Comparison, Failure> {
        let asleep: Vec<_> =
            (0..self.hosts.len()).filter(|index| !is_dry_run && self.surveys[*index].agent_is_down()).collect();
        let woken = self.each(&asleep, "its agent runs again", |_| Request::Wake);
        woken.map_err(|each| Failure::of_hosts("cannot start an agent".into(), each))?;
        let members = self
            .surveys
            .iter()
            .filter(|survey| survey.node.is_some())
            .map(|survey| survey.identity.name.clone())
            .collect();
        self.check(lead, &Request::Compare { order: self.order.clone(), members })
    }

    /// Asks one host, before anything is changed.
    fn check<T: DeserializeOwned>(&mut self, index: usize, request: &Request) -> Result<T, Failure> {
        let answer = self.remotes[index].ask(request);
        answer.map_err(|failure| Failure::of_hosts(UNFIT.into(), vec![(self.hosts[index].label().into(), failure)]))
    }

    fn each(
        &mut self,
        indexes: &[usize],
        done: &str,
        request: impl Fn(&Host) -> Request + Sync,
    ) -> Result<(), Failures> {
        let all = self.hosts.iter().zip(&mut self.remotes).enumerate();
        let jobs = all.filter(|(index, _)| indexes.contains(index)).map(|(_, job)| job).collect();
        in_parallel(jobs, self.at_once, |host, remote| remote.ask(&request(host)).map(|()| remote.row.show(done)))
            .map(drop)
    }

    /// `fetches`: the leading host is to get binaries. `confirmed` are the removals of the plan, unless all are agreed to.
    fn run_step(
        &mut self,
        step: &DeployStep,
        lead: usize,
        fetches: bool,
        confirmed: Option<&[String]>,
    ) -> Result<(), Failures> {
        let order = self.order.clone();
        let hosts = self.hosts;
        let timeout = order.timeout;
        let own = hosts[lead].document_in(&order.site).config;
        let on_lead = |failure| vec![(hosts[lead].label().to_owned(), failure)];
        if matches!(step, DeployStep::Bootstrap | DeployStep::Apply) && fetches {
            self.send_bundle(lead).map_err(on_lead)?;
        }
        match step {
            DeployStep::Bootstrap => self.each(&[lead], "it has bootstrapped the cluster", |_| Request::Bootstrap {
                order: order.clone(),
                own: own.clone(),
            }),
            DeployStep::Apply | DeployStep::Forget => {
                // The documents of removed nodes go with those nodes.
                let confirmed = if *step == DeployStep::Apply { confirmed.map(<[_]>::to_vec) } else { None };
                self.each(&[lead], "the config is rolled out", |_| Request::Apply {
                    order: order.clone(),
                    confirmed: confirmed.clone(),
                })
            }
            DeployStep::Remove { name, drain } => {
                let done = format!("{name} is removed; if its host is not wiped, run `evenkeel reset` there");
                self.each(&[lead], &done, |_| Request::Remove { name: name.clone(), drain: *drain, timeout })
            }
            DeployStep::Join(indexes) => {
                let mut token_for = |role| match indexes.iter().filter(|index| hosts[**index].role == role).count() {
                    0 => Ok(Secret::new("")),
                    uses => self.remotes[lead].ask(&Request::Token { role, uses: uses as u32 }).map_err(on_lead),
                };
                let controllers = token_for(Role::Controller)?;
                let workers = token_for(Role::Worker)?;
                self.each(indexes, "it has joined", |host| {
                    let token = if host.role == Role::Worker { workers.clone() } else { controllers.clone() };
                    Request::Join { token, own: host.document_in(&order.site), timeout }
                })
            }
            DeployStep::Verify(unhealthy) => {
                self.each(unhealthy, "it works", |_| Request::Verify { timeout })?;
                let names: Vec<_> = self.surveys.iter().map(|survey| survey.identity.name.clone()).collect();
                self.each(&[lead], "the cluster is verified", |_| Request::VerifyCluster {
                    names: names.clone(),
                    timeout,
                })
            }
        }
    }

    fn send_bundle(&mut self, lead: usize) -> Result<(), Failure> {
        let (Some(upload), remote) = (&self.bundle, &mut self.remotes[lead]) else { return Ok(()) };
        let bundle = upload.payload;
        let own = self.hosts[lead].document_in(&self.order.site).config;
        if !remote.ask(&Request::LacksBundle { bundle, own: own.clone() })? {
            return Ok(());
        }
        remote.row.show("sending the bundle");
        remote.ask_with(&Request::TakeBundle { bundle, own }, Some(upload))
    }
}
