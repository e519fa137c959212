//! Aggregated APIs and conversion webhooks that do not answer. Either keeps every namespace from being deleted.

use super::{
    ClusterObjects,
    views::{ApiService, Definition},
};
use crate::diagnostics::doctor::{Kind, NodeSymptom, Topic, failure};

pub(super) fn judge(objects: &ClusterObjects) -> Vec<NodeSymptom> {
    let api_services = objects.api_services.iter().filter_map(|api_service| unavailable(api_service, objects));
    api_services.chain(objects.definitions.iter().filter_map(|definition| unconverted(definition, objects))).collect()
}

fn unavailable(ApiService { metadata, spec, status }: &ApiService, objects: &ClusterObjects) -> Option<NodeSymptom> {
    let message = status.message("Available", "False")?;
    let service = spec.service.as_ref()?;
    let name = &metadata.name;
    let why = objects.missing_backend(service).unwrap_or(message.into());
    let cause =
        format!("the APIService {name} is not available, so discovery fails and no namespace can be deleted: {why}");
    let fix = format!("repair its backend; if it is not needed, `evenkeel kubectl delete apiservice {name}`");
    let names = vec![format!("{}/{}", spec.group, spec.version)];
    let kind = Kind::Blocker { backend: Some(service.to_string()), names, refuses_probe: false };
    Some(failure(Topic::Cluster, cause, fix).of(kind))
}

/// The webhook is called only for an object that is stored in another version than is asked for.
fn unconverted(Definition { metadata, spec }: &Definition, objects: &ClusterObjects) -> Option<NodeSymptom> {
    let name = &metadata.name;
    let service = spec.conversion.webhook.as_ref()?.client_config.service.as_ref();
    let missing = service.and_then(|service| objects.missing_backend(service));
    let error = objects.list_errors.get(name).filter(|error| missing.is_some() || error.contains("conversion webhook"));
    let why = missing.or(error.cloned())?;
    let effect = if error.is_some() { "cannot be listed" } else { "cannot be converted" };
    let cause =
        format!("the conversion webhook of the CustomResourceDefinition {name} fails, so its objects {effect}: {why}");
    let fix = format!(
        "repair its backend; if that is gone for good, `evenkeel kubectl patch crd {name} --type merge -p \
         '{{\"spec\":{{\"conversion\":{{\"strategy\":\"None\",\"webhook\":null}}}}}}'` serves them unconverted"
    );
    let names = vec![format!("Kind={}", spec.names.kind)];
    let kind = Kind::Blocker { backend: service.map(ToString::to_string), names, refuses_probe: false };
    Some(failure(Topic::Cluster, cause, fix).failure_if(error.is_some()).of(kind))
}
