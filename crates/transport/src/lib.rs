//! The node API's transport: HTTP/1.1 over TLS 1.3, with one connection for each request.
//!
//! It authenticates the peer, and limits what an unknown caller can cost. Authorization is decided elsewhere.

mod client;
mod connection_limiter;
mod dial;
mod error;
mod file;
mod open;
pub mod reach;
mod refuse;
pub mod roll_call;
mod server;
mod throttle;
mod tls;

pub use client::{Client, Download};
pub use dial::key_at;
pub use error::Error;
pub use file::send_file;
pub use open::serve_plain_http;
pub use refuse::Refuse;
pub use server::{Caller, Limits, serve, serve_within};
pub use tls::ServerIdentity;

use std::sync::{Mutex, MutexGuard, PoisonError};

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
