//! Ends the pods on a node that is out of its cluster, which by now may be running them elsewhere.

use std::time::Duration;

use futures::future::join_all;
use tracing::warn;

use crate::{
    clients::{
        RequestContext, SharedClients,
        cri::{ListPodSandboxRequest, StopPodSandboxRequest, runtime_service_client::RuntimeServiceClient},
    },
    runtime::reconciler::{Fault, Reconciler, Report},
};

pub struct StopPods(pub SharedClients);

impl Reconciler for StopPods {
    /// containerd's PID.
    type Input = u32;
    type Output = ();
    const DOING: &'static str = "stopping the pods";
    const EVERY: Duration = Duration::from_secs(60);

    async fn run(&mut self, _: &u32, _: &Report<'_, ()>) -> Result<(), Fault> {
        let runtime = RuntimeServiceClient::new(self.0.get()?.cri.clone());
        let pods = runtime.clone().list_pod_sandbox(ListPodSandboxRequest {}).await.failed_to("list the pods")?;
        let stops = pods.into_inner().items.into_iter().map(async |pod| {
            runtime
                .clone()
                .stop_pod_sandbox(StopPodSandboxRequest { pod_sandbox_id: pod.id })
                .await
                .failed_to("stop a pod")
        });
        // Containers are killed before the pod's network is taken down, which can fail for good once a CNI has gone.
        for error in join_all(stops).await.into_iter().filter_map(Result::err) {
            warn!("{error:#}");
        }
        Ok(())
    }
}
