//! Answers `status` while the main loop is stuck, as it is when a write to a hung disk does not return.

use std::{
    sync::mpsc::{Receiver, Sender},
    thread,
    time::Duration,
};

use anyhow::{Context, Result};
use evenkeel_plan::node::status;
use tokio::{
    runtime::Handle,
    sync::{mpsc::UnboundedSender, watch},
    time::timeout,
};

use crate::server::{
    control::{Reply, Request},
    control_socket::Event,
    listener::PublishedStatus,
};

/// Less than the 20 s for which a command waits, and long enough that a disk which is only slow changes no answer.
const STALLED_AFTER: Duration = Duration::from_secs(15);

/// Passes the control socket's requests on to the loop, and stands by for each that asks for the status.
pub fn relay(
    requests: Receiver<Event>,
    to_loop: Sender<Event>,
    published_status: watch::Receiver<PublishedStatus>,
) -> Result<()> {
    let runtime = Handle::current();
    let relay = move || {
        for request in requests {
            if let Event::Asked(Request::Watch, replies) = &request {
                let mut published_status = published_status.clone();
                published_status.mark_unchanged();
                runtime.spawn(answer_if_stalled(published_status, replies.clone()));
            }
            let _ = to_loop.send(request);
        }
    };
    thread::Builder::new().spawn(relay).map(drop).context("cannot start a thread")
}

/// Each pass of the loop ends by publishing its status. The request stays queued, so the true status follows.
async fn answer_if_stalled(mut published_status: watch::Receiver<PublishedStatus>, replies: UnboundedSender<Reply>) {
    if timeout(STALLED_AFTER, published_status.changed()).await.is_err()
        && let Some(snapshot) = &*published_status.borrow()
    {
        let _ = replies.send(Reply::Status(status::stalled(snapshot.status.clone(), STALLED_AFTER).into()));
    }
}

#[cfg(test)]
mod tests {
    use evenkeel_api::status::StageState;
    use tokio::{sync::mpsc::unbounded_channel, time::sleep};

    use super::*;
    use crate::{runtime::waiting::tests::healthy, server::listener::NodeSnapshot};

    fn snapshot() -> PublishedStatus {
        Some(NodeSnapshot { status: healthy(), document: Default::default(), readers: Vec::new() })
    }

    #[tokio::test(start_paused = true)]
    async fn a_stuck_loop_is_reported_and_its_last_status_does_not_pass_for_healthy() {
        let published_status = watch::Sender::new(snapshot());
        let (sender, mut replies) = unbounded_channel();
        answer_if_stalled(published_status.subscribe(), sender).await;
        let Ok(Reply::Status(status)) = replies.try_recv() else { panic!("no answer") };
        assert!(!status.healthy);
        assert_eq!(status.stages[0].state, StageState::Working);
        assert!(status.stages[0].reason.as_ref().unwrap().contains("disk"));
    }

    #[tokio::test(start_paused = true)]
    async fn a_loop_that_is_only_slow_answers_for_itself() {
        let published_status = watch::Sender::new(snapshot());
        let (sender, mut replies) = unbounded_channel();
        tokio::spawn(answer_if_stalled(published_status.subscribe(), sender));
        sleep(Duration::from_secs(10)).await;
        published_status.send_replace(snapshot());
        assert!(replies.recv().await.is_none());
    }
}
