//! Gets the binaries that a node runs into a content-addressed store, and builds images from them.
//!
//! Every function blocks. [`obtain`] is the way in: it turns a request into a set of verified files.

mod archive;
pub mod bundle;
mod cluster;
mod collect;
mod content;
mod digest;
mod download;
mod error;
mod extras;
mod http;
pub mod images;
mod index;
mod job;
mod obtain;
mod own;
mod packages;
mod process;
mod published;
pub mod releases;
mod request;
mod resolve;
pub mod s3;
mod store;
mod version;

pub use cluster::{ClusterAccess, obtain_from_cluster};
pub use content::download_manifests;
pub use digest::sha256_of_file;
pub use error::Error;
pub use extras::{with_charts, with_extras};
pub use job::{Event, Observer, Pace, Unobserved};
pub use obtain::{Options, obtain, obtain_with};
pub use own::add_agent;
pub use request::{bundle_source, check_request, check_request_for, describe_source};
pub use resolve::{check_releases, resolve_kubernetes};
pub use store::Store;
