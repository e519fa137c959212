//! The objects in the cluster that block pods, namespaces or discovery, and the pods that are stuck.

mod admission;
pub mod dry_runs;
mod extensions;
mod namespaces;
mod pods;
#[cfg(test)]
mod tests;
pub mod views;

use std::collections::BTreeMap;

use evenkeel_api::network_probe::DnsPolicies;

pub(super) use self::pods::on_dead_nodes as pods_on_dead_nodes;
pub use self::pods::tells_of_volumes;
use self::{
    dry_runs::Refusal,
    views::{ApiService, Definition, EndpointSlice, Event, Namespace, Node, Service, WebhookConfiguration},
};
use super::NodeSymptom;
use crate::{
    kubernetes::{
        definitions::ServiceReference,
        views::{Metadata, Pod},
    },
    storage::objects as storage,
};

/// What a controller has read from the API.
#[derive(Default)]
pub struct ClusterObjects {
    /// Unix time.
    pub now: i64,
    pub namespaces: Vec<Namespace>,
    pub services: Vec<Service>,
    pub endpoint_slices: Vec<EndpointSlice>,
    pub validating_webhooks: Vec<WebhookConfiguration>,
    pub mutating_webhooks: Vec<WebhookConfiguration>,
    pub limit_ranges: Vec<Metadata>,
    pub api_services: Vec<ApiService>,
    pub definitions: Vec<Definition>,
    /// By a definition's name, why its objects cannot be listed.
    pub list_errors: BTreeMap<String, String>,
    pub refusals: Vec<Refusal>,
    pub nodes: Vec<Node>,
    pub pods: Vec<Pod>,
    pub claims: Vec<storage::Claim>,
    pub volumes: Vec<storage::Volume>,
    pub storage_classes: Vec<storage::StorageClass>,
    pub events: Vec<Event>,
    pub dns_policies: DnsPolicies,
    /// Why a part of the above is missing.
    pub gaps: Vec<String>,
}

pub(super) fn judge(objects: &ClusterObjects) -> Vec<NodeSymptom> {
    let mut symptoms = admission::judge(objects);
    symptoms.extend(extensions::judge(objects));
    symptoms.extend(namespaces::judge(objects));
    symptoms.extend(pods::that_cannot_start(objects));
    symptoms.extend(objects.gaps.iter().map(|gap| super::unmeasured(gap)));
    symptoms
}

impl ClusterObjects {
    /// How many seconds ago that was. It is 0 for a time that is absent.
    fn age(&self, time: Option<&str>) -> i64 {
        let time = time.and_then(|text| humantime::parse_rfc3339(text).ok());
        let since_epoch = time.and_then(|time| time.duration_since(std::time::UNIX_EPOCH).ok());
        since_epoch.map_or(0, |then| self.now.saturating_sub_unsigned(then.as_secs()))
    }

    /// Why no call to this Service can succeed, if none can.
    fn missing_backend(&self, reference: &ServiceReference) -> Option<String> {
        let ServiceReference { namespace, name } = reference;
        let is_there = |metadata: &Metadata| metadata.namespace.as_ref() == Some(namespace);
        let found = self.services.iter().find(|service| is_there(&service.metadata) && service.metadata.name == *name);
        let Some(service) = found else { return Some(format!("its Service {reference} does not exist")) };
        let is_served = self.endpoint_slices.iter().any(|slice| {
            is_there(&slice.metadata)
                && slice.metadata.label("kubernetes.io/service-name") == Some(name)
                && slice.serves()
        });
        (!is_served && service.spec.external_name.is_empty())
            .then(|| format!("its Service {reference} has no ready pod"))
    }
}
