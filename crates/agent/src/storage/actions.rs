//! Sends a storage action to the API server.

use std::time::SystemTime;

use anyhow::Result;
use evenkeel_plan::storage::{
    Change, VolumeAction,
    objects::{Object, Volume},
};
use kube::{
    Client,
    api::{DeleteParams, Patch, PatchParams, PostParams, Preconditions},
    core::Request,
};
use serde_json::{Value, json};
use tracing::{info, warn};

use crate::clients::{RequestContext, kube_api};

pub async fn apply(client: &Client, action: &VolumeAction) -> Result<()> {
    let VolumeAction { kind, object, change } = action;
    let collection_of = |kind, namespace| Request::new(kube_api::api(client, "v1", kind, namespace).resource_url());
    let collection = collection_of(kind, object.namespace.as_deref());
    let name = &object.name;
    // With the version, the API server refuses the patch if the object has changed since the decision.
    let if_unchanged = |mut patch: Value| {
        patch["metadata"]["resourceVersion"] = object.resource_version.as_str().into();
        Patch::Merge(patch)
    };
    let patch_status =
        |patch| collection.patch_subresource("status", name, &PatchParams::default(), &if_unchanged(patch));
    let request = match change {
        Change::Create(content) => collection.create(&PostParams::default(), serde_json::to_vec(content)?)?,
        Change::Delete => {
            let same_uid = Preconditions { uid: Some(object.uid.clone()), resource_version: None };
            collection.delete(name, &DeleteParams::default().preconditions(same_uid))?
        }
        Change::Patch(patch) => collection.patch(name, &PatchParams::default(), &if_unchanged(patch.clone()))?,
        Change::PatchStatus(patch) => patch_status(patch.clone())?,
        Change::Fail(why) => {
            patch_status(json!({"status": {"phase": "Failed", "reason": "UnknownHost", "message": why}}))?
        }
        Change::Warn(why) => {
            warn!("the {kind} {name}: {why}");
            let namespace = object.namespace.as_deref().unwrap_or("default");
            let event = serde_json::to_vec(&warning_event(action, namespace, why))?;
            collection_of("Event", Some(namespace)).create(&PostParams::default(), event)?
        }
    };
    match client.request_text(request).await {
        // Another controller was first.
        Err(kube::Error::Api(status)) if matches!(status.code, 404 | 409) => return Ok(()),
        answer => answer.failed_to(&format!("update the {kind} {name}"))?,
    };
    match change {
        Change::Create(_) if *kind == Volume::KIND => info!("created the {kind} {name}"),
        Change::Delete if *kind == Volume::KIND => info!("deleted the {kind} {name}"),
        _ => {}
    }
    Ok(())
}

/// In RFC 3339.
pub fn now() -> String {
    humantime::format_rfc3339_seconds(SystemTime::now()).to_string()
}

fn warning_event(VolumeAction { kind, object, .. }: &VolumeAction, namespace: &str, message: &str) -> Value {
    let now = now();
    json!({
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": {"generateName": "evenkeel-volume-", "namespace": namespace},
        "involvedObject": {
            "apiVersion": "v1",
            "kind": kind,
            "namespace": object.namespace,
            "name": object.name,
            "uid": object.uid,
        },
        "type": "Warning",
        "reason": "LocalVolumeFailed",
        "message": message,
        "source": {"component": "evenkeel"},
        "firstTimestamp": now,
        "lastTimestamp": now,
    })
}
