//! Long-polls the controllers for NetworkPolicies, and for what they select by.

use std::time::Duration;

use anyhow::Result;
use evenkeel_api::{
    network_policy::{Page, Revisions},
    node_api::{self, Code},
};
use evenkeel_plan::network::policy_feed::follower::{Follower, Update};
use evenkeel_transport::Client;
use futures::{
    StreamExt,
    stream::{self, BoxStream},
};
use tokio::time::{Instant, sleep};

use crate::{clients::Controllers, runtime::reconciler::eager_pause};

/// A restart of a controller or of its API server is not worth a word.
const QUIET_FOR: Duration = Duration::from_secs(15);
/// A caller that is not known gets throttled if it asks more often, and its heartbeats with it.
const PAUSE_AFTER_REFUSAL: Duration = Duration::from_secs(5);

pub(super) enum News {
    Update(Update),
    /// There are policies, and an update with them will follow.
    PoliciesAreComing,
    /// The controllers that answer have no such feed: they run an earlier evenkeel, or have policies turned off.
    NotServed,
    Failed(String),
}

struct Subscription {
    controllers: Controllers,
    /// The controller whose log is being read. Another would begin a snapshot, so it is kept until it fails.
    chosen: Option<Client>,
    follower: Follower,
    failing_since: Option<Instant>,
    reported_failure: Option<String>,
    pause: Duration,
}

/// The first update is a snapshot that is no older than `revisions`. The stream does not end.
pub(super) fn subscribe(controllers: Controllers, revisions: Option<Revisions>) -> BoxStream<'static, News> {
    let first = Subscription {
        controllers,
        chosen: None,
        follower: Follower::after(revisions),
        failing_since: None,
        reported_failure: None,
        pause: Duration::ZERO,
    };
    stream::unfold(first, |mut subscription| async move { Some((subscription.next().await, subscription)) }).boxed()
}

impl Subscription {
    async fn next(&mut self) -> News {
        loop {
            if !self.pause.is_zero() {
                sleep(std::mem::take(&mut self.pause)).await;
            }
            let news = match self.ask().await {
                Ok(page) => self.accept(page),
                Err(error) => self.note_failure(&error),
            };
            if let Some(news) = news {
                return news;
            }
        }
    }

    async fn ask(&mut self) -> Result<Page> {
        let mut request = self.follower.request();
        // The end of a failure is not to wait for a long poll.
        request.is_up_to_date &= self.failing_since.is_none();
        let client = self.chosen.take().map_or_else(|| self.controllers.get(), Ok)?;
        let page = client.post(node_api::NETWORK_POLICIES, &request).await?;
        self.chosen = Some(client.to_last_answering());
        Ok(page)
    }

    fn accept(&mut self, page: Page) -> Option<News> {
        let is_first_policy = page.has_policies && !self.follower.has_policies();
        let Some(update) = self.follower.accept(page) else {
            return is_first_policy.then_some(News::PoliciesAreComing);
        };
        self.failing_since = None;
        let has_recovered = self.reported_failure.take().is_some();
        (has_recovered || update.is_snapshot || !update.is_empty()).then_some(News::Update(update))
    }

    fn note_failure(&mut self, error: &anyhow::Error) -> Option<News> {
        let since = *self.failing_since.get_or_insert_with(Instant::now);
        let code = error.downcast_ref::<evenkeel_transport::Error>().and_then(evenkeel_transport::Error::code);
        self.pause = if code == Some(Code::Unknown) { PAUSE_AFTER_REFUSAL } else { eager_pause(since) };
        let why = format!("{error:#}");
        let is_not_served = code == Some(Code::NotFound);
        if self.reported_failure.as_ref() == Some(&why) || (!is_not_served && since.elapsed() < QUIET_FOR) {
            return None;
        }
        self.reported_failure = Some(why.clone());
        Some(if is_not_served { News::NotServed } else { News::Failed(why) })
    }
}
