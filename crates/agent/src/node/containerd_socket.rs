//! Keeps our containerd at the usual socket, for as long as no other containerd has it.

use std::time::Duration;

use evenkeel_host::containerd::socket::{self, Sockets};
use evenkeel_plan::host::containerd::{SocketStep, USUAL_SOCKET, socket_step};
use tokio::task::spawn_blocking;
use tracing::info;

use crate::runtime::reconciler::{Fault, Reconciler, Report};

#[derive(Default)]
pub struct ContainerdSocket {
    has_left_it: bool,
}

impl Reconciler for ContainerdSocket {
    /// containerd's PID. Each of its processes makes a new socket.
    type Input = u32;
    type Output = ();
    const DOING: &'static str = "linking containerd's usual socket";
    const EVERY: Duration = Duration::from_secs(5);

    async fn run(&mut self, _: &u32, _: &Report<'_, ()>) -> Result<(), Fault> {
        let reconcile = || {
            let sockets = Sockets::of_host();
            let is_reserved = socket::is_reserved();
            let step = socket_step(sockets.observe(), is_reserved);
            sockets.take_step(step).map(|()| step)
        };
        let step = spawn_blocking(reconcile).await??;
        let leaves_it = matches!(step, SocketStep::Leave | SocketStep::Remove);
        if leaves_it && !self.has_left_it {
            info!("{USUAL_SOCKET} is left to another containerd");
        } else if matches!(step, SocketStep::Link | SocketStep::Replace) {
            info!("linked {USUAL_SOCKET}");
        }
        self.has_left_it = leaves_it;
        Ok(())
    }
}
