//! Reads PersistentVolumes straight from etcd, for a backup that no API server serves yet.

use std::path::Path;

use anyhow::Result;
use evenkeel_agent::recovery::draft::Etcd;
use evenkeel_api::volumes::Location;
use evenkeel_plan::storage::inventory::BackedUp;
use prost::Message;

const PREFIX: &str = "/registry/persistentvolumes/";
const MAGIC: &[u8] = b"k8s\0";

// The path to `spec.local.path`, with the field numbers of Kubernetes' `generated.proto`.

#[derive(Message)]
struct Envelope {
    #[prost(message, tag = "2")]
    raw: Option<PersistentVolume>,
}

#[derive(Message)]
struct PersistentVolume {
    #[prost(message, tag = "2")]
    spec: Option<Spec>,
}

#[derive(Message)]
struct Spec {
    #[prost(message, tag = "2")]
    source: Option<Source>,
}

#[derive(Message)]
struct Source {
    #[prost(message, tag = "20")]
    local: Option<LocalSource>,
}

#[derive(Message)]
struct LocalSource {
    #[prost(string, tag = "1")]
    path: String,
}

pub async fn read(etcd: &Etcd) -> Result<BackedUp> {
    let mut volumes = BackedUp::new();
    for (key, entry) in etcd.list(PREFIX).await? {
        volumes.insert(key.trim_start_matches(PREFIX).into(), location(&entry.value));
    }
    Ok(volumes)
}

fn location(stored: &[u8]) -> Option<Location> {
    let volume = Envelope::decode(stored.strip_prefix(MAGIC)?).ok()?.raw?;
    Location::of_data(Path::new(&volume.spec?.source?.local?.path))
}
