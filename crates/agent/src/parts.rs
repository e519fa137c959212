//! What `cargo xtask scale` builds its simulated nodes from.

pub use crate::{
    clients::{Access, Clients, Shared, SharedClients},
    kubernetes::node_object,
    network::overlay,
    node::heartbeat,
    runtime::{
        reconciler::{Fault, Reconciler, Waker},
        registry::{AwaitedBy, Registry},
    },
    server::listener,
};
