//! The agent's two servers: the control socket, and the node API.

pub mod control;
pub mod control_socket;
pub mod listener;
pub mod routes;
