//! Admits, drains and removes nodes. The decisions are in `plan::membership`.

pub mod actions;
pub mod duplicate;
mod expulsion;
pub mod join_routes;
pub mod member_routes;
pub mod requests;
pub mod token_routes;
