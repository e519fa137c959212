//! Sends Events about this node.

use std::time::Duration;

use evenkeel_plan::etcd::health::RepairEvent;
use k8s_openapi::{
    api::core::v1::{Event, EventSource, ObjectReference},
    apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time},
    jiff::Timestamp,
};
use kube::{
    Api,
    api::{Patch, PatchParams, PostParams},
};
use tokio::time::timeout;

const ANSWERS_WITHIN: Duration = Duration::from_secs(15);

pub struct NodeEvents<'a> {
    pub client: &'a kube::Client,
    pub node: &'a str,
    pub node_id: &'a str,
}

pub enum Delivery {
    Accepted,
    /// With a warning for the operator.
    Refused(String),
    /// An API server that is down is reported elsewhere.
    Unanswered,
}

impl NodeEvents<'_> {
    /// Creates the Event, or updates that of a repair which has now been made `count` times.
    pub async fn send(&self, repair: &RepairEvent, count: i32, last_at: i64) -> Delivery {
        let events = Api::<Event>::namespaced(self.client.clone(), "default");
        let name = format!("{}.{}", repair.key, self.node_id);
        let event = self.event(&name, repair, count, last_at);
        let create_or_update = async {
            match events.create(&PostParams::default(), &event).await {
                Err(kube::Error::Api(status)) if status.code == 409 && count > 1 => {
                    events.patch(&name, &PatchParams::default(), &Patch::Merge(&event)).await
                }
                created => created,
            }
        };
        match timeout(ANSWERS_WITHIN, create_or_update).await {
            Ok(Ok(_)) => Delivery::Accepted,
            Ok(Err(kube::Error::Api(status))) if status.code == 409 => Delivery::Accepted,
            Ok(Err(kube::Error::Api(status))) if matches!(status.code, 400 | 403 | 422) => {
                Delivery::Refused(format!("the API refuses the Event \"{}\": {}", repair.message, status.message))
            }
            _ => Delivery::Unanswered,
        }
    }

    fn event(&self, name: &str, repair: &RepairEvent, count: i32, last_at: i64) -> Event {
        let node = Some(self.node.to_owned());
        let time = |seconds| Timestamp::from_second(seconds).ok().map(Time);
        Event {
            metadata: ObjectMeta { name: Some(name.into()), ..ObjectMeta::default() },
            // `kubectl describe node` looks for the name in place of the UID, as the kubelet gives it.
            involved_object: ObjectReference {
                api_version: Some("v1".into()),
                kind: Some("Node".into()),
                name: node.clone(),
                uid: node.clone(),
                ..ObjectReference::default()
            },
            source: Some(EventSource { component: Some("evenkeel".into()), host: node }),
            reason: Some(repair.reason.into()),
            message: Some(repair.message.clone()),
            type_: Some(if repair.is_warning { "Warning" } else { "Normal" }.into()),
            count: Some(count),
            first_timestamp: time(repair.at),
            last_timestamp: time(last_at),
            ..Event::default()
        }
    }
}
