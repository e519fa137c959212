//! What `cargo xtask scale` builds its simulated nodes from.

pub use crate::{
    clients::{Access, Clients, Shared},
    tasks::{listener, node, overlay, talk},
    worker::{Fault, Task, Waker, Worker},
};
