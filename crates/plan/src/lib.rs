//! Rendering and every decision. No I/O: what is known comes in as arguments, and what to do comes out as values.

pub mod assets;
pub mod claims;
pub mod identity;
pub mod layout;
pub mod network;
pub mod platform;
pub mod preflight;
pub mod reset;
pub mod supervise;
