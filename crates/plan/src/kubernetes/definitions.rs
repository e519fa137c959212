//! The fields of a CustomResourceDefinition that we read, with [`super::json_view`].

use std::fmt;

use serde::Deserialize;

#[derive(Default, Deserialize)]
pub struct DefinitionSpec {
    pub group: String,
    pub names: DefinitionNames,
    pub versions: Vec<DefinitionVersion>,
    pub conversion: Conversion,
}

#[derive(Default, Deserialize)]
pub struct DefinitionNames {
    pub plural: String,
    pub kind: String,
}

#[derive(Deserialize)]
pub struct DefinitionVersion {
    pub name: String,
    pub served: bool,
}

#[derive(Default, Deserialize)]
pub struct Conversion {
    pub webhook: Option<ConversionWebhook>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ConversionWebhook {
    pub client_config: ClientConfig,
}

#[derive(Deserialize)]
pub struct ServiceReference {
    pub namespace: String,
    pub name: String,
}

impl fmt::Display for ServiceReference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

/// How the API server reaches a webhook. With no Service it has a URL.
#[derive(Default, Deserialize)]
pub struct ClientConfig {
    pub service: Option<ServiceReference>,
}
