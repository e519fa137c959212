//! Enforces NetworkPolicies on this node's pods.

pub mod feed;
mod rules;
mod subscription;
mod watch;

use std::{future::pending, net::IpAddr, sync::Arc, time::Duration};

use evenkeel_plan::network::{node_subnets, policy_feed::enforcement::Enforcement};
use futures::{StreamExt, stream::BoxStream};
use ipnet::IpNet;
use tokio::{sync::Mutex, task::spawn_blocking, time::sleep};

use self::{
    rules::Rules,
    subscription::{News, subscribe},
};
use crate::{
    clients::Controllers,
    node::local::{Applied, Local},
    rollout::agent_upgrade,
    runtime::reconciler::{Fault, Reconciler, Report},
};

/// Each try runs `nft`, and in a large cluster there is news all the time.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(500);

#[derive(Clone, PartialEq)]
pub struct Input {
    subnets: Vec<IpNet>,
    api_service: IpAddr,
}

impl Input {
    /// Absent if policies are turned off, are another CNI's job, or must wait for the end of an upgrade.
    pub fn of(local: &Local, applied: &Applied) -> Option<Self> {
        let is_on = applied.generation.config.cluster.network.enforces_policy()
            && !agent_upgrade::can_return_to_first_release(&local.layout);
        let subnets = node_subnets(&applied.ranges, &local.node.pod_subnets());
        is_on.then(|| Self { subnets, api_service: applied.ranges.api_service() })
    }
}

pub struct NetworkPolicies {
    controllers: Controllers,
    /// A run that is dropped goes on in its thread, and the next must wait for it.
    rules: Arc<Mutex<Rules>>,
    /// It is polled only between runs, so changes gather on the controller while `nft` works.
    subscription: Option<BoxStream<'static, News>>,
    /// What has come since the last run.
    news: Option<News>,
    has_failed: bool,
}

impl NetworkPolicies {
    pub fn new(controllers: Controllers) -> Self {
        Self { controllers, rules: Arc::default(), subscription: None, news: None, has_failed: false }
    }
}

impl Reconciler for NetworkPolicies {
    type Input = Option<Input>;
    type Output = Enforcement;
    const DOING: &'static str = "enforcing NetworkPolicies";
    /// Events bring all the work.
    const EVERY: Duration = Duration::from_secs(600);
    const RETRIES_WITHIN: Duration = Duration::from_secs(4);

    async fn run(&mut self, input: &Option<Input>, _: &Report<'_, Enforcement>) -> Result<Enforcement, Fault> {
        let mut rules = self.rules.clone().lock_owned().await;
        let input = input.clone();
        let news = self.news.take();
        let reconcile = move || {
            let outcome = rules.reconcile(input, news);
            (rules, outcome)
        };
        let (mut rules, outcome) = spawn_blocking(reconcile).await?;
        if !rules.is_on() {
            self.subscription = None;
        } else if rules.take_need_for_snapshot() {
            self.subscription = Some(subscribe(self.controllers.clone(), rules.revisions()));
        }
        self.has_failed = outcome.is_err();
        Ok(outcome?)
    }

    async fn nudged(&mut self) {
        if self.has_failed {
            sleep(PAUSE_AFTER_FAILURE).await;
        }
        let Some(subscription) = &mut self.subscription else { return pending().await };
        let mut rules = self.rules.lock().await;
        tokio::select! {
            news = subscription.next() => self.news = news,
            () = rules.host_changed() => {}
        }
    }
}
