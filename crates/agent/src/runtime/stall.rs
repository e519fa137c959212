//! Stands in for the main loop while that is stuck, as it is when a write to a hung disk does not return.

use std::{
    sync::mpsc::{Receiver, Sender},
    thread,
    time::Duration,
};

use anyhow::{Context, Result};
use evenkeel_api::diagnosis::Diagnosis;
use evenkeel_plan::node::status;
use tokio::{
    runtime::Handle,
    sync::{mpsc::UnboundedSender, watch},
    time::sleep,
};

use super::node_loop::CHECK_FILES_EVERY;
use crate::{
    node::disks::HungDisk,
    server::{
        control::{Reply, Request},
        control_socket::Event,
        listener::PublishedStatus,
    },
};

/// Less than the 20 s for which a command waits, and long enough that a disk which is only slow changes no answer.
const STALLED_AFTER: Duration = Duration::from_secs(15);
/// With a disk that is known to hang, the loop passes every second unless it is stuck.
const STALLED_BY_DISK_AFTER: Duration = Duration::from_secs(3);

/// Passes the control socket's requests on to the loop, and stands by for `status`, `check` and the controllers.
pub fn relay(
    requests: Receiver<Event>,
    to_loop: Sender<Event>,
    published_status: watch::Sender<PublishedStatus>,
    hung_disk: HungDisk,
) -> Result<()> {
    let runtime = Handle::current();
    runtime.spawn(publish_stalls(published_status.clone(), hung_disk.clone()));
    let relay = move || {
        for request in requests {
            let passes = Passes { published_status: published_status.subscribe(), hung_disk: hung_disk.clone() };
            match &request {
                Event::Asked(Request::Watch, replies) => {
                    drop(runtime.spawn(answer_if_stalled(passes, replies.clone())))
                }
                Event::Asked(Request::Check, replies) => drop(runtime.spawn(fail_if_hung(passes, replies.clone()))),
                _ => {}
            }
            let _ = to_loop.send(request);
        }
    };
    thread::Builder::new().spawn(relay).map(drop).context("cannot start a thread")
}

/// Each pass of the loop ends by publishing its status.
struct Passes {
    published_status: watch::Receiver<PublishedStatus>,
    hung_disk: HungDisk,
}

enum Stall {
    /// With the disk's fault.
    ByDisk(String),
    Unexplained,
}

impl Stall {
    fn reason(&self) -> String {
        let seconds = STALLED_AFTER.as_secs();
        match self {
            Self::ByDisk(fault) => fault.clone(),
            Self::Unexplained => {
                format!("the agent has been stuck for at least {seconds} s; `dmesg` may show a hung disk")
            }
        }
    }
}

impl Passes {
    /// Waits for the end of the next pass, but no longer than `limit`.
    async fn next(&mut self, limit: Duration) -> Result<(), Stall> {
        let hangs = async {
            let fault = self.hung_disk.wait_for(Option::is_some).await.ok().and_then(|fault| fault.clone());
            sleep(STALLED_BY_DISK_AFTER).await;
            fault
        };
        tokio::select! {
            Ok(()) = self.published_status.changed() => Ok(()),
            Some(fault) = hangs => Err(Stall::ByDisk(fault)),
            () = sleep(limit) => Err(Stall::Unexplained),
        }
    }
}

/// The request stays queued, so the true status follows.
async fn answer_if_stalled(mut passes: Passes, replies: UnboundedSender<Reply>) {
    if let Err(stall) = passes.next(STALLED_AFTER).await
        && let Some(snapshot) = &*passes.published_status.borrow()
    {
        let _ = replies.send(Reply::Status(status::stalled(snapshot.status.clone(), &stall.reason()).into()));
    }
}

async fn fail_if_hung(mut passes: Passes, replies: UnboundedSender<Reply>) {
    while !replies.is_closed() {
        if let Err(Stall::ByDisk(fault)) = passes.next(STALLED_AFTER).await {
            let _ = replies.send(Reply::Verdict(Err(Diagnosis::new(fault))));
            return;
        }
    }
}

/// Keeps the node API and the metrics from serving the last status as if it were still true.
async fn publish_stalls(published_status: watch::Sender<PublishedStatus>, hung_disk: HungDisk) {
    let mut passes = Passes { published_status: published_status.subscribe(), hung_disk };
    loop {
        let Err(stall) = passes.next(CHECK_FILES_EVERY + STALLED_AFTER).await else { continue };
        // Nobody is notified, because a change stands for a pass.
        published_status.send_if_modified(|published| {
            if let Some(snapshot) = published {
                snapshot.status = status::stalled(snapshot.status.clone(), &stall.reason());
            }
            false
        });
        // An agent that waits for a disk cannot end, so systemd's restart would leave none to report it.
        if matches!(stall, Stall::ByDisk(_)) {
            let _ = sd_notify::notify(false, &[sd_notify::NotifyState::Watchdog]);
        }
    }
}

#[cfg(test)]
mod tests {
    use evenkeel_api::status::StageState;
    use tokio::sync::mpsc::unbounded_channel;

    use super::*;
    use crate::{runtime::waiting::tests::healthy, server::listener::NodeSnapshot};

    fn snapshot() -> PublishedStatus {
        Some(NodeSnapshot { status: healthy(), document: Default::default(), readers: Vec::new() })
    }

    fn passes(published_status: &watch::Sender<PublishedStatus>, hung_disk: Option<&str>) -> Passes {
        let hung_disk = watch::channel(hung_disk.map(String::from)).1;
        Passes { published_status: published_status.subscribe(), hung_disk }
    }

    #[tokio::test(start_paused = true)]
    async fn a_stuck_loop_is_reported_and_its_last_status_does_not_pass_for_healthy() {
        let published_status = watch::Sender::new(snapshot());
        let (sender, mut replies) = unbounded_channel();
        answer_if_stalled(passes(&published_status, None), sender).await;
        let Ok(Reply::Status(status)) = replies.try_recv() else { panic!("no answer") };
        assert!(!status.healthy);
        assert_eq!(status.stages[0].state, StageState::Working);
        assert!(status.stages[0].reason.as_ref().unwrap().contains("disk"));
    }

    #[tokio::test(start_paused = true)]
    async fn a_loop_that_is_only_slow_answers_for_itself() {
        let published_status = watch::Sender::new(snapshot());
        let (sender, mut replies) = unbounded_channel();
        tokio::spawn(answer_if_stalled(passes(&published_status, None), sender));
        sleep(Duration::from_secs(10)).await;
        published_status.send_replace(snapshot());
        assert!(replies.recv().await.is_none());
    }

    #[tokio::test(start_paused = true)]
    async fn a_disk_that_has_stopped_the_loop_is_named_to_the_controllers_and_to_check() {
        let published_status = watch::Sender::new(snapshot());
        let passes = passes(&published_status, Some("it hangs"));
        tokio::spawn(publish_stalls(published_status.clone(), passes.hung_disk.clone()));
        let (sender, mut replies) = unbounded_channel();
        fail_if_hung(passes, sender).await;
        assert!(matches!(replies.try_recv(), Ok(Reply::Verdict(Err(fault))) if fault.message == "it hangs"));
        sleep(STALLED_BY_DISK_AFTER).await;
        let status = published_status.borrow().as_ref().unwrap().status.clone();
        assert_eq!((status.healthy, status.stages[0].reason.as_deref()), (false, Some("it hangs")));
    }
}
