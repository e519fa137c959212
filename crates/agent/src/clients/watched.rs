//! Our typed views, as resources that kube can watch.

use evenkeel_plan::kubernetes::views::{Metadata, Node, Pod};
use k8s_openapi::{ClusterResourceScope, NamespaceResourceScope, ResourceScope};
use kube::core::ObjectMeta;
use serde::{Deserialize, Deserializer};

/// A view of an object of the core API.
pub trait View {
    const KIND: &'static str;
    const PLURAL: &'static str;
    type Scope: ResourceScope;

    fn metadata(&self) -> &Metadata;
}

impl View for Node {
    const KIND: &'static str = "Node";
    const PLURAL: &'static str = "nodes";
    type Scope = ClusterResourceScope;

    fn metadata(&self) -> &Metadata {
        &self.metadata
    }
}

impl View for Pod {
    const KIND: &'static str = "Pod";
    const PLURAL: &'static str = "pods";
    type Scope = NamespaceResourceScope;

    fn metadata(&self) -> &Metadata {
        &self.metadata
    }
}

#[derive(Clone, Debug)]
pub struct Watched<T> {
    /// The watcher reads only the resourceVersion.
    metadata: ObjectMeta,
    pub view: T,
}

impl<'de, T: View + Deserialize<'de>> Deserialize<'de> for Watched<T> {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let view = T::deserialize(input)?;
        let resource_version = Some(view.metadata().resource_version.clone());
        Ok(Self { metadata: ObjectMeta { resource_version, ..ObjectMeta::default() }, view })
    }
}

impl<T: View> k8s_openapi::Resource for Watched<T> {
    const API_VERSION: &'static str = "v1";
    const GROUP: &'static str = "";
    const KIND: &'static str = T::KIND;
    const VERSION: &'static str = "v1";
    const URL_PATH_SEGMENT: &'static str = T::PLURAL;
    type Scope = T::Scope;
}

impl<T: View> k8s_openapi::Metadata for Watched<T> {
    type Ty = ObjectMeta;

    fn metadata(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn metadata_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}
