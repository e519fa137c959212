//! The fields of the cluster's objects that `doctor` reads, with [`crate::kubernetes::json_view`].

use serde::Deserialize;
use serde_json::{Map, Value};

use crate::kubernetes::{
    definitions::{ClientConfig, DefinitionSpec, ServiceReference},
    views::{Condition, Metadata},
};

#[derive(Default, Deserialize)]
pub struct Conditions {
    pub conditions: Vec<Condition>,
}

impl Conditions {
    pub fn with(&self, kind: &str, status: &str) -> Option<&Condition> {
        self.conditions.iter().find(|condition| condition.kind == kind && condition.status == status)
    }

    /// The message of that condition, if it has that status.
    pub fn message(&self, kind: &str, status: &str) -> Option<&str> {
        Some(self.with(kind, status)?.message.as_deref().unwrap_or_default())
    }
}

#[derive(Default, Deserialize)]
pub struct Namespace {
    pub metadata: Metadata,
    pub spec: NamespaceSpec,
    pub status: Conditions,
}

#[derive(Default, Deserialize)]
pub struct NamespaceSpec {
    pub finalizers: Vec<String>,
}

#[derive(Default, Deserialize)]
pub struct Node {
    pub metadata: Metadata,
    pub status: Conditions,
}

impl Node {
    /// Its kubelet has stopped reporting.
    pub fn is_silent(&self) -> bool {
        self.status.with("Ready", "Unknown").is_some()
    }
}

#[derive(Default, Deserialize)]
pub struct Service {
    pub metadata: Metadata,
    pub spec: ServiceSpec,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ServiceSpec {
    pub external_name: String,
}

#[derive(Default, Deserialize)]
pub struct EndpointSlice {
    pub metadata: Metadata,
    endpoints: Vec<Endpoint>,
}

#[derive(Deserialize)]
struct Endpoint {
    conditions: EndpointConditions,
}

#[derive(Deserialize)]
struct EndpointConditions {
    /// Absent means true.
    ready: Option<bool>,
    serving: bool,
}

impl EndpointSlice {
    pub fn serves(&self) -> bool {
        self.endpoints.iter().any(|Endpoint { conditions }| conditions.ready != Some(false) || conditions.serving)
    }
}

#[derive(Default, Deserialize)]
pub struct WebhookConfiguration {
    pub metadata: Metadata,
    pub webhooks: Vec<Webhook>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Webhook {
    pub name: String,
    pub client_config: ClientConfig,
    pub failure_policy: String,
    pub rules: Vec<Rule>,
    pub namespace_selector: Map<String, Value>,
    pub object_selector: Map<String, Value>,
    pub match_conditions: Vec<Value>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Rule {
    pub api_groups: Vec<String>,
    pub resources: Vec<String>,
}

#[derive(Default, Deserialize)]
pub struct ApiService {
    pub metadata: Metadata,
    pub spec: ApiServiceSpec,
    pub status: Conditions,
}

#[derive(Default, Deserialize)]
pub struct ApiServiceSpec {
    pub group: String,
    pub version: String,
    /// Absent for what the API server serves itself.
    pub service: Option<ServiceReference>,
}

/// A CustomResourceDefinition.
#[derive(Default, Deserialize)]
pub struct Definition {
    pub metadata: Metadata,
    pub spec: DefinitionSpec,
}

impl Definition {
    /// The API paths whose lists can need its conversion webhook.
    pub fn converted_paths(&self) -> Vec<String> {
        let DefinitionSpec { group, names, versions, conversion } = &self.spec;
        let served = versions.iter().filter(|version| version.served && conversion.webhook.is_some());
        served.map(|version| format!("/apis/{group}/{}/{}", version.name, names.plural)).collect()
    }
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Event {
    pub involved_object: InvolvedObject,
    pub reason: String,
    pub message: String,
    /// In RFC 3339 and UTC, so times compare as text.
    pub last_timestamp: String,
}

#[derive(Default, Deserialize)]
pub struct InvolvedObject {
    pub uid: String,
}
