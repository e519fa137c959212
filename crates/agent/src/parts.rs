//! What `cargo xtask scale` builds its simulated nodes from.

pub use crate::{
    clients::{Access, Clients, Controllers, EtcdAccess, Shared},
    etcd::{Etcd, api as etcd_api},
    tasks::{node, overlay, talk},
    worker::{Fault, Report, Task, Waker, Worker},
};
